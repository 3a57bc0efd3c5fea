"""What a remote tensor is: its device, its storage and its handle."""
