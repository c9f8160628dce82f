"""A counter that misbehaves is caught, and one that does not is never accused."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import AUTO_EXPLAIN, PARALLEL, Cluster, find
from plans import (
    assert_slept,
    assert_sound,
    estimate_notices,
    log_plans,
    logged_plans,
    paused,
    wait_for_event,
    warnings,
)

FAULTS = [
    ("scripted_step(86400)", "stepped forwards"),
    ("scripted_step(-86400)", "stepped backwards"),
    ("scripted_step(-0.01)", "stepped backwards"),
    ("scripted_rate(2)", "changed its rate"),
    ("scripted_rate(0)", "stopped keeping a steady rate"),
]


def upset(call):
    return f"SELECT count(*) FROM facts WHERE id <> 15000 OR ({call} AND pg_sleep(0.02) IS NULL)"


def assert_plausible(plan):
    for node in (plan["Plan"], find(plan, "facts")):
        assert 0 <= node["Actual Startup Time"] <= node["Actual Total Time"] <= plan["Execution Time"] * 1.001


def assert_times_correctly(session):
    plan = session.explain("SELECT pg_sleep(0.02)")
    assert_sound(plan)
    assert_slept(plan["Plan"], 20)


@pytest.mark.parametrize("mode", ["auto", "tsc", "sampled"])
@pytest.mark.parametrize("call, fault", FAULTS)
def test_fault_during_a_query(machine, mode, call, fault):
    session = machine(options=f"-c pg_tsc_instr.mode={mode}")
    assert_plausible(session.explain(upset(call)))
    assert_times_correctly(session)
    (warning,) = warnings(session)
    assert f"{fault} during this query" in warning and "unreliable" in warning
    status = session.status()
    assert (status["clock"], status["counter_faults"]) == ("system", "1")
    assert fault in status["last_fault"] and "new connection" in status["advice"]


@pytest.mark.parametrize("call, fault", FAULTS)
def test_fault_between_queries(machine, call, fault):
    session = machine()
    assert_times_correctly(session)
    session.run(upset(call))
    assert_times_correctly(session)
    assert_times_correctly(session)
    (warning,) = warnings(session)
    assert f"{fault} before this query" in warning
    status = session.status()
    assert (status["clock"], status["counter_faults"]) == ("system" if "steady" in fault else "tsc", "1")


def test_step_away_and_back(machine):
    session = machine()
    inner = "SELECT id FROM facts WHERE id <> 5 OR scripted_step(-60) OFFSET 0"
    assert_plausible(session.explain(f"SELECT * FROM ({inner}) s WHERE id <> 5 OR scripted_step(60)"))
    assert "back and forth" in warnings(session)[0]


def test_new_rate_between_fetches(machine):
    session = machine()
    log_plans(session)
    session.run("BEGIN; DECLARE c CURSOR FOR SELECT * FROM facts; MOVE 10 c")
    session.run("SET auto_explain.log_analyze = off; SELECT scripted_rate(9), pg_sleep(0.02)")
    session.run("SET auto_explain.log_analyze = on; MOVE ALL c; COMMIT")
    assert_plausible(logged_plans(session, "DECLARE c")[0])
    assert session.status()["counter_faults"] == "1"


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("explained", [False, True])
def test_warning_goes_where_the_plan_goes(machine, cluster, explained, parallel):
    session = machine(options="-c client_min_messages=log")
    session.set(AUTO_EXPLAIN | (PARALLEL | {"parallel_leader_participation": "off"} if parallel else {}))
    logged = cluster.log().count("stepped forwards during")
    (session.explain if explained else session.run)(upset("scripted_step(60)"))
    assert cluster.log().count("stepped forwards during") > logged
    assert len(session.notices) - len(estimate_notices(session)) == explained


@pytest.mark.parametrize("mode", ["auto", "sampled"])
def test_workers_follow_a_leader_that_fell_back(machine, mode):
    session = machine(options=f"-c pg_tsc_instr.mode={mode}")
    session.explain(upset("scripted_step(60)"))
    session.set(PARALLEL | {"parallel_leader_participation": "off"})
    assert_slept(find(session.explain(upset("scripted_step(-60)")), "facts"), 20)
    assert len(warnings(session)) == 1


def assert_no_alarm(session):
    assert warnings(session) == []
    assert session.status()["counter_faults"] == "0"


def test_stopped_process_raises_no_alarm(machine):
    session, other = machine(), machine()
    other.run("SELECT pg_advisory_lock(1)")
    with ThreadPoolExecutor() as pool:
        plan = pool.submit(session.explain, "SELECT pg_advisory_lock(1)")
        wait_for_event(other, session, "Lock")
        with paused(session.pid):
            other.run("SELECT pg_advisory_unlock(1)")
            time.sleep(1)
    assert_sound(plan.result())
    assert_no_alarm(session)


def test_preemption_raises_no_alarm(connect):
    hogs = [subprocess.Popen(["timeout", "120", "sh", "-c", "while :; do :; done"]) for _ in range(2 * os.cpu_count())]
    try:
        for _ in range(10):
            session = connect()
            for _ in range(10):
                assert_sound(session.explain("SELECT count(*) FROM facts"))
            assert_no_alarm(session)
    finally:
        for hog in hogs:
            hog.terminate()
            hog.wait()


@pytest.mark.parametrize("fake", [{"SLOW_CLOCK": 1}, {"SLEW": 1.08}, {"SLEW": 0.92}], ids=str)
def test_bad_system_clock_raises_no_alarm(fake):
    with Cluster("bad_clock", ["shared_preload_libraries = pg_tsc_instr"], fake) as cluster, cluster.connect() as db:
        db.run("CREATE EXTENSION IF NOT EXISTS pg_tsc_instr")
        for _ in range(3):
            # Core times the Hash by the slewed clock. Ours, above and below it, must agree.
            db.set({"enable_nestloop": "off", "enable_mergejoin": "off"})
            sleeper = "SELECT 1 AS g FROM pg_sleep(0.1) OFFSET 0"
            plan = db.explain(f"SELECT * FROM generate_series(1, 9) g JOIN ({sleeper}) s USING (g)")
            assert_sound(plan)
            assert_slept(find(find(plan, "Hash"), "pg_sleep"), 100 * fake.get("SLEW", 1))
        assert_no_alarm(db)
