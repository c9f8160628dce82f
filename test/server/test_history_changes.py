"""pg_tsc_changes: what is more than chance, what it is called, and what an upgrade from 1.2.0 looks like."""

import random
import re
import time
from contextlib import suppress

import psycopg2
import pytest

from histories import Clock, causes, history_server, reader_of
from history_file import CALL_COUNT, NODE, OTHER, PLAN, POSTGRES_EPOCH, STATEMENT, HistoryFile, present_beat
from profiles import select

QUIET = "pg_tsc_instr.history = off"
LOG_MESSAGES = "SELECT pg_logical_emit_message(false, 'test', repeat('x', {}))"
FOLLOWED = "-c pg_tsc_instr.history=on"

# Keeps the CPU busy for the given milliseconds, however fast the machine is.
SPIN = """SELECT g FROM (SELECT generate_series(1, 2000000000) g) s
    WHERE clock_timestamp() > statement_timestamp() + interval '{} ms' LIMIT 1"""


def moment(bucket):
    return f"timestamptz '2000-01-01 UTC' + '{10 * bucket}s'"


def server_with(made, *settings, **options):
    with history_server("changes") as server:
        pass
    made.write(server.data)
    return history_server("changes", QUIET, *settings, **options)


def arrivals(rng, mean):
    """Returns a count of events that come at random."""
    count, clock = 0, rng.expovariate(mean)
    while clock < 1:
        count, clock = count + 1, clock + rng.expovariate(mean)
    return count


def test_a_steady_random_load_gives_no_rows_but_one_more_busy_statement_does():
    """Statements come at random, from once a minute to 30 times a second, take random times, and are sampled."""
    rng, made, first = random.Random(1), HistoryFile(), present_beat() - 300
    rates = {made.name(f"SELECT {i}", STATEMENT, id=i + 1): 0.17 * 1.3**i for i in range(30)}
    busier = list(rates)[20]
    for step in range(270):
        made.step(first + step)
        for node, rate in rates.items():
            calls = arrivals(rng, rate * (3 if node == busier and step >= 240 else 1))
            seconds = sum(rng.expovariate(rate) for _ in range(calls))
            made.cell(node, calls, CALL_COUNT)
            made.cell(node, 10000 * arrivals(rng, 100 * seconds) if calls else 0)
    with server_with(made) as server, server.connect() as reader:

        def changes(start, length, earlier=""):
            return select(reader, f"pg_tsc_changes({moment(first + start)}, {moment(first + start + length)}{earlier})")

        assert [changes(start, length) for length in (6, 30) for start in range(30, 211, length)] == [[]] * 38
        for earlier in ("", f", {moment(first)}, {moment(first + 120)}", f", {moment(first + 228)}"):
            (change,) = changes(240, 30, earlier)
            assert change.query == "SELECT 20" and change.why[:8] in ("calls x2", "calls x3")
            assert change.added_seconds == pytest.approx(60, rel=0.2) and change.calls_before == pytest.approx(
                970, rel=0.2
            )
        reader.notices.clear()
        assert changes(0, 30) == [] and "nothing in the earlier window" in reader.notices[0]


@pytest.mark.parametrize("calls", [1000, 100], ids=["more calls", "slower calls"])
def test_the_report_says_when_a_statement_got_worse(calls):
    """It runs all the time. Steps 40 to 51 are worse but for a lull in 45, and step 33 is a little slower by chance."""
    made, first = HistoryFile(waits=["running", "Other", "Timeout:PgSleep"]), present_beat() - 100
    node = made.name("SELECT steady", STATEMENT, id=1)
    for step in range(60):
        made.step(first + step)
        is_worse = 40 <= step < 52 and step != 45
        made.cell(node, calls if is_worse else 100, CALL_COUNT)
        made.cell(node, 5000000 if is_worse else 600000 if step == 33 else 500000, wait=2)
    with server_with(made) as server, server.connect() as reader:
        reader.run("SET timezone = 'UTC'")
        (found,) = [
            text for text in causes(reader, f"{moment(first + 30)}, {moment(first + 60)}") if "Compared" in text
        ]
    times = [time.strftime("%H:%M:%S", time.gmtime(POSTGRES_EPOCH + 10 * (first + step))) for step in (40, 52, 0, 30)]
    assert re.findall(r"\d+:\d+:\d+", found) == times and "Worse from" in found


def test_what_1_2_0_stored_has_no_new_figures_and_an_upgrade_is_no_change():
    clock, sql = Clock("changes"), "SELECT pg_sleep(0.02)"
    with history_server("changes", QUIET) as server, server.connect(options=FOLLOWED) as db:
        db.run(sql)
        (query_id,) = [row.queryid for row in select(db, "pg_tsc_top()") if row.query == "SELECT pg_sleep($1)"]
        database = db.value("SELECT oid FROM pg_database WHERE datname = 'postgres'")
    made = HistoryFile(waits=["running", "Other", "Timeout:PgSleep", "Lock:advisory"])
    top = made.name("SELECT pg_sleep($1) -- as 1.2.0 had it", STATEMENT, id=query_id, database=database)
    plan = made.name("Plan 7", PLAN, top, id=7, database=database)
    made.step(present_beat() - 3)
    made.cell(made.name("Result", NODE, plan), 9900000, wait=2)
    made.cell(made.name("Blocked by idle in transaction: BEGIN", OTHER, plan), 50000, wait=3)
    for node in (top, plan):
        made.cell(node, 490, CALL_COUNT)
    old = f"{moment(present_beat() - 9)}, {moment(present_beat() - 2)}"
    with server_with(made, fake=clock.fake) as server, server.connect() as reader, server.connect(
        options=FOLLOWED
    ) as db:
        load, calls, holder = (select(reader, f"pg_tsc_{view}({old})")[0] for view in ("load", "calls", "blockers"))
        assert (load.database, load.role, load.seconds, load.queryid) == ("postgres", "postgres", 9.9, query_id)
        assert (load.application, load.backend_type, load.tags) == (None, None, None)
        assert calls.calls == 490 and {calls.errors, calls.rows, calls.mean_ms, calls.p99_ms, calls.wal_bytes} == {None}
        assert (holder.seconds, holder.state, holder.query, holder.pid, holder.relation) == (
            0.05,
            "idle in transaction",
            "BEGIN",
            None,
            None,
        )
        since = clock.begin_step(reader)
        for _ in range(50):
            db.run(sql)
        assert select(reader, f"pg_tsc_changes({since}, NULL, {old})") == []
        (both,) = [row for row in select(reader, "pg_tsc_calls()") if row.queryid == query_id]
        assert both.calls in (539, 540) and both.mean_ms is None


@pytest.fixture(scope="module")
def clocked():
    clock = Clock("reasons")
    schema = "CREATE TABLE t AS SELECT generate_series(1, 1000) AS id;"
    with history_server("reasons", schema=schema, fake=clock.fake) as server:
        server.clock = clock
        yield server


@pytest.mark.parametrize(
    "before, after, why",
    [
        (None, "SELECT pg_sleep(0.02)", "new; waits: Timeout:PgSleep"),
        ("SELECT pg_sleep(0)", "SELECT pg_sleep(0.03)", "waits: Timeout:PgSleep"),
        ("SELECT generate_series(1, 5000)", "SELECT generate_series(1, 100000)", "rows per call x20"),
        (SPIN.format(0), SPIN.format(60), "time x"),
        ("SELECT pg_sleep(0.02)", "SELECT pg_sleep(0.002)", None),
        (LOG_MESSAGES.format(10), LOG_MESSAGES.format(4000000), "WAL per row x"),
    ],
)
def test_why(clocked, before, after, why):
    with reader_of(clocked) as reader, clocked.connect() as db:
        for sql in (before, after):
            since, end = clocked.clock.begin_step(reader), time.monotonic() + 1
            for _ in range(30 if sql else 0):
                db.run(sql)
            time.sleep(max(end - time.monotonic(), 0))
        clocked.clock.begin_step(reader)
        changes = select(reader, f"pg_tsc_changes({since}, {since} + '10s')")
        assert [change.why[: len(why or "")] for change in changes] == ([why] if why else []), changes
        assert why is None or (changes[0].calls == 30 and changes[0].added_seconds > 0)
        assert len(causes(reader, f"{since}, {since} + '10s'")) >= len(changes)


def test_a_client_that_runs_flat_out_loses_an_index(clocked):
    """It spends the same time as before, on fewer calls."""
    with reader_of(clocked) as reader, clocked.connect() as db:
        reader.run(
            "CREATE TABLE big AS SELECT generate_series(1, 100000) AS id; CREATE INDEX lost ON big (id); ANALYZE big"
        )
        for change in ("SELECT", "DROP INDEX lost"):
            reader.run(change)
            since, end = clocked.clock.begin_step(reader), time.monotonic() + 1
            while time.monotonic() < end:
                db.run("SELECT count(*) FROM big WHERE id BETWEEN 1 AND 5000")
        clocked.clock.begin_step(reader)
        (change,) = select(reader, f"pg_tsc_changes({since}, {since} + '10s')")
        assert change.why.startswith("new plan: Seq Scan on big") and change.calls < change.calls_before


@pytest.mark.parametrize("worse, heading", [((0.02, 1), "waits more"), ((0.002, 0), "fails more")])
def test_when_a_client_that_runs_flat_out_was_worse_off(clocked, worse, heading):
    """It takes the same time in each of ten steps. The last four have slower calls, or failing ones."""
    with reader_of(clocked) as reader, clocked.connect() as db:
        starts = []
        for values in [(0.002, 1)] * 6 + [worse] * 4:
            starts.append(clocked.clock.begin_step(reader))
            end = time.monotonic() + 0.4
            while time.monotonic() < end:
                with suppress(psycopg2.errors.DivisionByZero):
                    db.run("SELECT pg_sleep(%s), random()::int / %s", *values)
        starts.append(clocked.clock.begin_step(reader))
        (found,) = causes(reader, f"{starts[5]}, {starts[10]}")
        expected = [
            reader.value(f"SELECT to_json(to_char({start}, 'HH24:MI:SS'))") for start in (starts[6], starts[10])
        ]
    assert heading in found and re.findall(r"\d+:\d+:\d+", found)[:2] == expected, found
