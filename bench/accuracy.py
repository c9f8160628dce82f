"""How far each mode's share of time for a node is from the truth.

The truth comes from perf, on the plain query: the share of stack samples that
have the node's function in them. It needs PostgreSQL 18 with its symbols.
"""

import re
import subprocess
from dataclasses import dataclass
from math import ceil
from statistics import mean, median

from harness import Cluster, find, sandbox, total_ms

from . import workloads
from .method import Table, progress, seconds, start


@dataclass(frozen=True)
class Case:
    query: str  # refers to g, so that all of it runs again for each g
    node: str
    functions: str


SCAN = "SeqNext|ExecSeqScan"

CASES = {
    "scan under a grouping": Case(
        "SELECT sum(price) FROM items measured WHERE order_id + g > 0 GROUP BY quantity", "measured", SCAN
    ),
    "joins under a grouping": Case(
        "SELECT sum(price * quantity) FROM items i JOIN orders o ON o.id = i.order_id AND o.id + g > 0"
        " JOIN customers c ON c.id = o.customer AND c.id + g > 0 GROUP BY region",
        "Hash Join",
        "ExecHashJoin",
    ),
    "scan under costly arithmetic": Case("SELECT sum(sqrt(key) * ln(key)) + g FROM big measured", "measured", SCAN),
    "scan under a bare count": Case("SELECT count(*) + g FROM big measured", "measured", SCAN),
    "costly rows beside many bare ones": Case(
        "SELECT count(*) + g FROM (TABLE big UNION ALL SELECT * FROM few measured WHERE md5(key::text) < '01') s",
        "measured",
        "ExecSeqScanWithQual",
    ),
}

# The plain query's seconds, and the runs of exact and of sampled modes as a share of the rounds.
LENGTHS = {"40 ms": (0.04, 0.5, 1), "1 s": (1, 0.075, 0.5), "10 s": (10, 0.025, 0.1)}


def repeated(case: Case, times: int) -> str:
    return f"SELECT sum(x) FROM generate_series(1, {times}) g, LATERAL ({case.query}) q(x)"


def true_share(cluster: Cluster, case: Case) -> float:
    data = str(sandbox() / "perf.data")
    record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", "2000", "--call-graph", "dwarf,4096", "-o", data]
    with cluster.connect() as session:
        session.run(repeated(case, 1))
        with subprocess.Popen([*record, "-p", str(session.pid), "sleep", "2"]) as perf:
            while perf.poll() is None:
                session.run(repeated(case, 10))
    stacks = subprocess.check_output(["perf", "script", "-i", data, "-F", "ip,sym", "--no-inline"], text=True)
    samples = stacks.split("\n\n")
    in_plan = [stack for stack in samples if "ExecAgg" in stack]
    if len(in_plan) < 0.95 * len(samples):
        raise RuntimeError("perf could not unwind the server's stack")
    in_node = [stack for stack in in_plan if re.search(case.functions, stack)]
    if not in_node:
        raise RuntimeError(f"the plan does not run {case.functions}")
    return 100 * len(in_node) / len(in_plan)


def reported_share(cluster: Cluster, case: Case, mode: str, times: int) -> float:
    """Each run has a new process, because memory layout alone moves a tight plan's shares."""
    with cluster.connect() as session:
        session.set_mode(mode)
        session.run(repeated(case, 1))
        plan = session.explain(repeated(case, times), "BUFFERS off")
    return 100 * total_ms(find(plan, case.node)) / total_ms(plan["Plan"])


def accuracy(rounds: int) -> Table:
    """error in a node's share of the time, in points: median, and 95th percentile (needs perf)"""
    table = [["node", "true share", "length", "stock", "tsc", "sampled"]]
    with start("accuracy", workloads.SHOP_DATA, "CREATE TABLE few AS SELECT key FROM big LIMIT 50000") as cluster:
        for label, case in CASES.items():
            progress(f"{label}: perf")
            truth = mean(true_share(cluster, case) for _ in range(4))
            with cluster.connect() as session:
                once = median(seconds(session, repeated(case, 1)) for _ in range(9))

            for length, (target, exact_runs, sampled_runs) in LENGTHS.items():
                times = max(round(target / once), 1)
                table.append([label, f"{truth:.0f}%", length])
                for mode, runs in (("off", exact_runs), ("tsc", exact_runs), ("sampled", sampled_runs)):
                    progress(f"{label}: {length}, {mode}")
                    shares = [reported_share(cluster, case, mode, times) for _ in range(ceil(runs * rounds))]
                    errors = sorted(abs(share - truth) for share in shares)
                    table[-1].append(f"{median(errors):.1f} / {errors[ceil(0.95 * len(errors)) - 1]:.1f}")
    return table
