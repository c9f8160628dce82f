"""How far each mode's share of time for a node is from the truth, and whether the error that we state covers that.

The truth comes from perf, on the plain query: the share of stack samples that
have the node's function in them. It needs PostgreSQL 18 with its symbols.
"""

import json
import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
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


def measure_truths(cluster: Cluster, rounds: Rounds) -> tuple[dict[str, float], list[float]]:
    """Returns each case's true share, and how far off that may be itself, which is the suite's control."""
    progress("perf")
    halves = {label: [mean(true_share(cluster, case) for _ in range(2)) for _ in "ab"] for label, case in CASES.items()}

    # Each half is as far from their mean as that is likely to be from the truth.
    errors = [abs(first - second) / 2 for first, second in halves.values()]
    rounds.controls.append(Control(Interval(median(errors), 0, max(errors)), 3, 0))
    return {label: mean(shares) for label, shares in halves.items()}, errors


@dataclass(frozen=True)
class Run:
    """Both figures are in points of the query's time."""

    error: float  # of the node's share, against perf's
    stated: int  # what the NOTICE or auto_explain's CONTEXT line owned up to; 0 if none was logged


def run_once(cluster: Cluster, case: Case, variant: Variant, sql: str, truth: float) -> Run:
    """Each run has a new process, because memory layout alone moves a tight plan's shares."""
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
    return Run(abs(share - truth), int(stated[1]) if stated else 0)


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


def run_trial(cluster: Cluster, trial: Trial, rounds: Rounds, truths: Mapping[str, float]) -> dict[str, list[Run]]:
    """Returns each variant's runs, of all cases together."""
    runs: dict[str, list[Run]] = {name: [] for name in trial.variants}
    for label, case in CASES.items():
        with cluster.connect() as session:
            sql = lengthen(session, case.query, trial.seconds)
        with busy(trial.busy_processes):
            for name in trial.variants * min(ceil(trial.runs * rounds.time_factor), rounds.most):
                runs[name].append(run_once(cluster, case, VARIANTS[name], sql, truths[label]))
    return runs


def accuracy(rounds: Rounds) -> Table:
    """error in a node's share of the time, in points: median, and 95th percentile (needs perf)"""
    table = [["query", "runs", *VARIANTS]]
    with start() as cluster:
        truths, control = measure_truths(cluster, rounds)
        for label, trial in TRIALS.items():
            progress(f"accuracy: {label}")
            runs = run_trial(cluster, trial, rounds, truths)
            cells = [summarize([run.error for run in runs[name]]) if name in runs else "" for name in VARIANTS]
            table.append([label, str(len(runs["auto"])), *cells])
    return [
        *table,
        [f"{CONTROL}: perf against itself", str(len(control)), *[""] * (len(VARIANTS) - 1), summarize(control)],
    ]


def judge_stated_errors(runs: list[Run]) -> list[str]:
    """The last cell is the factor by which every stated error could shrink, and still cover 90% of the runs."""
    needed = percentile([run.error / run.stated if run.stated else inf for run in runs], 90)
    return [
        str(len(runs)),
        f"{median(run.stated for run in runs):.0f}",
        f"{percentile([run.error for run in runs], 90):.1f}",
        f"{100 * mean(run.error <= run.stated for run in runs):.0f}%",
        f"{1 / needed:.2f}",
    ]


def stated_error(rounds: Rounds) -> Table:
    """how often the stated error covers the true share, and how much wider it is than 90% needs (needs perf)"""
    table = [["query", "variant", "runs", "stated, median", "error, 90th percentile", "covered", "wider by"]]
    with start(*LOG_STATED_ERRORS) as cluster:
        truths, _ = measure_truths(cluster, rounds)
        for label, trial in TRIALS_OF_STATED_ERROR.items():
            progress(f"stated_error: {label}")
            for name, runs in run_trial(cluster, trial, rounds, truths).items():
                table.append([label, name, *judge_stated_errors(runs)])
    return table
