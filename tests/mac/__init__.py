"""Cross-compiles and links the core for an Apple silicon Mac. It runs no Mac code."""
