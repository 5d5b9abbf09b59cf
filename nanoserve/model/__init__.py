"""The decoder that every family runs on, and the records in which a family describes itself."""
