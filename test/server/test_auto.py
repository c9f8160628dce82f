"""When mode auto samples and when it stays exact, and how estimates are owned up to."""

import re

import pytest

from harness import AUTO_EXPLAIN, PARALLEL, Cluster, fake_clocksource, find, nodes
from plans import assert_exact, assert_sampled, assert_slept, assert_sound, assert_within
from plans import estimate_notices, log_plans, logged_plans, samples_in, threads

COUNT = "SELECT count(*) FROM big"
SHORT = "SELECT count(*) FROM dims"


@pytest.fixture
def db(connect):
    return connect("pg_tsc_instr,auto_explain")


@pytest.fixture(params=["explained", "logged"])
def timed_plan(request, db):
    """Runs a query under EXPLAIN or under auto_explain, and returns its plan."""

    def logged(sql):
        log_plans(db)
        db.run(sql)
        return logged_plans(db, sql)[0]

    return db.explain if request.param == "explained" else logged


@pytest.fixture
def quick_clock(connect):
    if float(connect().status()["read_ns"]) > 100:
        pytest.skip("where reads are this dear, sampling pays for almost any plan")


def test_short_query_is_exact(db, timed_plan, quick_clock):
    assert find(timed_plan(SHORT), "dims")["Actual Total Time"] > 0
    assert_exact(db)
    assert db.status()["why_exact"] is None
    assert not any(samples_in(notice) is not None for notice in db.notices)


def test_costly_rows_are_exact(db, timed_plan, quick_clock):
    plan = timed_plan("SELECT count(*) FROM generate_series(1, 1500) g WHERE meddler_spin(100, 0, g)")
    assert_slept(find(plan, "g"), 150)
    assert_exact(db)


def test_exact_times_need_no_sampler(db, quick_clock):
    db.run("SET pg_tsc_instr.profile = off")
    db.explain("SELECT pg_sleep(0.02)")
    db.run("RESET pg_tsc_instr.profile")
    db.explain(COUNT, "TIMING off")
    db.set(AUTO_EXPLAIN)
    db.run("SELECT pg_sleep(0.02) FROM dims LIMIT 1")
    assert threads(db.pid) == []


@pytest.mark.parametrize("mode", ["tsc", "tsc_ordered", "system"])
def test_exact_modes_need_no_sampler(db, mode):
    db.set({"pg_tsc_instr.mode": mode, "pg_tsc_instr.profile": "all"})
    db.explain(f"{COUNT} WHERE id <> 5 OR nap(0.01)")
    assert_exact(db)
    assert estimate_notices(db) == []
    assert threads(db.pid) == []


def test_cheap_rows_are_sampled(db, timed_plan):
    plan = timed_plan(COUNT)
    assert_sound(plan)
    assert find(plan, "big")["Actual Rows"] == 1000000
    assert_sampled(db)


def test_cold_node_beside_hot_ones_is_exact(db, quick_clock):
    """An estimate of so short a time would be zero, or a whole period."""
    cold = " UNION ALL SELECT id FROM dims WHERE meddler_spin(1, 0, a)"
    _, *scans = find(db.explain(f"SELECT count(*) FROM (TABLE big {cold * 8}) s"), "Append")["Plans"]
    assert_sampled(db)
    for scan in scans:
        assert_slept(scan, 0.2)


def test_node_turns_hot_when_its_rows_turn_cheap(machine, scripted_database):
    """Exact timing shows as reads of the counter."""
    session = machine()
    define = "CREATE FUNCTION pg_temp.{} AS %s, %s LANGUAGE C IMMUTABLE"
    session.run(define.format("spin(int, int, int) RETURNS bool"), "meddler", "meddler_spin")
    session.run(define.format("reads(int) RETURNS bigint"), scripted_database, "scripted_reads")
    marks = [2500, 3000, 600000, 700000]
    session.explain(
        f"""SELECT count(*) FROM (SELECT generate_series(1, 700000) AS g) s WHERE CASE
        WHEN g IN ({", ".join(map(str, marks))}) THEN set_config('test.at' || g, pg_temp.reads(g)::text, false) > ''
        WHEN g < 3000 THEN pg_temp.spin(100, 0, g) ELSE true END"""
    )
    reads = [int(session.value(f"SHOW test.at{mark}")) for mark in marks]
    costly, cheap = [(reads[i + 1] - reads[i]) / (marks[i + 1] - marks[i]) for i in (0, 2)]
    assert cheap < 0.1 and costly >= 2
    assert_sampled(session)


def test_times_hold_through_changes_of_pace(db, timed_plan):
    """The inner scan's rows are cheap and costly in turn."""
    costly = "id % 250000 >= 300 OR meddler_spin(200, 0, id)"
    plan = timed_plan(f"SELECT count(*) FROM (SELECT * FROM big WHERE {costly} OFFSET 0) s WHERE id > 0")
    assert_sound(plan)
    assert find(plan, "s")["Actual Rows"] == find(plan, "big")["Actual Rows"] == 1000000
    assert_slept(find(plan, "big"), db.value("SELECT meddler_spun_ms(0)"))


def test_slow_clock_is_sampled_with_no_setting_touched():
    fake = {"SLOW_CLOCK": 1, "CLOCKSOURCE": fake_clocksource("acpi_pm", "acpi_pm")}
    with Cluster("slow_auto", ["shared_preload_libraries = pg_tsc_instr"], fake) as cluster, cluster.connect() as db:
        db.run("CREATE EXTENSION pg_tsc_instr")
        assert db.status()["clock"] == "system"
        assert_sound(db.explain("SELECT count(*) FROM generate_series(1, 200000)"))
        assert_sampled(db)


def samples_per_ms(session, plan):
    return int(session.status()["last_query_samples"]) / plan["Execution Time"]


def test_explain_samples_faster_than_a_log(db):
    """A busy machine loses samples, so one run in which EXPLAIN beats the interval is enough."""
    db.run("SET pg_tsc_instr.sample_interval = 5")
    assert any(samples_per_ms(db, db.explain(COUNT)) > 2 / 5 for _ in range(100))

    log_plans(db)
    db.run(COUNT)
    (plan,) = logged_plans(db, COUNT)
    assert int(db.status()["last_query_samples"]) <= plan["Execution Time"] / 5 + 2


@pytest.mark.parametrize("mode", ["auto", "sampled"])
def test_notice_owns_up_to_estimates(db, mode):
    db.set_mode(mode)
    explain = f"EXPLAIN (ANALYZE, BUFFERS off) {COUNT}"
    lines = db.run(explain)
    (notice,) = db.notices
    assert samples_in(notice) == int(db.status()["last_query_samples"]) > 0
    assert re.search(r"\d+(\.\d+)? ?(%|percent|point)", notice)
    assert "HINT" not in notice  # no other mode is truer

    db.set_mode("off")
    ours, stock = (re.sub(r"[\d.]+", "", str(plan)) for plan in (lines, db.run(explain)))
    assert ours == stock


def test_one_notice_for_a_statement_with_inner_ones(db):
    db.set(AUTO_EXPLAIN)
    db.explain(f"SELECT count(*) FROM big WHERE id % 400000 <> 0 OR run('{COUNT}')")
    assert len(estimate_notices(db)) == 1


@pytest.mark.parametrize(
    "sql",
    [f"EXPLAIN {COUNT}", f"EXPLAIN (ANALYZE, TIMING off) {COUNT}", "EXPLAIN ANALYZE SELECT pg_sleep(0.01)", COUNT],
)
def test_no_notice_without_estimates_to_read(db, sql):
    db.explain(COUNT)
    db.notices.clear()
    db.set({} if "EXPLAIN" in sql else AUTO_EXPLAIN)
    db.run(sql)
    assert list(db.notices) == []


def test_logged_plan_owns_up_to_estimates(connect, cluster):
    session = connect("auto_explain,pg_tsc_instr")
    session.set(AUTO_EXPLAIN | {"auto_explain.log_min_duration": 0})
    start = len(cluster.log())
    session.run(COUNT)
    session.run("SELECT 1")
    _, estimated, exact = cluster.log()[start:].split("plan:\n")
    assert samples_in(estimated.split("CONTEXT:")[1]) > 0
    assert "CONTEXT" not in exact


def test_reading_the_status_is_not_the_last_query(db):
    db.set(AUTO_EXPLAIN)
    db.run(COUNT)
    first, second = ({name: value for name, value in db.status().items() if "quer" in name} for _ in range(2))
    assert first == second and first["last_query_mode"] == "sampled"


@pytest.mark.parametrize("mode", ["auto", "sampled"])
def test_samples_of_workers_count(db, mode):
    db.set(PARALLEL | {"parallel_leader_participation": "off", "pg_tsc_instr.mode": mode})
    assert find(db.explain(COUNT), "Gather")["Workers Launched"] > 0
    assert_sampled(db)
    (notice,) = estimate_notices(db)
    assert samples_in(notice) == int(db.status()["last_query_samples"])


def test_exact_parallel_plan_gets_no_notice(db, quick_clock):
    db.set(PARALLEL | {"parallel_leader_participation": "off"})
    assert find(db.explain("SELECT count(*) FROM facts WHERE id % 100 = 0"), "Gather")["Workers Launched"] > 0
    assert_exact(db)
    assert estimate_notices(db) == []


@pytest.mark.parametrize("participates", ["on", "off"])
def test_no_node_of_a_parallel_plan_outlasts_its_caller(db, participates):
    """So few samples would often put an estimate above the exact time around it."""
    db.set(PARALLEL | {"parallel_leader_participation": participates, "enable_mergejoin": "off"})
    db.set({"pg_tsc_instr.mode": "sampled", "pg_tsc_instr.sample_interval": 3})
    for _ in range(4):
        plan = db.explain("SELECT count(*) FROM big JOIN facts USING (id) WHERE big.id % 3 = 0", "VERBOSE")
        assert_sound(plan)
        for node in nodes(find(plan, "Gather")["Plans"][0]):
            assert node["Actual Total Time"] <= plan["Plan"]["Actual Total Time"] * 1.001
            workers = {worker["Worker Number"]: worker for worker in node["Workers"]}
            for child in node.get("Plans", []):
                for worker in child.get("Workers", []):
                    assert_within(worker, workers[worker["Worker Number"]])


def test_logged_lookup_is_left_to_core(db, quick_clock):
    if db.value("SELECT loop_ns FROM pg_tsc_clocks(0.01) WHERE clock = 'system'") > 70:
        pytest.skip("the system clock is too slow for that")
    log_plans(db)
    before = db.status()["queries_timed"]
    db.run("SELECT pg_sleep(0.01) FROM facts WHERE id = 7")
    assert_slept(find(logged_plans(db, "pg_sleep")[0], "facts"), 10)
    assert db.status()["queries_timed"] == before
