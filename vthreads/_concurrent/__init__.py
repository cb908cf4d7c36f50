"""The toolkit: ways to start, bound, cancel and combine threads. None of it needs patching."""
