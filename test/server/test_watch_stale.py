"""A statement that is over is never shown as running."""

import psycopg2
import pytest

from plans import wait_for_event
from profiles import READERS, STUCK, Profile, Wire, activity, waiting, watchable_cluster

cluster = watchable_cluster("max_connections = 8")


@pytest.fixture
def watcher(connect):
    return connect()


def assert_nothing_shown(watcher, pid):
    for function in READERS:
        watcher.notices.clear()
        assert watcher.run(f"SELECT * FROM {function}(%s)", pid) == []
        assert len(watcher.notices) == 1 and str(pid) in watcher.notices[0]
    assert activity(watcher, pid) is None


@pytest.mark.parametrize(
    "sql",
    [
        "TABLE dims",
        "EXPLAIN ANALYZE TABLE dims",
        "EXPLAIN TABLE dims",
        "BEGIN; TABLE dims",
        "BEGIN; DECLARE c CURSOR FOR TABLE dims",
        "BEGIN; DECLARE c CURSOR FOR TABLE dims; FETCH c",
        "DO 'BEGIN PERFORM FROM dims; COMMIT; END'",
    ],
)
def test_statement_that_returned(connect, watcher, sql):
    session = connect()
    session.run(sql)
    assert_nothing_shown(watcher, session.pid)


@pytest.mark.parametrize("before", ["", "BEGIN;", "BEGIN; SAVEPOINT s;"])
@pytest.mark.parametrize("sql", ["SELECT 1 / a FROM dims", "SELECT 1 / 0"], ids=["running", "planning"])
def test_statement_that_failed(connect, watcher, before, sql):
    session = connect()
    with pytest.raises(psycopg2.errors.DivisionByZero):
        session.run(before + sql)
    assert_nothing_shown(watcher, session.pid)


@pytest.mark.parametrize("sql", ["TABLE dims", "UPDATE dims SET a = a RETURNING id"])
def test_portal_in_an_open_transaction(cluster, watcher, sql):
    with Wire(cluster) as client:
        client.run("BEGIN")
        client.parse(sql).bind().sync()
        assert_nothing_shown(watcher, client.pid)
        for rows in (5, 0):
            client.execute(rows=rows).sync()
            assert_nothing_shown(watcher, client.pid)
        client.run("ROLLBACK")


def test_portal_is_shown_again_when_it_resumes(cluster, watcher):
    watcher.run("SELECT pg_advisory_lock(50)")
    with Wire(cluster) as client:
        client.run("BEGIN")
        client.parse("SELECT pg_advisory_xact_lock(g) FROM generate_series(1, 50) g").bind(portal="p")
        client.execute("p", 49).sync()
        client.run("TABLE dims")
        client.execute("p").sync(receive=False)
        wait_for_event(watcher, client, "advisory")
        scan = Profile(watcher, client.pid).assert_adds_up().one("Function Scan")
        assert scan.active and scan.rows == 49
        watcher.run("SELECT pg_advisory_unlock(50)")
        client.receive()


def test_next_statement_shows_nothing_of_the_last(connect, watcher):
    session = connect()
    session.run("SELECT count(*) FROM generate_series(1, 9) a, generate_series(1, 9) b, pg_sleep(0.01)")
    with waiting(session, "SELECT pg_sleep(600)", watcher):
        profile = Profile(watcher, session.pid)
        assert [row.label for row in profile.rows if row.kind == "node"] == ["Result"]


def test_backend_that_has_gone_and_those_that_take_its_place(cluster, connect, watcher):
    """A pid cannot be made to repeat. But with eight connections, the place in shared memory soon does."""
    session = connect()
    with waiting(session, STUCK, watcher) as statement:
        assert Profile(watcher, session.pid).rows
        assert watcher.value("SELECT pg_terminate_backend(%s, 60000)", session.pid)
        assert statement.exception()
    assert_nothing_shown(watcher, session.pid)
    for _ in range(10):
        with cluster.connect() as successor:
            assert_nothing_shown(watcher, successor.pid)
            assert watcher.run("SELECT pid FROM pg_tsc_activity() WHERE pid <> pg_backend_pid()") == []


def test_pids_that_run_no_statements(cluster, watcher):
    postmaster = int((cluster.data / "postmaster.pid").read_text().split()[0])
    checkpointer = watcher.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")
    for pid in (0, -1, 2**31 - 1, postmaster, checkpointer):
        assert_nothing_shown(watcher, pid)
