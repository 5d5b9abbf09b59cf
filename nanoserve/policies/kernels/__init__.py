"""The operations that KV policies need beyond dense attention, for each back end."""
