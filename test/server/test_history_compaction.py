"""What a compaction must keep, or admit to have lost. Each made-up history is too large for the memory."""

import re
from contextlib import contextmanager

from histories import history_server, statement
from history_file import BLOCKER, CALL_COUNT, COUNTS, HOLDS, NAME, NAMED, PLAN, SENDERS, STATEMENT
from history_file import HistoryFile, entry, node, one_step, present_beat, record, seal, texts
from profiles import select

TAGS, RELATION = 2, 3
MANY = range(2000)
SECOND = 10**6


@contextmanager
def reader_in_one_megabyte(file):
    with history_server("compaction") as server:
        pass
    (server.data / NAME).write_bytes(file)
    settings = ["pg_tsc_instr.history = off", "pg_tsc_instr.history_memory = 1MB"]
    with history_server("compaction", *settings) as server, server.connect() as session:
        assert session.value("SELECT dealloc FROM pg_tsc_history_info()") > 0
        yield session


def with_id(id, fields):
    return [*fields[:3], id, *fields[4:]]


def test_a_flood_of_tags_does_not_push_out_the_table_of_a_recent_lock():
    start = present_beat() - 3
    nodes = with_id(1, node(STATEMENT, -1, 1)) + texts(b"SELECT") + node(BLOCKER, 2, 2) + texts(b"Blocked by LOCK")
    nodes += node(NAMED, -1, 3, node_class=RELATION) + texts(b"stock")
    for i in MANY:
        nodes += node(NAMED, -1, 10 + i, node_class=TAGS) + texts(b"job\x01%d\x01" % i)
    entries = [entry(3, 0, SECOND), *(entry(2, 0, 10000 + 10 * i, SENDERS, (0, 5 + i)) for i in MANY)]
    hold = record(HOLDS, start, 3, 0, 4, 1, SECOND, start * 10 * SECOND, start * 10 * SECOND, 1, 7, SECOND, 0, 0, 0)
    with reader_in_one_megabyte(one_step(start, nodes, entries, hold)) as reader:
        assert reader.run("SELECT relation, seconds FROM pg_tsc_blockers()") == [("stock", 1)]


def test_a_statement_has_no_calls_once_its_row_from_1_2_0_is_gone():
    nodes = node(STATEMENT, -1, 1, 77) + texts(b"SELECT kept") + with_id(5, node(STATEMENT, -1, 2, 77))
    nodes += texts(b"SELECT kept")
    entries = [entry(2, 0, 1), entry(2, 0, 100, COUNTS), entry(3, 0, SECOND), entry(3, 0, 5, COUNTS)]
    for i in MANY:
        nodes += with_id(10 + i, node(STATEMENT, -1, 10 + i)) + texts(b"TABLE t%d" % i)
        entries.append(entry(4 + i, 0, 1000 + i))
    with reader_in_one_megabyte(one_step(present_beat() - 3, nodes, entries)) as reader:
        assert statement(reader, "SELECT kept").calls is None


def test_a_plans_time_per_call_is_right_or_absent():
    """Every call takes a millisecond. The cheaper plans lose the time of all steps but the first."""
    history, steps = HistoryFile(), 1500
    plans = [history.name("Plan 7", PLAN, history.name(f"SELECT {i}", STATEMENT, id=i + 1), id=7) for i in range(100)]
    for step in range(steps):
        history.step(present_beat() - steps + step)
        for i, plan in enumerate(plans):
            calls = 5000 if step == 0 else 5 + i
            history.cell(plan, 1000 * calls)
            history.cell(plan, calls, CALL_COUNT)
    with reader_in_one_megabyte(seal(history.block())) as reader:
        notes = [row.note for i in range(100) for row in select(reader, f"pg_tsc_history({i + 1})") if row.note]
    per_call = [re.search(r"([\d.]+) ms per call", note) for note in notes if note.startswith("first seen")]
    assert None in per_call and {float(found[1]) for found in per_call if found} == {1}
