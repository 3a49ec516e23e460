"""Atomic files, the cache, progress, and what differs between machines."""
