"""What a client waits for outside a plan: locks while parsing, utility statements, JIT."""

import io
import re
import time

import pytest

from plans import wait_for_event
from profiles import ERRORS, LogTail, Psycopg3, Wire, either_protocol, last_profile, note, profile_of
from profiles import profile_of_blocked, profile_of_failure, running, waiting, watch_until, watchable_cluster

SLOW = "-c pg_tsc_instr.log_min_duration=100ms"
EARLIER = "NOTICE:  this profile is of an earlier statement"

cluster = watchable_cluster(
    schema="""
    CREATE TABLE slow (seconds float8);
    CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(new.seconds); RETURN new; END';
    CREATE TRIGGER linger BEFORE INSERT ON slow FOR EACH ROW EXECUTE FUNCTION linger();
    CREATE FUNCTION meddler_spin(us int, account int, per_row int) RETURNS bool AS 'meddler' LANGUAGE C IMMUTABLE;
    """
)
client = either_protocol(SLOW)


@pytest.fixture
def log(cluster):
    return LogTail(cluster)


def assert_waited_in_parsing(profile, log, holder):
    parsing = profile.one("Parsing and locks")
    assert list(parsing.waits) == ["Lock"] and 295 <= parsing.waits["Lock"] <= parsing.self_ms
    assert re.search(rf"Parsing and locks  \(Lock \d+%.*blocked by {holder.pid}\)", log.entries("profile:")[-1])


@pytest.mark.parametrize("sql", ["SELECT count(*) FROM dims", "UPDATE dims SET a = a", "EXPLAIN ANALYZE TABLE dims"])
def test_lock_in_parsing(client, connect, log, sql):
    holder = connect()
    assert_waited_in_parsing(profile_of_blocked(client, sql, holder, "LOCK dims", 300), log, holder)


@pytest.mark.parametrize("sql", ["UPDATE dims SET a = a WHERE id = 1", "SELECT a FROM dims WHERE id = 1"])
def test_lock_in_the_bind_of_a_generic_plan(cluster, connect, log, sql):
    holder = connect()
    with Psycopg3(cluster, SLOW) as client:
        client.run(sql)
        assert_waited_in_parsing(profile_of_blocked(client, sql, holder, "LOCK dims", 300), log, holder)


@pytest.mark.parametrize("sql", ["BEGIN; TABLE dims; COMMIT", "SELECT pg_sleep(0.001); TABLE dims"])
def test_lock_of_a_later_statement_in_a_message(connect, log, sql):
    holder = connect()
    profile = profile_of_blocked(connect(options=SLOW), sql, holder, "LOCK dims", 300)
    assert profile.top.label == "TABLE dims"
    assert_waited_in_parsing(profile, log, holder)


def test_an_earlier_statements_wait_is_not_counted_again(connect):
    profile = profile_of_blocked(connect(), "TABLE dims; SELECT 1", connect(), "LOCK dims", 100)
    assert profile.top.label == "SELECT 1" and not profile.all("Parsing")


def test_idling_between_messages_is_not_counted(cluster):
    with Wire(cluster) as client:
        client.parse("UPDATE dims SET a = a WHERE id = 1", "s").bind(statement="s").execute().sync()
        client.bind(statement="s").send()
        time.sleep(0.5)
        client.execute().sync()
        assert last_profile(client).top.total_ms < 400


@pytest.mark.parametrize("before", [[], ["BEGIN", "SAVEPOINT s"]], ids=["alone", "in a savepoint"])
@pytest.mark.parametrize("limit, outcome", [("statement", "cancelled"), ("lock", "failed with SQLSTATE 55P03")])
def test_timeout_in_a_lock_wait(client, connect, log, limit, outcome, before):
    holder = connect()
    holder.run("BEGIN; LOCK dims")
    for sql in (f"SET {limit}_timeout = '300ms'", *before):
        client.run(sql)
    with pytest.raises(ERRORS):
        client.run("TABLE dims")
    client.run("ROLLBACK")
    client.run("RESET ALL")
    profile = last_profile(client)
    assert profile.active() == ["TABLE dims", "Parsing and locks"] and outcome in note(client)
    assert profile.one("Parsing").waits["Lock"] > 200 and len(log.entries(f"blocked by {holder.pid}")) == 1


def test_share_of_cpu_counts_the_lock_wait(client, connect):
    profile = profile_of_blocked(client, "SELECT meddler_spin(200, 0, id) FROM dims", connect(), "LOCK dims", 1000)
    running_ms = profile.top.total_ms - profile.one("Parsing").waits["Lock"]
    assert int(re.search(r"CPU (\d+)%", note(client))[1]) <= 100 * running_ms / profile.top.total_ms + 1


def test_copy_from(connect):
    session = connect()
    session.connection.cursor().copy_expert("COPY slow FROM STDIN", io.StringIO("0.05\n0.05\n0.05\n"))
    profile = last_profile(session)
    sleep = profile.one("SELECT pg_sleep")
    assert (profile.top.label, profile.top.rows, sleep.loops) == ("COPY slow FROM STDIN", 3, 3)
    assert profile.path(sleep)[:2] == ["linger", "line 1: PERFORM"] and sleep.total_ms >= 148


@pytest.mark.parametrize("source", ["dims", "(TABLE dims)"])
def test_copy_to(client, source):
    assert profile_of(client, f"COPY {source} TO '/dev/null'").top.rows == 200


def test_failed_copy_has_its_rows_so_far(client):
    assert profile_of_failure(client, "COPY slow FROM PROGRAM 'echo 0; echo 0; echo x'", ERRORS).top.rows == 2


@pytest.mark.parametrize(
    "sql", ["CREATE INDEX ON slow (seconds)", "VACUUM slow", "TRUNCATE slow", "PREPARE p AS TABLE slow"]
)
def test_utility_statement_is_watched_and_logged_but_is_not_the_last_profile(client, connect, log, sql):
    holder = connect()
    client.run("TABLE dims")
    holder.run("BEGIN; LOCK slow")
    with running(client, sql) as statement:
        seen = watch_until(holder, client.pid, lambda profile: (profile.top.waits or {}).get("Lock:relation", 0) > 200)
        holder.run("ROLLBACK")
        statement.result()
    (entry,) = log.entries(f" {sql}  ")
    assert seen.top.label == sql and "Lock:relation" in entry and last_profile(client).top.label == "TABLE dims"


def test_returned_rows_are_sent_within_the_profile(cluster, connect):
    with Wire(cluster) as client:
        client.query("UPDATE dims SET a = a RETURNING repeat('x', 100000)").send()
        wait_for_event(connect(), client, "ClientWrite")
        time.sleep(0.2)
        client.receive()
        assert last_profile(client).one("Sending rows").self_ms >= 200


def test_serialize(connect):
    session = connect()
    if session.version < 17:
        pytest.skip("SERIALIZE came with 17")
    sql = "SELECT (SELECT array_agg(g) FROM generate_series(1, 20000) g) FROM dims"
    profile = profile_of(session, f"EXPLAIN (ANALYZE, SERIALIZE) {sql}")
    assert profile.one("Sending rows").self_ms > 0.5 * profile.top.total_ms


def test_first_use_of_jit(connect):
    if not connect().value("SELECT set_config('jit', 'on', false) IS NOT NULL AND pg_jit_available()"):
        pytest.skip("this server has no JIT")

    def has_it_in_its_row():
        session = connect(options="-c jit=on -c jit_above_cost=0 -c jit_optimize_above_cost=-1")
        profile = profile_of(session, "SELECT sum(a) FROM dims")
        return profile.one("JIT").self_ms > 5 * profile.one("Start-up").self_ms

    assert any(has_it_in_its_row() for _ in range(5))


@pytest.mark.parametrize(
    "scope, later, is_passed_over",
    [
        ("all", "VACUUM dims", True),
        ("all", "SELECT nothing", True),
        ("all", "SET work_mem = '5MB'; BEGIN; ROLLBACK; SELECT * FROM pg_tsc_stacks()", False),
        ("explain", "SELECT 1", True),
        ("explain", "SHOW work_mem; SELECT * FROM pg_tsc_status()", False),
    ],
)
def test_notice_that_a_later_statement_was_passed_over(connect, scope, later, is_passed_over):
    session = connect(options=f"-c pg_tsc_instr.profile={scope}")
    session.run("EXPLAIN ANALYZE TABLE dims")
    try:
        session.run(later)
    except ERRORS:
        assert "nothing" in later
    for _ in range(2):
        session.notices.clear()
        assert last_profile(session).top.label == "TABLE dims"
        assert [notice.split("\n")[0] for notice in session.notices] == [EARLIER] * is_passed_over
    session.notices.clear()
    assert profile_of(session, "EXPLAIN ANALYZE SELECT").top.label == "SELECT" and not session.notices


def test_idle_backend_is_called_idle(connect):
    session, watcher = connect(options="-c pg_tsc_instr.profile=explain -c pg_tsc_instr.history=off"), connect()
    with waiting(session, "SELECT pg_sleep(600)", watcher):
        watcher.run("SELECT pg_tsc_profile(%s)", session.pid)
        assert "'all'" in watcher.notices.pop()
    session.run("BEGIN")
    watcher.run("SELECT pg_tsc_profile(%s)", session.pid)
    assert f"backend {session.pid} is idle" in watcher.notices[-1] and "'all'" not in watcher.notices[-1]
