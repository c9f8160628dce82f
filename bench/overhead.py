"""Suites that measure how much timing slows a long query down."""

import os
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean
from typing import Mapping

from harness import PARALLEL, Cluster, Session, fake_clocksource, nodes, older_bindir

from . import workloads
from .method import CONTROL, PLAIN, Result, Rounds, Table, Variant, auto_explained, explained, lengthen, start
from .ratios import ratio

STEADY = 0.06
MOST_TRIES = 5


def main_variants(buffers: bool) -> dict[str, Variant]:
    return {
        "stock": explained("off", buffers),
        "tsc": explained("tsc", buffers),
        "auto": explained("auto", buffers),
        "auto, auto_explain": auto_explained("auto", buffers),
        "auto, TIMING OFF": explained("auto", buffers, timing=False),
    }


BY_PLAN = main_variants(False) | {"auto, BUFFERS": explained("auto", buffers=True)}


def with_buffers(variants: Mapping[str, Variant]) -> dict[str, Variant]:
    return {f"{name}+": variant for name, variant in variants.items()}


def steady_slowdown(session: Session, variant: Variant, sql: str) -> float:
    """A guest's speed can halve from one moment to the next. So a run stands between two plain ones that agree."""
    after = PLAIN.time(session, sql)
    for _ in range(MOST_TRIES):
        before, took, after = after, variant.time(session, sql), PLAIN.time(session, sql)
        if abs(after / before - 1) < STEADY:
            break
    return 2 * took / (before + after)


def tight_slowdown(session: Session, variant: Variant) -> float:
    return geometric_mean(steady_slowdown(session, variant, sql) for sql in workloads.TIGHT.values())


def from_slowdowns(slowdowns: dict[str, list[float]]) -> Result:
    return Result({"plain": [1.0] * len(slowdowns[CONTROL]), **slowdowns})


def compare_tight_plans(rounds: Rounds, session: Session, variants: Mapping[str, Variant], budget: float) -> Result:
    runs = {name: partial(tight_slowdown, session, variant) for name, variant in {CONTROL: PLAIN, **variants}.items()}
    return rounds.controlled(from_slowdowns(rounds.run("tight plans", runs, budget)), 0.03)


def overhead(rounds: Rounds) -> Table:
    """the main modes on three tight plans, with and without BUFFERS; beside 19, on 18 as well"""
    variants = {CONTROL: PLAIN} | main_variants(False) | with_buffers(main_variants(True))
    with ExitStack() as stack:
        sessions = {}
        for bindir in dict.fromkeys([older_bindir(), ""]):
            session = stack.enter_context(stack.enter_context(start(bindir=bindir)).connect())
            if session.version >= 19 and session.status()["postgresql_clock"] != "tsc":
                raise RuntimeError("PostgreSQL's own timing does not use the counter here")
            sessions[session.version] = session
        runs = {
            f"{version} {name}": partial(tight_slowdown, session, variant)
            for version, session in sessions.items()
            for name, variant in variants.items()
        }
        times = rounds.run("tight plans", runs, 300 * len(sessions))

    results = {
        version: rounds.controlled(from_slowdowns({name: times[f"{version} {name}"] for name in variants}), 0.03)
        for version in sessions
    }
    table = [["variant", *(title for version in results for title in (f"on {version}", "with BUFFERS"))]]
    for name in (CONTROL, *main_variants(False)):
        table.append([name, *(cell for result in results.values() for cell in result.cells(name, f"{name}+"))])
    if 19 in results:
        shares = (overhead_left(result, results[19], suffix) for result in results.values() for suffix in ("", "+"))
        table.append(["what auto leaves of 19's overhead", *shares])
    return table


def overhead_left(ours: Result, theirs: Result, suffix: str) -> str:
    def added(result: Result, name: str) -> list[float]:
        return [slowdown - 1 for slowdown in result.times[name + suffix]]

    return str(ratio(added(ours, "auto"), added(theirs, "stock")))


def hardships(rounds: Rounds) -> Table:
    """auto on the tight plans, with a slow system clock, and with the sampler on the query's own CPU"""
    variants = {name: main_variants(False)[name] for name in ("auto", "auto, auto_explain", "auto, TIMING OFF")}
    results = {}
    with start(fake={"SLOW_CLOCK": 1, "CLOCKSOURCE": fake_clocksource("hpet", "hpet acpi_pm")}) as cluster:
        with cluster.connect() as session:
            results["every clock read is a system call"] = compare_tight_plans(rounds, session, variants, 60)

    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cpus)})
    try:
        with start() as cluster, cluster.connect() as session:
            results["the whole server on one CPU"] = compare_tight_plans(rounds, session, variants, 60)
    finally:
        os.sched_setaffinity(0, cpus)
    return [["machine", CONTROL, *variants], *([name, *r.cells(CONTROL, *variants)] for name, r in results.items())]


def freund(rounds: Rounds) -> Table:
    """Andres Freund's count of 50 million rows (needs 2 GB in /tmp)"""
    variants = {
        "stock": explained("off"),
        "tsc": explained("tsc"),
        "auto": explained("auto"),
    }
    with start("shared_buffers = 2GB", data=workloads.LOTSAROWS) as cluster, cluster.connect() as session:
        result = rounds.compare(session, "freund", "SELECT count(*) FROM lotsarows", variants, 600, 0.1)
    return [["plain ms", CONTROL, *variants], [f"{result.ms():,.0f}", *result.cells(CONTROL, *variants)]]


def by_plan(
    cluster: Cluster,
    queries: Mapping[str, str],
    rounds: Rounds,
    budget: float,
    variants: Mapping[str, Variant] = BY_PLAN,
) -> Table:
    table = [["plan", "plain ms", CONTROL, *variants]]
    with cluster.connect() as session:
        for label, sql in queries.items():
            result = rounds.compare(session, label, sql, variants, budget, 0.05)
            table.append([label, f"{result.ms():.0f}", *result.cells(CONTROL, *variants)])
    return table


def long_plans(rounds: Rounds) -> Table:
    """the tight plans, each repeated to last a second"""
    with start() as cluster:
        with cluster.connect() as session:
            queries = {label: lengthen(session, query, 1) for label, query in workloads.TIGHT_TO_REPEAT.items()}
        return by_plan(cluster, queries, rounds, 150)


def shapes(rounds: Rounds) -> Table:
    """the plans on which timing and the history cost most, beside a wrapper that only counts rows"""
    variants = {name: BY_PLAN[name] for name in ("stock", "tsc", "auto", "auto, BUFFERS")} | {
        "the history": Variant({"pg_tsc_instr.history": "on"}),
        "bare wrapper": Variant({**PLAIN.settings, "bare_wrapper.enabled": "on"}),
    }
    settings = ["pg_tsc_instr.history_memory = 64MB", "pg_tsc_instr.history = off", "compute_query_id = on"]
    with start(*settings, "session_preload_libraries = bare_wrapper") as cluster:
        return by_plan(cluster, workloads.LEAN, rounds, 20, variants)


def analytic(rounds: Rounds) -> Table:
    """plans that do some real work for each row"""
    with start() as cluster:
        return by_plan(cluster, workloads.ANALYTIC, rounds, 20)


def parallel(rounds: Rounds) -> Table:
    """a Parallel Hash Join, in a leader and one worker"""
    settings = PARALLEL | {"max_parallel_workers_per_gather": 1}
    with start(*(f"{name} = {value}" for name, value in settings.items())) as cluster:
        with cluster.connect() as session:
            plan = session.explain(workloads.PARALLEL_JOIN)
        if not any(node["Node Type"] == "Hash Join" and node["Parallel Aware"] for node in nodes(plan)):
            raise RuntimeError("the planner chose no Parallel Hash Join")
        return by_plan(cluster, {"Parallel Hash Join": workloads.PARALLEL_JOIN}, rounds, 30)


def agreement(rounds: Rounds) -> Table:
    """every mode on the count, beside what pg_tsc_compare() says of it"""
    variants = {"timing_off": explained("off", timing=False)}
    variants |= {mode: explained(mode) for mode in ("off", "system", "tsc_ordered", "tsc", "sampled", "auto")}
    count = workloads.TIGHT["count"]
    with start() as cluster, cluster.connect() as session:
        result = rounds.compare(session, "agreement", count, variants, 20, 0.05)
        session.run("RESET ALL")
        rows = session.run("SELECT mode, slowdown FROM pg_tsc_compare(%s, %s)", count, rounds.counts[-1])
    theirs = {mode: "too busy to tell" if slowdown is None else str(slowdown) for mode, slowdown in rows}
    table = [[mode, theirs.get(mode, ""), *result.cells(mode)] for mode in (CONTROL, *variants)]
    return [["mode", "pg_tsc_compare()", "benchmark"], *table]
