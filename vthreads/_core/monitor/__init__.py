"""What watches the carriers from outside: preemption and pins; and garbage collection."""
