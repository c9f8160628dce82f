"""Suites that measure what is paid per connection and per query, rather than per row."""

import re
import subprocess
from functools import partial
from pathlib import Path
from statistics import mean, median

from harness import Cluster, Session, as_server_user, find

from . import workloads
from .method import PLAIN, PROFILED, Result, Rounds, Table, Variant, auto_explained, fixed, progress, seconds, start


def lookups(rounds: Rounds) -> Table:
    """one-row lookups under auto_explain, against stock timing"""
    variants = {
        "stock": auto_explained("off"),
        "stock (control)": auto_explained("off"),
        **{mode: auto_explained(mode) for mode in ("tsc", "sampled", "auto")},
        "stock, BUFFERS": auto_explained("off", buffers=True),
        "auto, BUFFERS": auto_explained("auto", buffers=True),
    }
    with start() as cluster, cluster.connect() as session:
        session.run(f"PREPARE lookup AS {workloads.LOOKUP}")

        def from_client(variant: Variant) -> float:
            variant.apply(session)
            return median(seconds(session, "EXECUTE lookup") for _ in range(50))

        def in_loop(variant: Variant) -> float:
            return variant.time(session, workloads.lookup_loop(1000)) / 1000

        results = [
            Result(rounds.run("lookups", {name: partial(run, variant) for name, variant in variants.items()}, 11))
            for run in (from_client, in_loop)
        ]

    table = [["variant", "from a client, µs", "ratio", "in a PL/pgSQL loop, µs", "ratio"]]
    for name in variants:
        stock = "stock, BUFFERS" if "BUFFERS" in name else "stock"
        table.append([name])
        for result in results:
            table[-1] += [f"{1000 * result.ms(name):.2f}", f"{result.slowdown(name, stock):.3f}"]
    return table


def cursor(rounds: Rounds) -> Table:
    """microseconds to fetch one row from a cursor over many partitions"""
    variants = {
        "plain": PLAIN,
        "stock auto_explain": auto_explained("off"),
        "auto, auto_explain": auto_explained("auto"),
        "profile = all": PROFILED,
    }

    def fetch(session: Session, variant: Variant, name: str) -> float:
        variant.apply(session)
        took = mean(seconds(session, f'FETCH 1 FROM "{name}"') for _ in range(40))
        if not session.run(f'FETCH 1 FROM "{name}"'):
            session.run(f'MOVE ABSOLUTE 0 IN "{name}"')
        return took

    with start(data=workloads.PARTITIONS) as cluster, cluster.connect() as session:
        session.run("BEGIN")
        runs = {}
        for count in workloads.PARTITION_COUNTS:
            for name, variant in variants.items():
                variant.time(session, f'DECLARE "{count} {name}" SCROLL CURSOR FOR TABLE parts{count}')
                runs[f"{count} {name}"] = partial(fetch, session, variant, f"{count} {name}")
        result = Result(rounds.run("cursor", runs, 3))

    return [["partitions", *variants]] + [
        [f"{count:,}", *fixed((1000 * result.ms(f"{count} {name}") for name in variants), 1)]
        for count in workloads.PARTITION_COUNTS
    ]


def count_instructions(data: Path, libraries: str, script: str, *options: str) -> int:
    """Runs statements, one a line, in a single-user server under callgrind."""
    valgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", *options]
    server = ["postgres", "--single", "-D", str(data), "-c", f"shared_preload_libraries={libraries}"]
    server += ["-c", "session_preload_libraries=", "postgres"]
    log = subprocess.run(as_server_user(valgrind + server), input=script, text=True, capture_output=True).stderr
    collected = re.search(r"Collected : (\d+)", log)
    if not collected or "ERROR" in log:
        raise RuntimeError(log)
    return int(collected[1])


def instructions(_rounds: Rounds) -> Table:
    """instructions of a lookup, and of attaching to large plans (needs valgrind)"""
    with start() as tables, start(data=workloads.PARTITIONS) as partitions:
        pass  # a single-user server needs them stopped

    def per_lookup(libraries: str, setup: str = "") -> float:
        progress("instructions: lookups")
        setup += f"PREPARE lookup AS {workloads.LOOKUP}\n"
        few, many = (count_instructions(tables.data, libraries, setup + "EXECUTE lookup\n" * n) for n in (1000, 3000))
        return (many - few) / 2000

    stock = per_lookup("")
    added = {
        "added by the library, neither timed nor profiled": per_lookup("pg_tsc_instr") - stock,
        "added by profile = all": per_lookup("pg_tsc_instr", "SET pg_tsc_instr.profile = 'all'\n") - stock,
    }
    counts = {"a prepared lookup, without the library": stock, **added}
    for n in workloads.PARTITION_COUNTS:
        progress(f"instructions: {n} partitions")
        counts[f"attaching to a plan of {n:,} partitions, under EXPLAIN ANALYZE"] = count_instructions(
            partitions.data, "pg_tsc_instr", f"EXPLAIN ANALYZE TABLE parts{n}\n", "--toggle-collect=AttachWrappers"
        )
    return [["work", "instructions"], *([work, f"{count:,.0f}"] for work, count in counts.items())]


def first_query(cluster: Cluster, load: str, mode: str) -> float:
    with cluster.connect() as session:
        session.run("LOAD 'plpgsql'; EXPLAIN ANALYZE SELECT 1")
        return seconds(session, f"{load}SET pg_tsc_instr.mode = {mode}; EXPLAIN ANALYZE SELECT 1")


def sleep_error(session: Session) -> float:
    plan = session.explain("SELECT pg_sleep(1)")
    return float(abs(find(plan, "Result")["Actual Total Time"] / plan["Execution Time"] - 1))


def startup(rounds: Rounds) -> Table:
    """what a new connection or worker pays, and how exact its first long time is"""
    load = "LOAD 'pg_tsc_instr'; "
    steps = {"stock": ("", "off"), "loaded": (load, "off"), "calibrated": (load, "auto")}
    with start("shared_preload_libraries = ''", "session_preload_libraries = ''") as cluster:
        times = rounds.run("startup", {name: partial(first_query, cluster, *how) for name, how in steps.items()}, 2)
        errors = []
        for _ in range(3):
            with cluster.connect() as session:
                session.run(f"{load}SELECT pg_sleep(0)")
                errors.append(sleep_error(session))

    def added(name: str) -> str:
        return f"{1000 * median(ours - stock for ours, stock in zip(times[name], times['stock'])):.2f} ms"

    return [
        ["in a new connection", "measured"],
        ["loading the library", added("loaded")],
        ["loading it, and calibrating for the first timed query", added("calibrated")],
        ["a node's one-second sleep against Execution Time, worst of 3", f"{100 * max(errors):.3f}%"],
    ]
