"""Statements whose profile takes an unusual way: cursors, rules, rethrown errors, utilities in a loop."""

import psycopg2
import pytest

from profiles import ALL, LogTail, Wire, last_profile, note, profile_of, profile_of_failure


@pytest.fixture
def db(connect):
    return connect(options=ALL)


def test_cursor_fetched_by_a_function_shows_only_its_declaration(db):
    db.run("BEGIN; SELECT 'other'; DECLARE c CURSOR FOR SELECT * FROM dims")
    profile = profile_of(db, "DO $$ DECLARE c refcursor = 'c'; BEGIN MOVE FORWARD 5 FROM c; END $$")
    assert profile.one("DECLARE c").rows == 5 and "other" not in repr(profile)


def test_rule_over_the_extended_protocol_is_one_profile(db, cluster):
    db.run("CREATE TABLE ruled (n int); CREATE TABLE copied (n int)")
    db.run("CREATE RULE copy AS ON INSERT TO ruled DO ALSO INSERT INTO copied VALUES (new.n)")
    with Wire(cluster, f"-c session_preload_libraries=pg_tsc_instr {ALL}") as wire:
        wire.parse("/* one; two */ INSERT INTO ruled VALUES (1)").bind().execute().sync()
        assert len(last_profile(wire).all("Insert on")) == 2
    db.run("DROP TABLE ruled, copied")


def test_waits_are_sampled_between_utility_statements(db):
    body = "SET LOCAL work_mem = '5MB'; PERFORM pg_sleep(0.0001)"
    sleep = profile_of(db, f"DO $$ BEGIN FOR i IN 1..300 LOOP {body}; END LOOP; END $$").one("Result")
    assert sleep.waits.get("Timeout:PgSleep", 0) >= 0.4 * 300


def test_error_that_passes_an_exception_block_keeps_its_place(db):
    sql = "DO 'BEGIN PERFORM FROM dims WHERE 1 / (id - 100) = 5; EXCEPTION WHEN no_data_found THEN END'"
    assert profile_of_failure(db, sql, psycopg2.errors.DivisionByZero).is_active("Seq Scan on dims")


def test_cursor_whose_planning_ran_a_plan_is_logged(db, cluster):
    db.run("CREATE FUNCTION pg_temp.one() RETURNS int LANGUAGE plpgsql STABLE AS 'BEGIN RETURN (SELECT 1); END'")
    db.run("SET pg_tsc_instr.log_min_duration = 100")
    log = LogTail(cluster)
    db.run("BEGIN; DECLARE c CURSOR FOR SELECT pg_sleep(0.1) FROM dims WHERE id = pg_temp.one(); FETCH ALL c; COMMIT")
    assert len(log.entries("Timeout:PgSleep")) == 1


def test_cursor_that_an_abort_ends_did_not_finish(db):
    db.run("BEGIN; DECLARE c CURSOR FOR SELECT * FROM dims; FETCH c; ROLLBACK")
    assert "suspended" in note(db)


def test_every_one_of_many_triggers_has_its_row(db):
    db.run("CREATE TEMP TABLE busy (n int)")
    db.run(
        "CREATE FUNCTION pg_temp.fire() RETURNS trigger LANGUAGE plpgsql"
        " AS 'BEGIN PERFORM FROM dims LIMIT 1; RETURN NULL; END'"
    )
    for i in range(300):
        db.run(f"CREATE TRIGGER t{i} AFTER INSERT ON busy EXECUTE FUNCTION pg_temp.fire()")
    profile = profile_of(db, "INSERT INTO busy VALUES (1)")
    assert len(profile.all("Trigger")) == 300
    assert sum(row.loops for row in profile.all("Seq Scan on dims")) == 300
