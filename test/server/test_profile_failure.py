"""A statement that fails keeps its profile, with the calls that were in progress."""

import time

import psycopg2
import pytest

from harness import PARALLEL
from profiles import STUCK, Profile, last_profile, note, profile_of, profile_of_failure, waiting

DIVISION = psycopg2.errors.DivisionByZero
FAILING = "SELECT count(*) FROM facts WHERE 1 / (15000 - id) IS NOT NULL"


@pytest.fixture
def db(db):
    db.set({"pg_tsc_instr.profile": "all"})
    return db


@pytest.mark.parametrize("prefix", ["", "EXPLAIN ANALYZE "])
def test_error(timed, prefix):
    profile = profile_of_failure(timed, prefix + FAILING, DIVISION)
    scan = profile.one("Seq Scan on facts")
    assert (scan.loops, scan.rows) == (1, 14999) and scan.self_ms > 0
    assert profile.active() == [FAILING, "Aggregate", "Seq Scan on facts"]
    assert "failed" in note(timed) and "stopped" in note(timed, "Seq Scan on facts")
    assert profile_of(timed, "SELECT count(*) FROM dims").active() == []


def test_cancel_closes_the_open_calls_at_that_moment(timed, connect):
    with waiting(timed, STUCK, connect()) as statement:
        time.sleep(0.1)
    assert isinstance(statement.exception(), psycopg2.errors.QueryCanceled)
    profile = last_profile(timed)
    assert profile.one("Seq Scan on dims").self_ms >= 80 and "cancelled" in note(timed)
    time.sleep(0.01)
    assert Profile(timed).rows == profile.rows


def test_lock_timeout(db, connect):
    connect().run("SELECT pg_advisory_lock(11)")
    sql = "SET LOCAL lock_timeout = 100; SELECT pg_advisory_lock(11)"
    node = profile_of_failure(db, sql, psycopg2.errors.LockNotAvailable).one("Result")
    assert node.active and node.waits["Lock:advisory"] >= 50


def test_failure_in_planning(db):
    profile = profile_of_failure(db, "EXPLAIN ANALYZE SELECT 1 / 0 FROM dims", DIVISION)
    assert profile.active() == ["SELECT 1 / 0 FROM dims", "Planning"]


def test_failure_at_start_up(db):
    db.run("SET ROLE pg_monitor")
    profile = profile_of_failure(db, "TABLE dims", psycopg2.errors.InsufficientPrivilege)
    assert profile.active() == ["TABLE dims", "Start-up"]


def test_failure_under_a_hash(db):
    sql = "SELECT FROM facts f JOIN dims d ON f.a = d.id WHERE 1 / (150 - d.id) IS NOT NULL"
    profile = profile_of_failure(db, sql, DIVISION)
    assert profile.active() == [sql, "Hash Join", "Hash", "Seq Scan on dims d"]
    assert profile.one("Seq Scan on dims").rows == 150


def test_failure_in_a_cte_marks_the_reader_that_pulled(db):
    cte = "WITH c AS MATERIALIZED (SELECT 1 / (150 - id) FROM dims)"
    profile = profile_of_failure(db, f"{cte} (SELECT * FROM c x LIMIT 9) UNION ALL SELECT * FROM c y", DIVISION)
    assert set(profile.active()[1:]) == {"Append", "CTE Scan on c y", "Seq Scan on dims"}


def test_failure_in_a_foreign_key(db):
    db.run("CREATE TEMP TABLE a (id int PRIMARY KEY); CREATE TEMP TABLE b (id int CONSTRAINT b_a REFERENCES a)")
    db.run("INSERT INTO a VALUES (1), (2)")
    profile = profile_of_failure(db, "INSERT INTO b VALUES (1), (2), (3)", psycopg2.errors.ForeignKeyViolation)
    assert profile.active()[1:] == ["Trigger for constraint b_a"]
    assert profile.one("Trigger").loops == 3

    # From 19, such a check goes straight to the index.
    assert [query.loops for query in profile.all("SELECT 1 FROM ONLY")] == [3] * (db.version < 19)


def test_names_outlive_a_rollback(db):
    db.run("BEGIN; CREATE TABLE fleeting AS SELECT 0 AS id")
    assert profile_of_failure(db, "SELECT 1 / id FROM fleeting", DIVISION).one("Seq Scan on fleeting").active


def test_failure_under_a_savepoint(db):
    db.run("BEGIN; SAVEPOINT s")
    with pytest.raises(DIVISION):
        db.run(FAILING)
    db.run("ROLLBACK TO s")
    assert last_profile(db).one("Seq Scan on facts").rows == 14999


def test_caught_errors_do_not_end_the_statement(timed):
    block = """DO $$ BEGIN
        FOR i IN 1..3 LOOP BEGIN
            PERFORM FROM dims WHERE CASE id WHEN 50 THEN 1 / length(pg_sleep(0.01)::text) = 1 ELSE true END;
        EXCEPTION WHEN division_by_zero THEN END; END LOOP;
        PERFORM pg_sleep(0.2);
    END $$"""
    profile = profile_of(timed, block)
    scan, after = profile.one("Seq Scan on dims"), profile.one("SELECT pg_sleep($1)")
    assert (scan.loops, scan.rows, profile.one("SELECT FROM dims").loops) == (3, 150, 3)
    assert scan.self_ms >= 27 and after.total_ms >= 180 and profile.outer(after) is profile.top
    assert profile.active() == [] and "failed" not in note(timed)


def test_errors_caught_under_a_node(timed):
    timed.run(
        """CREATE FUNCTION pg_temp.try(n int) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
        PERFORM 1 / n FROM generate_series(1, 1); RETURN true;
        EXCEPTION WHEN division_by_zero THEN RETURN false; END $$"""
    )
    profile = profile_of(timed, "SELECT count(*) FROM dims WHERE pg_temp.try(a)")
    scan = profile.one("Seq Scan on dims")
    assert scan.rows == 180 and profile.active() == []
    assert {profile.outer(row).id for row in profile.all("SELECT 1 / n")} == {scan.id}


def test_only_the_last_error_marks_calls(db):
    block = f"""DO $$ BEGIN
        BEGIN PERFORM 1 / a FROM dims; EXCEPTION WHEN division_by_zero THEN END;
        COMMIT; EXECUTE '{FAILING}';
    END $$"""
    profile = profile_of_failure(db, block, DIVISION)
    failing = "SELECT count(*) FROM facts WHERE $1 / ($2 - id) IS NOT NULL"
    assert profile.active()[2:] == ["line 3: EXECUTE", failing, "Aggregate", "Seq Scan on facts"]
    assert profile.one("Seq Scan on dims").loops == 1


def test_error_in_a_worker(db):
    db.set(PARALLEL | {"parallel_leader_participation": "off"})
    with pytest.raises(DIVISION):
        db.run(FAILING)
    assert Profile(db).is_active("Gather") and "failed" in note(db)
