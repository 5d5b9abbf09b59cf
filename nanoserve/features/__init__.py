"""Optional parts. Each is a `Feature`, which only the table in builder.py names."""
