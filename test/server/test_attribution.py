"""Our wrappers time the plan, and time lands on the node that spent it.

A busy machine only makes things longer. So these tests demand at least the time
of a sleep, and bound other nodes by what their parent leaves.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg2
import pytest

from harness import PARALLEL, find, total_ms
from plans import assert_sampled, assert_slept, assert_sound, assert_within, log_plans, logged_plans, self_ms
from plans import wait_for_event, wrappers

JOIN = "SELECT count(*) FROM facts x JOIN facts y USING (note)"


@pytest.mark.parametrize("options", ["", "TIMING off", "BUFFERS, WAL"])
def test_our_wrapper_is_on_each_node(timed, options):
    assert {owner for _, _, owner, _ in wrappers(timed, "SELECT count(*) FROM facts", options)} == {"ours"}


def test_off_leaves_plans_alone(db):
    db.set_mode("off")
    assert {owner for _, _, owner, _ in wrappers(db, "SELECT count(*) FROM facts")} == {"theirs"}


@pytest.mark.parametrize(
    "mode, options, reads", [("tsc", "", 2), ("tsc_ordered", "", 2), ("system", "", 0), ("auto", "TIMING off", 0)]
)
def test_counter_reads_per_row(machine, mode, options, reads):
    session = machine(options=f"-c pg_tsc_instr.mode={mode}")
    session.explain("SELECT 1", options)
    before = session.value("SELECT scripted_reads()")
    session.explain("SELECT * FROM facts", options)
    assert reads * 20000 <= session.value("SELECT scripted_reads()") - before <= reads * 20100


def test_sleep_is_charged_to_its_node(timed):
    plan = timed.explain("SELECT id FROM facts WHERE id <> 15000 OR nap(0.1) UNION ALL SELECT id FROM facts quick")
    slow, quick = plan["Plan"]["Plans"]
    assert_sound(plan)
    assert_slept(slow, 100)
    assert slow["Actual Startup Time"] <= total_ms(slow) - 90
    assert total_ms(quick) <= total_ms(plan["Plan"]) - 90


@pytest.mark.parametrize("inner_us, outer_us", [(1, 4), (4, 1)])
def test_cpu_time_is_charged_to_its_node(timed, inner_us, outer_us):
    """The nodes take turns, many times between two samples. Each keeps its own account of the time that it spins."""
    inner = f"SELECT id FROM facts WHERE meddler_spin({inner_us}, 0, id) OFFSET 0"
    plan = timed.explain(f"SELECT count(*) FROM ({inner}) s WHERE meddler_spin({outer_us}, 1, id)")
    assert_sound(plan)
    for account, name in enumerate(["facts", "s"]):
        spun_ms = timed.value("SELECT meddler_spun_ms(%s)", account)
        assert self_ms(find(plan, name)) >= spun_ms - 0.1 * plan["Execution Time"]
    if timed.status()["mode"] == "sampled":
        assert_sampled(timed)


def test_first_row_of_each_loop_is_startup(timed):
    sql = "SELECT (SELECT count(*) FROM facts f WHERE f.id + 0 <> 1 OR nap(0.05 + 0 * g)) FROM generate_series(1, 3) g"
    timed.set({"enable_indexonlyscan": "off", "enable_bitmapscan": "off"})
    scan = find(timed.explain(sql), "f")
    assert scan["Actual Loops"] == 3
    assert 45 <= scan["Actual Startup Time"] <= scan["Actual Total Time"]


def test_hash_agrees_with_the_nodes_around_it(timed):
    plan = timed.explain("SELECT count(*) FROM big JOIN facts f USING (id) WHERE f.a <> 7 OR f.b <> 7 OR nap(0.01)")
    assert_sound(plan)
    assert_slept(find(find(plan, "Hash"), "f"), 60)


@pytest.mark.parametrize("participates", ["on", "off"])
def test_parallel_hash_join_is_wrapped_everywhere(timed, participates):
    timed.set(PARALLEL | {"parallel_leader_participation": participates, "enable_mergejoin": "off"})
    assert find(timed.explain(JOIN), "Hash Join")["Parallel Aware"]
    process = "leader" if participates == "on" else "worker"
    timed.set({"max_parallel_workers": 0 if process == "leader" else 8})
    joins = [owner for where, kind, owner, _ in wrappers(timed, JOIN) if (where, kind) == (process, "join")]
    assert joins and set(joins) == {"ours"}


def test_workers_report_their_time(timed):
    timed.set(PARALLEL | {"parallel_leader_participation": "off"})
    plan = timed.explain("SELECT count(*) FROM facts WHERE id <> 15000 OR nap(0.1)", "VERBOSE")
    assert_sound(plan)
    assert_slept(max(find(plan, "facts")["Workers"], key=total_ms), 100)


def test_rescanned_gather(timed):
    timed.set(PARALLEL | {"enable_material": "off", "parallel_leader_participation": "off"})
    inner = "SELECT count(*) FROM facts WHERE id <> 15000 OR nap(0.05)"
    plan = timed.explain(f"SELECT * FROM (VALUES (1), (2), (3)) v LEFT JOIN ({inner}) s ON true")
    assert find(plan, "Gather")["Actual Loops"] == 3
    assert_slept(find(plan, "facts"), 150)


def test_workers_keep_the_mode_that_the_query_started_with(connect):
    session = connect("pg_tsc_instr,meddler")
    session.set(PARALLEL | {"parallel_leader_participation": "off", "meddler.action": "set_mode"})
    report = wrappers(session, "SELECT count(*) FROM facts")
    assert session.value("SHOW pg_tsc_instr.mode") == "off"
    assert {owner for process, _, owner, _ in report if process == "worker"} == {"ours"}


def test_async_scans_are_left_to_core(timed):
    report = wrappers(timed, "SELECT * FROM remote0 UNION ALL SELECT * FROM remote1")
    assert [owner for _, _, owner, _ in report] == ["ours", "theirs", "theirs"]


def test_shared_subplan_is_counted_once(timed):
    """Each partition's scan refers to the same subplan."""
    plan = timed.explain("SELECT (SELECT nap(0.02 + 0 * a)) FROM parts WHERE id <= 6")
    assert len(plan["Plan"]["Plans"]) == 3
    assert_slept(find(plan, "Result"), 120)
    assert_within(find(plan, "Result"), plan["Plan"])


def test_cte_is_charged_to_the_node_that_pulls_it(timed):
    cte = "WITH c AS MATERIALIZED (SELECT id FROM facts WHERE id <> 15000 OR nap(0.1))"
    plan = timed.explain(f"{cte} SELECT * FROM c one UNION ALL SELECT * FROM c two")
    assert_slept(find(plan, "CTE c"), 100)
    assert_within(find(plan, "CTE c"), find(plan, "one"))
    assert total_ms(find(plan, "two")) <= total_ms(plan["Plan"]) - 90


def test_unread_writable_cte(timed):
    timed.run("CREATE TEMP TABLE sink (id int)")
    sql = "WITH w AS (INSERT INTO sink SELECT id FROM facts WHERE id <> 15000 OR nap(0.1)) SELECT 1"
    assert_slept(find(timed.explain(sql), "facts"), 100)


def test_nodes_that_run_at_the_finish_read_the_counter(machine):
    session = machine(options="-c pg_tsc_instr.mode=tsc")
    session.run("CREATE TEMP TABLE sink (id int)")
    session.explain("WITH w AS (INSERT INTO sink TABLE facts) SELECT 1")
    assert session.value("SELECT scripted_reads()") >= 2 * 20000


def test_cursors_fetched_in_turn(timed):
    log_plans(timed)
    timed_before = int(timed.status()["queries_timed"])
    timed.run("BEGIN")
    timed.run("DECLARE slow CURSOR FOR SELECT id FROM facts WHERE id <> 15000 OR nap(0.1)")
    timed.run("DECLARE quick CURSOR FOR SELECT id FROM facts")
    timed.run("SET pg_tsc_instr.mode = off")
    for _ in range(5):
        timed.run("MOVE 5000 slow; MOVE 5000 quick")
        time.sleep(0.02)
    timed.run("COMMIT")

    # auto_explain's duration leaves out the time between fetches, so a sound plan does too.
    (slow,), (quick,) = logged_plans(timed, "DECLARE slow"), logged_plans(timed, "DECLARE quick")
    for plan in (slow, quick):
        assert_sound(plan)
        assert plan["Plan"]["Actual Rows"] == 20000
    assert_slept(slow["Plan"], 100)
    assert int(timed.status()["queries_timed"]) == timed_before + 2


def test_scroll_and_hold_cursors(timed):
    """Rewinding an index scan evaluates its keys, and so runs a subplan outside ExecutorRun."""
    log_plans(timed)
    sql = "SELECT * FROM facts WHERE id BETWEEN (SELECT 1 FROM nap(0.05)) AND 3000"
    timed.run(f"BEGIN; DECLARE c SCROLL CURSOR WITH HOLD FOR {sql}")
    timed.run("MOVE 2000 c; MOVE BACKWARD 10 c; MOVE ABSOLUTE 0 c; MOVE 5 c; COMMIT")
    (plan,) = logged_plans(timed, "DECLARE c")
    assert_slept(find(plan, "nap"), 50)
    assert plan["Plan"]["Actual Loops"] == 3
    assert timed.value("FETCH c") == 6


def test_caught_errors_in_nested_queries(timed):
    timed.run(
        """CREATE FUNCTION pg_temp.survives() RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
               PERFORM sum(1 / (15000 - id)) FROM facts;
           EXCEPTION WHEN division_by_zero THEN RETURN nap(0.02); END $$"""
    )
    log_plans(timed)
    plan = timed.explain("SELECT count(*) FROM facts WHERE id % 4000 <> 0 OR pg_temp.survives()")
    assert_sound(plan)
    assert_slept(find(plan, "facts"), 100)
    assert find(plan, "facts")["Actual Rows"] == 20000


def test_lock_wait_and_recheck_of_a_concurrent_update(timed, connect):
    other = connect()
    other.run("TRUNCATE target; INSERT INTO target SELECT id, a FROM facts WHERE id <= 5000")
    other.run("BEGIN; UPDATE target SET a = -5 WHERE id = 4000")
    with ThreadPoolExecutor() as pool:
        update = pool.submit(
            timed.explain, "UPDATE target t SET a = t.a + 1 FROM facts f WHERE f.id = t.id RETURNING 1"
        )
        wait_for_event(connect(), timed, "Lock")
        other.run("SELECT pg_sleep(0.1); COMMIT")
    plan = update.result()
    assert_sound(plan)
    assert total_ms(plan["Plan"]) - total_ms(plan["Plan"]["Plans"][0]) >= 90
    assert plan["Plan"]["Plans"][0]["Actual Rows"] == 5000
    assert other.value("SELECT a FROM target WHERE id = 4000") == -4


@pytest.mark.skipif("valgrind" in os.environ.get("SERVER_WRAPPER", ""), reason="planning it takes minutes")
def test_deep_plan_checks_the_stack(timed):
    """The first fetch attaches, so only the first call of each deep node can notice the lower limit."""
    deep = "SELECT * FROM (" * 1500 + "SELECT 2" + " LIMIT 1) s" * 1500
    timed.set({"max_stack_depth": "6MB"})
    log_plans(timed)
    timed.run(f"BEGIN; DECLARE c SCROLL CURSOR FOR SELECT 1 UNION ALL {deep}; FETCH c")
    timed.run("SET max_stack_depth = '100kB'")
    with pytest.raises(psycopg2.errors.StatementTooComplex):
        timed.run("FETCH c")


def test_wide_plan(timed):
    report = wrappers(timed, " UNION ALL ".join(["SELECT id FROM dims"] * 300))
    assert [owner for _, _, owner, _ in report] == ["ours"] * 301
