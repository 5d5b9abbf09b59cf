"""Carries KV policies out. It meets the core as subclasses: scheduler, block manager, runner."""
