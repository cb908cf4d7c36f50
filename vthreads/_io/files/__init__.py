"""Files, pipes, terminals and the streams built on them."""
