"""The worker's parent process and its output. Nothing here imports torch."""
