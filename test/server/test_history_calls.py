"""The counted figures of top-level statements: calls, errors, rows, buffers, WAL and latencies."""

import io
import re
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psycopg2
import pytest

from harness import PARALLEL, sandbox
from histories import Clock, History, history_cluster, history_server, reader_of, report, restart_worker, statement
from plans import wait_for_event, wait_until
from profiles import PROTOCOLS, Wire, ms_since, select, waiting

SCHEMA = """
CREATE TABLE items (id int PRIMARY KEY, filler text);
INSERT INTO items SELECT i, md5(i::text) FROM generate_series(1, 20000) i;
CREATE TABLE late (seconds float8, id int UNIQUE INITIALLY DEFERRED); CREATE TABLE notes (id int);
CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(new.seconds); RETURN NULL; END';
CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger();
CREATE FUNCTION touch(int) RETURNS int LANGUAGE sql AS 'INSERT INTO notes VALUES ($1) RETURNING id';
ANALYZE;
"""
cluster = history_cluster("shared_buffers = 1MB", schema=SCHEMA)
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)

# Far longer than any delay of a busy machine.
PAUSE_MS = 700


@pytest.fixture
def wire(cluster, reader):
    with Wire(cluster) as client:
        yield client


def calls_of(reader, start, arguments=""):
    everything = select(reader, f"pg_tsc_calls({arguments})")
    rows = [row for row in everything if row.query.startswith(start)]
    assert len(rows) == 1, f"{start} in {[(row.query, row.calls, row.errors, row.max_ms) for row in everything]}"
    return rows[0]


def settled(reader, session):
    """A backend counts a statement after it has sent the answer. It has done so once it answers another."""
    session.run("SHOW port")
    return reader


def assert_equal_to_pg_stat_statements(reader, at_least):
    ours = reader.run(
        """SELECT queryid, calls - errors, rows, shared_blks_hit, shared_blks_read, temp_bytes / 8192, wal_bytes
        FROM pg_tsc_calls() WHERE query ~ '^(SELECT|INSERT|UPDATE|DELETE|WITH)' AND calls > errors ORDER BY 1"""
    )
    theirs = reader.run(
        """SELECT queryid, calls, rows, shared_blks_hit, shared_blks_read, temp_blks_written, wal_bytes
        FROM pg_stat_statements WHERE queryid = ANY (%s) ORDER BY 1""",
        [row[0] for row in ours],
    )
    assert ours == theirs and len(ours) >= at_least and all(map(any, zip(*ours)))


@every_protocol
def test_they_equal_pg_stat_statements(reader, wire, protocol):
    reader.run("SELECT pg_stat_statements_reset()")
    wire.run("SET work_mem = '64kB'")
    for i in range(3):
        statements = [
            f"SELECT filler FROM items WHERE id < {100 * i}",
            "SELECT count(*) FROM (SELECT * FROM items ORDER BY filler OFFSET 1) sorted",
            f"INSERT INTO notes SELECT generate_series(1, {50 + i})",
            f"UPDATE items SET filler = filler WHERE id = {i} RETURNING id",
            "WITH gone AS (DELETE FROM notes WHERE id > 40 RETURNING id) SELECT 1",
            f"SELECT touch(id) FROM items WHERE id < {5 + i}",
            f"SELECT sum(1 / (id - {10000 * i})) FROM items",
        ]
        with suppress(psycopg2.DatabaseError):
            wire.run_all(protocol, statements)
    assert_equal_to_pg_stat_statements(settled(reader, wire), 7)
    failing = calls_of(reader, "SELECT sum")
    assert (failing.calls, failing.errors, failing.rows) == (3, 2, 1)


def test_parallel_workers_and_utility_statements_count(reader, connect):
    db = connect(options=" ".join(f"-c {name}={value}" for name, value in {**PARALLEL, "work_mem": 64}.items()))
    reader.run("SELECT pg_stat_statements_reset()")
    db.run("SET parallel_leader_participation = off")
    db.run("SELECT max(filler) FROM (SELECT * FROM items ORDER BY filler OFFSET 1) sorted")
    db.run("INSERT INTO notes VALUES (1)")
    db.run("CREATE TEMP TABLE copied AS SELECT id FROM items")
    db.connection.cursor().copy_expert("COPY notes FROM STDIN", io.StringIO("1\n2\n3\n"))
    assert_equal_to_pg_stat_statements(settled(reader, db), 2)
    assert "parallel worker" in [row.name for row in select(reader, "pg_tsc_top_by('backend_type')")]
    for start in ("CREATE TEMP", "COPY notes"):
        ours = calls_of(reader, start)
        theirs = "SELECT calls, rows, shared_blks_hit, wal_bytes FROM pg_stat_statements WHERE starts_with(query, %s)"
        assert [(ours.calls, ours.rows, ours.shared_blks_hit, ours.wal_bytes)] == reader.run(theirs, start)


@pytest.mark.parametrize("protocol", ["simple", "prepared"])
def test_percentiles_agree_with_pgbenchs_log(cluster, reader, protocol, tmp_path):
    """The client also waits for the two to be scheduled, which a busy machine makes a few milliseconds."""
    script = sandbox() / "varied.pgbench"
    script.write_text("\\set ms 30 + random_exponential(0, 200, 5)\nSELECT pg_sleep(:ms / 1000.0);\n")
    command = ["pgbench", "-h", cluster.data, "-nM", protocol, "-f", script, "-c10", "-t25", "-l"]
    subprocess.run(command, check=True, cwd=tmp_path)
    logged = sorted(int(line.split()[2]) / 1000 for line in next(tmp_path.iterdir()).read_text().splitlines())
    wait_until(lambda: calls_of(reader, "SELECT pg_sleep").calls == 250)
    row = calls_of(reader, "SELECT pg_sleep")
    assert (row.p50_ms, row.p99_ms) == pytest.approx((logged[124], logged[247]), rel=0.2)
    assert (row.mean_ms, row.max_ms) == pytest.approx((sum(logged) / 250, logged[-1]), rel=0.1)
    assert statement(reader, "SELECT pg_sleep").ms_per_call == row.mean_ms
    for id in (row.statementid, row.queryid):
        histogram = select(reader, f"pg_tsc_latency({id})")
        assert sum(line.count for line in histogram) == 250 and histogram[-1].running_percent == 100
        for line in histogram:
            below = round(2.5 * line.running_percent)
            assert sum(ms < line.below_ms for ms in logged) <= below <= sum(ms < 1.3 * line.below_ms for ms in logged)


def test_short_statements_are_timed_to_the_microsecond(reader, connect):
    """They take longer than pg_stat_statements says, which times only their run, and less than their client waited."""
    db = connect()
    reader.run("SELECT pg_stat_statements_reset()")
    began = time.monotonic()
    for _ in range(2000):
        db.run("SELECT count(*) FROM generate_series(1, 300)")
    waited_ms = ms_since(began)
    row = calls_of(settled(reader, db), "SELECT count")
    run_ms = reader.value("SELECT mean_exec_time FROM pg_stat_statements WHERE queryid = %s", row.queryid)
    assert run_ms < row.mean_ms < ms_since(began) / 2000 and row.p50_ms < waited_ms / 1000 and row.calls == 2000


@every_protocol
def test_a_latency_has_the_lock_and_the_commit(reader, wire, connect, protocol):
    holder = connect()
    holder.run("BEGIN; LOCK late")
    began = time.monotonic()
    wire.send_all(protocol, ["SELECT pg_sleep(0.1)", "INSERT INTO late VALUES (0.2)"])
    wait_for_event(reader, wire, "relation")
    time.sleep(0.3)
    holder.run("ROLLBACK")
    wire.receive_all()
    sleep, insert = calls_of(settled(reader, wire), "SELECT pg_sleep"), calls_of(reader, "INSERT")
    assert sleep.max_ms >= 100 and insert.max_ms >= 500 and sleep.max_ms + insert.max_ms <= ms_since(began)
    slow = select(reader, f"pg_tsc_slowest(id => {insert.statementid})")
    assert [(call.ms, call.pid, call.outcome) for call in slow] == [(insert.max_ms, wire.pid, "finished")]
    assert "PgSleep" in select(reader, f"pg_tsc_slowest(id => {sleep.statementid})")[0].chiefly


def test_a_parse_before_the_sync_leaves_the_commit_to_the_statement_that_ran(reader, wire):
    wire.parse("INSERT INTO late VALUES (0.2)").bind().execute().parse("SELECT 1 AS unused").sync()
    with pytest.raises(psycopg2.DatabaseError):
        wire.parse("INSERT INTO late (id) VALUES (7), (7)").bind().execute().parse("SELECT 1 AS unused").sync()
    slow, failed = calls_of(settled(reader, wire), "INSERT INTO late VALUES"), calls_of(reader, "INSERT INTO late (id)")
    assert (slow.calls, slow.errors, failed.calls, failed.errors, failed.rows) == (1, 0, 1, 1, 0)
    assert slow.max_ms >= 200 and "unused" not in str(select(reader, "pg_tsc_calls()"))


def test_a_lock_wait_before_the_sync_is_not_that_of_the_statement_that_ran(reader, wire, connect):
    holder = connect()
    holder.run("BEGIN; LOCK notes")
    wire.parse("SELECT pg_sleep(0.1)").bind().execute().parse("TABLE notes").sync(receive=False)
    wait_for_event(reader, wire, "relation")
    time.sleep(0.3)
    holder.run("ROLLBACK")
    wire.receive()
    sleep = calls_of(settled(reader, wire), "SELECT pg_sleep")
    assert "PgSleep" in select(reader, f"pg_tsc_slowest(id => {sleep.statementid})")[0].chiefly


@pytest.mark.parametrize("between", ["a statement", "a commit", "an error", "many more", "the same again"])
def test_a_parse_counts_whatever_comes_before_its_execute(reader, wire, connect, between):
    holder = connect()
    holder.run("BEGIN; LOCK notes")
    if between == "a commit":
        wire.parse("SELECT 1 AS other").bind().execute()
    wire.parse("TABLE notes", "waits").sync(receive=False)
    wait_for_event(reader, wire, "relation")
    time.sleep(PAUSE_MS / 1000)
    holder.run("ROLLBACK")
    wire.receive()
    if between == "a statement":
        wire.run("SELECT 1 AS other")
    elif between == "an error":
        with pytest.raises(psycopg2.DatabaseError):
            wire.parse("other").sync()
    elif between == "the same again":
        wire.parse("TABLE notes", "again").parse("SELECT 1 AS other").sync()
    elif between == "many more":
        for number in range(500):
            wire.parse(f"SELECT 1 AS other{number}").sync()
    for _ in range(2):
        wire.bind(statement="waits").execute().sync()
    rows = select(settled(reader, wire), "pg_tsc_calls()")
    row = calls_of(reader, "TABLE notes")
    assert row.calls == 2 and row.max_ms >= PAUSE_MS and sum(row.calls * row.mean_ms for row in rows) < 1.9 * row.max_ms


def test_an_abandoned_parse_is_no_part_of_a_later_execution(reader, wire, connect):
    holder = connect()
    holder.run("BEGIN; LOCK notes")
    wire.parse("TABLE notes").sync(receive=False)
    wait_for_event(reader, wire, "relation")
    time.sleep(PAUSE_MS / 1000)
    holder.run("ROLLBACK")
    wire.receive()
    for protocol in PROTOCOLS:
        wire.run_all(protocol, ["SELECT 1", "TABLE notes"])
    assert calls_of(settled(reader, wire), "TABLE notes").max_ms < PAUSE_MS


@pytest.mark.parametrize("bind", ["runs", "parses again", "fails"])
def test_a_slow_parse_explains_its_own_call(reader, wire, connect, bind):
    holder = connect()
    for table in ("notes", "late"):
        holder.run(f"BEGIN; LOCK {table}")
        holder.run(f"TABLE {table}")
        wire.parse(f"SELECT FROM {table} WHERE id = $1", table).sync(receive=False)
        wait_for_event(reader, wire, "relation")
        time.sleep(0.4)
        holder.run("ROLLBACK")
        wire.receive()
    if bind == "parses again":
        holder.run("ALTER TABLE notes ALTER id SET STATISTICS 9")
    with suppress(psycopg2.DatabaseError):
        wire.bind("x" if bind == "fails" else "1", statement="notes").execute().sync()
    (call,) = [call for call in select(settled(reader, wire), "pg_tsc_slowest()") if "FROM notes" in call.query]
    assert call.ms >= 400 and call.outcome.startswith("failed" if bind == "fails" else "finished")
    assert "TABLE notes" in call.chiefly


@pytest.mark.parametrize("between", ["statements", "notifications"])
def test_a_slow_parse_still_explains_its_call_after_other_samples(reader, wire, connect, between):
    holder = connect()
    wire.run("LISTEN news")
    holder.run("BEGIN; LOCK notes")
    holder.run("TABLE notes")
    wire.parse("SELECT FROM notes", "notes").sync(receive=False)
    wait_for_event(reader, wire, "relation")
    time.sleep(0.4)
    if between == "notifications":
        # They are sent after the Parse's commit, while the backend's status still shows that message.
        # At this length core adds no padding, which it would write out uninitialized and Valgrind would report.
        reader.run("SELECT pg_notify('news', lpad(i::text, 7002)) FROM generate_series(1, 200) i")
    holder.run("ROLLBACK")
    time.sleep(0.05)
    wire.receive()
    for _ in range(12 if between == "statements" else 1):
        wire.run("SELECT pg_sleep(0.005)")
    time.sleep(0.8)
    wire.bind(statement="notes").execute().sync()
    (call,) = [call for call in select(settled(reader, wire), "pg_tsc_slowest()") if "FROM notes" in call.query]
    assert call.ms >= 400 and "TABLE notes" in call.chiefly


def test_a_cursor_is_not_explained_by_the_next_statement_of_its_message(reader, wire, connect):
    holder = connect()
    declare = "DECLARE c CURSOR FOR SELECT pg_sleep(0.1)"
    wire.run(f"BEGIN; {declare}; CLOSE c")  # now the next DECLARE is too quick to be sampled
    holder.run("BEGIN; LOCK notes")
    wire.query(f"{declare}; SELECT FROM notes").send()
    wait_for_event(reader, wire, "relation")
    time.sleep(0.5)
    holder.run("ROLLBACK")
    wire.receive()
    wire.run("FETCH c; COMMIT")
    (call,) = [call for call in select(settled(reader, wire), "pg_tsc_slowest()") if "pg_sleep" in call.query]
    assert "PgSleep" in call.chiefly


@pytest.mark.parametrize("is_one_message", [False, True])
def test_a_cursor_is_not_explained_by_another_of_the_same_statement(reader, wire, connect, is_one_message):
    """One cursor sleeps. The other waits longer, for a lock, and is still open when the first is closed."""
    holder = connect()
    holder.run("SELECT pg_advisory_lock(2)")
    declare = "DECLARE {} CURSOR FOR SELECT pg_sleep({}), pg_advisory_xact_lock({})"
    opening = f"BEGIN; {declare.format('sleeper', 0.2, 1)}; {declare.format('waiter', 0, 2)};"
    wire.run(f"{opening} COMMIT")  # now the next DECLAREs are too quick to be sampled
    reader.run("SELECT pg_tsc_history_reset()")
    if not is_one_message:
        wire.run(opening)
    wire.query(opening * is_one_message + "FETCH waiter").send()
    wait_for_event(reader, wire, "advisory")
    time.sleep(0.8)
    holder.run("SELECT pg_advisory_unlock(2)")
    wire.receive()
    wire.run("FETCH sleeper; CLOSE sleeper")
    calls = [call for call in select(settled(reader, wire), "pg_tsc_slowest()") if "pg_sleep" in call.query]
    assert "PgSleep" in calls[0].chiefly
    wire.run("COMMIT")
    calls = [call for call in select(settled(reader, wire), "pg_tsc_slowest()") if "pg_sleep" in call.query]
    assert "Lock:advisory" in calls[0].chiefly


def test_a_portal_is_explained_by_the_commit_that_drops_it(reader, wire, connect):
    connect().run(
        """CREATE TABLE audited (id int);
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.3); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON audited INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION audit();
        CREATE FUNCTION add_audited(int) RETURNS int LANGUAGE sql AS 'INSERT INTO audited VALUES ($1) RETURNING id'"""
    )
    wire.parse("SELECT CASE g WHEN 1 THEN add_audited(g) END FROM generate_series(1, 3) g").bind()
    wire.execute(rows=1).send()
    time.sleep(0.1)
    wire.execute(rows=1).close_portal().sync()
    (call,) = [call for call in select(settled(reader, wire), "pg_tsc_slowest()") if "SELECT CASE" in call.query]
    assert call.ms >= 300 and "PgSleep" in call.chiefly


@pytest.mark.parametrize("sql", ["SELECT folded($1) AS bound", "DELETE FROM notes WHERE id = folded($1)"])
def test_a_bind_counts_for_its_own_portal(reader, wire, sql):
    wire.run(
        """CREATE OR REPLACE FUNCTION folded(float8) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep($1); RETURN -1; END'"""
    )
    wire.parse(sql, "s").bind("0.3", portal="a", statement="s").bind("0.6", portal="b", statement="s")
    wire.parse("SELECT 1 AS other").bind().execute().execute("b").execute("a").sync()
    row = calls_of(settled(reader, wire), sql[:13])
    assert row.calls == 2 and row.max_ms >= 600 and 2 * row.mean_ms - row.max_ms >= 299
    assert calls_of(reader, "SELECT $1 AS other").max_ms < 300


@pytest.mark.parametrize("parses_more", [False, True])
def test_a_statement_counts_if_its_client_leaves_before_the_sync(cluster, reader, parses_more):
    with Wire(cluster) as wire:
        wire.parse("SELECT 1 AS abandoned").bind().execute()
        (wire.parse("SELECT 1 AS unused") if parses_more else wire).send()
    wait_until(lambda: not reader.run("SELECT FROM pg_stat_activity WHERE pid = %s", wire.pid))
    assert calls_of(reader, "SELECT $1 AS abandoned").calls == 1


@pytest.mark.parametrize("begin", ["SELECT 1", "BEGIN"])
def test_a_message_for_something_unknown_is_an_error(reader, wire, begin):
    for send in (lambda: wire.bind(statement="missing").execute(), lambda: wire.execute("missing")):
        wire.run(begin)
        with pytest.raises(psycopg2.DatabaseError):
            send().sync()
        wire.run("ROLLBACK")
    row = calls_of(settled(reader, wire), "(a statement that failed")
    assert row.calls == row.errors == statement(reader, "(a statement that failed").calls == 2


def test_a_fetch_counts_if_no_statement_of_the_client_opened_its_cursor(reader, wire):
    wire.run("BEGIN; DO $$ DECLARE c refcursor := 'c'; BEGIN OPEN c FOR SELECT id AS opened FROM items; END $$")
    wire.run("FETCH 2 c; FETCH 3 c; COMMIT")
    with pytest.raises(psycopg2.DatabaseError):
        wire.run("FETCH missing")
    for start, errors in (("SELECT id AS opened", 0), ("FETCH", 1)):
        row = calls_of(settled(reader, wire), start)
        assert (row.calls, row.errors, statement(reader, start).calls) == (1, errors, 1)


def test_a_lock_wait_in_a_bind_that_reaches_no_hook(reader, wire, connect):
    wire.parse("DELETE FROM notes WHERE id < 0", "known").bind(statement="known").execute().sync()
    holder = connect()
    holder.run("BEGIN; LOCK notes")
    wire.bind(statement="known").execute().sync(receive=False)
    wait_for_event(reader, wire, "relation")
    time.sleep(0.3)
    holder.run("ROLLBACK")
    wire.receive()
    row = calls_of(settled(reader, wire), "DELETE")
    assert row.calls == 2 and row.max_ms >= 300


@pytest.mark.parametrize("sql", ["SELECT pg_sleep(0.06)", "INSERT INTO late VALUES (0.06)"])
def test_the_clients_pauses_are_left_out(reader, wire, sql):
    for message in (lambda: wire.parse(sql), wire.bind, wire.execute):
        message().send()
        time.sleep(PAUSE_MS / 1000)
    wire.sync()
    row = calls_of(settled(reader, wire), sql[:10])
    assert row.calls == 1 and 60 <= row.max_ms < PAUSE_MS


def test_a_cursor_or_a_portal_is_one_call(reader, wire):
    slow = "FROM generate_series(1, 6) g WHERE nap(0.02, g) IS NOT NULL"
    wire.run(f"BEGIN; DECLARE c CURSOR FOR SELECT g {slow}")
    wire.parse(f"SELECT g AS portal {slow}").bind(portal="p").sync()
    for _ in range(2):
        wire.run("FETCH 3 FROM c")
        wire.execute("p", 3).sync()
        time.sleep(PAUSE_MS / 2000)
    wire.run("COMMIT")
    for start in ("DECLARE", "SELECT g AS portal"):
        row = calls_of(settled(reader, wire), start)
        assert (row.calls, row.rows) == (1, 6) and 120 <= row.max_ms < PAUSE_MS


@every_protocol
@pytest.mark.parametrize("logged", ["error", "panic"])
def test_errors_count_whatever_is_logged(cluster, reader, protocol, logged):
    """Without the log's hook, the text of a statement that fails in parsing is not known."""
    unknown = "(a statement that failed before it ran)"
    failing = {
        "SELECT 1 / (id - id) FROM items": "SELECT $1 / (id",
        "SELECT 1 / 0 AS in_planning": "SELECT $1 / $2 AS",
        "SELECT no_such_column, 'swordfish' FROM items": "SELECT no_such_column" if logged == "error" else unknown,
        "ALTER ROLE postgres PASSWORD swordfish": unknown,
        "INSERT INTO late VALUES (0, 7), (0, 7)": "INSERT INTO late",
        "SELECT pg_sleep(30)": "SELECT pg_sleep",
    }
    with Wire(cluster, f"-c log_min_messages={logged} -c statement_timeout={PAUSE_MS}") as wire:
        for sql in failing:
            with pytest.raises(psycopg2.DatabaseError):
                wire.run_all(protocol, ["SELECT 1 AS fine", sql])
        wire.run("DO $$ BEGIN PERFORM 1 / 0; EXCEPTION WHEN OTHERS THEN END $$; BEGIN; ROLLBACK")
        settled(reader, wire)
    for start, count in Counter(failing.values()).items():
        assert (
            calls_of(reader, start).calls == calls_of(reader, start).errors == statement(reader, start).calls == count
        )
    rows = select(reader, "pg_tsc_calls()")
    assert sum(row.errors for row in rows) == len(failing) and "swordfish" not in str(rows)
    (call,) = [call for call in select(reader, "pg_tsc_slowest()") if call.query.startswith("SELECT pg_sleep")]
    assert call.outcome == ("cancelled" if logged == "error" else "failed") and call.ms >= 0.9 * PAUSE_MS


def after_instant_executions(wire):
    """A fast CPU handles the last of these in under a microsecond, which is the resolution of core's timestamps."""
    for _ in range(10):
        wire.bind(statement="instant").execute()
    return wire


@pytest.mark.parametrize("instant", ["SELECT", "BEGIN"])
@pytest.mark.parametrize("logged", ["error", "panic"])
def test_an_error_in_the_same_microsecond_as_the_message_before_counts(cluster, reader, instant, logged):
    with Wire(cluster, f"-c log_min_messages={logged} -c client_min_messages=error") as wire:
        wire.parse(instant, "instant").sync()
        for _ in range(200):
            with pytest.raises(psycopg2.DatabaseError):
                after_instant_executions(wire).bind(statement="missing").sync()
            wire.run("ROLLBACK")
        settled(reader, wire)
    row = calls_of(reader, instant)
    assert (row.calls, row.errors) == (2000, 0) and calls_of(reader, "(a statement that failed").errors == 200


def test_a_wait_in_the_same_microsecond_as_the_message_before_is_not_that_ones(reader, wire, connect):
    holder = connect()
    wire.parse("SELECT", "instant").sync()
    for _ in range(10):
        holder.run("BEGIN; LOCK notes")
        after_instant_executions(wire).parse("TABLE notes").bind().execute().sync(receive=False)
        wait_for_event(reader, wire, "relation")
        time.sleep(0.03)
        holder.run("COMMIT")
        wire.receive()
    waited = [row for row in History(settled(reader, wire)).rows if "Lock:relation" in (row.waits or {})]
    assert {row.path[0] for row in waited} == {"TABLE notes"}


def test_a_failure_before_any_hook_goes_to_its_own_statement(reader, wire):
    wire.run("PREPARE p(int) AS SELECT $1 AS by_execute")
    wire.parse('/* a; b */ SELECT "id" FROM items WHERE id = $1; -- c', "known").sync()
    failures = [
        lambda: wire.parse("EXECUTE p('x')").bind().execute().sync(),
        lambda: wire.bind("x", statement="known").execute().sync(),
        lambda: wire.parse("INSERT INTO notes VALUES (1)").bind().execute().bind(statement="missing").sync(),
        lambda: wire.run("SELECT 1 AS first; SELECT nothing; SELECT 1 AS last"),
    ]
    for failure in failures:
        with pytest.raises(psycopg2.DatabaseError):
            failure()
    rows = select(settled(reader, wire), "pg_tsc_calls()")
    failed = sorted((row.query[:14], row.calls, row.errors) for row in rows if row.errors)
    assert [text for text, _, _ in failed] == ["(a statement t", "PREPARE ?(int)", 'SELECT "id" FR', "SELECT nothing"]
    assert {row[1:] for row in failed} == {(1, 1)} and "last" not in str(rows)


def test_slow_messages_that_reach_no_hook_count_for_their_own_statement(reader, wire, connect):
    holder = connect()

    def wait_for_holder(event):
        wait_for_event(reader, wire, event)
        time.sleep(PAUSE_MS / 1000)
        holder.run("ROLLBACK")
        wire.receive()

    holder.run("BEGIN; INSERT INTO late VALUES (0, 8)")
    wire.parse("INSERT INTO late VALUES (0, 8)").bind().execute().sync(receive=False)
    wait_for_holder("transactionid")
    holder.run("BEGIN; LOCK notes")
    wire.query("/* a; b */ TABLE notes").send()
    wait_for_holder("relation")

    wire.parse("DELETE FROM items WHERE id = 20000 AND now() IS NULL OR id = 19999", "blocked")
    wire.parse("UPDATE notes SET id = 1 WHERE $1::jsonb IS NULL", "large").parse(
        "SET plan_cache_mode = force_generic_plan"
    )
    wire.bind().execute().bind("1", statement="large").execute().sync()
    holder.run("BEGIN; DELETE FROM items WHERE id = 19999")
    wire.bind(portal="a", statement="blocked").bind("1", portal="b", statement="large")
    wire.execute("a").execute("b").sync(receive=False)
    wait_for_holder("transactionid")
    assert calls_of(settled(reader, wire), "UPDATE").max_ms < PAUSE_MS
    assert min(calls_of(reader, start).max_ms for start in ("INSERT INTO late", "TABLE notes")) > 0.9 * PAUSE_MS

    reader.run("SELECT pg_tsc_history_reset()")
    wire.bind(str([1] * 500000), statement="large").execute().sync()
    assert calls_of(settled(reader, wire), "UPDATE").max_ms > 10


def test_a_portal_counts_once_however_it_ends(cluster, reader):
    with Wire(cluster) as wire:
        wire.parse("SELECT 1 AS twice").bind().execute().execute().sync()
        wire.run("DECLARE left_open CURSOR WITH HOLD FOR SELECT 1; FETCH left_open")
    wait_until(lambda: "DECLARE" in str(select(reader, "pg_tsc_calls()")))
    assert [(row.calls, row.rows) for row in (calls_of(reader, "SELECT $1 AS twice"), calls_of(reader, "DECLARE"))] == [
        (1, 1)
    ] * 2


def test_the_report_names_the_server_and_the_slowest_executions(reader, connect):
    db = connect(application_name="nightly")
    for sql in ("SELECT pg_sleep(0.1) AS quicker", "SELECT pg_sleep(0.9) AS slower"):
        db.run(sql)
    page = report(settled(reader, db))
    assert f"port {reader.value('SHOW port')}. PostgreSQL {reader.value('SHOW server_version')}, pg_tsc_instr " in page
    first, second = re.search(r'<table id="slowest">(.*?)</table>', page, re.S)[1].split("<tr>")[2:4]
    assert re.search(rf"slower.*pid {db.pid}.*nightly.*PgSleep.*finished", first) and "quicker" in second


def test_a_terminated_statement_is_an_error(reader, connect):
    db = connect()
    with suppress(psycopg2.InterfaceError, psycopg2.OperationalError), waiting(db, "SELECT pg_sleep(30)", reader):
        time.sleep(0.1)
        reader.run("SELECT pg_terminate_backend(%s, 60000)", db.pid)
    assert calls_of(reader, "SELECT pg_sleep").errors == 1
    assert select(reader, "pg_tsc_slowest()")[0].outcome == "terminated"


@pytest.fixture(scope="module")
def clocked():
    clock = Clock("calls")
    with history_server("calls_clock", schema=SCHEMA, fake=clock.fake) as server:
        server.clock = clock
        yield server


def test_each_step_has_its_own_figures_and_slowest_call(clocked):
    with reader_of(clocked) as reader, clocked.connect(application_name="steps") as db:
        since = clocked.clock.begin_step(reader)
        for naps in ([0, 0.06, 0.3, 0.07, 0], [0] * 7, [0.15]):
            for seconds in naps:
                db.run("SELECT nap(%s, id) FROM items WHERE id = 1", float(seconds))
                reader.run("SELECT pg_tsc_history_info()")
            db.run("SELECT pg_sleep(0.4) AS report")
            clocked.clock.begin_step(settled(reader, db))
        for _ in range(2):
            rows = [row for row in select(reader, f"pg_tsc_calls({since}, NULL, '10s')") if "nap" in row.query]
            assert [(row.calls, row.rows) for row in rows] == [(5, 5), (7, 7), (1, 1)]
            assert rows[0].max_ms >= 300 > rows[0].p50_ms >= 50 and rows[2].p99_ms == rows[2].max_ms >= 150
            slow = select(reader, f"pg_tsc_slowest({since}, NULL, {rows[0].queryid})")
            assert [call.ms for call in slow] == sorted((row.max_ms for row in rows if row.max_ms >= 50), reverse=True)
            assert slow[0].chiefly.startswith("Index Only Scan") and "Timeout:PgSleep" in slow[0].chiefly
            assert (slow[0].pid, slow[0].role, slow[0].application) == (db.pid, "postgres", "steps")
            assert calls_of(reader, "SELECT nap", since).calls == 13
            restart_worker(reader)


@pytest.mark.parametrize("seconds", [3600, -3600])
def test_setting_the_clock_makes_no_call_longer(clocked, seconds):
    with reader_of(clocked) as reader, clocked.connect() as db, clocked.connect() as holder:
        began = time.monotonic()
        holder.run("SELECT pg_advisory_lock(1)")
        with waiting(db, "SELECT pg_advisory_lock_shared(1)", reader, "advisory") as queued:
            time.sleep(0.1)
            clocked.clock.jump(reader, seconds)
            holder.run("SELECT pg_advisory_unlock(1)")
            queued.result()
        row = calls_of(settled(reader, db), "SELECT pg_advisory_lock_shared", "until => now() + '1 day'")
        assert 100 <= row.max_ms <= ms_since(began)
