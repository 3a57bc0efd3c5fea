"""Links through `torch.distributed.rpc`. Torch is deprecating it, so nothing else imports it."""
