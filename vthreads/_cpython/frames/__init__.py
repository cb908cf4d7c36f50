"""Capturing a thread's frames and running them again. Only serialization uses this package."""
