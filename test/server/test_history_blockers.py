"""Each sample of a lock wait names who was in the waiter's way at that moment."""

import os
import select
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg2
import pytest

from harness import PARALLEL, Cluster, as_server_user, sandbox
from histories import SETTINGS, History, history_cluster, reader_of
from plans import wait_until
from profiles import activity, running, waiting

SCHEMA = """
CREATE TABLE hot AS SELECT 1 AS id, 0 AS n;
CREATE TABLE cold AS SELECT 1 AS id;
CREATE FUNCTION read_cold() RETURNS bool PARALLEL SAFE LANGUAGE plpgsql AS 'BEGIN PERFORM FROM cold; RETURN true; END';
CREATE FUNCTION hold_cold() RETURNS bool PARALLEL SAFE LANGUAGE plpgsql
    AS 'BEGIN PERFORM FROM cold; PERFORM pg_sleep(100); RETURN true; END';
"""
cluster = history_cluster("max_connections = 220", "max_prepared_transactions = 2", schema=SCHEMA)

UPDATE = "UPDATE hot SET n = n + 1"
IDLE = "idle in transaction: "
REPLAY = "replay of a lock taken on the primary"


def lock_waits(reader, wait="Lock:"):
    """Returns the milliseconds of lock waits by their chain of blockers, which is empty for those without any."""
    chains = {}
    for row in History(reader).rows:
        chain = tuple(label[len("Blocked by ") :] for label in row.path if label.startswith("Blocked by "))
        if ms := sum(ms for name, ms in (row.waits or {}).items() if name.startswith(wait)):
            chains[chain] = chains.get(chain, 0) + ms
    return chains


def watch_waits(reader, wait="Lock:"):
    """Empties the history, and returns the lock waits that it then gathers."""
    reader.run("SELECT pg_tsc_history_reset()")
    wait_until(lambda: sum(lock_waits(reader, wait).values()) > 200)
    return lock_waits(reader, wait)


def share(chains, condition):
    return sum(ms for chain, ms in chains.items() if chain and condition(chain)) / sum(chains.values())


def assert_chains(reader, *expected, wait="Lock:"):
    """Nine tenths of the present waits have these chains, and no other chain is named. Labels are given by a part."""
    chains = watch_waits(reader, wait)

    def matches(chain, parts):
        return len(chain) == len(parts) and all(part in label for label, part in zip(chain, parts))

    assert all(any(matches(chain, parts) for chain in chains) for parts in expected), chains
    assert all(any(matches(chain, parts) for parts in expected) for chain in chains if chain), chains
    assert share(chains, bool) >= 0.9, chains


def run_together(turn, sessions, times):
    """Calls a function so many times for each session, in a thread for each."""
    with ThreadPoolExecutor(len(sessions)) as pool:
        list(pool.map(lambda session: [turn(session) for _ in range(times)], sessions))


def test_a_waiter_that_has_its_lock_but_no_cpu_is_not_in_a_lock_wait(reader, connect):
    holder, waiter = connect(), connect()
    holder.run("BEGIN; LOCK cold")
    with running(waiter, "TABLE cold"):
        wait_until(lambda: lock_waits(reader))
        os.kill(waiter.pid, signal.SIGSTOP)
        try:
            holder.run("ROLLBACK")
            reader.run("SELECT pg_tsc_history_reset()")
            wait_until(lambda: reader.value("SELECT samples FROM pg_tsc_history_info()") > 20)
            assert reader.value("SELECT wait_event_type FROM pg_stat_activity WHERE pid = %s", waiter.pid) == "Lock"
            assert lock_waits(reader) == {}
        finally:
            os.kill(waiter.pid, signal.SIGCONT)


def test_a_hot_row(reader, connect):
    def turn(session):
        session.run("BEGIN")
        session.run(UPDATE)
        time.sleep(0.03)
        session.run("COMMIT")

    run_together(turn, [connect() for _ in range(8)], 8)
    chains = lock_waits(reader)
    assert sum(chains.values()) > 5000 and share(chains, bool) >= 0.9, chains
    assert share(chains, lambda chain: chain[-1].startswith(IDLE + "UPDATE hot")) >= 0.7, chains
    assert "Waiting for a lock" in reader.value("SELECT pg_tsc_report()")


def test_a_lock_that_goes_round_is_never_blamed_on_one_who_has_let_go(reader, connect):
    sessions = [connect() for _ in range(6)]

    def turn(session):
        mode = "_shared" if session in sessions[:3] else ""
        session.run(f"SELECT pg_advisory_lock{mode}(1)")
        session.run("SELECT pg_sleep(0.02) AS guilty")
        session.run(f"SELECT pg_advisory_unlock{mode}(1)")
        session.run("SELECT pg_sleep(0.005) AS innocent")

    run_together(turn, sessions, 15)
    chains = lock_waits(reader)
    assert share(chains, bool) >= 0.9 and share(chains, lambda chain: "guilty" in chain[-1]) >= 0.5, chains
    assert "innocent" not in str(chains)


def test_short_waits_for_a_table_while_parsing(reader, connect):
    holder, db = connect(), connect()
    for _ in range(20):
        holder.run("BEGIN; LOCK cold")
        with running(db, "SELECT id FROM cold") as statement:
            time.sleep(0.04)
            holder.run("COMMIT")
            statement.result()
    chains = lock_waits(reader)
    assert share(chains, bool) >= 0.9, chains
    assert History(reader).one("SELECT id FROM cold", "Parsing and locks", "Blocked by idle").self_ms > 300


@contextmanager
def crowd(cluster, count):
    """Opens connections whose statements need no thread each."""
    connections = [psycopg2.connect(host=str(cluster.data), async_=True) for _ in range(count)]
    try:
        for connection in connections:
            while (state := connection.poll()) != psycopg2.extensions.POLL_OK:
                is_reading = state == psycopg2.extensions.POLL_READ
                select.select([connection] * is_reading, [connection] * (not is_reading), [])
        yield [connection.cursor() for connection in connections]
    finally:
        for connection in connections:
            connection.close()


def test_200_sessions_wait_a_second_for_one_table(cluster, reader, connect):
    holder = connect()
    with crowd(cluster, 200) as cursors:
        holder.run("BEGIN; LOCK cold")
        for cursor in cursors:
            cursor.execute("TABLE cold")
        wait_until(lambda: reader.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == 200)
        time.sleep(1)
        chains = lock_waits(reader)
        shown = [wait for (wait,) in reader.run("SELECT wait FROM pg_tsc_activity()")]
        holder.run("COMMIT")
    assert sum(chains.values()) > 100_000, chains
    assert share(chains, lambda chain: chain == (IDLE + "BEGIN; LOCK cold",)) >= 0.9, chains
    assert shown == [f"Lock:relation; blocked by {holder.pid}"] * 200


def test_an_advisory_lock_changes_hands_within_a_transaction(reader, connect):
    a, b, c = connect(), connect(), connect()
    a.run("BEGIN; SELECT pg_advisory_lock(1) AS of_a")
    with waiting(b, "SELECT pg_advisory_lock(1) AS of_b", reader, "advisory") as second:
        with waiting(c, "SELECT pg_advisory_lock(1) AS of_c", reader, "advisory"):
            assert_chains(reader, ["of_a"])
            a.run("SELECT pg_advisory_unlock(1)")
            second.result()
            assert_chains(reader, ["idle: SELECT pg_advisory_lock($1) AS of_b"])


def test_a_queue_on_a_rows_tuple_lock(reader, connect):
    holder = connect()
    holder.run("BEGIN; SELECT FROM hot AS holder FOR UPDATE")
    with ExitStack() as stack:
        for name, event in [("first", "transactionid"), ("second", "tuple"), ("third", "tuple")]:
            stack.enter_context(waiting(connect(), f"UPDATE hot AS {name} SET n = 0", reader, event))
        assert_chains(reader, ["AS holder"], wait="Lock:transactionid")
        assert_chains(reader, ["AS first", "AS holder"], wait="Lock:tuple")


@pytest.mark.parametrize("savepoints", [1, 70], ids=["cached in the PGPROC", "overflowed"])
def test_a_subtransaction_holds_the_row(reader, connect, savepoints):
    bystander, holder = connect(), connect()
    bystander.run("BEGIN; SELECT txid_current()")
    holder.run("BEGIN;" + "SAVEPOINT s; INSERT INTO cold VALUES (2);" * savepoints)
    holder.run("UPDATE hot AS holder SET n = 0")
    with waiting(connect(), UPDATE, reader, "transactionid"):
        assert_chains(reader, [IDLE + "UPDATE hot AS holder"])


@pytest.mark.parametrize("lock, event", [(UPDATE, "transactionid"), ("LOCK hot", "relation")])
def test_the_holder_prepares_its_transaction(reader, connect, lock, event):
    holder, db = connect(), connect()
    holder.run(f"BEGIN; {lock}")
    with waiting(db, UPDATE, reader, event):
        assert_chains(reader, [IDLE + "BEGIN; " + lock[:8]])
        holder.run("PREPARE TRANSACTION 'held'")
        try:
            assert_chains(reader, ["a prepared transaction"])
            wait_until(lambda: activity(reader, db.pid).wait == f"Lock:{event}; blocked by a prepared transaction")
        finally:
            holder.run("ROLLBACK PREPARED 'held'")


def test_create_index_concurrently_waits_for_a_virtual_transaction(reader, connect):
    holder = connect()
    holder.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS old_snapshot")
    with waiting(connect(), "CREATE INDEX CONCURRENTLY ON hot (id)", reader, "virtualxid"):
        assert_chains(reader, ["AS old_snapshot"], wait="Lock:virtualxid")


def test_a_waiter_is_queued_behind_another(reader, connect):
    harmless, holder, db = connect(), connect(), connect()
    harmless.run("BEGIN; SELECT FROM cold AS harmless")
    holder.run("BEGIN; DELETE FROM cold AS holder WHERE false")
    with waiting(connect(), "BEGIN; LOCK cold IN SHARE MODE", reader, "relation"):
        with waiting(db, "DELETE FROM cold WHERE false", reader, "relation"):
            assert_chains(reader, ["AS holder"], ["IN SHARE MODE", "AS holder"])


def test_a_waiter_that_holds_the_lock_too_is_not_its_own_blocker(reader, connect):
    db, other = connect(), connect()
    db.run("BEGIN; SELECT FROM cold")
    other.run("BEGIN; SELECT FROM cold AS other")
    with waiting(db, "LOCK cold", reader, "relation"):
        assert_chains(reader, ["AS other"])


def test_a_deadlock_names_each_side_once(reader, connect):
    one, two = (connect(options="-c deadlock_timeout=1h") for _ in range(2))
    one.run("SELECT pg_advisory_lock(1)")
    two.run("SELECT pg_advisory_lock(2)")
    with waiting(one, "SELECT pg_advisory_lock(2) AS one", reader, "advisory"):
        with waiting(two, "SELECT pg_advisory_lock(1) AS two", reader, "advisory"):
            assert_chains(reader, ["AS one"], ["AS two"])


def worker_waits(reader, event):
    sql = "SELECT FROM pg_stat_activity WHERE backend_type = 'parallel worker' AND wait_event = %s"
    return reader.run(sql, event)


def parallel_session(connect):
    session = connect()
    session.set({**PARALLEL, "debug_parallel_query" if session.version >= 16 else "force_parallel_mode": "on"})
    return session


def test_a_parallel_worker_waits(reader, connect):
    holder = connect()
    holder.run("BEGIN; LOCK cold")
    with running(parallel_session(connect), "SELECT read_cold()"):
        wait_until(lambda: worker_waits(reader, "relation"))
        assert_chains(reader, ["LOCK cold"])


def test_a_parallel_worker_holds_the_lock_for_its_leader(reader, connect):
    leader, db = parallel_session(connect), connect()
    with running(leader, "SELECT hold_cold()"):
        wait_until(lambda: worker_waits(reader, "PgSleep"))
        with waiting(db, "BEGIN; LOCK cold", reader, "relation"):
            assert_chains(reader, ["hold_cold()"])
            wait_until(lambda: activity(reader, db.pid).wait == f"Lock:relation; blocked by {leader.pid}")


def test_replay_holds_the_lock_on_a_standby(cluster, connect):
    data = sandbox() / "clusters" / "blockers_standby"
    backup = ["pg_basebackup", "-h", str(cluster.data), "-D", str(data), "-R", "--checkpoint=fast", "--no-sync"]
    subprocess.run(as_server_user(backup), check=True)
    for socket_lock in data.glob(".s.PGSQL.*.lock"):
        socket_lock.unlink()
    limits = ["max_connections = 220", "max_prepared_transactions = 2", "max_standby_streaming_delay = -1"]
    with Cluster(data.name, [*SETTINGS, *limits]) as standby, reader_of(standby) as reader:
        with standby.connect() as early, standby.connect() as db:
            early.run("BEGIN; SELECT FROM cold AS early")
            connect().run("BEGIN; LOCK cold; SELECT pg_switch_wal()")
            wait_until(lambda: reader.run("SELECT FROM pg_locks WHERE NOT granted"))
            with waiting(db, "TABLE cold", reader, "relation"):
                assert (REPLAY, IDLE + "BEGIN; SELECT FROM cold AS early") in watch_waits(reader)
                early.run("COMMIT")
                wait_until(lambda: reader.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == 1)
                assert_chains(reader, [REPLAY])


def test_without_a_history_the_blocker_follows_the_lock():
    settings = ["shared_preload_libraries = pg_tsc_instr", "pg_tsc_instr.history_memory = 0"]
    with Cluster("blockers_no_history", settings) as server, ExitStack() as stack:
        a, b, c, watcher = (stack.enter_context(server.connect()) for _ in range(4))
        watcher.run("CREATE EXTENSION pg_tsc_instr")
        c.set({"pg_tsc_instr.profile": "all"})
        lock = "SELECT pg_advisory_lock(1)"
        a.run(f"BEGIN; {lock}")
        with waiting(b, lock, watcher, "advisory"), waiting(c, lock, watcher, "advisory"):
            wait_until(lambda: activity(watcher, c.pid).wait == f"Lock:advisory; blocked by {a.pid}")
            a.run("SELECT pg_advisory_unlock(1)")
            wait_until(lambda: activity(watcher, c.pid).wait == f"Lock:advisory; blocked by {b.pid}")
