"""Suites that measure how much timing slows a long query down."""

from statistics import geometric_mean, mean
from typing import Mapping

from harness import PARALLEL, Cluster, Session, fake_clocksource, nodes

from . import workloads
from .method import PLAIN, Result, Rounds, Table, Variant, auto_explained, explained, fixed, lengthen, start

AUTO = {
    "auto": explained("auto"),
    "auto, BUFFERS": explained("auto", buffers=True),
    "auto, auto_explain": auto_explained("auto"),
    "auto, auto_explain, BUFFERS": auto_explained("auto", buffers=True),
}


def main_variants(buffers: bool) -> dict[str, Variant]:
    return {
        "stock": explained("off", buffers),
        **{mode: explained(mode, buffers) for mode in ("tsc", "sampled", "auto")},
        "auto, auto_explain": auto_explained("auto", buffers),
    }


def overhead(rounds: Rounds) -> Table:
    """every mode on three tight plans, with and without BUFFERS"""
    without = {
        "plain (control)": PLAIN,
        "stock, TIMING OFF": explained("off", timing=False),
        "auto, TIMING OFF": explained("auto", timing=False),
        **main_variants(False),
        **{mode: explained(mode) for mode in ("tsc_ordered", "system")},
    }
    buffered = main_variants(True) | {"auto, TIMING OFF": explained("auto", buffers=True, timing=False)}
    variants = without | {f"{name}+": variant for name, variant in buffered.items()}
    with start() as cluster, cluster.connect() as session:
        results = [rounds.compare(session, label, sql, variants, 24) for label, sql in workloads.TIGHT.items()]

    def figures(name: str, stock: str) -> list[str]:
        if name not in variants:
            return ["", ""]
        slowdown = geometric_mean(result.slowdown(name) for result in results)
        return fixed([slowdown, mean(result.left(name, stock) for result in results)])

    header = ["variant", "slowdown", "overhead left", "slowdown with BUFFERS", "overhead left with BUFFERS"]
    return [header] + [[name, *figures(name, "stock"), *figures(f"{name}+", "stock+")] for name in without]


def by_plan(results: Mapping[str, Result]) -> Table:
    """A row of slowdowns for each plan, and one of their means."""
    names = [name for name in next(iter(results.values())).times if name != "plain"]
    table = [["plan", "plain ms", *names]]
    for label, result in results.items():
        table.append([label, f"{result.ms():.0f}", *fixed(map(result.slowdown, names))])
    means = (geometric_mean(result.slowdown(name) for result in results.values()) for name in names)
    return [*table, ["geometric mean", "", *fixed(means)]]


def at_one_second(cluster: Cluster, rounds: Rounds, budget: float) -> Table:
    with cluster.connect() as session:
        queries = {label: lengthen(session, query, 1) for label, query in workloads.TIGHT_TO_REPEAT.items()}
        return by_plan({label: rounds.compare(session, label, sql, AUTO, budget) for label, sql in queries.items()})


def long_plans(rounds: Rounds) -> Table:
    """auto on the tight plans, repeated to last a second"""
    with start() as cluster:
        return at_one_second(cluster, rounds, 30)


def start_with_slow_clock() -> Cluster:
    return start(fake={"SLOW_CLOCK": 1, "CLOCKSOURCE": fake_clocksource("hpet", "hpet acpi_pm")})


def slow_clock(rounds: Rounds) -> Table:
    """the tight plans where every clock read is a system call and the counter is not trusted"""
    variants = {"stock": explained("off"), **AUTO}
    with start_with_slow_clock() as cluster, cluster.connect() as session:
        plans = workloads.TIGHT.items()
        return by_plan({label: rounds.compare(session, label, sql, variants, 11) for label, sql in plans})


def slow_clock_long(rounds: Rounds) -> Table:
    """the same, repeated to last a second"""
    with start_with_slow_clock() as cluster:
        return at_one_second(cluster, rounds, 18)


def with_and_without_buffers(session: Session, queries: Mapping[str, str], rounds: Rounds, budget: float) -> Table:
    sides = {"off": main_variants(False), "on": main_variants(True)}
    variants = {f"{name} {side}": variant for side in sides for name, variant in sides[side].items()}
    table = [["plan", "plain ms", "BUFFERS", *sides["off"]]]
    for label, sql in queries.items():
        result = rounds.compare(session, label, sql, variants, budget)
        for side, head in (("off", [label, f"{result.ms():.0f}"]), ("on", ["", ""])):
            table.append([*head, side, *fixed(result.slowdown(f"{name} {side}") for name in sides[side])])
    return table


def shapes(rounds: Rounds) -> Table:
    """slowdowns of deep, rescan-heavy and analytic plans"""
    with start() as cluster, cluster.connect() as session:
        return with_and_without_buffers(session, workloads.SHAPES, rounds, 10)


def parallel(rounds: Rounds) -> Table:
    """a Parallel Hash Join, in a leader and one worker"""
    settings = PARALLEL | {"max_parallel_workers_per_gather": 1}
    with start(*(f"{name} = {value}" for name, value in settings.items())) as cluster, cluster.connect() as session:
        plan = session.explain(workloads.PARALLEL_JOIN)
        if not any(node["Node Type"] == "Hash Join" and node["Parallel Aware"] for node in nodes(plan)):
            raise RuntimeError("the planner chose no Parallel Hash Join")
        return with_and_without_buffers(session, {"Parallel Hash Join": workloads.PARALLEL_JOIN}, rounds, 14)


def freund(rounds: Rounds) -> Table:
    """Andres Freund's count of 50 million rows (needs 2 GB in /tmp)"""
    variants = {
        "TIMING OFF": explained("off", timing=False),
        "stock": explained("off"),
        "integer nanoseconds (system)": explained("system"),
        "rdtscp (tsc_ordered)": explained("tsc_ordered"),
        "rdtsc (tsc)": explained("tsc"),
        "auto": explained("auto"),
    }
    with start(data=workloads.LOTSAROWS) as cluster, cluster.connect() as session:
        result = rounds.compare(session, "freund", "SELECT count(*) FROM lotsarows", variants, 60)
    rows = [[name, f"{result.ms(name):.0f}", f"{result.slowdown(name):.2f}"] for name in result.times]
    return [["variant", "ms", "slowdown"], *rows]


def agreement(rounds: Rounds) -> Table:
    """pg_tsc_compare() beside this benchmark, on the count"""
    variants = {"timing_off": explained("off", timing=False)}
    variants |= {mode: explained(mode) for mode in ("off", "system", "tsc_ordered", "tsc", "sampled", "auto")}
    count = workloads.TIGHT["count"]
    with start() as cluster, cluster.connect() as session:
        result = rounds.compare(session, "agreement", count, variants, 5)
        session.run("RESET ALL")
        rows = session.run("SELECT mode, slowdown FROM pg_tsc_compare(%s, %s)", count, rounds.counts[-1])
    theirs = {mode: "too busy to tell" if slowdown is None else str(slowdown) for mode, slowdown in rows}
    table = [[mode, theirs[mode], f"{result.slowdown(mode):.2f}"] for mode in variants]
    return [["mode", "pg_tsc_compare()", "benchmark"], *table]
