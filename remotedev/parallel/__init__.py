"""One script, many workers."""
