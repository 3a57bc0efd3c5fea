"""The client's half of the rule for late errors.

From a failure until its thread raises it, nothing that this thread queues changes a tensor,
gradient or optimizer that is older than the failure. The worker skips the writes. This package
undoes what Python changed in the meantime.
"""
