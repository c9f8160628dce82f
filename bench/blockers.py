"""A suite that measures what the search for blockers costs, on a load that nearly always waits for locks.

No setting turns off only that search. So the history is compared with a server that preloads the library but keeps no
history, where only long waits are looked up. The difference includes all else that the history costs, and is
therefore an upper bound. The worker does the whole search, so its share of the machine's CPU time is a second bound.
The share of lock waits that name a blocker shows that the search did run.
"""

import os
import re
import time
from contextlib import ExitStack
from functools import partial
from math import inf
from statistics import median

from harness import Cluster, sandbox

from . import workloads
from .history import worker_cpu_seconds
from .method import CONTROL, Result, Rounds, Table, Variant, start
from .profiling import run_pgbench
from .ratios import ratio

CLIENTS = 32
TRANSACTIONS_PER_CLIENT = 60
RESTARTS = 20
ROUNDS_PER_RESTART = 8

DEFAULTS = Variant({})

# Each server's pg_tsc_instr.history_memory.
SERVERS = {"plain": "0", CONTROL: "0", "the history": "64MB"}

LOCK_WAITS = """
SELECT coalesce(sum(value::float8) FILTER (WHERE label LIKE 'Blocked by %'), 0), sum(value::float8)
FROM pg_tsc_history_nodes(), jsonb_each_text(waits) WHERE key LIKE 'Lock:%'
"""


def start_one(name: str) -> Cluster:
    data = workloads.Data("tpcb_" + name.replace(" ", "_"), [])
    is_new = not (sandbox() / "clusters" / data.name).exists()
    cluster = start(f"pg_tsc_instr.history_memory = {SERVERS[name]}", "session_preload_libraries = ''", data=data)
    run_pgbench(cluster, DEFAULTS, "--initialize", "--scale=1", f"--init-steps={'tgvp' if is_new else 'gv'}")
    return cluster


def tpcb_tps(cluster: Cluster) -> float:
    output = run_pgbench(cluster, DEFAULTS, f"--client={CLIENTS}", f"--transactions={TRANSACTIONS_PER_CLIENT}")
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


def worker_share(cluster: Cluster) -> float:
    """Returns the worker's share of all the machine's CPUs, while the load runs."""
    with cluster.connect() as session:
        began, before = time.monotonic(), worker_cpu_seconds(session)
        tpcb_tps(cluster)
        return (worker_cpu_seconds(session) - before) / (time.monotonic() - began) / len(os.sched_getaffinity(0))


def blockers(rounds: Rounds) -> Table:
    """TPC-B with 32 clients on one branch, with the history and without: at most this is lost to finding blockers"""
    tps: dict[str, list[float]] = {name: [] for name in SERVERS}
    workers: dict[str, list[float]] = {name: [] for name in SERVERS}

    # A server's speed depends on where its memory happens to lie, so the servers are restarted now and then.
    for _ in range(max(round(RESTARTS * rounds.time_factor), 1)):
        with ExitStack() as stack:
            clusters = {name: stack.enter_context(start_one(name)) for name in SERVERS}
            runs = {name: partial(tpcb_tps, cluster) for name, cluster in clusters.items()}
            for name, values in Rounds(min(ROUNDS_PER_RESTART, rounds.most), 1).run("TPC-B", runs, inf).items():
                tps[name] += values
                workers[name].append(worker_share(clusters[name]))
            with clusters["the history"].connect() as session:
                ((named_ms, waited_ms),) = session.run(LOCK_WAITS)
    rounds.counts = [len(tps[CONTROL])]
    rounds.controlled(Result(tps), 0.03)

    shares = {"the history": f"{named_ms / waited_ms:.0%}"}
    return [
        ["server", "transactions a second", "ratio", "the worker, of all CPUs", "lock waits with a blocker"],
        *(
            [
                "preloaded, no history" if name == "plain" else name,
                f"{median(tps[name]):,.0f}",
                str(ratio(tps[name], tps["plain"])),
                f"{median(workers[name]):.2%}",
                shares.get(name, ""),
            ]
            for name in SERVERS
        ),
    ]
