"""An engine for asyncio. `driver.py` steps it on one thread, for `AsyncEngine` and the server."""
