"""The optional C fast paths, in `native/`, and the Python that connects them to the runtime."""
