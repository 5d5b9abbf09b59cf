"""OpenAI's and Anthropic's APIs over HTTP, and batch files. Read protocol, replies, then app."""
