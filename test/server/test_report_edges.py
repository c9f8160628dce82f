"""The report of a window that has only part of the facts: counts that were added up by the hour, or a call's end."""

import re
from contextlib import contextmanager

import pytest

from histories import causes, history_server, report
from history_file import COUNTS, NAME, NODES, PLAN, POSTGRES_EPOCH, SLOW_CALLS, STATEMENT, STEP, TOTALS
from history_file import entry, join_records, node, present_beat, record, texts

STARTED, ENDED, US, ERRORS = 0, 1, 2, 9
FINISHED = 2
HOUR = 360
FIRST = (present_beat() // HOUR - 6) * HOUR
TOP, PLAN_A, PLAN_B = 2, 3, 4


def moment(bucket):
    return f"to_timestamp({POSTGRES_EPOCH + 10 * (FIRST + bucket)})"


@contextmanager
def reader_of_steps(steps, hourly_until=0, events=()):
    """Makes up a history of a statement with two plans. Each step is a minute, given by its entries."""
    nodes = node(STATEMENT, -1, 100, 1, hourly_until=hourly_until) + texts(b"SELECT")
    for id in (1, 2):
        plan = node(PLAN, TOP, 100 + id, hourly_until=hourly_until)
        nodes += [*plan[:3], id, *plan[4:], *texts(b"Plan %d" % id)]
    records = [record(TOTALS, 0, 9, 0), record(NODES, *nodes)]
    for i, entries in enumerate(steps):
        numbers = [number for each in entries for number in each]
        records.append(record(STEP, i, FIRST + 6 * i, 6, 10000, 6 * 10**7, 0, 0, 0, 0, len(entries), *numbers))
    with history_server("report_edges") as server:
        pass
    (server.data / NAME).write_bytes(join_records([*records, *events]))
    with history_server("report_edges", "pg_tsc_instr.history = off") as server, server.connect() as session:
        session.run("SET timezone = 'UTC'")
        yield session


@pytest.mark.parametrize("minutes, changes", [((0, 5), 0), ((0, 65), 1)], ids=["side by side", "an hour apart"])
def test_the_calls_of_an_hour_in_one_step_are_no_burst(minutes, changes):
    steps = [[entry(TOP, 0, 10000)] for _ in range(120)]
    for plan, minute in zip((PLAN_A, PLAN_B), minutes):
        steps[minute].append(entry(plan, STARTED, 500, COUNTS))
    with reader_of_steps(steps, hourly_until=FIRST + 2 * HOUR) as reader:
        assert len(re.findall(r'colspan="5"><b><code>SELECT<', report(reader))) == changes


def test_the_errors_of_an_hour_in_one_step_are_dated_to_the_hour():
    steps = [[entry(TOP, 0, 10000)] for _ in range(120)]
    for minute, errors in ((3, 1), (63, 400)):
        counts = {STARTED: 1000, ENDED: 1000, US: 600000, ERRORS: errors}
        steps[minute] += [entry(TOP, kind, count, COUNTS) for kind, count in counts.items()]
    with reader_of_steps(steps, hourly_until=FIRST + 2 * HOUR) as reader:
        (found,) = causes(reader, f"{moment(HOUR)}, {moment(2 * HOUR)}")
    assert "fails more often" in found and re.findall(r"\d+:(\d+:\d+)", found) == ["00:00"] * 4, found


def test_a_slow_call_that_began_before_the_window_has_only_its_share_of_the_window():
    """It took ten minutes, of which the window has the last."""
    counts = {STARTED: 200, ENDED: 201, US: 600 * 10**6 + 200000}
    last = [entry(TOP, 0, 60 * 10**6), *(entry(TOP, kind, count, COUNTS) for kind, count in counts.items())]
    call = record(SLOW_CALLS, FIRST, TOP, 0, 1, (FIRST - 54) * 10**7, 600 * 10**6, FINISHED, 0, -1, 0, 0)
    with reader_of_steps([last, []], events=[call]) as reader:
        (found,) = causes(reader)
    assert re.match(r" *One call was slow: 100% of the time.*It took +10", found), found
