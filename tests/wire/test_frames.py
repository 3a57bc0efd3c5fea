"""The decoders, fuzzed with fixed seeds."""

import contextlib
import struct
import sys
import threading
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remotedev import WorkerLost
from remotedev.links.doorbell import Doorbell
from remotedev.protocol.values import Decoder, Encoder
from remotedev.session import reports
from remotedev.wire import frames
from remotedev.wire.frames import BadFrame, FrameReader, Kind

from ..conftest import spawned

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
blobs = st.binary(max_size=50) | st.binary(min_size=7, max_size=9).map(lambda part: part * 12_000)
messages = st.lists(st.tuples(st.binary(max_size=50), blobs), min_size=1, max_size=3)


def stream_of(sent):
    return bytearray().join(part for each in sent for part in frames.encode(Kind.REPLY, *each))


def feed(reader, stream, step=1 << 16):
    position = 0
    while position < len(stream):
        space = reader.space()
        piece = stream[position : position + min(step, len(space))]
        space[: len(piece)] = piece
        position += len(piece)
        yield from ((bytes(f.meta), bytes(f.blob)) for f in reader.advance(len(piece)))


@seeded
@given(st.binary(max_size=100), messages, st.integers(7, 70_000))
def test_frames_survive_noise_and_any_split(noise, sent, step):
    stream = noise + frames.GREETING + stream_of(sent)
    assert list(feed(FrameReader(greeted=False), stream, step)) == sent


@seeded
@given(messages, st.data())
def test_a_changed_byte_is_always_noticed(sent, data):
    stream = stream_of(sent)
    stream[data.draw(st.integers(0, len(stream) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(BadFrame, match="garbled"):
        list(feed(FrameReader(greeted=True), stream))


@seeded
@given(messages, st.data())
def test_a_truncated_stream_yields_only_whole_frames(sent, data):
    stream, reader = stream_of(sent), FrameReader(greeted=True)
    kept = data.draw(st.integers(0, len(stream) - 1))
    received = list(feed(reader, stream[:kept]))
    assert received == sent[: len(received)] != sent
    assert reader.mid_frame == (kept != len(stream_of(received)))


def test_an_oversized_frame_is_refused_before_anything_is_allocated():
    fields = struct.pack("<4sBIIII", b"\xf5RDV", Kind.REPLY, 0, 0, 2**32 - 1, 0)
    with pytest.raises(BadFrame, match="oversized"):
        list(feed(FrameReader(greeted=True), fields + zlib.crc32(fields).to_bytes(4, "little")))


def test_a_long_message_is_split_and_joined():
    sent = [(b"m" * (frames.MAX_SECTION + 5), b"b" * (2 * frames.MAX_SECTION + 1)), (b"next", b"")]
    assert list(feed(FrameReader(greeted=True), stream_of(sent))) == sent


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
def test_a_reply_off_the_allow_list_ends_the_session(value):
    def tamper():
        results = sys.modules["_remotedev_worker.worker.results"]
        results.Results.encode = lambda *_: value

    with pytest.raises(WorkerLost, match="malformed value"):
        spawned("hostile").run(tamper)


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
