"""Suites that measure what the history costs, beside pg_wait_sampling if that is installed."""

import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from pathlib import Path
from statistics import geometric_mean
from typing import Callable

from harness import Cluster, Session, library, sandbox

from . import workloads
from .method import CONTROL, Result, Rounds, Table, Variant, seconds, start
from .profiling import run_pgbench, select_only_tps

Work = Callable[[Cluster, Session], float]

DEFAULTS = Variant({})
RESTARTS = 24

# About 4 kB, with a comment as sqlcommenter writes it.
LONG_STATEMENT = (
    "SELECT " + ", ".join(f'"dim"."grp" + {i} AS "column_{i}"' for i in range(120)) + " FROM dim WHERE id = {} "
    "/*action='show',controller='cart',framework='django'*/"
)


def libraries() -> dict[str, str]:
    """What each server preloads after pg_stat_statements."""
    others = {"pg_wait_sampling": ", pg_wait_sampling"} if Path(library("pg_wait_sampling")).exists() else {}
    return {"plain": "", CONTROL: "", "the history": ", pg_tsc_instr", **others}


def start_one(name: str, *settings: str) -> Cluster:
    data = workloads.Data(re.sub(r"\W", "_", name), [*workloads.TABLES.statements, workloads.INDEXED_TABLE])
    is_new = not (sandbox() / "clusters" / data.name).exists()
    preload = [f"shared_preload_libraries = 'pg_stat_statements{libraries()[name]}'", "session_preload_libraries = ''"]
    cluster = start(*preload, "pg_tsc_instr.history_memory = 64MB", *settings, data=data)
    if is_new:
        run_pgbench(cluster, DEFAULTS, "--initialize", "--scale=5")
    return cluster


def query(sql: str) -> Work:
    return lambda _, session: seconds(session, sql)


def long_statements(_: Cluster, session: Session) -> float:
    return sum(seconds(session, LONG_STATEMENT.format(random.randrange(10**6))) for _ in range(40))


def tpcb(cluster: Cluster, _: Session) -> float:
    output = run_pgbench(cluster, DEFAULTS, "--no-vacuum", "--client=2", "--transactions=100")
    return 1 / float(re.findall(r"tps = ([\d.]+)", output)[0])


def history(rounds: Rounds) -> Table:
    """slowdowns by the history, on servers that all have pg_stat_statements"""
    works: dict[str, tuple[int, list[Work]]] = {
        "the tight plans": (4, [query(sql) for sql in workloads.TIGHT.values()]),
        "five analytic plans": (4, [query(sql) for sql in workloads.ANALYTIC.values()]),
        "inserts into a table with five indexes": (6, [query(workloads.INDEXED_INSERT)]),
        "a PL/pgSQL loop of lookups": (16, [query(workloads.lookup_loop(10000))]),
        "PL/pgSQL arithmetic": (10, [query(f"DO $$ {workloads.ARITHMETIC.replace('RETURN b;', '')} $$")]),
    }
    return compare_servers(rounds, works, 0.03)


def history_clients(rounds: Rounds) -> Table:
    """the same for short statements from clients, which are noisier because the kernel's scheduler takes part"""
    works: dict[str, tuple[int, list[Work]]] = {
        "`pgbench -S`, two clients": (24, [lambda cluster, _: 1 / select_only_tps(cluster, DEFAULTS, 500)]),
        "pgbench's TPC-B, two clients": (14, [tpcb]),
        "an unprepared statement of 4 kB, with tags": (10, [long_statements]),
    }
    return compare_servers(rounds, works, 0.05)


def compare_servers(rounds: Rounds, works: dict[str, tuple[int, list[Work]]], tolerance: float) -> Table:
    """Each work has its number of rounds for each restart, and its parts."""
    names = list(libraries())
    times: dict[str, dict[str, list[float]]] = {label: {name: [] for name in names} for label in works}

    # A server's speed depends on where its memory happens to lie, and the machine's drifts within a second.
    for _ in range(RESTARTS):
        with ExitStack() as stack:
            clusters = [stack.enter_context(start_one(name)) for name in names]
            servers = {
                name: (cluster, stack.enter_context(cluster.connect())) for name, cluster in zip(names, clusters)
            }
            for label, (count, parts) in works.items():
                each = Rounds(max(round(count * rounds.time_factor), 1), 1)
                results = [each.run(label, {n: partial(part, *servers[n]) for n in names}, inf) for part in parts]
                for name in names:
                    times[label][name] += map(geometric_mean, zip(*(result[name] for result in results)))
    rounds.counts = [len(times[label][CONTROL]) for label in works]
    slowdowns = {label: rounds.controlled(Result(times[label]), tolerance) for label in works}
    return [["work", *names[1:]], *([label, *result.cells(*names[1:])] for label, result in slowdowns.items())]


def history_partitions(rounds: Rounds) -> Table:
    """the slowdown by the history of a generic plan over 1,000 partitions that is pruned to one"""
    names = list(libraries())
    times: dict[str, list[float]] = {name: [] for name in names}
    tables = "".join(f"CREATE TABLE pruned_{i} PARTITION OF pruned FOR VALUES IN ({i});" for i in range(1000))
    executions = "".join(f"EXECUTE lookup({i});" for i in range(100))
    for restart in range(RESTARTS // 4):
        with ExitStack() as stack:
            sessions = {name: stack.enter_context(stack.enter_context(start_one(name)).connect()) for name in names}
            for session in sessions.values():
                if restart == 0:
                    session.run(f"CREATE TABLE pruned (key int) PARTITION BY LIST (key); {tables}")
                session.run("SET plan_cache_mode = force_generic_plan")
                session.run("PREPARE lookup(int) AS SELECT * FROM pruned WHERE key = $1")
            runs = {name: partial(seconds, session, executions) for name, session in sessions.items()}
            for name, values in Rounds(max(round(20 * rounds.time_factor), 1), 1).run("pruned", runs, inf).items():
                times[name] += values
    rounds.counts = [len(times[CONTROL])]
    result = rounds.controlled(Result(times), 0.03)
    return [["work", *names[1:]], ["a generic plan over 1,000 partitions, pruned to one", *result.cells(*names[1:])]]


def worker_cpu_seconds(session: Session) -> float:
    """Of the one background worker that is not core's."""
    postmaster = Path(f"/proc/{session.pid}/stat").read_text().rsplit(")", 1)[1].split()[1]
    children = Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split()
    (worker,) = [pid for pid in children if re.search("sampler|collector", read_process_file(f"{pid}/cmdline"))]
    threads = os.listdir(f"/proc/{worker}/task")
    return sum(int((read_process_file(f"{worker}/task/{tid}/schedstat") or "0").split()[0]) for tid in threads) / 1e9


def read_process_file(name: str) -> str:
    """Returns nothing if the process or thread has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path("/proc", name).read_text()
    return ""


def percent_of_a_core(session: Session, duration: float) -> str:
    before = worker_cpu_seconds(session)
    time.sleep(duration)
    return f"{(worker_cpu_seconds(session) - before) / duration:.2%}"


def worker_shares(name: str, duration: float) -> list[str]:
    script = sandbox() / "busy.pgbench"
    script.write_text("\\set id random(0, 999)\nSELECT grp, pg_sleep(0.05) FROM dim WHERE id = :id;\n")
    with start_one(name, "max_connections = 210") as cluster, cluster.connect() as session:
        time.sleep(12)
        idle = percent_of_a_core(session, duration)
        with ThreadPoolExecutor() as pool:
            pool.submit(
                run_pgbench, cluster, DEFAULTS, "-n", "-c", "200", "-T", f"{duration + 4:.0f}", "-f", str(script)
            )
            time.sleep(3)
            return [idle, percent_of_a_core(session, duration)]


def history_worker(rounds: Rounds) -> Table:
    """the worker's share of a core"""
    names = list(libraries())[2:]
    idle, busy = zip(*(worker_shares(name, 20 * rounds.time_factor) for name in names))
    return [["", *names], ["the worker on an idle server, of a core", *idle], ["with 200 active backends", *busy]]
