"""Turns users' prompts into requests, and finished requests into outputs."""
