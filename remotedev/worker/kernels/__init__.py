"""What templates call, beyond torch's own operators."""
