"""The kernel and the C library: unpatched calls, pollers, and what is loaded."""
