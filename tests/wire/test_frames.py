"""Frames and messages, fuzzed with fixed seeds."""

import random
import struct
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remotedev.wire import checksums, frames
from remotedev.wire.frames import BadFrame, FrameReader, Kind, encode
from remotedev.wire.messages import Event, Progress, parse

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
blobs = st.binary(max_size=50) | st.binary(min_size=7, max_size=9).map(lambda part: part * 12_000)
messages = st.lists(st.tuples(st.binary(max_size=50), blobs), min_size=1, max_size=3)


def stream_of(sent):
    return bytearray().join(part for each in sent for part in encode(Kind.REPLY, *each))


def feed(reader, stream, step=1 << 16):
    position = 0
    while position < len(stream):
        space = reader.space()
        piece = stream[position : position + min(step, len(space))]
        space[: len(piece)] = piece
        position += len(piece)
        yield from ((bytes(f.meta), bytes(f.blob)) for f in reader.advance(len(piece)))


@seeded
@given(
    st.binary(max_size=100).filter(lambda noise: b"<remotedev" not in noise),
    messages,
    st.integers(7, 70_000),
)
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


def test_an_event_survives():
    assert parse(Event, Progress(1, 2).as_json()) == Progress(1, 2)


@pytest.mark.parametrize(
    "text",
    [
        "5",
        "[]",
        '["Nothing",{}]',
        '["Exited",{}]',
        '["Exited",{"code":"1"}]',
        '["EndThread",{}]',
    ],
)
def test_anything_but_a_well_formed_event_is_refused(text):
    with pytest.raises(BadFrame):
        parse(Event, text.encode())


@seeded
@given(st.binary(min_size=1, max_size=99), st.integers(16_000, 70_000), st.integers(0, 17))
def test_a_core_gives_the_checksum_that_zlib_does(seed, size, offset):
    data = memoryview(bytearray(random.Random(seed).randbytes(size)))[offset:]
    assert checksums.crc32(data) == zlib.crc32(data)
