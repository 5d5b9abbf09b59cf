"""Other chat protocols. Each turns its request into a chat completion's, and writes its replies."""
