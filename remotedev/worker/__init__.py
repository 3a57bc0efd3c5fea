"""The process that executes commands. It needs only torch installed: the rest travels with it."""
