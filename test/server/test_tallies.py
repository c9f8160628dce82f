"""In the modes that never sample, self times are worked out from the nodes' tallies. See src/timing/tallies.c.

A profile adds up to its statement's time. So time that is counted twice makes other rows fall short of their sleeps.
"""

import psycopg2
import pytest

from harness import find, total_ms
from plans import assert_sound
from profiles import Profile, last_profile, profile_of, profile_of_failure, waiting, watchable_cluster

cluster = watchable_cluster(
    "shared_preload_libraries = 'meddler, pg_tsc_instr'",
    schema="""
    CREATE FUNCTION doze(ms int, per_row int) RETURNS int
    AS 'meddler', 'meddler_interruptions' LANGUAGE C IMMUTABLE COST 0.99;
    CREATE FUNCTION nap(ms int) RETURNS int LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(ms / 1000.0); RETURN 0; END';
    CREATE FUNCTION fail_at_five(id int) RETURNS bool LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(0.04); RETURN 1 / (id - 5) <= 0; END';
    CREATE TABLE five AS SELECT generate_series(1, 5) AS id;
    ANALYZE five;
    SET test.nap = 0;
    CREATE FUNCTION slow_hash(int) RETURNS int AS 'meddler', 'meddler_slow_hash' LANGUAGE C IMMUTABLE COST 0.99;
    CREATE OPERATOR CLASS slow_hash_ops FOR TYPE int USING hash AS OPERATOR 1 =, FUNCTION 1 slow_hash(int);
    CREATE TABLE hashed AS TABLE five;
    CREATE INDEX ON hashed USING hash (id slow_hash_ops);
    """,
)


@pytest.fixture(params=["tsc", "tsc_ordered", "system"])
def db(connect, request):
    return connect(options=f"-c pg_tsc_instr.mode={request.param}")


def stack(scan_filter="true"):
    """An Aggregate, a Subquery Scan and a Seq Scan, which sleep for 10, 20 and 30 ms on each of five rows."""
    scan = f"SELECT id FROM five WHERE CASE WHEN doze(30, id) = 0 THEN {scan_filter} END OFFSET 0"
    return f"SELECT sum(doze(10, id)) FROM ({scan}) s WHERE doze(20, id) = 0"


def assert_at_least(profile, expected):
    for label, ms in expected.items():
        assert profile.one(label).self_ms >= 0.98 * ms, (label, profile)


def test_each_node_keeps_its_own_time(db):
    assert_at_least(profile_of(db, stack()), {"Aggregate": 50, "Subquery Scan": 100, "Seq Scan": 150})


@pytest.mark.parametrize("callee", ["nap(40)", "(SELECT doze(40, id) OFFSET 0)"])
def test_exact_callee_is_counted_once(db, callee):
    profile = profile_of(db, stack(f"{callee} = 0"))
    assert_at_least(profile, {"Aggregate": 50, "Subquery Scan": 100, "Seq Scan": 150, "Result": 200})


def test_hash_has_its_own_time(db):
    db.set({"enable_mergejoin": "off", "enable_nestloop": "off"})
    sql = """SELECT count(*) FROM dims LEFT JOIN (SELECT id FROM five WHERE doze(30, id) = 0 OFFSET 0) s
        ON dims.id = s.id + doze(20, s.id) AND dims.id = 1"""
    assert_at_least(profile_of(db, sql), {"Seq Scan on five": 150})
    assert next(row for row in last_profile(db).rows if row.label == "Hash").self_ms >= 98


def test_bitmap_index_scan_is_taken_out_of_its_parent(db):
    db.set({"enable_seqscan": "off", "enable_indexscan": "off", "enable_indexonlyscan": "off", "test.nap": 0.1})
    profile = profile_of(db, "SELECT count(*) FROM hashed WHERE id = 1 AND doze(50, id) = 0")
    assert_at_least(profile, {"Bitmap Index Scan": 100, "Bitmap Heap Scan": 50})


def test_only_the_first_call_is_start_up(db):
    plan = db.explain(stack("nap(10) = 0"))
    assert_sound(plan)
    scan = find(plan, "five")
    assert 39 <= scan["Actual Startup Time"] <= total_ms(scan) - 156


@pytest.mark.parametrize("failure", ["1 / (id - 5) <= 0", "fail_at_five(id)"])
def test_calls_that_an_error_interrupts(db, failure):
    profile = profile_of_failure(db, stack(failure), psycopg2.errors.DivisionByZero)
    assert_at_least(profile, {"Aggregate": 40, "Subquery Scan": 80, "Seq Scan": 150})


def test_watcher_sees_calls_in_progress(db, connect):
    """The Aggregate is in its only call, and the scan has been in its fifth for 30 ms when its function gets stuck."""
    watcher = connect()
    watcher.run("SELECT pg_advisory_lock(5)")
    db.run(
        """CREATE FUNCTION pg_temp.lock(id int) RETURNS bool LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(0.04); PERFORM pg_advisory_xact_lock(id); RETURN true; END'"""
    )
    with waiting(db, stack("pg_temp.lock(id)"), watcher, "advisory"):
        profile = Profile(watcher, db.pid).assert_adds_up()
    assert_at_least(profile, {"Aggregate": 40, "Subquery Scan": 80, "Seq Scan": 150})
    assert profile.one("lock").total_ms >= 196


def test_parent_whose_wrapper_another_module_bypasses(db):
    """The Subquery Scan is not timed at all, so the Aggregate has its time."""
    db.set({"meddler.action": "bypass"})
    db.explain(stack())
    assert_at_least(last_profile(db), {"Aggregate": 150, "Seq Scan": 150})


def test_jit_is_taken_out_of_the_node(db):
    if not db.value("SELECT set_config('jit', 'on', false) IS NOT NULL AND pg_jit_available()"):
        pytest.skip("this server has no JIT")
    db.set({"jit_above_cost": 0, "jit_optimize_above_cost": 0})
    db.explain(stack())
    timing = db.explain(stack())["JIT"]["Timing"]
    assert_at_least(last_profile(db), {"JIT": timing["Optimization"] + timing["Emission"], "Seq Scan": 150})
