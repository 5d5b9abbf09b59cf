"""OpenAI's API over HTTP and in batch files. Read protocol, tracker, driver, replies, then app."""
