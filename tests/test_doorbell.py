import threading

import pytest

from remotedev.doorbell import Doorbell


@pytest.mark.parametrize("timeout", [0, 1e-9])
def test_a_wait_whose_time_has_already_passed_ends(timeout):
    def ring_and_wait():
        bell = Doorbell()
        for _ in range(5000):
            bell.ring()
            bell.wait(timeout)
            bell.wait(timeout)

    thread = threading.Thread(target=ring_and_wait, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()
