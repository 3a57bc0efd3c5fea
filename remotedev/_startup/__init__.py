"""Its folder goes on PYTHONPATH, so that each new Python finds `sitecustomize`."""
