"""Child processes, and the semaphores shared with them."""
