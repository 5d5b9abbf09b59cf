"""Which block holds whose KV. Only ids are handled here; the worker owns the memory."""
