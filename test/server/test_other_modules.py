"""Living with modules that also handle ExecProcNode and Instrumentation. See modules/meddler.c."""

import pytest

from harness import AUTO_EXPLAIN, Cluster, find, nodes, total_ms
from plans import (
    assert_same_as_core,
    assert_slept,
    assert_sound,
    log_plans,
    logged_plans,
    wrappers,
)

SLEEPY = "SELECT count(*) FROM (SELECT * FROM facts WHERE id <> 15000 OR nap(0.05) LIMIT 19000) s"


@pytest.fixture(params=["pg_tsc_instr,meddler", "meddler,pg_tsc_instr"])
def either_order(request, connect):
    return connect(f"{request.param},auto_explain", "-c pg_tsc_instr.sample_interval=0.1")


@pytest.mark.parametrize("action", ["wrap", "chain", "spread", "renumber"])
def test_figures_stay_right(either_order, action):
    def explain():
        plan = either_order.explain(SLEEPY, "BUFFERS")
        assert_slept(find(plan, "facts"), 50)
        return plan

    either_order.set({"meddler.action": action})
    assert_same_as_core(either_order, explain, ["auto", "tsc", "sampled"])


def test_foreign_wrapper_stays_in_place(either_order):
    either_order.set({"meddler.action": "wrap"})
    assert {owner for _, _, owner, _ in wrappers(either_order, "SELECT count(*) FROM dims")} == {"theirs"}
    assert either_order.value("SELECT meddler_calls()") == 201 + 2


def test_foreign_wrapper_around_ours_stays_in_place(connect):
    session = connect("meddler,pg_tsc_instr")
    session.set({"meddler.action": "chain"})
    session.explain("SELECT count(*) FROM dims")
    assert session.value("SELECT meddler_calls()") == 201 + 2


@pytest.mark.parametrize("lender", ["auto", "tsc", "system", "sampled"])
@pytest.mark.parametrize("borrower", ["auto", "tsc", "sampled", "off"])
def test_wrapper_from_another_query(connect, lender, borrower):
    session = connect("meddler,pg_tsc_instr")
    session.set_mode(lender)
    session.explain("SELECT * FROM big", "BUFFERS off")
    session.set_mode(borrower)
    session.set({"meddler.action": "lend"})

    assert session.value("SELECT count(*) FROM dims") == 200
    assert_slept(find(session.explain(SLEEPY, "BUFFERS off"), "facts"), 50)
    scan = find(session.explain(SLEEPY, "BUFFERS on"), "facts")
    assert_slept(scan, 50)
    assert scan["Shared Hit Blocks"] + scan["Shared Read Blocks"] > 100


def test_shared_instrumentation(either_order):
    def explain():
        plan = either_order.explain(
            "SELECT id FROM facts WHERE id <> 15000 OR nap(0.05) UNION ALL SELECT id FROM facts"
        )
        assert_slept(plan["Plan"]["Plans"][1], 50)
        return plan

    either_order.set({"meddler.action": "share"})
    assert_same_as_core(either_order, explain, ["auto", "tsc", "sampled"])


def test_estimate_fits_the_duration_that_auto_explain_logs(connect):
    """That duration leaves out what other modules do around a run. So few samples often come to more."""
    session = connect("meddler,pg_tsc_instr,auto_explain")
    session.set({"meddler.action": "dawdle", "pg_tsc_instr.mode": "sampled", "pg_tsc_instr.sample_interval": 3})
    log_plans(session)
    for _ in range(12):
        session.run("BEGIN; DECLARE c CURSOR FOR SELECT FROM big WHERE id % 3 = 0; MOVE 50000 c; COMMIT")
    plans = logged_plans(session, "big")
    assert len(plans) == 12
    for plan in plans:
        assert_sound(plan)


def times_seen(session):
    """Returns the times that meddler has reported since the last call, parents first."""
    times = [float(notice.split()[2]) for notice in session.notices if notice.startswith("NOTICE:  time ")]
    session.notices.clear()
    return times


@pytest.mark.parametrize("action", ["peek", "print"])
def test_times_are_there_straight_after_the_run(timed, action):
    timed.set({"meddler.action": action})
    plan = timed.explain("SELECT count(*) FROM facts WHERE id <> 15000 OR pg_sleep(0.02) IS NULL")
    assert_sound(plan)
    assert_slept(find(plan, "facts"), 20)
    assert times_seen(timed) == pytest.approx([total_ms(node) for node in nodes(plan)], rel=0.001, abs=0.002)


@pytest.mark.parametrize("action", ["peek", "print"])
def test_times_are_there_after_each_fetch(timed, action):
    log_plans(timed)
    timed.set({"meddler.action": action})
    sleepy = "SELECT id FROM facts WHERE id % 5000 <> 4000 OR pg_sleep(0.01) IS NOT NULL"
    timed.run(f"BEGIN; DECLARE c CURSOR FOR {sleepy} LIMIT 20000")
    times_seen(timed)
    before = 0
    for _ in range(4):
        timed.run("MOVE 5000 c")
        limit, scan = times_seen(timed)
        assert before + 9 <= scan <= limit * 1.001
        before = scan
    timed.run("COMMIT")
    (plan,) = logged_plans(timed, "DECLARE c")
    assert_sound(plan)
    assert total_ms(find(plan, "facts")) == pytest.approx(scan, rel=0.001, abs=0.005)


def test_single_fetches_from_a_wide_plan(timed):
    """Only the nodes that a fetch ran are handed over after it, and none may be missed."""
    members = [f"SELECT {n} FROM pg_sleep({0.01 if n % 50 == 7 else 0})" for n in range(100)]
    log_plans(timed)
    timed.run(f"BEGIN; DECLARE c CURSOR FOR {' UNION ALL '.join(members)}")
    timed.set({"meddler.action": "peek"})
    for fetched in range(60):
        timed.notices.clear()
        timed.run("FETCH c")
        append, *times = times_seen(timed)
        assert sum(times) <= append * 1.001 + 0.001
        assert all(times[n] >= 9 for n in (7, 57) if n <= fetched)


@pytest.mark.parametrize(
    "order", ["pg_tsc_instr, auto_explain, pg_stat_statements", "pg_stat_statements, auto_explain, pg_tsc_instr"]
)
def test_auto_explain_and_pg_stat_statements(order):
    with Cluster(f"order_{order[3]}", [f"shared_preload_libraries = '{order}'"]) as cluster, cluster.connect() as db:
        db.run("CREATE EXTENSION pg_tsc_instr; CREATE EXTENSION pg_stat_statements")
        log_plans(db)
        db.run("SELECT pg_sleep(0.05)")
        assert_slept(logged_plans(db, "pg_sleep")[0]["Plan"], 50)
        assert int(db.status()["queries_timed"]) > 0
        assert db.value("SELECT total_exec_time FROM pg_stat_statements WHERE query LIKE 'SELECT pg_sleep%'") >= 50

        db.set(AUTO_EXPLAIN)
        with pytest.raises(Exception, match="auto_explain.log_nested_statements = off"):
            db.run("SELECT * FROM pg_tsc_compare('SELECT 1')")
        db.run("SET auto_explain.log_nested_statements = off; SET pg_stat_statements.track = 'all'")
        db.run("SELECT * FROM pg_tsc_compare('SELECT 1 FROM pg_am', 1)")
        assert db.value("SELECT max(calls) FROM pg_stat_statements WHERE query LIKE '%pg_am%'") >= 6
