"""Reading the loaded shared libraries, and classifying what each keeps for an OS thread."""
