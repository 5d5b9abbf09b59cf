"""Speculative decoding: guess a few tokens, check them in one step, and change no output."""
