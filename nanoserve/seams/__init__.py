"""The interfaces through which features plug into the core. Their defaults change nothing."""
