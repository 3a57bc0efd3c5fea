"""The path that every op takes: signature, plan, prediction and command."""
