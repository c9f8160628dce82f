"""Suites that measure how much timing slows a long query down."""

from statistics import geometric_mean, mean

from harness import AUTO_EXPLAIN, PARALLEL, fake_clocksource, nodes

from . import workloads
from .method import Table, Variant, compare, explained, fixed, start


def all_variants(buffers: bool) -> dict[str, Variant]:
    return {
        "stock": explained("off", buffers),
        "stock, TIMING OFF": explained("off", buffers, timing=False),
        **{mode: explained(mode, buffers) for mode in ("system", "tsc_ordered", "tsc", "auto", "sampled")},
        "auto, TIMING OFF": explained("auto", buffers, timing=False),
    }


def main_variants(buffers: bool = False) -> dict[str, Variant]:
    return {name: all_variants(buffers)[name] for name in ("stock", "tsc", "sampled")}


def overhead(rounds: int) -> Table:
    """every mode on three tight plans, with and without BUFFERS"""
    variants = all_variants(False) | {f"{name}+": variant for name, variant in all_variants(True).items()}
    with start("overhead") as cluster, cluster.connect() as session:
        results = [compare(session, label, sql, variants, rounds) for label, sql in workloads.BASIC.items()]

    def figures(name: str, stock: str) -> list[str]:
        slowdown = geometric_mean(result.slowdown[name] for result in results)
        return fixed([slowdown, mean(result.left(name, stock) for result in results)])

    header = ["variant", "slowdown", "overhead left", "slowdown with BUFFERS", "overhead left with BUFFERS"]
    control = ["plain (control)", figures("control", "stock")[0], "", "", ""]
    rows = [[name, *figures(name, "stock"), *figures(f"{name}+", "stock+")] for name in all_variants(False)]
    return [header, control, *rows]


def shapes(rounds: int) -> Table:
    """slowdowns of deep, rescan-heavy and analytic plans"""
    variants = main_variants() | {f"{name} with BUFFERS": variant for name, variant in main_variants(True).items()}
    table = [["plan", "plain ms", *variants]]
    with start("shapes", workloads.SHOP_DATA) as cluster, cluster.connect() as session:
        for label, sql in workloads.SHAPES.items():
            result = compare(session, label, sql, variants, rounds)
            table.append([label, f"{result.ms['plain']:.0f}", *fixed(result.slowdown[name] for name in variants)])
    return table


def parallel(rounds: int) -> Table:
    """a Parallel Hash Join, in a leader and one worker"""
    with start("parallel", workloads.PARALLEL_DATA) as cluster, cluster.connect() as session:
        session.set(PARALLEL | {"max_parallel_workers_per_gather": 1})
        plan = session.explain(workloads.PARALLEL_JOIN)
        if not any(node["Node Type"] == "Hash Join" and node["Parallel Aware"] for node in nodes(plan)):
            raise RuntimeError("the planner chose no Parallel Hash Join")
        result = compare(session, "parallel", workloads.PARALLEL_JOIN, main_variants(), rounds)
    rows = [[name, *fixed([result.slowdown[name], result.left(name)])] for name in main_variants()]
    return [["variant", "slowdown", "overhead left"], *rows]


def slow_clock(rounds: int) -> Table:
    """slowdowns where every clock read is a system call and the counter is not trusted"""
    variants = {"stock": explained("off"), "auto": explained("auto"), "sampled": explained("sampled")}
    fake = {"SLOW_CLOCK": 1, "CLOCKSOURCE": fake_clocksource("hpet", "hpet acpi_pm")}
    table = [["plan", *variants]]
    with start("slow_clock", fake=fake) as cluster, cluster.connect() as session:
        for label, sql in workloads.BASIC.items():
            result = compare(session, label, sql, variants, rounds)
            table.append([label, *fixed(result.slowdown[name] for name in variants)])
    return table


def scale(rounds: int) -> Table:
    """slowdown and memory with ten times the rows"""
    memory = (
        "SELECT (SELECT sum(used_bytes) + 0 * n FROM pg_backend_memory_contexts WHERE name = 'ExecutorState')"
        " FROM (SELECT count(*) AS n FROM {} OFFSET 0) s"
    )
    data = "CREATE TABLE bigger AS SELECT generate_series(1, 10000000) AS key"
    table = [["rows", *main_variants(), "tsc, extra bytes", "sampled, extra bytes"]]
    with start("scale", data) as cluster:
        for rows, name in (("1 million", "big"), ("10 million", "bigger")):
            with cluster.connect() as session:
                result = compare(session, rows, f"SELECT count(*) FROM {name}", main_variants(), rounds)
                session.run("LOAD 'auto_explain'")
                session.set(AUTO_EXPLAIN)
                used = []
                for mode in ("off", "off", "tsc", "sampled"):
                    session.set_mode(mode)
                    used.append(session.value(memory.format(name)))
            slowdowns = fixed(result.slowdown[variant] for variant in main_variants())
            table.append([rows, *slowdowns, *(str(ours - used[1]) for ours in used[2:])])
    return table


def freund(rounds: int) -> Table:
    """Andres Freund's count of 50 million rows (needs 2 GB in /tmp; a quarter of the rounds)"""
    variants = {
        "TIMING OFF": explained("off", timing=False),
        "stock": explained("off"),
        "integer nanoseconds (system)": explained("system"),
        "rdtscp (tsc_ordered)": explained("tsc_ordered"),
        "rdtsc (tsc)": explained("tsc"),
        "sampled": explained("sampled"),
    }
    data = "CREATE UNLOGGED TABLE lotsarows AS SELECT generate_series(1, 50000000) AS key"
    with start("freund", data) as cluster, cluster.connect() as session:
        result = compare(session, "freund", "SELECT count(*) FROM lotsarows", variants, max(rounds // 4, 1))
    rows = [[name, f"{result.ms[name]:.0f}", f"{result.slowdown[name]:.2f}"] for name in ("plain", *variants)]
    return [["variant", "ms", "slowdown"], *rows]


def agreement(rounds: int) -> Table:
    """pg_tsc_compare() beside this benchmark, on the count"""
    names = {"timing_off": "stock, TIMING OFF", "off": "stock"}
    with start("agreement") as cluster, cluster.connect() as session:
        result = compare(session, "agreement", workloads.COUNT, all_variants(False), rounds)
        rows = session.run("SELECT mode, slowdown FROM pg_tsc_compare(%s, %s) OFFSET 1", workloads.COUNT, rounds)
    table = [[mode, str(slowdown), f"{result.slowdown[names.get(mode, mode)]:.2f}"] for mode, slowdown in rows]
    return [["mode", "pg_tsc_compare()", "benchmark"], *table]
