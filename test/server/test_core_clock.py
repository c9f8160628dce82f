"""From 19, PostgreSQL has a choice of clocks of its own. Our figures agree with its, whichever it uses."""

import time

import psycopg2
import pytest

from harness import PARALLEL, Cluster, find, total_ms
from plans import assert_slept, assert_sound
from profiles import Profile, profile_of

JOIN = "SELECT count(*) FROM big JOIN facts f USING (id) WHERE f.id % 10000 <> 0 OR nap(0.05)"


def choose(session, source):
    if session.version < 19:
        pytest.skip("the server has no timing_clock_source")
    try:
        session.set({"timing_clock_source": source})
    except psycopg2.errors.InvalidParameterValue:
        pytest.skip(f"the server cannot time by {source} here")


@pytest.fixture(params=["system", "tsc"])
def source(request, db):
    choose(db, request.param)
    return request.param


def test_core_clock_before_19(db):
    if db.version >= 19:
        pytest.skip("the server has a choice")
    assert db.status()["postgresql_clock"] == "system"


def test_cores_clock_is_named(db, source):
    assert db.status()["postgresql_clock"] == source
    db.set_mode("off")
    assert db.status()["clock"] == db.value("SELECT clock FROM pg_test_timing(0.01)") == source


@pytest.mark.parametrize(
    "settings", [{}, PARALLEL | {"parallel_leader_participation": "off"}], ids=["serial", "workers"]
)
def test_times_agree_with_a_hash_and_with_the_client(timed, source, settings):
    timed.set(settings | {"enable_mergejoin": "off"})
    began = time.monotonic()
    plan = timed.explain(JOIN, "VERBOSE")
    assert plan["Execution Time"] <= 1001 * (time.monotonic() - began)
    assert_sound(plan)
    assert_slept(find(find(plan, "Hash"), "f"), 100)
    (build,) = [row for row in Profile(timed).rows if row.label in ("Hash", "Parallel Hash")]
    assert build.total_ms == pytest.approx(total_ms(find(plan, "Hash")), rel=0.05)


def test_bitmap_index_scan_and_trigger_in_the_profile(timed, source):
    timed.run(
        """CREATE TEMP TABLE p (id int) PARTITION BY LIST (id); CREATE TEMP TABLE p1 PARTITION OF p DEFAULT;
        CREATE FUNCTION pg_temp.doze() RETURNS trigger LANGUAGE plpgsql
        AS 'DECLARE done text := pg_sleep(0.1); BEGIN RETURN new; END';
        CREATE TRIGGER doze BEFORE INSERT ON p1 FOR EACH ROW EXECUTE FUNCTION pg_temp.doze()"""
    )
    assert profile_of(timed, "EXPLAIN ANALYZE INSERT INTO p VALUES (1)").one("Trigger doze").total_ms >= 99
    timed.set({"enable_seqscan": "off", "enable_indexscan": "off"})
    plan = timed.explain("SELECT count(*) FROM facts WHERE a < 90")
    ours = Profile(timed).assert_adds_up().one("Bitmap Index Scan").self_ms
    assert ours == pytest.approx(total_ms(find(plan, "Bitmap Index Scan")), rel=0.01, abs=0.005)


@pytest.mark.parametrize("mode", ["auto", "system"])
@pytest.mark.parametrize("slew", [0.92, 1.08])
def test_plan_adds_up_when_only_the_system_clock_is_slewed(mode, slew):
    with Cluster("slewed", ["shared_preload_libraries = pg_tsc_instr"], {"SLEW": slew}) as cluster:
        with cluster.connect(options=f"-c pg_tsc_instr.mode={mode}") as session:
            choose(session, "tsc")
            plans = [session.explain("SELECT pg_sleep(0.1)") for _ in range(3)]
    for plan in plans:
        assert_sound(plan)
    assert any(total_ms(plan["Plan"]) >= 0.97 * plan["Execution Time"] for plan in plans)


@pytest.mark.parametrize("mode", ["tsc", "system"])
def test_a_preemption_is_not_taken_for_a_difference_between_the_clocks(mode):
    """Core times the Hash, and we the nodes above and below it."""
    join = "SELECT FROM generate_series(1, 2) a JOIN (SELECT length(pg_sleep(0.02)::text) OFFSET 0) b (a) USING (a)"
    with Cluster("stalled", ["shared_preload_libraries = pg_tsc_instr"], {"STALL": 1}) as cluster:
        with cluster.connect(options=f"-c pg_tsc_instr.mode={mode} -c enable_nestloop=off") as session:
            choose(session, "tsc")
            plans = [session.explain(join) for _ in range(30)]
    for plan in plans:
        assert_sound(plan)
        assert_slept(find(plan, "Hash"), 20)
