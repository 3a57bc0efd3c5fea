"""Replies, fuzzed with fixed seeds."""

import contextlib
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remotedev import WorkerLost
from remotedev.protocol.values import Decoder, Encoder
from remotedev.session import reports
from remotedev.wire import frames
from remotedev.wire.frames import BadFrame

from ..conftest import spawned

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
plain = st.recursive(
    scalars | st.binary(max_size=5) | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers(), inner),
    max_leaves=10,
)
TAGS = """list tuple set dict Size complex bytes slice range dtype device array factory eval
    O <f4""".split()
json_like = st.recursive(
    scalars | st.sampled_from(TAGS),
    lambda inner: (
        st.tuples(st.sampled_from(TAGS), st.lists(inner, max_size=4)).map(lambda t: [t[0], *t[1]])
        | st.lists(inner)
    ),
    max_leaves=10,
)


@seeded
@given(plain)
def test_plain_data_survives(value):
    encoder = Encoder()
    wire = frames.from_json(frames.to_json(encoder.encode(value)))
    assert repr(Decoder(encoder.blob).decode(wire)) == repr(value)


@settings(seeded, max_examples=1500)
@given(json_like)
def test_any_reply_is_plain_data_or_a_bad_frame(node):
    with contextlib.suppress(BadFrame):
        Encoder().encode(Decoder(b"12345678").decode(node))  # Raises unless it is plain.


def test_a_reply_cannot_name_something_to_import_or_call():
    for name in (["this", "s"], ["os", "system"], ["builtins", "SystemExit"]):
        error = reports.rebuild_error({"classes": [name], "message": "exit 1"})
        assert type(error).__name__ == "RemoteError"
    assert "this" not in sys.modules


@pytest.mark.parametrize("value", [["pickle", "x"], ["tensor", 5], ["array", "|O8", None, 0, 0]])
@pytest.mark.slow
def test_a_reply_off_the_allow_list_ends_the_session(value):
    def tamper():
        results = sys.modules["_remotedev_worker.worker.results"]
        results.Results.encode = lambda *_: value

    with pytest.raises(WorkerLost, match="malformed value"):
        spawned("hostile").run(tamper)
