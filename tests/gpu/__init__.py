"""`python -m tests.gpu` compares remotedev with native CUDA on this machine's GPU.

    __main__ -> runner -+-> a process with native torch        \\
                        +-> a process with a RemoteDevice       } side.py runs each of checks.py
                        +-> a process under `remotedev run`    /

To add a check, write one function in checks.py. Only the `test_` files and conftest.py use pytest.
"""
