"""The history's file, as docs/history-file.md describes it. For the tests and the benchmark.

HistoryFile makes up a history in format 1, which every release reads. The functions before it take a file of format 2
apart, and put one together.
"""

import struct
import time
from dataclasses import dataclass, field
from pathlib import Path

NAME = "pg_stat/pgsql_tmp.pg_tsc_instr.history"
NO_NAME = CALL_COUNT = 2**32 - 1
NEVER = -(2**31)
STATEMENT, NODE, LINE, OTHER, PLAN, BLOCKER, NAMED = 0, 2, 6, 7, 8, 9, 11
POSTGRES_EPOCH = 946684800

HEADER = b"TSCHIST\0\2\0\0\0"
TOTALS, WAITS, NODES, STEP, LOSSES, CHANGED_NODES, CHANGED_ENTRIES, SLOW_CALLS, HOLDS = range(1, 10)
TIMES, COUNTS, LATENCIES, SENDERS = range(4)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _advance(crc: int, data: bytes) -> int:
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc


def _checksum(data: bytes) -> int:
    return _advance(0xFFFFFFFF, data) ^ 0xFFFFFFFF


class SharedTail:
    """Frames many records that end in the same long bytes. A CRC is linear, so we work out their effect once."""

    def __init__(self, tail: bytes) -> None:
        self.tail = tail
        self.constant = _advance(0, tail)
        self.columns = [_advance(1 << bit, bytes(len(tail))) for bit in range(32)]

    def frame(self, head: bytes) -> bytes:
        head = struct.pack("<I", len(head) + len(self.tail)) + head
        before, crc = _advance(0xFFFFFFFF, head), self.constant ^ 0xFFFFFFFF
        for bit, column in enumerate(self.columns):
            crc ^= column if before >> bit & 1 else 0
        return head + self.tail + struct.pack("<I", crc)


def split_records(data: bytes) -> list[bytes]:
    """Returns each record's kind and items."""
    records, at = [], len(HEADER)
    while at < len(data):
        (length,) = struct.unpack_from("<I", data, at)
        records.append(data[at + 4 : at + 4 + length])
        at += length + 8
    return records


def join_records(records: list[bytes]) -> bytes:
    """Returns a file with these records, under right checksums."""
    framed = (struct.pack("<I", len(record)) + record for record in records)
    return HEADER + b"".join(record + struct.pack("<I", _checksum(record)) for record in framed)


def _number(bits: int) -> bytes:
    out = bytearray()
    while bits >= 0x80:
        out.append(bits & 0x7F | 0x80)
        bits >>= 7
    return bytes([*out, bits])


def record(kind: int, *parts: int | bytes) -> bytes:
    """Encodes integers and strings."""
    encoded = (p + b"\0" if isinstance(p, bytes) else _number(2 * p if p >= 0 else -2 * p - 1) for p in parts)
    return bytes([kind]) + b"".join(encoded)


def node(
    kind: int,
    parent: int,
    key: int,
    query_id: int = 0,
    uncounted: tuple[int, int] = (NEVER, NEVER),
    has_folded: int = 0,
    node_class: int = 0,
    hourly_until: int = 0,
    folded_until: int = 0,
) -> list[int]:
    """Returns the integers of a stack node in format 2."""
    marks = [*uncounted, hourly_until, folded_until, has_folded]
    return [kind, parent, key, 0, query_id, 0, 10, 0, node_class, NEVER, *marks]


def texts(label: bytes = b"") -> list[bytes]:
    return [label, b"", b"", b""]


def entry(node: int, measure: int, value: int, section: int = TIMES, sender: tuple[int, int] = (0, 0)) -> list[int]:
    return [node, section, measure, value, *sender]


def one_step(start: int, nodes: list[int | bytes], entries: list[list[int]], *events: bytes) -> bytes:
    """Returns a file with one step of ten seconds, which was sampled every 10 ms."""
    numbers = [number for each in entries for number in each]
    step = record(STEP, 0, start, 1, 10000, 10**7, 0, 0, 0, 0, len(entries), *numbers)
    return join_records([record(TOTALS, 0, 9, 0), record(NODES, *nodes), step, *events])


def pack(entries: dict[tuple[int, ...], int]) -> bytes:
    """Packs a section. Each key is a node, among senders an application and tags, and a measure."""
    out = bytearray()
    last_node = last_measure = 0
    last_sender: list[int] = []
    for (node, *sender, measure), value in sorted(entries.items()):
        if (node, sender) == (last_node, last_sender):
            out += _number(4 * value) if measure == last_measure + 1 else _number(4 * value + 1) + _number(measure)
        elif (node, sender, measure) == (last_node + 1, last_sender, 0):
            out += _number(4 * value + 2)
        else:
            numbers = [4 * value + 3, node - last_node, measure, *sender[:1], *(tags + 1 for tags in sender[1:])]
            out += b"".join(map(_number, numbers))
        last_node, last_sender, last_measure = node, sender, measure
    return bytes(out)


def seal(block: bytes, version: int = 1) -> bytes:
    """Puts the header of format 1 before a block."""
    return struct.pack("8sII", b"TSCHIST", version, _checksum(block)) + block


def present_beat() -> int:
    return int(time.time() - POSTGRES_EPOCH) // 10


@dataclass
class HistoryFile:
    """A history that is made up, step by step."""

    waits: list[str] = field(default_factory=lambda: ["running", "Other", "IO:DataFileRead"])
    names: list[bytes] = field(default_factory=list)
    steps: list[bytes] = field(default_factory=list)
    cells: bytearray = field(default_factory=bytearray)
    text: bytearray = field(default_factory=bytearray)
    forgotten_until: int = NEVER

    def __post_init__(self) -> None:
        self.name("other", OTHER, role=0)
        self.name("<insufficient privilege>", OTHER, role=0)

    def name(self, label: str, kind: int, parent: int = NO_NAME, id: int = 0, role: int = 10, database: int = 0) -> int:
        number = len(self.names)
        self.names.append(
            struct.pack("QqIIIIIiiHH", number + 1, id, parent, len(self.text), database, role, 0, NEVER, NEVER, kind, 0)
        )
        self.text += label.encode() + b"\0\0"
        return number

    def step(self, start: int, beats: int = 1, lost_counts: int = 0) -> None:
        self.steps.append(
            struct.pack("iHHIIq", start, beats, lost_counts, len(self.cells) // 16, 10000, beats * 10**7)
        )

    def cell(self, name: int, value: int, wait: int = 0) -> None:
        self.cells += struct.pack("IIq", name, wait, value)

    def block(self) -> bytes:
        counts = (len(self.cells) // 16, len(self.steps), len(self.names), len(self.waits), len(self.text))
        waits = (struct.pack("128s", wait.encode()) for wait in self.waits)
        census = struct.pack("qqq5Ii", 0, 0, 0, *counts, self.forgotten_until)
        return b"".join([census, self.cells, *self.steps, *self.names, *waits, self.text])

    def write(self, data: Path) -> None:
        (data / NAME).write_bytes(seal(self.block()))
        (data / NAME).chmod(0o644)
