"""Which statements are profiled, and which of them becomes the last profile."""

import time
from contextlib import suppress

import psycopg2
import pytest

from profiles import ALL, READERS, Profile, last_profile, ms_since, profile_of

COUNT = "SELECT count(*) FROM dims"


@pytest.mark.parametrize(
    "settings, sql, profiled",
    [
        ({}, f"EXPLAIN ANALYZE {COUNT}", True),
        ({}, f"EXPLAIN (ANALYZE, TIMING on, FORMAT JSON) {COUNT}", True),
        ({}, f"EXPLAIN (ANALYZE, TIMING off) {COUNT}", False),
        ({}, f"EXPLAIN (ANALYZE false) {COUNT}", False),
        ({}, f"EXPLAIN {COUNT}", False),
        ({}, COUNT, False),
        ({}, "DO 'BEGIN PERFORM FROM dims; END'", False),
        ({"profile": "all"}, COUNT, True),
        ({"profile": "all"}, f"EXPLAIN ANALYZE {COUNT}", True),
        ({"profile": "all"}, f"EXPLAIN {COUNT}", False),
        ({"profile": "off"}, f"EXPLAIN ANALYZE {COUNT}", False),
        ({"mode": "off"}, f"EXPLAIN ANALYZE {COUNT}", False),
        ({"mode": "off", "profile": "all"}, COUNT, False),
    ],
)
def test_settings_choose_the_statements(connect, settings, sql, profiled):
    session = connect(options=" ".join(f"-c pg_tsc_instr.{name}={value}" for name, value in settings.items()))
    session.run(sql)
    profile = Profile(session)
    assert bool(profile.rows) == profiled
    assert not profiled or (profile.top.label, profile.one("Seq Scan on dims").rows) == (COUNT, 200)


@pytest.mark.parametrize(
    "sql",
    [
        "DO $$ BEGIN PERFORM FROM dims; END $$",
        "CALL pg_temp.scan()",
        "CREATE TEMP TABLE copied AS TABLE dims",
        "COPY (TABLE dims) TO '/dev/null'",
        "INSERT INTO sink SELECT id FROM dims",
    ],
)
def test_all_covers_whatever_runs_a_plan(connect, sql):
    session = connect(options=ALL)
    session.run("CREATE TEMP TABLE sink (id int)")
    session.run("CREATE PROCEDURE pg_temp.scan() LANGUAGE plpgsql AS 'BEGIN PERFORM FROM dims; END'")
    profile, label = profile_of(session, sql), sql.replace("'/dev/null'", "$1")
    assert (profile.top.label, profile.top.loops, profile.one("Seq Scan on dims").rows) == (label, 1, 200)


def test_do_block_without_a_query(connect):
    assert profile_of(connect(options=ALL), "DO 'BEGIN END'").top.label == "DO $$ BEGIN END $$"


@pytest.mark.parametrize("function", READERS)
def test_nothing_to_show_comes_with_advice(connect, function):
    session = connect()
    assert session.run(f"SELECT * FROM {function}()") == []
    (notice,) = session.notices
    assert notice.startswith("NOTICE") and "pg_tsc_instr.profile" in notice


def test_advice_names_the_mode_when_that_is_off(connect):
    session = connect(options="-c pg_tsc_instr.mode=off")
    assert not Profile(session).rows and "pg_tsc_instr.mode" in session.notices[0]


@pytest.mark.parametrize("load", ["LOAD 'pg_tsc_instr'", "SELECT * FROM pg_tsc_profile()"])
def test_library_loaded_in_the_session(cluster, load):
    with cluster.connect() as session:
        session.run(load)
        assert profile_of(session, f"EXPLAIN ANALYZE {COUNT}").one("Seq Scan on dims").rows == 200


def test_library_loaded_in_the_middle_of_a_statement(cluster):
    with cluster.connect(options=ALL) as session:
        session.run("DO $$ BEGIN LOAD 'pg_tsc_instr'; PERFORM FROM dims; COMMIT; PERFORM FROM dims; END $$")
        assert profile_of(session, COUNT).one("Seq Scan on dims").rows == 200


@pytest.mark.parametrize("function", READERS)
def test_watching_says_that_it_needs_preloading(connect, function):
    session = connect()
    with pytest.raises(psycopg2.errors.ObjectNotInPrerequisiteState, match="shared_preload_libraries"):
        session.run(f"SELECT * FROM {function}(%s)", connect().pid)
    status = session.status()["can_be_watched"]
    assert status.startswith("no: ") and "shared_preload_libraries" in status


def test_activity_says_that_it_needs_preloading(connect):
    with pytest.raises(psycopg2.errors.ObjectNotInPrerequisiteState, match="shared_preload_libraries"):
        connect().run("SELECT * FROM pg_tsc_activity()")


@pytest.mark.parametrize(
    "sql",
    [
        *(f"SELECT * FROM {function}()" for function in READERS),
        "SELECT count(*) FROM dims, pg_tsc_profile()",
        "EXPLAIN ANALYZE SELECT * FROM pg_tsc_profile()",
        "DO 'BEGIN PERFORM FROM dims; PERFORM FROM pg_tsc_profile_nodes(); END'",
        "CREATE TEMP TABLE kept AS SELECT * FROM pg_tsc_profile_nodes()",
        "COPY (SELECT pg_tsc_stacks()) TO '/dev/null'",
        "BEGIN; DECLARE c CURSOR FOR SELECT * FROM pg_tsc_profile(); FETCH 1 c; FETCH ALL c; COMMIT",
        "BEGIN; SAVEPOINT s; ROLLBACK TO s; ROLLBACK",
        "SET work_mem = '5MB'; SHOW work_mem; RESET work_mem",
        "PREPARE p AS SELECT 1; DEALLOCATE p",
        "EXPLAIN TABLE dims",
        "CREATE TEMP TABLE empty (id int)",
        "VACUUM dims",
    ],
)
def test_last_profile_stays(connect, sql):
    session = connect(options=ALL)
    before = profile_of(session, COUNT)
    session.run(sql)
    assert Profile(session).rows == before.rows


@pytest.mark.parametrize("sql", ["SELEC 1", "TABLE nowhere", "SELECT 1 / (count(*) * 0) FROM pg_tsc_profile()"])
def test_last_profile_outlives_a_failure_to_parse_or_to_read(connect, sql):
    session = connect(options=ALL)
    before = profile_of(session, COUNT)
    with pytest.raises(psycopg2.Error):
        session.run(sql)
    assert Profile(session).rows == before.rows


def test_discard_all_clears_it(connect):
    session = connect()
    profile_of(session, f"EXPLAIN ANALYZE {COUNT}")
    session.run("DISCARD PLANS")
    assert Profile(session).rows
    session.run("DISCARD ALL")
    assert not Profile(session).rows


def test_each_statement_of_a_string_stands_alone(connect):
    """The string's start is not the second statement's own."""
    session = connect(options=ALL)
    began = time.monotonic()
    session.run(f"SELECT pg_sleep(0.1) AS first;\n  {COUNT}; SET application_name = 'third'")
    profile = last_profile(session)
    assert profile.top.label == COUNT and profile.top.total_ms <= ms_since(began) - 100


def test_setting_changed_by_the_statement_itself(connect):
    session = connect(options=ALL)
    block = "DO $$ BEGIN PERFORM FROM dims; SET pg_tsc_instr.profile = off; PERFORM FROM facts; END $$"
    assert profile_of(session, block).one("Seq Scan on dims").rows == 200
    session.run("DO $$ BEGIN SET pg_tsc_instr.profile = 'all'; PERFORM FROM facts; END $$")
    assert profile_of(session, COUNT).top.label == COUNT


@pytest.mark.parametrize("value", [1, 999], ids=["finished", "failed"])
def test_utility_statement_with_a_query_inside_is_not_the_last_profile(connect, value):
    session = connect(options=ALL)
    session.run(
        f"""CREATE TEMP TABLE referred (id int PRIMARY KEY); INSERT INTO referred VALUES (1);
        CREATE TEMP TABLE referring AS SELECT {value} AS id;
        CREATE FUNCTION pg_temp.known(n int) RETURNS bool LANGUAGE plpgsql
        AS 'BEGIN RETURN (SELECT 1 / count(*) FROM referred WHERE id = n); END'"""
    )
    session.run("TABLE dims")
    for constraint in ("FOREIGN KEY (id) REFERENCES referred", "CHECK (pg_temp.known(id))"):
        with suppress(psycopg2.errors.ForeignKeyViolation, psycopg2.errors.DivisionByZero):
            session.run(f"ALTER TABLE referring ADD {constraint}")
        assert last_profile(session).top.label == "TABLE dims"
