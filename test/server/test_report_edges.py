"""The report's findings on made-up histories, in which a near miss or a part of the facts could mislead it."""

import re
from contextlib import contextmanager

import pytest

from histories import causes, history_server, report
from history_file import BLOCKER, COUNTS, HOLDS, LATENCIES, NAME, NEVER, NODES, PLAN, POSTGRES_EPOCH, SLOW_CALLS
from history_file import STATEMENT, STEP, TOTALS, WAITS, entry, join_records, node, present_beat, record, texts

STARTED, ENDED, US, TEMP_BLOCKS, ERRORS = 0, 1, 2, 8, 9
FINISHED = 2
HOUR = 360
FIRST = (present_beat() // HOUR - 6) * HOUR
TOP, PLAN_A, PLAN_B, HOLDER = 2, 3, 4, 5
ROW_LOCK, WAL_READ = 2, 3
SECOND = 10**6


def moment(bucket):
    return f"to_timestamp({POSTGRES_EPOCH + 10 * (FIRST + bucket)})"


@contextmanager
def reader_of_steps(steps, hourly_until=0, events=(), uncounted=(NEVER, NEVER), folded_until=0):
    """Makes up a history of a statement with two plans. Each step is a minute, given by its entries."""
    nodes = node(STATEMENT, -1, 100, 1, uncounted, hourly_until=hourly_until) + texts(b"SELECT")
    for id in (1, 2):
        plan = node(PLAN, TOP, 100 + id, hourly_until=hourly_until, folded_until=folded_until if id == 1 else 0)
        nodes += [*plan[:3], id, *plan[4:], *texts(b"Plan %d" % id)]
    nodes += node(BLOCKER, TOP, 103) + texts(b"Blocked by UPDATE")
    records = [record(TOTALS, 0, 9, 0), record(WAITS, b"Lock:transactionid", b"IO:WALRead"), record(NODES, *nodes)]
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
    assert re.match(r" *A call was slow: 100% of the time.*It took +10", found), found


def bin_of(us):
    shift = max(us.bit_length() - 3, 0)
    return 4 * shift + (us >> shift)


def calls_of(plan, *groups, wait=0):
    """Returns a step's entries for the groups of calls of a plan. Each group is their number and the time of each."""
    count, us = sum(count for count, _ in groups), sum(count * us for count, us in groups)
    return [
        *(entry(TOP, kind, value, COUNTS) for kind, value in {STARTED: count, ENDED: count, US: us}.items()),
        *(entry(TOP, bin_of(us), count, LATENCIES) for count, us in groups),
        entry(plan, STARTED, count, COUNTS),
        entry(plan, wait, us),
    ]


SECOND_MINUTE = f"{moment(6)}, {moment(12)}"


@pytest.mark.parametrize(
    "later, why",
    [
        (calls_of(PLAN_B, (1000, 20000)), "new plan"),
        (calls_of(PLAN_B, (30000, 1000)), "calls x30"),
        (calls_of(PLAN_B, (1000, 20000), wait=ROW_LOCK), "waits: Lock:transactionid"),
    ],
    ids=["slower", "called more", "locked"],
)
def test_a_new_plan_is_blamed_only_if_it_is_slower(later, why):
    with reader_of_steps([calls_of(PLAN_A, (1000, 2000)), later]) as reader:
        assert reader.value(f"SELECT why FROM pg_tsc_changes({SECOND_MINUTE})").startswith(why)


@pytest.mark.parametrize(
    "earlier, later, is_change",
    [
        ([(1000, 2000)], [(999, 8000), (1, 30 * SECOND)], True),
        ([(999, 2000), (1, 6 * SECOND)], [(1000, 26000)], True),
        ([(1000, 2000)], [(999, 3000), (1, 30 * SECOND)], False),
        ([(6, 1000), (4, SECOND)], [(4, 1000), (6, SECOND)], False),
    ],
    ids=["a stall afterwards", "a stall before", "one large call on a busier machine", "another mix by chance"],
)
@pytest.mark.parametrize(
    "counts, why", [([entry(TOP, TEMP_BLOCKS, 50000, COUNTS)], "spills"), ([], "time")], ids=["spills", "only slower"]
)
def test_one_slow_call_neither_hides_a_change_nor_makes_one(earlier, later, is_change, counts, why):
    with reader_of_steps([calls_of(PLAN_A, *earlier), calls_of(PLAN_A, *later) + counts]) as reader:
        rows = reader.run(f"SELECT split_part(why, ' ', 1) FROM pg_tsc_changes({SECOND_MINUTE})")
    assert rows == ([(why,)] if is_change else [])


def test_a_statement_that_lost_counts_is_judged_by_its_samples_and_not_by_the_latencies_that_are_left():
    steps = [calls_of(PLAN_A, (1000, 2000)), calls_of(PLAN_A, (1000, 20000))]
    with reader_of_steps(steps, uncounted=(FIRST + 8, FIRST + 12)) as reader:
        assert reader.run(f"SELECT calls, why FROM pg_tsc_changes({SECOND_MINUTE})") == [(None, "time x10")]


def test_a_change_adds_no_more_than_the_window_has():
    """Three calls of 50 s ended in this minute. Most of their time was before it."""
    later = [*calls_of(PLAN_A, (3, 50 * SECOND))[:-1], entry(PLAN_A, 0, 60 * SECOND)]
    with reader_of_steps([calls_of(PLAN_A, (1000, 2000)), later]) as reader:
        assert reader.value(f"SELECT added_seconds FROM pg_tsc_changes({SECOND_MINUTE})") == 60


def test_the_figures_of_a_slower_plan_leave_out_lock_waits():
    old = [*calls_of(PLAN_A, (5000, 1000)), entry(PLAN_A, ROW_LOCK, 100 * SECOND)]
    with reader_of_steps([old, calls_of(PLAN_B, (2000, 10000))]) as reader:
        (found,) = [text for text in causes(reader) if "A plan got slower" in text]
    assert re.search(r"from 1\.00\S+ \(without lock waits\) to +10\.0", found), found


def test_a_plan_whose_statement_lost_counts_has_not_stopped():
    steps = [calls_of(PLAN_A, (500, 1000)), calls_of(PLAN_B, (500, 1000))]
    with reader_of_steps(steps, uncounted=(FIRST + 8, FIRST + 12)) as reader:
        assert 'id="plans"' not in report(reader)


def test_a_step_that_lost_counts_has_none_in_its_first_period():
    steps = [calls_of(PLAN_A, (500, 1000)), calls_of(PLAN_A, (400, 1000))]
    with reader_of_steps(steps, uncounted=(FIRST + 8, FIRST + 12)) as reader:
        rows = reader.run(f"SELECT calls FROM pg_tsc_calls({moment(0)}, {moment(12)}, '10 s') WHERE query = 'SELECT'")
    assert rows == [(500,), (None,)]


@pytest.mark.parametrize("us, why", [(2000, "calls x30"), (8000, "new plan")])
def test_a_plan_that_lost_time_to_folding_has_no_time_per_call(us, why):
    old = [*calls_of(PLAN_A, (200, 2000))[:-1], entry(PLAN_A, 0, 40000), entry(TOP, 0, 360000)]
    with reader_of_steps([old, calls_of(PLAN_B, (6000, us))], folded_until=FIRST + 6) as reader:
        notes = reader.run("SELECT note FROM pg_tsc_history(1) WHERE note ^@ 'first seen'")
        assert sorted("per call" in note for (note,) in notes) == [False, True]
        assert not any("A plan got slower" in text for text in causes(reader))
        assert reader.value(f"SELECT why FROM pg_tsc_changes({SECOND_MINUTE})").startswith(why)


def test_calls_that_waited_for_a_lock_are_not_blamed_on_their_parameters():
    step = calls_of(PLAN_A, (200000, 1000), (200, 470000), (1, SECOND))[:-1]
    step += [entry(PLAN_A, 0, 201 * SECOND), entry(PLAN_A, ROW_LOCK, 94 * SECOND)]
    call = record(SLOW_CALLS, FIRST, TOP, 0, 1, FIRST * 10**7, SECOND, FINISHED, 0, -1, 0, 0)
    with reader_of_steps([step, []], events=[call]) as reader:
        assert [text.split("%")[0].strip() for text in causes(reader)] == [
            "Waiting for locks: 32",
            "A call was slow: 0",
        ]


def test_many_slow_calls_are_not_called_one():
    call = record(SLOW_CALLS, FIRST, TOP, 0, 1, FIRST * 10**7, SECOND, FINISHED, 0, -1, 0, 0)
    with reader_of_steps([calls_of(PLAN_A, (200000, 1000), (200, SECOND)), []], events=[call]) as reader:
        (found,) = causes(reader)
    assert re.match(r" *200 calls were slow: (49|50)% of the time.*The slowest took +1\.0", found), found


def test_a_small_holder_does_not_hide_the_other_lock_waits():
    step = [entry(TOP, ROW_LOCK, 90 * SECOND), entry(HOLDER, ROW_LOCK, 10 * SECOND)]
    hold = record(HOLDS, FIRST, HOLDER, 0, 0, 1, 10 * SECOND, FIRST * 10**7, FIRST * 10**7, 1, 7, SECOND, 0, 0, 0)
    with reader_of_steps([step], events=[hold]) as reader:
        headings = [text.split("%")[0].strip() for text in causes(reader)]
    assert headings == ["Waiting for locks: 100", "Waiting for a lock: 10"]


def test_reading_wal_is_not_called_writing():
    with reader_of_steps([[entry(TOP, WAL_READ, 50 * SECOND)]]) as reader:
        (found,) = causes(reader)
    assert "Waiting to read WAL: 100%" in found


def test_work_without_counts_is_not_said_to_be_the_same_work():
    with reader_of_steps([[entry(TOP, 0, 5 * SECOND)], [entry(TOP, 0, 50 * SECOND)]]) as reader:
        (found,) = causes(reader, SECOND_MINUTE)
    assert "Some work takes more time: 90%" in found and "same work" not in found
