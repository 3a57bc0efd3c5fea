"""The ordered queue to one worker: batching, back-pressure, replies and heartbeats."""
