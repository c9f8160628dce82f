"""Incidents in which EXPLAIN does not say where the time went, and the profile must."""

import time

import psycopg2
import pytest

from plans import wait_for_event
from profiles import ALL, STUCK, LogTail, Wire, last_profile, note, profile_of, profile_of_blocked, profile_of_failure
from test_differential import JIT

HELD_MS = 150
LOCK_INDEX = "ALTER INDEX account_pkey SET TABLESPACE pg_default"


@pytest.fixture
def account(db):
    db.run("CREATE TABLE account (id int PRIMARY KEY, balance int); INSERT INTO account VALUES (1, 0)")
    yield
    db.run("DROP TABLE account")


def test_timeout_in_a_do_block(db, cluster):
    db.set({"pg_tsc_instr.profile": "all", "pg_tsc_instr.log_min_duration": 100})
    db.run(STUCK.replace("600", "0"))
    log = LogTail(cluster)
    block = f"SET LOCAL statement_timeout = 400; DO $$ DECLARE n int; BEGIN {STUCK} INTO n; END $$"
    profile = profile_of_failure(db, block, psycopg2.errors.QueryCanceled)

    scan = profile.one("Seq Scan on dims")
    assert scan.active and scan.rows == 100 and scan.self_ms >= 100
    assert profile.top.label.startswith("DO $$") and profile.top.total_ms >= 300
    assert "cancelled" in note(db) and "stopped" in note(db, "Seq Scan on dims")
    (entry,) = log.entries("Seq Scan on dims")
    assert "stopped" in next(line for line in entry.splitlines() if "Seq Scan on dims" in line)


def test_cascade_to_an_unindexed_child(db):
    db.run(
        """CREATE TEMP TABLE orders (id int PRIMARY KEY);
        INSERT INTO orders SELECT generate_series(0, 999);
        CREATE TEMP TABLE items AS SELECT g % 1000 AS order_id FROM generate_series(1, 200000) g;
        ALTER TABLE items ADD CONSTRAINT owner FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE"""
    )
    profile = profile_of(db, "EXPLAIN ANALYZE DELETE FROM orders WHERE id < 50")
    scan = profile.one("Seq Scan on items")
    assert (scan.loops, scan.rows) == (50, 10000)
    assert scan.self_ms > 0.5 * profile.top.total_ms
    delete, statement, trigger, top = profile.callers(scan)
    assert delete.label == "Delete on items"
    assert (statement.kind, statement.loops) == ("statement", 50) and statement.label.startswith("DELETE FROM ONLY")
    assert (trigger.kind, trigger.label, trigger.loops) == ("trigger", "Trigger for constraint owner", 50)


@pytest.mark.parametrize("mode", ["auto", "sampled"])
def test_wait_for_a_row_lock(db, connect, account, mode):
    db.set_mode(mode)
    update = "UPDATE account SET balance = 1"
    node = profile_of_blocked(db, f"EXPLAIN ANALYZE {update}", connect(), update, HELD_MS).one("Update on account")
    assert node.self_ms >= 0.9 * HELD_MS
    assert node.waits["Lock:transactionid"] >= 0.5 * HELD_MS
    assert "Lock:transactionid" in note(db, "Update on account")


@pytest.mark.parametrize("prefix", ["EXPLAIN ANALYZE ", ""])
def test_wait_for_a_table_lock(db, connect, account, prefix):
    db.set({"pg_tsc_instr.profile": "explain" if prefix else "all"})
    profile = profile_of_blocked(db, f"{prefix}TABLE account", connect(), "LOCK account", HELD_MS)
    row = profile.one("Parsing and locks")
    assert row.self_ms >= 0.9 * HELD_MS and row.parent == profile.top.id and list(row.waits) == ["Lock"]


def test_wait_for_an_index_lock_in_planning(db, connect, account):
    profile = profile_of_blocked(db, "EXPLAIN ANALYZE TABLE account", connect(), LOCK_INDEX, HELD_MS)
    row = profile.one("Planning")
    assert row.kind == "planning" and row.self_ms >= 0.9 * HELD_MS
    assert row.waits["Lock:relation"] >= 0.5 * HELD_MS


def test_wait_for_an_index_lock_at_start_up(db, connect, account):
    db.run("SET enable_seqscan = off; PREPARE one AS SELECT * FROM account WHERE id = 1; EXECUTE one")
    profile = profile_of_blocked(db, "EXPLAIN ANALYZE EXECUTE one", connect(), LOCK_INDEX, HELD_MS)
    row = profile.one("Start-up")
    assert row.self_ms >= 0.9 * HELD_MS and row.waits["Lock:relation"] >= 0.5 * HELD_MS


def test_many_runs_of_a_quick_statement(timed):
    timed.run(
        """CREATE FUNCTION pg_temp.chatty() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        FOR i IN 1..60 LOOP PERFORM pg_sleep(0.001) FROM dims WHERE id + 0 = i; END LOOP; END $$"""
    )
    profile = profile_of(timed, "EXPLAIN ANALYZE SELECT pg_temp.chatty()")
    statement, scan = profile.one("SELECT pg_sleep"), profile.one("Seq Scan on dims")
    assert (statement.kind, statement.loops, scan.loops, scan.rows) == ("statement", 60, 60, 60)
    assert profile.path(scan) == ["Result", "chatty", "line 2: PERFORM", statement.label, scan.label]
    assert statement.total_ms >= 50


@pytest.mark.parametrize("mode", ["auto", "sampled"])
def test_subplan_with_a_million_loops(db, mode):
    db.set_mode(mode)
    profile = profile_of(db, "EXPLAIN ANALYZE SELECT count(*) FROM big WHERE (SELECT id + 1) > 0")
    subplan = profile.one("Result")
    assert (subplan.loops, subplan.rows) == (1000000, 1000000)
    assert subplan.total_ms > 1
    assert profile.callers(subplan)[0].label == "Seq Scan on big"


def test_cte_with_two_readers(timed):
    """Each reader is the first to ask for some of the rows, and one of those is slow."""
    cte = "SELECT id FROM dims WHERE CASE WHEN id IN (5, 150) THEN pg_sleep(0.1) IS NOT NULL ELSE true END"
    profile = profile_of(
        timed, f"EXPLAIN ANALYZE WITH c AS MATERIALIZED ({cte}) (SELECT * FROM c x LIMIT 10) UNION ALL TABLE c"
    )
    assert profile.one("Seq Scan on dims").self_ms >= 180
    assert [reader.rows for reader in profile.all("CTE Scan on c")] == [10, 200]


def test_jit(db):
    db.set(JIT | {"jit_inline_above_cost": 0, "jit_optimize_above_cost": 0})
    if not db.value("SELECT pg_jit_available()"):
        pytest.skip("the server has no JIT")
    timing = db.explain("SELECT sum(a * b), avg(a + id), max(b - a) FROM dims WHERE a <> b")["JIT"]["Timing"]
    profile = last_profile(db)
    jit = profile.one("JIT")
    assert jit.kind == "jit" and jit.self_ms >= 0.9 * (timing["Optimization"] + timing["Emission"])
    assert jit.self_ms <= 1.1 * timing["Total"] + 1
    assert profile.one("Aggregate").self_ms + profile.one("Seq Scan on dims").self_ms < jit.self_ms


@pytest.mark.parametrize("mode", ["auto", "system", "sampled"])
def test_client_that_is_slow_to_take_its_rows(cluster, connect, mode):
    with Wire(cluster, f"-c session_preload_libraries=pg_tsc_instr {ALL} -c pg_tsc_instr.mode={mode}") as client:
        client.query("SELECT repeat(note, 100) FROM facts WHERE id <= 2000").send()
        wait_for_event(connect(), client, "ClientWrite")
        time.sleep(HELD_MS / 1000)
        assert len(client.receive()) == 2000
        profile = last_profile(client)
    sending = profile.one("Sending rows")
    assert sending.self_ms >= 0.8 * HELD_MS and profile.top.rows == 2000
    assert mode == "system" or sending.waits["Client:ClientWrite"] >= 0.5 * HELD_MS
