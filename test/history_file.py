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
STATEMENT, NODE, LINE, OTHER, PLAN, NAMED = 0, 2, 6, 7, 8, 11
POSTGRES_EPOCH = 946684800

HEADER = b"TSCHIST\0\2\0\0\0"
TOTALS, WAITS, NODES, STEP, LOSSES, CHANGED_NODES, CHANGED_ENTRIES, SLOW_CALLS, HOLDS = range(1, 10)
TIMES, COUNTS, LATENCIES, SENDERS = range(4)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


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


def record(kind: int, *parts: int | bytes) -> bytes:
    """Encodes integers and strings."""
    out = bytearray([kind])
    for part in parts:
        if isinstance(part, bytes):
            out += part + b"\0"
            continue
        bits = 2 * part if part >= 0 else -2 * part - 1
        while bits >= 0x80:
            out.append(bits & 0x7F | 0x80)
            bits >>= 7
        out.append(bits)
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

    def name(self, label: str, kind: int, parent: int = NO_NAME, id: int = 0, role: int = 10) -> int:
        number = len(self.names)
        self.names.append(
            struct.pack("QqIIIIIiiHH", number + 1, id, parent, len(self.text), 0, role, 0, NEVER, NEVER, kind, 0)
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
