"""How far each mode's share of time for a node is from the truth, and whether the error that we state covers that.

The truth comes from perf, on the plain query: the share of stack samples that
have the node's function in them. It needs PostgreSQL 18 with its symbols.
"""

import json
import re
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from math import ceil, inf
from statistics import mean, median
from typing import Iterator, Mapping

from harness import Cluster, find, sandbox, total_ms

from .method import CONTROL, PLAIN, Rounds, Table, Variant, auto_explained, explained, lengthen, progress, start
from .ratios import Control, Interval
from .workloads import repeated


@dataclass(frozen=True)
class Case:
    query: str  # refers to g, so that it can be repeated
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

PLAN_AS_NOTICE = {
    "auto_explain.log_level": "notice",
    "auto_explain.log_format": "json",
    "auto_explain.log_min_duration": 0,
}

VARIANTS = {
    "stock": explained("off"),
    "tsc": explained("tsc"),
    "auto, auto_explain": Variant({**auto_explained("auto").settings, **PLAN_AS_NOTICE}),
    "auto": explained("auto"),
}


@dataclass(frozen=True)
class Trial:
    seconds: float  # of the plain query
    busy_processes: int
    runs: int  # of each case
    variants: list[str]


TRIALS = {
    "40 ms": Trial(0.04, 0, 20, list(VARIANTS)),
    "1 s": Trial(1, 0, 8, ["auto"]),
    "10 s": Trial(10, 0, 4, ["auto"]),
    "40 ms, beside four busy processes": Trial(0.04, 4, 20, ["auto"]),
    "1 s, beside four busy processes": Trial(1, 4, 4, ["auto"]),
}

# A plan that auto_explain logs gets our CONTEXT line only in this order, and libpq leaves that line out of a notice.
LOG_STATED_ERRORS = ["shared_preload_libraries = 'auto_explain, pg_tsc_instr'", "log_min_messages = notice"]

TRIALS_OF_STATED_ERROR = {
    "40 ms": Trial(0.04, 0, 20, ["auto", "auto, auto_explain"]),
    "10 s": Trial(10, 0, 4, ["auto"]),
}


def true_share(cluster: Cluster, case: Case) -> float:
    data = str(sandbox() / "perf.data")
    record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", "2000", "--call-graph", "dwarf,4096", "-o", data]
    with cluster.connect() as session:
        PLAIN.time(session, repeated(case.query, 1))
        with subprocess.Popen([*record, "-p", str(session.pid), "sleep", "1"]) as perf:
            while perf.poll() is None:
                session.run(repeated(case.query, 5))
    stacks = subprocess.check_output(["perf", "script", "-i", data, "-F", "ip,sym", "--no-inline"], text=True)
    samples = stacks.split("\n\n")
    in_plan = [stack for stack in samples if "ExecAgg" in stack]
    if len(in_plan) < 0.95 * len(samples):
        raise RuntimeError("perf could not unwind the server's stack")
    in_node = [stack for stack in in_plan if re.search(case.functions, stack)]
    if not in_node:
        raise RuntimeError(f"the plan does not run {case.functions}")
    return 100 * len(in_node) / len(in_plan)


@dataclass(frozen=True)
class Run:
    """The figures are in points of the query's time."""

    case: str
    share: float  # of the node
    stated: int  # what the NOTICE or auto_explain's CONTEXT line owned up to; 0 if none was logged


def run_once(cluster: Cluster, label: str, variant: Variant, sql: str) -> Run:
    case = CASES[label]
    with cluster.connect() as session:
        variant.time(session, repeated(case.query, 1))
        logged = len(cluster.log())
        if variant.options:
            plan = session.value(f"EXPLAIN ({variant.options}, FORMAT JSON) {sql}")[0]
        else:
            session.run(sql)
            notice = [text for text in session.notices if '"Plan"' in text][-1]
            plan, _ = json.JSONDecoder().raw_decode(notice, notice.index("{"))
    stated = re.search(r"can be off by (\d+) points", cluster.log()[logged:])
    share = 100 * total_ms(find(plan, case.node)) / total_ms(plan["Plan"])
    return Run(label, share, int(stated[1]) if stated else 0)


def percentile(values: list[float], percent: int) -> float:
    return sorted(values)[ceil(percent * len(values) / 100) - 1]


def summarize(errors: list[float]) -> str:
    return f"{median(errors):.1f} / {percentile(errors, 95):.1f}"


@contextmanager
def busy(count: int) -> Iterator[None]:
    loop = ["timeout", "600", "sh", "-c", "while :; do :; done"]
    loops = [subprocess.Popen(loop, start_new_session=True) for _ in range(count)]
    try:
        yield
    finally:
        for process in loops:
            process.terminate()
            process.wait()


@dataclass
class Measurements:
    runs: dict[tuple[str, str], list[Run]]  # by trial and variant
    true_shares: dict[str, list[float]]  # by case, one for each round

    def error(self, run: Run) -> float:
        return abs(run.share - mean(self.true_shares[run.case]))

    def errors_of_truth(self) -> list[float]:
        """The mean of every other round is as far from the mean of all as that is likely to be from the truth."""
        return [abs(mean(shares[::2]) - mean(shares)) for shares in self.true_shares.values()]


def measure(trials: Mapping[str, Trial], rounds: Rounds, *settings: str) -> Measurements:
    """
    A tight plan's true shares drift by some points with the load on a virtual machine's host, and they depend on the
    server's memory layout. So perf takes its turn in every round, and each round has a new server.
    """
    counts = {name: min(ceil(trial.runs * rounds.time_factor), rounds.most) for name, trial in trials.items()}
    round_count = max(*counts.values(), 2)
    result = Measurements(defaultdict(list), defaultdict(list))
    with start(*settings) as cluster, cluster.connect() as session:
        queries = {
            name: {label: lengthen(session, case.query, trial.seconds) for label, case in CASES.items()}
            for name, trial in trials.items()
        }
    for index in range(round_count):
        progress(f"round {index + 1} of {round_count}")
        with start(*settings) as cluster:
            for label, case in CASES.items():
                result.true_shares[label].append(true_share(cluster, case))
            for name, trial in trials.items():
                # A trial that has fewer runs than there are rounds takes part at even intervals.
                if index * counts[name] % round_count >= counts[name]:
                    continue
                with busy(trial.busy_processes):
                    for (label, sql), variant in product(queries[name].items(), trial.variants):
                        result.runs[name, variant].append(run_once(cluster, label, VARIANTS[variant], sql))
    errors = result.errors_of_truth()
    rounds.controls.append(Control(Interval(median(errors), 0, max(errors)), 3, 0))
    return result


def accuracy(rounds: Rounds) -> Table:
    """error in a node's share of the time, in points: median, and 95th percentile (needs perf)"""
    measured = measure(TRIALS, rounds)
    table = [["query", "runs", *VARIANTS]]
    for name in TRIALS:
        errors = [[measured.error(run) for run in measured.runs[name, variant]] for variant in VARIANTS]
        table.append([name, str(len(errors[-1])), *(summarize(values) if values else "" for values in errors)])
    control = [abs(share - mean(shares)) for shares in measured.true_shares.values() for share in shares]
    return [
        *table,
        [f"{CONTROL}: perf against itself", str(len(control)), *[""] * (len(VARIANTS) - 1), summarize(control)],
    ]


def judge_stated_errors(runs: list[Run], errors: list[float]) -> list[str]:
    """The last cell is the factor by which every stated error could shrink, and still cover 90% of the runs."""
    ratios = [error / run.stated if run.stated else inf for run, error in zip(runs, errors)]
    return [
        str(len(runs)),
        f"{median(run.stated for run in runs):.0f}",
        f"{percentile(errors, 90):.1f}",
        f"{100 * mean(ratio <= 1 for ratio in ratios):.0f}%",
        f"{1 / percentile(ratios, 90):.2f}",
    ]


def stated_error(rounds: Rounds) -> Table:
    """how often the stated error covers the true share, and how much wider it is than 90% needs (needs perf)"""
    measured = measure(TRIALS_OF_STATED_ERROR, rounds, *LOG_STATED_ERRORS)
    return [
        ["query", "variant", "runs", "stated, median", "error, 90th percentile", "covered", "wider by"],
        *(
            [*names, *judge_stated_errors(runs, [measured.error(run) for run in runs])]
            for names, runs in measured.runs.items()
        ),
    ]
