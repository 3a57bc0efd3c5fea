"""Makes torch see a device named "remote". Nothing changes in torch until `register()`."""
