"""Collectives between workers, on the engines of `torch.distributed`."""
