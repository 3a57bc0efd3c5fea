"""What other libraries need to accept a remote device. Nothing here imports one by itself."""
