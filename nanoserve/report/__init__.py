"""What users see of the engine's work: a report of each step, and a snapshot between steps."""
