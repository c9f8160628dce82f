"""Suites that measure what is paid per connection and per query, rather than per row."""

import re
import subprocess
from functools import partial
from pathlib import Path
from statistics import median

from harness import AUTO_EXPLAIN, Cluster, Session, as_server_user, find

from . import workloads
from .method import Table, in_rounds, median_ratio, progress, seconds, start

LOOKUP_LOOP = "DO $$ BEGIN FOR i IN 1..2000 LOOP PERFORM grp FROM dim WHERE id = i % 1000; END LOOP; END $$"

QUERY_MIX = """
DO $$ BEGIN
    FOR i IN 1..{} LOOP
        BEGIN
            PERFORM sum(1 / (g - 2 * (i % 2))) FROM generate_series(1, CASE WHEN i % 100 = 0 THEN 30000 ELSE 3 END) g;
        EXCEPTION WHEN division_by_zero THEN END;
    END LOOP;
END $$"""


def lookups(rounds: int) -> Table:
    """one-row lookups under auto_explain, against stock timing"""
    modes = {"stock": "off", "stock (control)": "off"} | {m: m for m in ("system", "tsc_ordered", "tsc", "sampled")}
    with start("lookups") as cluster, cluster.connect() as session:
        session.run(f"LOAD 'auto_explain'; PREPARE lookup AS {workloads.LOOKUP}")
        session.set(AUTO_EXPLAIN)

        def from_client(mode: str) -> float:
            session.set_mode(mode)
            return median(seconds(session, "EXECUTE lookup") for _ in range(100))

        def in_loop(mode: str) -> float:
            session.set_mode(mode)
            return seconds(session, LOOKUP_LOOP) / 2000

        results = [
            in_rounds("lookups", {name: partial(run, mode) for name, mode in modes.items()}, 10 * rounds)
            for run in (from_client, in_loop)
        ]

    table = [["variant", "from a client, µs", "ratio", "in a PL/pgSQL loop, µs", "ratio"]]
    for name in modes:
        table.append([name])
        for times in results:
            table[-1] += [f"{1e6 * median(times[name]):.2f}", f"{median_ratio(times[name], times['stock']):.3f}"]
    return table


def count_instructions(data: Path, libraries: str, script: str, *options: str) -> int:
    """Runs statements, one a line, in a single-user server under callgrind."""
    valgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", *options]
    server = ["postgres", "--single", "-D", str(data), "-c", f"shared_preload_libraries={libraries}", "postgres"]
    log = subprocess.run(as_server_user(valgrind + server), input=script, text=True, capture_output=True).stderr
    collected = re.search(r"Collected : (\d+)", log)
    if not collected or "ERROR" in log:
        raise RuntimeError(log)
    return int(collected[1])


def instructions(_rounds: int) -> Table:
    """instructions of an uninstrumented lookup, and of attaching to large plans"""
    partitions = [
        f"CREATE TABLE parts{n} (key int) PARTITION BY LIST (key);"
        + "".join(f"CREATE TABLE parts{n}_{i} PARTITION OF parts{n} FOR VALUES IN ({i});" for i in range(n))
        for n in (500, 5000)
    ]
    with start("instructions", *partitions) as cluster:
        data = cluster.data

    table = [["work", "instructions"]]
    for label, libraries in (("without the library", ""), ("with the library", "pg_tsc_instr")):
        progress(f"instructions: {label}")
        prepare = f"PREPARE lookup AS {workloads.LOOKUP}\n"
        counts = [count_instructions(data, libraries, prepare + "EXECUTE lookup\n" * n) for n in (0, 1000, 3000)]
        table.append([f"a prepared lookup, not instrumented, {label}", f"{(counts[2] - counts[1]) / 2000:,.0f}"])
    for n in (500, 5000):
        progress(f"instructions: {n} partitions")
        script = f"EXPLAIN ANALYZE SELECT * FROM parts{n}\n"
        count = count_instructions(data, "pg_tsc_instr", script, "--toggle-collect=AttachWrappers")
        table.append([f"attaching to a plan of {n:,} partitions", f"{count:,}"])
    return table


def first_query(cluster: Cluster, load: str, mode: str) -> float:
    with cluster.connect() as session:
        session.run("LOAD 'plpgsql'; EXPLAIN ANALYZE SELECT 1")
        return seconds(session, f"{load}SET pg_tsc_instr.mode = {mode}; EXPLAIN ANALYZE SELECT 1")


def sleep_error(session: Session) -> float:
    plan = session.explain("SELECT pg_sleep(1)")
    return float(abs(find(plan, "Result")["Actual Total Time"] / plan["Execution Time"] - 1))


def startup(rounds: int) -> Table:
    """what a new connection or worker pays, and how exact its first long time is"""
    load = "LOAD 'pg_tsc_instr'; "
    steps = {"stock": ("", "off"), "loaded": (load, "off"), "calibrated": (load, "auto")}
    with start("startup", preload="") as cluster:
        times = in_rounds("startup", {name: partial(first_query, cluster, *how) for name, how in steps.items()}, rounds)
        errors = []
        for _ in range(5):
            with cluster.connect() as session:
                session.run(f"{load}SELECT pg_sleep(0)")
                errors.append(sleep_error(session))

    def added(name: str) -> str:
        return f"{1000 * median(ours - stock for ours, stock in zip(times[name], times['stock'])):.2f} ms"

    return [
        ["in a new connection", "measured"],
        ["loading the library", added("loaded")],
        ["loading it, and calibrating for the first timed query", added("calibrated")],
        ["a node's one-second sleep against Execution Time, worst of 5", f"{100 * max(errors):.3f}%"],
    ]


def memory(_rounds: int) -> Table:
    """a backend's memory over 100,000 instrumented queries, half of them failing"""
    table = [["mode", "queries", "memory contexts, bytes", "private resident memory, kB"]]
    with start("memory") as cluster:
        for mode in ("auto", "sampled"):
            with cluster.connect() as session:
                session.run("LOAD 'auto_explain'")
                session.set(AUTO_EXPLAIN | {"pg_tsc_instr.mode": mode})
                for batch in range(1, 101):
                    session.run(QUERY_MIX.format(1000))
                    contexts = session.value("SELECT sum(used_bytes) FROM pg_backend_memory_contexts")
                    resident = Path(f"/proc/{session.pid}/status").read_text().split("RssAnon:")[1].split()[0]
                    if batch in (10, 100):
                        table.append([mode, f"{1000 * batch:,}", f"{contexts:,}", resident])
    return table
