"""log_min_duration: a slow statement's profile is logged once, however the statement ended."""

import psycopg2
import pytest

from harness import PARALLEL
from plans import wait_until
from profiles import STUCK, LogTail, Wire, waiting, watchable_cluster

cluster = watchable_cluster()

# A cheap scan may be folded, so entries are found by their statement's text.
DIMS = " dims"
LOG_ALL = "-c pg_tsc_instr.log_min_duration=0"


@pytest.fixture
def log(cluster):
    return LogTail(cluster)


def test_nothing_is_logged_by_default(connect, log):
    session = connect()
    session.run("SELECT pg_sleep(0.02) FROM dims LIMIT 1")
    assert session.value("SHOW pg_tsc_instr.log_min_duration") == "-1" and log.entries(DIMS) == []


def test_only_slow_statements_are_logged(connect, log):
    session = connect(options="-c pg_tsc_instr.log_min_duration=1h")
    session.run("TABLE dims")
    with pytest.raises(psycopg2.errors.DivisionByZero):
        session.run("SELECT 1 / a FROM dims")
    assert log.entries(DIMS) == []

    session.run("SET pg_tsc_instr.log_min_duration = '50ms'")
    session.run("SELECT pg_sleep(0.06) FROM dims LIMIT 1")
    (entry,) = log.entries(DIMS)
    assert "LOG:" in entry and "Timeout:PgSleep" in entry and "SELECT pg_sleep(0.06) FROM dims" in log.text()


def test_only_profiled_statements_are_logged(connect, log):
    session = connect(options=f"{LOG_ALL} -c pg_tsc_instr.profile=explain")
    session.run("TABLE dims")
    assert log.entries(DIMS) == []
    session.run("EXPLAIN ANALYZE TABLE dims")
    assert len(log.entries(DIMS)) == 1


@pytest.mark.parametrize("before", ["SELECT", "BEGIN", "BEGIN; SAVEPOINT s"])
def test_failure_is_logged_at_once(connect, log, before):
    session = connect(options=LOG_ALL)
    session.run(before)
    with pytest.raises(psycopg2.errors.DivisionByZero):
        session.run("SELECT 1 / a FROM dims")
    assert ["failed" in entry and "stopped" in entry for entry in log.entries(DIMS)] == [True]
    session.run("ROLLBACK; SELECT 1")
    assert len(log.entries(DIMS)) == 1


def test_threshold_set_for_the_transaction_holds_for_its_failure(connect, log):
    with pytest.raises(psycopg2.errors.DivisionByZero):
        connect().run("SET LOCAL pg_tsc_instr.log_min_duration = 0; SELECT 1 / a FROM dims")
    assert len(log.entries(DIMS)) == 1


@pytest.mark.parametrize(
    "sql",
    [STUCK, f"DO $$ BEGIN COMMIT; BEGIN EXECUTE '{STUCK}'; EXCEPTION WHEN OTHERS THEN END; END $$"],
    ids=["query", "subtransaction"],
)
def test_terminated_backend_logs_its_profile(connect, log, sql):
    session, other = connect(options=LOG_ALL), connect()
    with waiting(session, sql, other) as statement:
        assert other.value("SELECT pg_terminate_backend(%s, 60000)", session.pid)
        assert isinstance(statement.exception(), psycopg2.OperationalError)
    (entry,) = log.entries("profile:")
    assert "terminated" in entry and "stopped" in next(
        line for line in entry.splitlines() if "Seq Scan on dims" in line
    )


def test_client_that_goes_away(cluster, log):
    with Wire(cluster, LOG_ALL) as client:
        client.query("SELECT generate_series(1, 100000000) FROM dims").send()
        client.input.read(100)
    wait_until(lambda: log.entries(DIMS))


def test_procedure_is_logged_once_at_its_end(connect, log):
    connect(options=LOG_ALL).run(
        """DO $$ BEGIN FOR i IN 1..3 LOOP
            BEGIN PERFORM 1 / a FROM dims WHERE pg_sleep(0.01) IS NOT NULL; EXCEPTION WHEN division_by_zero THEN END;
            IF i = 1 THEN COMMIT; ELSE ROLLBACK; END IF;
        END LOOP; PERFORM FROM pg_sleep(0.03) at_last; END $$"""
    )
    (entry,) = log.entries(DIMS)
    assert "Function Scan" in entry and "failed" not in entry


@pytest.mark.parametrize("end", ["CLOSE c", "COMMIT", "ROLLBACK"])
def test_cursor_is_logged_once(connect, log, end):
    connect(options=LOG_ALL).run(f"BEGIN; DECLARE c CURSOR FOR TABLE dims; FETCH c; FETCH c; {end}")
    assert len(log.entries(DIMS)) == 1


def test_suspended_portal_is_logged_once(cluster, log):
    with Wire(cluster, LOG_ALL) as client:
        client.parse("TABLE dims").bind().execute(rows=5).execute(rows=5).execute().sync()
        assert len(log.entries(DIMS)) == 1


def test_workers_log_nothing(connect, log):
    session = connect(options=LOG_ALL)
    session.set(PARALLEL)
    session.run("SELECT count(pg_sleep(0.001)) FROM dims")
    assert ["Gather" in entry for entry in log.entries(DIMS)] == [True]


def test_text_cannot_forge_a_line(connect, log):
    forged = "2030-01-01 00:00:00.000 UTC [1] PANIC:  forged"
    connect(options=LOG_ALL).run(f"SELECT '\n{forged}\r{forged}\x1b[2J %s %n' FROM dims \"\nforged\"")
    assert len(log.entries(DIMS)) == 1
    raw = (log.cluster.data / "server.log").read_bytes()
    assert b"\r" not in raw and b"\x1b" not in raw
    assert not [line for line in log.text().splitlines() if line.lstrip().startswith(("2030", "forged"))]
