"""`torch.remote`, and what torch's C++ asks of a device."""
