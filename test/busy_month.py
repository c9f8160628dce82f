"""Makes up a history in which many statements are busy in every step of a month. For the tests and the benchmark."""

from itertools import accumulate
from pathlib import Path

from history_file import HOLDS, NAME, NAMED, NEVER, NODE, NODES, OTHER, PLAN, SLOW_CALLS, STATEMENT, STEP, TOTALS, WAITS
from history_file import SharedTail, join_records, pack, present_beat, record

BLOCKER = 9
FINISHED = 2

# The steps of each length, oldest first: how many buckets each has, and how far back from the last hour they reach.
TIERS = [(360, 30 * 8640), (60, 7 * 8640), (6, 8640), (1, 720)]

# What a statement has in each ten seconds. Its time falls with its rank, from four seconds to a twentieth of a second.
CALLS = 300
ROWS = 7
LATENCY_BINS = range(36, 52)
ENDPOINTS = 40

# Of one statement, as offsets from its own node.
PLAN_NODE, START_UP, LIMIT, SCAN, PLANNING, BLOCKED = range(1, 7)
NODES_EACH = 7
SESSION, APPLICATION, RELATION, FIRST_TAGS = range(2, 6)
FIRST_STATEMENT = FIRST_TAGS + ENDPOINTS


def microseconds(rank: int) -> int:
    """A multiple of 60, so that it can be split evenly."""
    return 60 * (60000 // (rank + 1) + 800)


def _node(number: int, kind: int, parent: int, label: str, name_class: int = 0, table: str = "") -> list[int | bytes]:
    identity = number if kind in (STATEMENT, PLAN) else 0
    role = 10 if kind in (STATEMENT, BLOCKER) or (kind == NAMED and number != RELATION) else 0
    fields = [kind, parent, number, identity, identity, 0, role, number % NODES_EACH, name_class]
    fields += [NEVER, NEVER, NEVER, 0, 0, 0]
    return [*fields, label.encode(), b"", table.encode(), b""]


def _nodes(statements: int) -> bytes:
    parts = _node(SESSION, NAMED, -1, "client backend") + _node(APPLICATION, NAMED, SESSION, "shop", 1)
    parts += _node(RELATION, NAMED, -1, "table_0", 3)
    for i in range(ENDPOINTS):
        parts += _node(FIRST_TAGS + i, NAMED, -1, f"controller\1shop\1action\1endpoint_{i}\1", 2)
    for rank in range(statements):
        top = FIRST_STATEMENT + NODES_EACH * rank
        parts += _node(top, STATEMENT, -1, f"SELECT {'some_column, ' * 12}FROM table_{rank} WHERE id = $1")
        parts += _node(top + PLAN_NODE, PLAN, top, "Plan 1") + _node(top + START_UP, OTHER, top + PLAN_NODE, "Start-up")
        parts += _node(top + LIMIT, NODE, top + PLAN_NODE, "Limit")
        parts += _node(top + SCAN, NODE, top + LIMIT, f"Seq Scan on table_{rank}", table=f"table_{rank}")
        parts += _node(top + PLANNING, OTHER, top, "Planning")
        parts += _node(top + BLOCKED, BLOCKER, top + SCAN, f"Blocked by UPDATE table_{rank} SET id = $1")
    return record(NODES, *parts)


def _sections(statements: int, buckets: int) -> list[bytes]:
    """Each statement has six times, eight counts, sixteen bins of latencies, and three senders and waits."""
    times: dict[tuple[int, ...], int] = {}
    counts: dict[tuple[int, ...], int] = {}
    latencies: dict[tuple[int, ...], int] = {}
    senders: dict[tuple[int, ...], int] = {}
    for rank in range(statements):
        top, us, calls = FIRST_STATEMENT + NODES_EACH * rank, buckets * microseconds(rank), buckets * CALLS
        for offset, wait in ((0, 0), (START_UP, 0), (LIMIT, 0), (SCAN, 0), (BLOCKED, 2), (PLANNING, 0)):
            times[top + offset, wait] = us // 6
        for kind, value in enumerate([calls, calls, us, 20000, ROWS * calls, 40 * calls, calls]):
            counts[top, kind] = value
        counts[top + PLAN_NODE, 0] = calls
        for place, latency in enumerate(LATENCY_BINS):
            latencies[top, latency] = buckets * (60 if place < 4 else 5)
        for tags, wait, sixths in ((rank, 0, 3), (rank, 2, 1), (rank + 1, 0, 2)):
            senders[top, APPLICATION, FIRST_TAGS + tags % ENDPOINTS, wait] = sixths * us // 6
    return [pack(section) for section in (times, counts, latencies, senders)]


def _events(start: int, number: int, statements: int) -> list[bytes]:
    """The costliest statements are always slow and always in someone's way. The others are so in turn."""
    calls: list[int] = []
    holds: list[int] = []
    for rank in {*range(statements // 40), number % statements}:
        top, time = FIRST_STATEMENT + NODES_EACH * rank, start * 10**7
        calls += [
            start,
            top,
            APPLICATION,
            7,
            time,
            10**7 // (rank + 1) + 50000 + number,
            FINISHED,
            0,
            top + SCAN,
            0,
            90,
        ]
        holds += [start, top + BLOCKED, APPLICATION, RELATION, rank + 1, 1000, time, time, 1, 7, 1000, time, 7, 1]
    return [record(SLOW_CALLS, *calls), record(HOLDS, *holds)]


def write_busy_month(data: Path, statements: int) -> int:
    """Writes the file into a data directory. Returns the bucket at which the month ends: the last whole hour."""
    end = present_beat() // 360 * 360
    number = 0
    with open(data / NAME, "wb") as file:
        file.write(join_records([record(TOTALS, 0, 1, 0), record(WAITS, b"IO:DataFileRead"), _nodes(statements)]))
        for (buckets, age), (_, next_age) in zip(TIERS, [*TIERS[1:], (0, 0)]):
            sections = _sections(statements, buckets)
            tail = SharedTail(record(0, *accumulate(map(len, sections)))[1:] + b"".join(sections) + b"\0")
            for start in range(end - age, end - next_age, buckets):
                file.write(tail.frame(record(STEP, number, start, buckets, 10000, buckets * 10**7)))
                file.write(join_records(_events(start, number, statements))[12:])
                number += 1
    (data / NAME).chmod(0o644)
    return end
