"""On every kind of plan, the profile adds up and agrees with EXPLAIN, and making it changes no figure."""

import os
import random
import re
import time
from contextlib import suppress
from threading import Timer

import psycopg2
import pytest

from harness import AUTO_EXPLAIN, PARALLEL, Cluster, find, total_ms
from plans import counts, log_plans, logged_plans
from profiles import Profile, last_profile, note, profile_of, report
from random_queries import random_query, random_settings
from test_differential import CASES, FIRST_SEED, FRESH_TARGET, JOIN, prepare

MODES = ["auto", "tsc", "tsc_ordered", "system", "sampled"]
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SEEDS", 60)))
NODE_LINE = re.compile(r"( *)(?:->  )?(.*?)  \(cost=.*\) \((?:actual .*rows=(\S+) loops=(\d+)|never executed)\)")


def without_suffix(label):
    label = re.sub(r'_\d+("?)$', r"\1", label)
    return re.sub(r" on (\S+) \1$", r" on \1", label)


def explained_nodes(lines):
    """Returns (label, loops, rows) for each node, and the (parent, child) labels other than of subplans."""
    nodes, edges, above = [], set(), []
    for previous, line in zip(["", *lines], lines):
        if match := NODE_LINE.fullmatch(line):
            indent, label, loops = len(match[1]), without_suffix(match[2]), int(match[4] or 0)
            above = [entry for entry in above if entry[0] < indent]
            if above and not re.match(r" *(SubPlan|InitPlan|CTE) ", previous):
                edges.add((above[-1][1], label))
            above.append((indent, label))
            nodes.append((label, loops, float(match[3] or 0) * loops))
    return sorted(nodes), edges


def own_nodes(profile):
    """Leaves out the nodes of inner statements."""
    nodes = [row for row in profile.rows if row.kind == "node"]
    return [row for row in nodes if sum(caller.kind == "statement" for caller in profile.callers(row)) == 1]


def is_serial(profile):
    return not profile.all("Gather")


def assert_agrees_with_explain(session, sql):
    lines = [line for line, in session.run(f"EXPLAIN ANALYZE {sql}")]
    explained, edges = explained_nodes(lines)
    profile = Profile(session)
    ours = sorted((row.label, row.loops, row.rows) for row in own_nodes(profile))

    assert profile.top.label == sql
    assert [node[:2] for node in ours] == [node[:2] for node in explained]
    for (_, loops, rows), (_, _, rounded) in zip(ours, explained):
        assert abs(rows - rounded) <= loops / 2, (ours, explained)
    assert edges <= {(profile.by_id[row.parent].label, row.label) for row in own_nodes(profile)}
    assert profile.active() == [] and min(row.self_ms for row in profile.rows) >= 0
    if is_serial(profile):
        profile.assert_adds_up()
        assert profile.top.total_ms >= 0.99 * float(lines[-1].split()[2]) - 0.01


@pytest.mark.parametrize("name", [name for name in CASES if name != "transition table"])
def test_plan(db, name):
    prepare(db, name) or pytest.skip("the server cannot run this plan")
    sql = CASES[name][0]
    for mode in ("auto", "sampled"):
        if "target" in sql:
            db.run(FRESH_TARGET)
        db.set_mode(mode)
        assert_agrees_with_explain(db, sql)


def test_transition_table(db):
    profile = profile_of(db, "EXPLAIN ANALYZE INSERT INTO watched SELECT id FROM dims")
    scan = profile.one("Named Tuplestore Scan")
    assert (scan.loops, scan.rows) == (1, 200) and profile.one("Trigger explain") in profile.callers(scan)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_query_whole_and_cancelled(db, seed):
    rng = random.Random(seed)
    sql = random_query(rng)
    db.set(random_settings(rng) | (AUTO_EXPLAIN if seed % 2 else {}))
    db.set({"pg_tsc_instr.mode": MODES[seed % len(MODES)], "pg_tsc_instr.profile": "all"})
    assert_agrees_with_explain(db, sql)

    began = time.monotonic()
    db.run(f"EXPLAIN ANALYZE {sql}")
    seconds = time.monotonic() - began
    for prefix in ("EXPLAIN ANALYZE", ""):
        cancel = Timer(rng.random() * seconds, db.connection.cancel)
        cancel.start()
        with suppress(psycopg2.errors.QueryCanceled):
            db.run(f"{prefix} {sql}")
        cancel.join()
        profile = Profile(db)
        assert min(row.self_ms for row in profile.rows) >= 0
        if is_serial(profile):
            profile.assert_adds_up()
    assert_agrees_with_explain(db, JOIN)


def test_times_are_explains(timed):
    plan = timed.explain("SELECT count(*) FROM (SELECT * FROM facts WHERE id % 5000 <> 0 OR nap(0.01) ORDER BY note) s")
    profile = last_profile(timed)
    for label, node in (("Aggregate", "Aggregate"), ("Sort", "Sort"), ("Seq Scan on facts", "facts")):
        assert profile.one(label).total_ms == pytest.approx(total_ms(find(plan, node)), rel=0.1, abs=1)


def test_parallel_times_are_summed_over_processes(timed):
    timed.set(PARALLEL | {"parallel_leader_participation": "off"})
    timed.run("EXPLAIN ANALYZE SELECT count(*) FROM facts WHERE id % 1000 <> 0 OR nap(0.005)")
    scan = Profile(timed).one("Parallel Seq Scan on facts")
    assert (scan.loops, scan.rows) == (2, 20000) and scan.total_ms >= 80
    assert any("summed" in (row.note or "") for row in report(timed)), note(timed, "Gather")


@pytest.mark.parametrize("name", ["hash join", "cte read twice", "bitmap or", "index rescans", "memoize"])
def test_profiling_changes_no_result_and_no_figure(db, name):
    sql, settings = CASES[name]
    db.set(settings)
    log_plans(db)
    db.run(sql)
    seen = []
    for scope in ("off", "explain", "all"):
        db.set({"pg_tsc_instr.profile": scope})
        db.notices.clear()
        result = db.run(sql)
        (logged,) = logged_plans(db, sql)
        seen.append((result, counts(logged), counts(db.explain(sql, "BUFFERS off"))))
    assert seen[0] == seen[1] == seen[2]


def test_explain_prints_only_what_was_asked_for(db):
    seen = []
    for scope in ("off", "all"):
        db.run(FRESH_TARGET)
        db.set({"pg_tsc_instr.profile": scope})
        lines = db.run("EXPLAIN (ANALYZE, TIMING off, SUMMARY off, BUFFERS off, COSTS off) UPDATE target SET a = 1")
        seen.append(lines)
    assert seen[0] == seen[1]


def test_pg_stat_statements_counts_the_same():
    settings = ["shared_preload_libraries = 'pg_stat_statements, pg_tsc_instr'", "pg_stat_statements.track = 'all'"]
    work = "DO $$ BEGIN FOR i IN 1..7 LOOP PERFORM count(*) FROM marked; END LOOP; END $$; TABLE marked"
    figures = "SELECT query, toplevel, calls, rows, shared_blks_hit FROM pg_stat_statements WHERE query ~ '^[ST].*ked$'"
    with Cluster("profile_statements", settings) as cluster, cluster.connect() as db:
        db.run("CREATE EXTENSION pg_stat_statements; CREATE TABLE marked AS SELECT generate_series(1, 999)")
        seen = []
        for scope in ("off", "off", "all"):
            db.run(f"SET pg_tsc_instr.profile = '{scope}'; SELECT pg_stat_statements_reset()")
            db.run(work)
            seen.append(sorted(db.run(figures)))
    assert len(seen[1]) == 2 and seen[1] == seen[2]
