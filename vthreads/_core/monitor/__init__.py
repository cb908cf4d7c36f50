"""What watches the carriers from outside: preemption, pins and garbage collection."""
