"""Prepared statements, cursors and the extended protocol, where a statement is not one call."""

import subprocess
import time

import psycopg2
import pytest

from harness import sandbox
from profiles import ALL, Profile, Wire, last_profile, ms_since, profile_of, profile_of_failure

OPTIONS = f"-c session_preload_libraries=pg_tsc_instr {ALL}"
IDLE_MS = 100

# Takes at least 2 ms a row.
SLOW_ROWS = "SELECT id, pg_sleep(0.002) FROM dims"


@pytest.fixture
def db(db):
    db.set({"pg_tsc_instr.profile": "all"})
    return db


@pytest.fixture
def client(cluster):
    with Wire(cluster, OPTIONS) as wire:
        yield wire


@pytest.mark.parametrize("prefix", ["", "EXPLAIN ANALYZE "])
def test_execute_shows_the_prepared_text(db, prefix):
    db.run("SELECT 'before'; PREPARE p (int) AS SELECT count(*) FROM dims WHERE a = $1; SELECT 'after'")
    for _ in range(8):
        profile = profile_of(db, f"{prefix}EXECUTE p (3)")
        assert profile.top.label.endswith("SELECT count(*) FROM dims WHERE a = $1")
        assert "before" not in profile.top.label
        assert (profile.top.loops, profile.one("Seq Scan on dims").rows) == (1, 20)
    assert not profile.all("Planning")


def test_cursor_sums_its_fetches_without_the_idle_time(db):
    began = time.monotonic()
    db.run(f"BEGIN; DECLARE c CURSOR FOR {SLOW_ROWS}; FETCH 5 c")
    assert last_profile(db).one("Seq Scan on dims").rows == 5
    time.sleep(IDLE_MS / 1000)
    assert profile_of(db, "SELECT 1").top.label == "SELECT 1"
    db.run("FETCH 5 c")
    profile = last_profile(db)
    scan = profile.one("Seq Scan on dims")
    assert profile.top.label.startswith("DECLARE c") and profile.active() == []
    assert (scan.loops, scan.rows) == (1, 10) and scan.self_ms >= 18
    assert profile.top.total_ms <= ms_since(began) - IDLE_MS


def test_closing_a_cursor_is_no_run_of_it(db):
    db.run("BEGIN; DECLARE c CURSOR FOR TABLE dims; DECLARE d CURSOR FOR TABLE facts; FETCH c; FETCH d; SELECT 1")
    db.run("CLOSE c; COMMIT")
    assert last_profile(db).top.label == "SELECT 1"


def test_cursors_in_turns(timed):
    timed.run("BEGIN; DECLARE dims SCROLL CURSOR FOR TABLE dims; DECLARE facts CURSOR FOR TABLE facts")
    for turn in range(1, 4):
        for table, step in (("dims", 7), ("facts", 3000)):
            timed.run(f"MOVE {step} {table}")
            assert last_profile(timed).one(f"Seq Scan on {table}").rows == turn * step
    timed.run("MOVE ABSOLUTE 0 dims; MOVE 4 dims")
    scan = last_profile(timed).one("Seq Scan on dims")
    assert (scan.loops, scan.rows) == (2, 25)


def test_cursor_that_fails(db):
    db.run("BEGIN; DECLARE c CURSOR FOR SELECT 1 / (150 - id) FROM dims; FETCH 100 c")
    scan = profile_of_failure(db, "FETCH 100 c", psycopg2.errors.DivisionByZero).one("Seq Scan on dims")
    assert scan.active and scan.rows == 150


def test_cursor_held_past_its_transaction(db):
    db.run("BEGIN; DECLARE c CURSOR WITH HOLD FOR TABLE dims; FETCH 5 c; COMMIT")
    last_profile(db)
    profile = profile_of(db, "SELECT 1")
    assert len(db.run("FETCH ALL c")) == 195
    assert Profile(db).rows == profile.rows


def test_parse_bind_and_execute_without_the_idle_time(client):
    sql = "SELECT count(*) FROM dims WHERE a = $1"
    client.run("BEGIN")
    began = time.monotonic()
    client.parse(sql).sync()
    time.sleep(IDLE_MS / 1000)
    client.bind("3").sync()
    time.sleep(IDLE_MS / 1000)
    assert client.execute().sync() == [["20"]]
    profile = last_profile(client)
    assert (profile.top.label, profile.one("Seq Scan on dims").rows, profile.one("Planning").loops) == (sql, 20, 1)
    assert profile.top.total_ms <= ms_since(began) - 2 * IDLE_MS


def test_portal_is_the_last_profile_before_it_is_dropped(client):
    client.run("BEGIN")
    client.parse("TABLE dims").bind(portal="first").execute("first").sync()
    assert last_profile(client).top.label == "TABLE dims"
    client.run("SELECT 1")
    client.run("COMMIT")
    assert last_profile(client).top.label == "SELECT 1"


def test_portal_that_never_runs_is_no_profile(client):
    client.run("SELECT 1")
    client.parse("TABLE dims").bind().sync()
    assert last_profile(client).top.label == "SELECT 1"


def test_suspended_portals_in_turns(client):
    client.run("BEGIN")
    began = time.monotonic()
    client.parse(SLOW_ROWS).bind(portal="slow").parse("TABLE facts").bind(portal="quick").sync()
    for turn in (1, 2):
        time.sleep(IDLE_MS / 1000)
        assert len(client.execute("slow", 5).sync()) == 5
        profile = last_profile(client)
        assert (profile.top.label, profile.top.loops, profile.top.rows) == (SLOW_ROWS, 1, 5 * turn)
        assert profile.one("Seq Scan on dims").self_ms >= 9 * turn
        assert profile.top.total_ms <= ms_since(began) - turn * IDLE_MS
        client.execute("quick", 100).sync()
        assert last_profile(client).one("Seq Scan on facts").rows == 100 * turn


def test_pipeline_keeps_its_statements_apart(client):
    began = time.monotonic()
    client.parse("SELECT pg_sleep(0.1)").bind().execute().parse("TABLE dims").bind().execute().sync()
    profile = last_profile(client)
    assert profile.top.label == "TABLE dims" and profile.top.total_ms <= ms_since(began) - 100


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 / (150 - id) FROM dims",
        "EXPLAIN ANALYZE SELECT 1 / (150 - id) FROM dims",
        "INSERT INTO watched SELECT 1 / (150 - id) FROM dims",
        "DO 'BEGIN PERFORM 1 / (150 - id) FROM dims; END'",
    ],
)
def test_failure_over_the_extended_protocol(client, sql):
    with pytest.raises(psycopg2.DatabaseError, match="division by zero"):
        client.parse(sql).bind().execute().sync()
    scan = last_profile(client).one("Seq Scan on dims")
    assert scan.active and scan.rows == 150


def test_reading_over_the_extended_protocol_does_not_disturb(client):
    client.run("TABLE dims")
    client.parse("SELECT label FROM pg_tsc_profile_nodes()", "read").sync()
    client.run("BEGIN")
    for rows in (0, 1, 0):
        assert client.bind(statement="read").execute(rows=rows).sync()[0] == ["TABLE dims"]


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
def test_pgbench(cluster, protocol):
    script = sandbox() / "profile.sql"
    script.write_text(
        """\\set n random(1, 200)
        BEGIN;
        SELECT count(*) FROM dims WHERE id + 0 < :n;
        SELECT 1 / count(*) FROM pg_tsc_profile_nodes() WHERE label = 'Seq Scan on dims' AND rows = :n AND loops = 1;
        END;"""
    )
    command = ["pgbench", "-n", "-h", cluster.data, "-t50", "-M", protocol, "-f", script, f"options='{OPTIONS}'"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
