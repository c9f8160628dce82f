"""A commit is a row of the statement before it, however the commit comes about."""

import re
import time

import psycopg2
import pytest

from harness import Cluster
from plans import wait_for_event, wait_until
from profiles import ERRORS, WATCHABLE, LogTail, Profile, Psycopg3, Wire, activity, either_protocol, last_profile
from profiles import note, profile_of, profile_of_blocked, running, watch_until, watchable_cluster

SLOW = "-c pg_tsc_instr.log_min_duration=100ms"

# linger() catches no error in an assertion build, where that fails an assertion of core's during a COMMIT.
cluster = watchable_cluster(
    "max_prepared_transactions = 2",
    schema="""
    CREATE TABLE parent (id int PRIMARY KEY);
    CREATE TABLE child (id int REFERENCES parent DEFERRABLE INITIALLY DEFERRED);
    INSERT INTO parent SELECT generate_series(0, 999); INSERT INTO child SELECT 0 FROM generate_series(1, 300000);
    CREATE TABLE once (id int UNIQUE DEFERRABLE INITIALLY DEFERRED);
    CREATE TABLE late (seconds float8);
    CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        BEGIN PERFORM 1 / (current_setting('debug_assertions') = 'on')::int; EXCEPTION WHEN division_by_zero THEN END;
        PERFORM pg_sleep(new.seconds);
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger();
    """,
)
client = either_protocol(SLOW)

DELETE = "DELETE FROM parent WHERE id IN (SELECT id FROM parent WHERE id > 0 LIMIT 30)"
INSERT = "INSERT INTO late VALUES (0.15)"


@pytest.fixture
def log(cluster):
    return LogTail(cluster)


def assert_slept_in_commit(profile, top=INSERT):
    sleep = profile.one("SELECT pg_sleep")
    assert profile.top.label == top and sleep.total_ms >= 148
    assert profile.path(sleep)[:3] == ["Commit", "linger", "line 3: PERFORM"]


@pytest.mark.parametrize("script", [[DELETE], ["BEGIN", DELETE, "COMMIT"]], ids=["autocommit", "explicit"])
def test_deferred_foreign_key(client, log, script):
    client.run("SET pg_tsc_instr.log_min_duration = '20ms'")
    for sql in script:
        client.run(sql)
    profile = last_profile(client)
    scan = profile.one("Seq Scan on child")
    assert profile.top.label == DELETE and profile.path(scan)[0] == "Commit" and scan.loops == 30
    assert scan.self_ms > 0.7 * profile.top.total_ms and "finished" in note(client)
    (entry,) = log.entries("Seq Scan on child")
    assert re.search(rf" {re.escape(script[-1])}  .*\n(.*\n)*.* Commit", entry)


@pytest.mark.parametrize(
    "messages",
    [
        [f"SELECT 1; {INSERT}"],
        [f"SELECT 1; {INSERT}; -- done\n /* really; */"],
        [f"BEGIN; {INSERT}; COMMIT"],
        [f"{INSERT}; COMMIT; SET work_mem = '5MB'"],
        [f"{INSERT}; RESET work_mem"],
        [f"BEGIN; SELECT 1; COMMIT; {INSERT}"],
        [f"BEGIN; INSERT INTO once VALUES (NULL); ROLLBACK; {INSERT}"],
        [f"BEGIN; {INSERT}", "END"],
        ["BEGIN", "SAVEPOINT a", "SAVEPOINT b", INSERT, "COMMIT"],
        ["BEGIN", INSERT, "SELECT * FROM pg_tsc_profile()", "COMMIT AND CHAIN", "ROLLBACK"],
        ["BEGIN", INSERT, "PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'"],
        ["SET pg_tsc_instr.profile = explain", f"EXPLAIN ANALYZE {INSERT}"],
        ["SET pg_tsc_instr.profile = explain", "BEGIN", f"EXPLAIN ANALYZE {INSERT}", "COMMIT"],
        ["SET pg_tsc_instr.profile = off", f"SET LOCAL pg_tsc_instr.profile = 'all'; {INSERT}"],
    ],
    ids=" | ".join,
)
def test_ways_to_commit(connect, log, messages):
    session = connect(options=SLOW)
    for message in messages:
        session.run(message)
    assert_slept_in_commit(last_profile(session))
    assert len(log.entries("linger")) == 1


def test_commit_of_a_pipeline_is_its_last_statements(cluster, log):
    with Wire(cluster, SLOW) as client:
        client.parse(INSERT).bind().execute().parse("INSERT INTO once VALUES (NULL)").bind().execute().sync()
        assert_slept_in_commit(last_profile(client), "INSERT INTO once VALUES (NULL)")
        assert len(log.entries("linger")) == 1


def test_idling_before_the_sync_is_no_part_of_it(cluster):
    with Wire(cluster) as client:
        client.parse(INSERT).bind().execute().send()
        time.sleep(0.5)
        began = time.monotonic()
        client.sync()
        waited_ms = 1000 * (time.monotonic() - began)
        profile = last_profile(client)
        assert_slept_in_commit(profile)
        assert profile.one("Commit").total_ms <= waited_ms and profile.top.total_ms < waited_ms + 400


def test_commit_after_a_statement_that_was_not_profiled_joins_no_other(connect):
    session = connect(options="-c pg_tsc_instr.profile=explain")
    for sql in ("BEGIN", "EXPLAIN ANALYZE TABLE dims", INSERT, "COMMIT"):
        session.run(sql)
    profile = last_profile(session)
    assert profile.top.label == "TABLE dims" and not profile.all("Commit")


def test_statement_in_an_open_block_has_no_commit_and_is_logged_at_once(client, log):
    client.run("BEGIN")
    client.run("INSERT INTO once SELECT NULL FROM pg_sleep(0.11)")
    assert len(log.entries("INSERT INTO once")) == 1 and not last_profile(client).all("Commit")


def test_slow_statement_and_its_commit_are_one_entry(client, log):
    client.run("INSERT INTO late SELECT 0.15 FROM pg_sleep(0.11)")
    assert ["Function Scan" in entry and "linger" in entry for entry in log.entries("profile:")] == [True]


@pytest.mark.parametrize("is_explicit", [False, True])
def test_held_cursor(client, is_explicit):
    declare = "DECLARE c CURSOR WITH HOLD FOR SELECT pg_sleep(0.05) FROM dims LIMIT 3"
    for sql in ["BEGIN", declare, "FETCH c", "COMMIT"] if is_explicit else [declare]:
        client.run(sql)
    profile = last_profile(client)
    (scan,) = [row for row in profile.all("Seq Scan on dims") if profile.path(row)[0] == "Commit"]
    assert scan.self_ms >= 98


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize(
    "sql, sqlstate", [("INSERT INTO child VALUES (-1)", "23503"), ("INSERT INTO once VALUES (1), (1)", "23505")]
)
def test_failed_commit(client, log, sql, sqlstate, is_explicit):
    client.run("SET pg_tsc_instr.log_min_duration = 0")
    *before, last = ["BEGIN", sql, "COMMIT"] if is_explicit else [sql]
    for statement in before:
        client.run(statement)
    with pytest.raises(ERRORS):
        client.run(last)
    profile = last_profile(client)
    assert profile.active() == [sql, "Commit"] and f"failed with SQLSTATE {sqlstate}" in note(client)
    assert len(log.entries(f"failed with SQLSTATE {sqlstate}")) == 1


def test_error_of_another_message_before_the_sync_is_not_the_commits(cluster):
    with Wire(cluster) as client:
        with pytest.raises(ERRORS):
            client.parse(INSERT).bind().execute().bind(statement="missing").sync()
        assert not last_profile(client).all("Commit") and "finished" in note(client)


def test_deferred_check_that_waits_for_a_lock(client, connect):
    holder = connect()
    profile = profile_of_blocked(client, "INSERT INTO once VALUES (7)", holder, "INSERT INTO once VALUES (7)", 300)
    client.run("TRUNCATE once")
    ((wait, ms),) = [wait for wait in profile.one("Commit").waits.items() if wait[0].startswith("Lock")]
    assert wait == ("Lock" if isinstance(client, Psycopg3) else "Lock:transactionid") and ms > 250


@pytest.mark.parametrize("end", ["cancel", "terminate"])
def test_commit_is_watched_and_stopped(client, connect, log, end):
    watcher = connect()
    with running(client, "INSERT INTO late VALUES (600)") as statement:
        wait_for_event(watcher, client, "PgSleep")
        time.sleep(0.1)
        assert Profile(watcher, client.pid).active()[1:4] == ["Commit", "linger", "line 3: PERFORM"]
        watcher.run(f"SELECT pg_{end}_backend(%s)", client.pid)
        assert isinstance(statement.exception(), ERRORS)
    wait_until(lambda: log.entries("line 3: PERFORM"))
    (entry,) = log.entries("line 3: PERFORM")
    assert ("cancelled" if end == "cancel" else "terminated") in entry and re.search("Result.*stopped", entry)


def test_commit_in_a_procedure_is_its_lines(client):
    profile = profile_of(client, f"DO $$ BEGIN {INSERT};\nCOMMIT; END $$")
    assert profile.path(profile.one("SELECT pg_sleep"))[1:3] == ["line 2: COMMIT", "linger"]


def test_commit_delay():
    with Cluster("commit_delay", [*WATCHABLE, "fsync = on"]) as server:
        with server.connect() as session:
            session.run("CREATE EXTENSION pg_tsc_instr; CREATE TABLE t (id int)")
        options = "-c commit_delay=100000 -c commit_siblings=0"
        for session in (server.connect(options=options), Psycopg3(server, options)):
            with session:
                # Another process may flush the WAL first.
                assert any(profile_of(session, "INSERT INTO t VALUES (1)").one("Commit").self_ms >= 99 for _ in "123")


def test_wait_for_a_synchronous_standby():
    settings = [*WATCHABLE, "synchronous_standby_names = absent", "synchronous_commit = local"]
    with Cluster("sync_rep", settings) as server, server.connect() as watcher:
        watcher.run("CREATE EXTENSION pg_tsc_instr; CREATE TABLE t (id int)")
        options = "-c synchronous_commit=on"
        for session in (server.connect(options=options), Psycopg3(server, options)):
            with session:
                with running(session, "INSERT INTO t VALUES (1)"):
                    watch_until(watcher, session.pid, lambda profile: profile.top.total_ms > 300)
                    row = activity(watcher, session.pid)
                    assert (row.active_node, row.wait) == ("Commit", "IPC:SyncRep")
                assert last_profile(session).one("Commit").waits["IPC:SyncRep"] > 200


VARIED = [
    "SELECT 1",
    "SELECT count(*) FROM child",
    "SELECT * FROM child LIMIT 50000",
    "SELECT id FROM child ORDER BY random() OFFSET 299999",
    "SELECT count(*) FROM child a JOIN parent b USING (id)",
    "SELECT " + " + ".join(["1"] * 3000),
    "INSERT INTO once SELECT generate_series(100, 20000)",
    "UPDATE once SET id = -id RETURNING id, repeat('x', 200)",
    "WITH gone AS (DELETE FROM once RETURNING id) TABLE gone",
    DELETE,
    "INSERT INTO late VALUES (0.05)",
    "INSERT INTO child SELECT 0 FROM generate_series(1, 2000)",
    "EXPLAIN ANALYZE SELECT count(*) FROM child",
    "DO $$ BEGIN FOR i IN 1..3 LOOP INSERT INTO late VALUES (0.01); COMMIT; END LOOP; END $$",
    "CREATE TABLE copy AS TABLE child",
    "CREATE INDEX ON copy (id)",
    "VACUUM ANALYZE copy",
    "COPY copy TO '/dev/null'",
    "COPY late FROM PROGRAM 'echo 0.05'",
    "DROP TABLE copy",
]


def test_total_is_the_servers_own_duration(connect, cluster):
    """The backend may lose its CPU between the two readings, so each statement has three tries."""
    session = connect(options="-c log_duration=on -c pg_tsc_instr.log_min_duration=0")

    def agrees(sql):
        log = LogTail(cluster)
        session.run(sql)
        (ours,) = map(float, re.findall(r"duration: (\S+) ms  profile", log.text()))
        (theirs,) = map(float, re.findall(r"duration: (\S+) ms\n", log.text()))
        return abs(ours - theirs) <= 0.02 * theirs + 1

    rounds = [[agrees(sql) for sql in VARIED] for _ in range(3)]
    assert len(VARIED) == 20 and [sql for sql, *tries in zip(VARIED, *rounds) if not any(tries)] == []


def test_rollback_is_no_failed_commit(connect, log):
    session = connect(options="-c pg_tsc_instr.log_min_duration=0")
    session.run("BEGIN; INSERT INTO once VALUES (NULL); ROLLBACK")
    assert "finished" in note(session) and not log.entries("failed") and not log.entries("Commit")


@pytest.mark.parametrize("kind", ["ALSO", "INSTEAD"])
def test_what_follows_a_statement_with_a_rule_is_not_its_commit(connect, kind):
    session = connect()
    session.run(
        f"CREATE TEMP TABLE r (id int); CREATE RULE r AS ON INSERT TO r DO {kind} INSERT INTO once VALUES (NULL)"
    )
    assert profile_of(session, "INSERT INTO r VALUES (1); TABLE dims").top.label == "TABLE dims"
    session.run("INSERT INTO r VALUES (1); ROLLBACK")
    assert "finished" in note(session)


@pytest.mark.parametrize("before", ["SELECT", "BEGIN; SAVEPOINT s"])
def test_failure_while_returned_rows_are_sent(connect, before):
    session = connect()
    session.run(f"SET client_encoding = latin1; {before}")
    with pytest.raises(psycopg2.errors.UntranslatableCharacter):
        session.run("INSERT INTO once VALUES (NULL) RETURNING chr(8364)")
    session.run("ROLLBACK")
    assert "failed with SQLSTATE 22P05" in note(session) and last_profile(session).active()[1:] == ["Sending rows"]
