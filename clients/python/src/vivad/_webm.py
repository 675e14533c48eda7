"""Finds where a WebM file can be cut, so that its header and the clusters from there on make a file again."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

SIGNATURE = b"\x1a\x45\xdf\xa3"

_EBML, _SEGMENT, _INFO, _TRACKS, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1549A966, 0x1654AE6B, 0x1F43B675
_TIMESTAMP_SCALE, _TRACK_ENTRY, _TRACK_NUMBER, _TRACK_TYPE, _CODEC_ID = 0x2AD7B1, 0xAE, 0xD7, 0x83, 0x86
_TIMESTAMP, _SIMPLE_BLOCK, _BLOCK_GROUP, _BLOCK = 0xE7, 0xA3, 0xA0, 0xA1
# SeekHead, Cues, Tags, Void, CRC-32, Position and PrevSize.
_IGNORED = {0x114D9B74, 0x1C53BB6B, 0x1254C367, 0xEC, 0xBF, 0xA7, 0xAB}
_AUDIO_TRACK = 2
_LACING = 0x06
# A cluster's id, its size and the start of its timestamp; or else the next file.
_LANDMARK = re.compile(rb"\x1f\x43\xb6\x75.{1,8}(\xbf\x84....)?\xe7[\x81-\x88]|\x1a\x45\xdf\xa3.{1,8}\x42", re.DOTALL)
# The server hears a jump of the timestamps within these bounds as silence, and ignores any other.
_MIN_GAP_S, _MAX_GAP_S = 0.2, 600
# The length of a frame for each configuration of RFC 6716, section 3.1.
_OPUS_FRAME_MS = [10, 20, 40, 60] * 3 + [10, 20] * 2 + [2.5, 5, 10, 20] * 4


@dataclass(frozen=True)
class Cut:
    header_end: int
    cluster: int  # where the last cluster begins that starts at or before the time
    cluster_s: float  # the audio before that cluster
    reached: int | None  # how many bytes hold the audio up to the time, if the file is that long


@dataclass(frozen=True)
class _Element:
    id: int
    start: int
    body: int
    end: int


@dataclass(frozen=True)
class _Header:
    end: int
    tick_s: float
    track: int
    is_opus: bool


@dataclass(frozen=True)
class _Packet:
    cluster: int
    end: int
    timestamp_s: float
    duration_s: float | None


def _element(data: bytes, at: int) -> _Element | None:
    """None if the bytes end within its id or size."""
    if at >= len(data):
        return None
    size_at = at + 9 - data[at].bit_length()
    if size_at >= len(data):
        return None
    body = size_at + 9 - data[size_at].bit_length()
    size = int.from_bytes(data[size_at:body]) & ((1 << 7 * (body - size_at)) - 1)
    return _Element(int.from_bytes(data[at:size_at]), at, body, body + size) if body <= len(data) else None


def _children(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while element := _element(data, at):
        yield element.id, data[element.body : element.end]
        at = element.end


def _header(data: bytes) -> _Header | None:
    at = 0
    parts: dict[int, bytes] = {}
    while (element := _element(data, at)) and element.id != _CLUSTER:
        if element.id in (_INFO, _TRACKS):
            parts[element.id] = data[element.body : element.end]
        at = element.body if element.id == _SEGMENT else element.end
    if element is None:
        return None
    scale = dict(_children(parts.get(_INFO, b""))).get(_TIMESTAMP_SCALE)
    tick_s = int.from_bytes(scale[:8]) * 1e-9 if scale else 1e-3
    for id, entry in _children(parts.get(_TRACKS, b"")):
        track = dict(_children(entry))
        if id == _TRACK_ENTRY and int.from_bytes(track.get(_TRACK_TYPE, b"")) == _AUDIO_TRACK:
            return _Header(at, tick_s, int.from_bytes(track.get(_TRACK_NUMBER, b"")), track.get(_CODEC_ID) == b"A_OPUS")
    return None


def _opus_s(packet: bytes) -> float | None:
    if not packet or (packet[0] & 3 == 3 and len(packet) < 2):
        return None
    frames = packet[1] & 0x3F if packet[0] & 3 == 3 else min((packet[0] & 3) + 1, 2)
    return frames * _OPUS_FRAME_MS[packet[0] >> 3] / 1000


def _packets(data: bytes, header: _Header) -> Iterator[_Packet]:
    """Steps from element to element, so it needs no cluster's size and is not misled by an id within audio."""
    at = cluster = header.end
    cluster_ticks = 0
    while (element := _element(data, at)) and element.id != _EBML:
        body = data[element.body : element.end] if element.id != _CLUSTER and element.end <= len(data) else None
        at = element.end
        if element.id == _CLUSTER:
            cluster = element.start
            at = element.body
        elif body is not None and element.id == _TIMESTAMP and len(body) <= 8:
            cluster_ticks = int.from_bytes(body)
        elif body is not None and element.id in (_SIMPLE_BLOCK, _BLOCK_GROUP):
            block = body if element.id == _SIMPLE_BLOCK else dict(_children(body)).get(_BLOCK, b"")
            if len(block) >= 4 and block[0] == 0x80 | header.track:
                ticks = cluster_ticks + int.from_bytes(block[1:3], signed=True)
                duration_s = _opus_s(block[4:6]) if header.is_opus and not block[3] & _LACING else None
                yield _Packet(cluster, element.end, ticks * header.tick_s, duration_s)
        elif body is None or element.id not in _IGNORED:
            if body is None and element.id in (_SIMPLE_BLOCK, _BLOCK_GROUP):
                return  # Its end has not come yet.
            # After damage, the next cluster is the first place that can be trusted.
            landmark = _LANDMARK.search(data, element.start + 1)
            at = landmark.start() if landmark else len(data)


def cut(data: bytes, time_s: float) -> Cut | None:
    """None if the bytes are not the start of a WebM file with audio.

    Time is counted as the server counts it: by the lengths of the packets, from which a recorder's timestamps drift.
    """
    header = _header(data) if data.startswith(SIGNATURE) else None
    if header is None:
        return None
    cluster = header.end
    cluster_s = heard_s = 0.0
    last = None
    for packet in _packets(data, header):
        if last is not None:
            jump_s = packet.timestamp_s - last.timestamp_s - (last.duration_s or 0)
            if (0 if last.duration_s is None else _MIN_GAP_S) <= jump_s <= _MAX_GAP_S:
                heard_s += jump_s
            if packet.cluster != last.cluster and heard_s <= time_s:
                cluster = packet.cluster
                cluster_s = heard_s
        heard_s += packet.duration_s or 0
        if heard_s >= time_s:
            return Cut(header.end, cluster, cluster_s, packet.end)
        last = packet
    return Cut(header.end, cluster, cluster_s, None)
