"""The ticks that sample waits harm nothing: they cut no sleep short, and foreign code gets none."""

import time

import pytest

from plans import wait_until
from profiles import ALL, Profile, last_profile, profile_of, running

# Long enough for ticks to have begun.
WARM_UP = "pg_sleep(0.02)"


@pytest.fixture(params=["auto", "sampled"])
def db(db, request):
    """Unlike the schema's declaration of that C function, this one is volatile, and so foreign code."""
    db.run("CREATE FUNCTION pg_temp.interruptions(ms int) RETURNS int AS 'meddler', 'meddler_interruptions' LANGUAGE C")
    db.set({"pg_tsc_instr.profile": "all", "pg_tsc_instr.mode": request.param})
    return db


def seconds_for(session, sql):
    began = time.monotonic()
    session.run(sql)
    return time.monotonic() - began


def test_foreign_code_gets_no_tick(db):
    assert db.value(f"SELECT pg_temp.interruptions(40) FROM {WARM_UP}") == 0
    profile = last_profile(db)
    assert {row.waits is None for row in profile.rows} == {True} and profile.top.total_ms >= 60
    assert profile_of(db, f"SELECT {WARM_UP}").one("Result").waits


def test_shot_left_by_an_earlier_statement_misses_foreign_code(db):
    db.run("SELECT pg_temp.interruptions(0)")
    for _ in range(3):
        assert db.value("SELECT 1; SELECT pg_temp.interruptions(20)") == 0


def test_foreign_code_reached_late_and_again_after_a_commit(db):
    db.run(
        f"""DO $$ BEGIN FOR i IN 1..2 LOOP
            PERFORM {WARM_UP}; ASSERT pg_temp.interruptions(20) = 0; COMMIT;
        END LOOP; END $$"""
    )


def test_foreign_code_cached_by_an_earlier_statement_of_the_transaction(db):
    db.run("CREATE FUNCTION pg_temp.f() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN pg_temp.interruptions(20); END'")
    db.run("BEGIN")
    assert [db.value(f"SELECT pg_temp.f() FROM {WARM_UP}") for _ in range(2)] == [0, 0]


def test_perl_sleeps_its_full_time(db):
    if not db.run("SELECT 1 FROM pg_available_extensions WHERE name = 'plperl'"):
        pytest.skip("the server has no PL/Perl")
    db.run("CREATE EXTENSION IF NOT EXISTS plperl")
    db.run("CREATE FUNCTION pg_temp.doze() RETURNS void LANGUAGE plperl AS 'select(undef, undef, undef, 0.1)'")
    assert seconds_for(db, "DO LANGUAGE plperl 'select(undef, undef, undef, 0.1)'") >= 0.1
    assert seconds_for(db, f"SELECT pg_temp.doze() FROM {WARM_UP}") >= 0.12


def test_idle_backend_is_left_alone(db):
    def wakeups():
        with open(f"/proc/{db.pid}/status") as status:
            return int(next(line for line in status if line.startswith("voluntary")).split()[1])

    db.run(f"SELECT {WARM_UP}")
    before = wakeups()
    time.sleep(0.15)
    assert wakeups() - before <= 3


def test_drop_database_keeps_its_patience(connect):
    """It gives other sessions 50 sleeps of 100 ms to leave, and ticks would end each of them early."""
    session, observer = connect(options=f"{ALL} -c pg_tsc_instr.sample_interval=0.1"), connect()
    session.run("CREATE DATABASE doomed")
    guest = connect(dbname="doomed")
    session.run("SELECT 1")
    with running(session, "DROP DATABASE doomed") as drop:
        wait_until(lambda: observer.run("SELECT 1 FROM pg_locks WHERE pid = %s AND locktype = 'object'", session.pid))
        time.sleep(0.7)
        guest.connection.close()
        assert drop.exception() is None


@pytest.mark.parametrize("form", ["VACUUM lazy", "ANALYZE lazy", f"DO 'BEGIN PERFORM {WARM_UP}; ANALYZE lazy; END'"])
def test_vacuums_delay_is_not_cut_short(connect, form):
    session = connect(options=f"{ALL} -c pg_tsc_instr.sample_interval=0.1")
    session.run("CREATE TABLE lazy WITH (fillfactor = 10) AS SELECT generate_series(1, 150) AS id")
    try:
        session.run("SET vacuum_cost_delay = 20; SET vacuum_cost_limit = 1")
        assert seconds_for(session, form) >= 0.12
    finally:
        session.run("DROP TABLE lazy")


def test_ticks_resume_after_a_utility_statement(db):
    profile = profile_of(db, "DO 'BEGIN CREATE TEMP TABLE t (id int); PERFORM pg_sleep(0.1); END'")
    assert profile.one("Result").waits["Timeout:PgSleep"] >= 50


@pytest.mark.parametrize("sabotage", ["limit", "take"])
def test_without_a_timer_there_is_a_profile_but_no_waits(connect, sabotage):
    session = connect()
    session.run("SELECT meddler_sabotage_timer(%s)", sabotage)
    session.run(f"EXPLAIN ANALYZE SELECT {WARM_UP}")
    node = Profile(session).assert_adds_up().one("Result")
    assert node.self_ms >= 18 and node.waits is None
