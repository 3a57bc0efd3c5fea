"""Monkey patches: every attribute of torch or a library that remotedev replaces."""
