"""Where two features of the profile meet: limits and rights, workers and nesting, text and encodings."""

import time
from contextlib import ExitStack

import pytest

from harness import PARALLEL
from plans import wait_until
from profiles import STUCK, LogTail, Profile, activity, everything_shown, note, report, running, stacks, waiting
from profiles import watch_until, watchable_cluster

cluster = watchable_cluster(
    "pg_tsc_instr.watch_memory = 256kB",
    "max_worker_processes = 4",
    schema="""
    CREATE FUNCTION nap(seconds float8) RETURNS bool LANGUAGE plpgsql PARALLEL SAFE
    AS 'BEGIN PERFORM pg_sleep(seconds); RETURN true; END';
    CREATE TABLE payroll AS TABLE dims;
    ALTER TABLE payroll SET (parallel_workers = 2);
    ALTER TABLE dims SET (parallel_workers = 2);
    CREATE FUNCTION secret() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER
    AS 'BEGIN RETURN (SELECT count(*) FROM payroll WHERE nap(600 + id)); END';
    CREATE FUNCTION descend(n int) RETURNS void LANGUAGE plpgsql
    AS 'BEGIN IF n = 0 THEN PERFORM secret(); ELSE PERFORM descend(n - 1); END IF; END';
    CREATE FUNCTION many_secrets() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
    AS $$ BEGIN FOR i IN 1..1000 LOOP EXECUTE 'SELECT 1 AS c' || i; END LOOP; PERFORM pg_sleep(600); END $$;
    CREATE FUNCTION count_dims() RETURNS int LANGUAGE plpgsql STABLE PARALLEL RESTRICTED
    AS 'BEGIN RETURN (SELECT count(*) FROM dims); END';
    """,
)

ONLY_WORKERS = PARALLEL | {"parallel_leader_participation": "off"}


@pytest.fixture
def alice(cluster):
    """Opens sessions of an ordinary role, which may not choose its libraries."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(cluster.connect(user="alice"))


def test_workers_of_a_hidden_statement_beyond_the_limits(connect, alice):
    session, watcher, admin = alice(), alice(), connect()
    session.set(ONLY_WORKERS)
    with running(session, "SELECT descend(140)"):
        while not admin.value("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"):
            time.sleep(0.01)
        shown = everything_shown(watcher, session.pid)
        assert "descend" in shown and "payroll" not in shown


def test_hidden_rows_that_are_left_out_are_not_counted(connect, alice):
    session, watcher, admin = alice(), alice(), connect()
    with waiting(session, "SELECT many_secrets()", admin):
        labels = [
            [row.label for row in Profile(reader, session.pid).rows if "left out" in row.label]
            for reader in (watcher, admin)
        ]
    assert labels[0] == ["Some rows left out"] and int(labels[1][0].split()[0]) > 1000


def test_workers_show_after_an_inner_parallel_query(connect):
    session, watcher = connect(), connect()
    session.set(ONLY_WORKERS)
    with running(session, "SELECT count(*) FROM payroll WHERE nap(600 + id) AND id <> (SELECT count_dims())"):
        watch_until(watcher, session.pid, lambda p: any(row.loops for row in p.all("Parallel Seq Scan on payroll")))


def test_finished_workers_whose_slots_were_taken_are_admitted_to(connect):
    session, watcher, other = connect(), connect(), connect()
    session.set(ONLY_WORKERS)
    other.set(ONLY_WORKERS)
    counts = ", ".join(f"(SELECT count(*) FROM dims d{i})" for i in range(8))
    with waiting(session, f"SELECT {counts}, pg_sleep(600)", watcher):
        wait_until(lambda: other.run("TABLE dims") and "missing" in note(watcher, pid=session.pid))


def test_unprofiled_statement_is_charged_only_its_wait(connect):
    session = connect(options="-c pg_tsc_instr.profile=off -c pg_tsc_instr.history=off")
    watcher, holder = connect(), connect()
    holder.run("BEGIN; LOCK dims")
    with waiting(session, "DO 'BEGIN PERFORM pg_sleep(0.3); PERFORM FROM dims; END'", watcher, "relation"):
        assert Profile(watcher, session.pid).assert_adds_up().top.self_ms >= 300


def test_watcher_does_not_wait_for_a_status_that_is_half_written(connect):
    frozen, holder, watcher = connect(), connect(), connect(options="-c statement_timeout=20s")
    holder.run("CREATE FUNCTION freeze_status(bigint) RETURNS void AS 'meddler', 'meddler_freeze_status' LANGUAGE C")
    holder.run("SELECT pg_advisory_lock(1)")
    with running(frozen, "SELECT freeze_status(1)") as statement:
        try:
            wait_until(lambda: watcher.value("SELECT pg_blocking_pids(%s)", frozen.pid))
            assert Profile(watcher, holder.pid).rows == [] and "is idle" in watcher.notices[-1]
        finally:
            holder.run("SELECT pg_advisory_unlock(1)")
            statement.result()


def test_a_rule_shows_no_other_statement_of_the_message(cluster, connect):
    session = connect()
    session.run("CREATE TABLE ruled (n int); CREATE TABLE copied (n int)")
    session.run("CREATE RULE copy AS ON INSERT TO ruled DO ALSO INSERT INTO copied VALUES (new.n)")
    session.run("SET pg_tsc_instr.log_min_duration = 0")
    log = LogTail(cluster)
    session.run("ALTER ROLE bob PASSWORD 'hunter2'; INSERT INTO ruled VALUES (1)")
    profile = Profile(session).assert_adds_up()
    assert profile.top.label == "INSERT INTO ruled VALUES (1)" and len(profile.all("Insert on")) == 2
    assert "Insert on copied" in log.text() and "hunter2" not in log.text()


@pytest.mark.parametrize("padding", ["", "x"])
def test_sql_ascii_text_is_cut_by_the_clients_characters(connect, padding):
    admin = connect()
    for name, encoding in (("bytes", "SQL_ASCII"), ("latin", "LATIN1")):
        admin.run(f"CREATE DATABASE {name}{padding} ENCODING '{encoding}' TEMPLATE template0")
    reader, latin = (connect(dbname=name + padding, client_encoding="UTF8") for name in ("bytes", "latin"))
    reader.run("CREATE EXTENSION pg_tsc_instr")
    reader.run(f"SELECT '{padding}{'é' * 200}'")
    assert report(reader)[0].node.endswith("??...") and stacks(reader)[0][0][0].endswith("??...")

    latin.run("CREATE TABLE dims AS SELECT 100 AS id")
    with waiting(latin, f"{STUCK} -- é and more", admin):
        assert activity(reader, latin.pid).query.endswith("-- ? and more")
