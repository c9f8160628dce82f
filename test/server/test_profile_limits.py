"""Hostile text and huge statements: bounded memory, linear time, and the statement still succeeds."""

import os
from pathlib import Path

import psycopg2
import pytest

from profiles import OVERFLOW, Profile, everything_shown, last_profile, profile_of, profile_of_failure, report
from profiles import stacks, watchable_cluster

cluster = watchable_cluster("max_locks_per_transaction = 256")

MAX_ROWS = 50000
MAX_DEPTH = 256
MB = 1024 * 1024


def memory(session):
    return session.value("SELECT sum(used_bytes) FROM pg_backend_memory_contexts")


def cpu_seconds(session):
    """Leaves out the kernel's time. In a virtual machine, a page that is new to the host can cost ten times as much."""
    fields = Path(f"/proc/{session.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return int(fields[11]) / os.sysconf("SC_CLK_TCK")


def run_within_a_multiple_of_stock(session, sql):
    """Compares CPU time, which other processes do not lengthen, and only so as to catch a quadratic cost."""
    used = []
    for scope in ("off", "all"):
        session.run(f"SET pg_tsc_instr.profile = '{scope}'")
        before = cpu_seconds(session)
        session.run(sql)
        used.append(cpu_seconds(session) - before)
    assert used[1] < 5 * used[0] + 0.7


def test_names_and_text_stay_text(connect):
    session = connect()
    name = 'a;b 7\nc\r"d\t%s'
    quoted = '"' + name.replace('"', '""') + '"'
    session.run(f"CREATE TEMP TABLE {quoted} AS SELECT 1 AS id")
    sql = f"SELECT ';x 99\n', pg_sleep(0.01) FROM {quoted}"
    profile = profile_of(session, sql)
    assert (profile.top.label, profile.one("Seq Scan").label) == (sql, f"Seq Scan on {quoted}")
    assert not [row for row in report(session) if set(row.node) & set("\n\r\t")]
    for frames, _ in stacks(session):
        assert len([frame for frame in frames if frame != "Timeout:PgSleep"]) <= 2, frames


@pytest.mark.parametrize("character", ["é", "漢", "🐘"])
def test_no_cut_splits_a_character(connect, character):
    """The client's decoder rejects half a character, and so does the conversion to JSON."""
    session = connect(client_encoding="UTF8")
    for padding in range(len(character.encode())):
        text = "x" * padding + character * (MB // len(character.encode()) + 9)
        session.run(f"SELECT FROM dims \"{text[:15]}\" WHERE '{text}' > ''")
        label = last_profile(session).top.label
        assert MB - 8 <= len(label.encode()) <= MB + 8 and character in label[-8:]
        assert character in report(session)[0].node and character in stacks(session)[0][0][0]


def test_recursion_past_the_depth_limit(connect):
    session = connect()
    session.run(
        """CREATE FUNCTION pg_temp.dive(n int) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        IF n = 0 THEN PERFORM pg_sleep(0.05); RETURN 0; END IF;
        RETURN (SELECT pg_temp.dive(n - 1) + 1); END $$"""
    )
    assert session.value("SELECT pg_temp.dive(200)") == 200
    profile = last_profile(session)
    assert 200 < max(len(profile.callers(row)) for row in profile.rows) <= MAX_DEPTH
    assert profile.one(OVERFLOW).kind == "other" and profile.one(OVERFLOW).self_ms >= 45
    assert OVERFLOW in everything_shown(session)

    profile = profile_of_failure(session, "SELECT pg_temp.dive(-1)", psycopg2.errors.StatementTooComplex)
    assert profile.one(OVERFLOW).active
    assert not profile_of(session, "TABLE dims").all(OVERFLOW)


def test_different_statements_without_end(connect):
    session, count = connect(), int(os.environ.get("DYNAMIC_STATEMENTS", 30000))
    before = memory(session)
    run_within_a_multiple_of_stock(
        session, f"DO $$ BEGIN FOR i IN 1..{count} LOOP EXECUTE 'SELECT 1 AS c' || i; END LOOP; END $$"
    )
    profile = last_profile(session)
    assert 0.5 * MAX_ROWS < len(profile.rows) <= MAX_ROWS and profile.one(OVERFLOW).self_ms > 0
    assert memory(session) - before < 32 * MB
    for _ in range(3):
        session.run("SELECT 1")
    assert memory(session) - before < 2 * MB


def test_long_statements_without_end(connect):
    session = connect()
    before = memory(session)
    session.run("DO $$ BEGIN FOR i IN 1..100 LOOP EXECUTE format('SELECT%500000s c%s', 1, i); END LOOP; END $$")
    assert session.value("SELECT count(*) FROM pg_tsc_profile_nodes() WHERE label = %s", OVERFLOW) == 1
    assert memory(session) - before < 40 * MB


def test_five_thousand_partitions(connect):
    """In two levels, since one takes quadratic time to create."""
    session = connect()
    session.run(
        """DO $$ BEGIN
        CREATE TABLE wide (a int, b int) PARTITION BY LIST (a);
        FOR a IN 1..100 LOOP
            EXECUTE format('CREATE TABLE wide_%s PARTITION OF wide FOR VALUES IN (%1$s) PARTITION BY LIST (b)', a);
            FOR b IN 1..50 LOOP
                EXECUTE format('CREATE TABLE wide_%s_%s PARTITION OF wide_%1$s FOR VALUES IN (%2$s)', a, b);
            END LOOP;
            COMMIT;
        END LOOP;
        INSERT INTO wide VALUES (100, 50); END $$"""
    )
    run_within_a_multiple_of_stock(session, "SELECT count(*) FROM wide")
    profile = last_profile(session)
    assert len(profile.all("Seq Scan on wide_")) == 5000 and not profile.all(OVERFLOW)
    assert profile.one("Seq Scan on wide_100_50").rows == 1
    assert report(session) and stacks(session)


def test_statements_leave_no_memory_behind(connect):
    session = connect()
    used = []
    for _ in range(3):
        for _ in range(100):
            session.run("BEGIN; DECLARE c CURSOR FOR TABLE dims; FETCH c; DO 'BEGIN PERFORM FROM dims; END'")
            with pytest.raises(psycopg2.errors.DivisionByZero):
                session.run("SELECT 1 / a FROM dims")
            session.run("ROLLBACK")
            assert Profile(session).rows
        used.append(memory(session))
    assert used[2] - used[1] < 4000


def test_many_statements_in_one_string(connect):
    """Finding a statement's text must not take time in proportion to what comes before it."""
    statement = "SELECT 1 FROM dims LIMIT 0" + " " * 200 + ";"
    run_within_a_multiple_of_stock(connect(), f"DO $$ BEGIN EXECUTE repeat('{statement}', 30000); END $$")


def test_long_statement_that_runs_often(connect):
    session = connect()
    long_text = f"PERFORM FROM dims {' ' * 900000} LIMIT 0"
    run_within_a_multiple_of_stock(session, f"DO $$ BEGIN FOR i IN 1..30000 LOOP {long_text}; END LOOP; END $$")
    assert last_profile(session).one("SELECT FROM dims").loops == 30000


def test_sql_function_recurses_three_quarters_as_deep(connect):
    session = connect()
    session.run(
        """CREATE TEMP SEQUENCE depth; SET check_function_bodies = off;
        CREATE FUNCTION pg_temp.dive(n bigint) RETURNS bigint LANGUAGE sql
        AS $$ SELECT pg_temp.dive(nextval('depth')) $$"""
    )
    depths = []
    for settings in ("mode = off", "mode = auto"):
        session.run(f"ALTER SEQUENCE depth RESTART; SET pg_tsc_instr.{settings}")
        with pytest.raises(psycopg2.errors.StatementTooComplex):
            session.run("SELECT pg_temp.dive(0)")
        depths.append(session.value("SELECT currval('depth')"))
    assert depths[1] >= 0.75 * depths[0]


def test_hot_run_whose_callees_are_beyond_the_limits(connect):
    """Its nodes have their rows from before the profile was full, and call statements that have none."""
    session = connect(options="-c pg_tsc_instr.mode=sampled")
    session.run(
        """CREATE FUNCTION pg_temp.novel() RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE format('SELECT 1 AS %I', random()); RETURN 1; END $$;
        CREATE FUNCTION pg_temp.many() RETURNS SETOF int LANGUAGE plpgsql AS $$ BEGIN
            FOR i IN 1..20000 LOOP
                IF i % 4 = 1 THEN RETURN QUERY EXECUTE 'SELECT pg_temp.novel()'; END IF;
                EXECUTE 'SELECT 1 AS c' || i;
            END LOOP;
        END $$"""
    )
    profile = profile_of(session, "SELECT count(*) FROM pg_temp.many()")
    statement = profile.one("SELECT pg_temp.novel()")
    assert (statement.loops, statement.rows) == (5000, 5000) and profile.all(OVERFLOW)
    assert profile.one("Storing rows").error_ms > 0
