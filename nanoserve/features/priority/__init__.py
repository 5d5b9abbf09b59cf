"""`scheduling_policy="priority"`: a request with a lower number goes first."""
