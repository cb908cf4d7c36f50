"""Gates, through which a C library sees each virtual thread as a real thread."""
