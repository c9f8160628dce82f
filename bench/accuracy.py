"""How far each mode's share of time for a node is from the truth.

The truth needs no instrumentation: it is the plain runtime of the node's own
subquery over that of the whole query. An OFFSET past the end discards its rows.
"""

from functools import partial
from math import ceil
from statistics import median

from harness import Session, find, total_ms

from .method import Table, in_rounds, median_ratio, progress, seconds, start

SCAN = "SELECT key FROM big measured"
COSTLY = "SELECT key FROM few measured WHERE md5(key::text) < '01'"

# The whole query, which refers to g so that it runs again for each g, and the part.
PLANS = {
    "scan under a count": (f"SELECT count(*) + g FROM ({SCAN}) s", SCAN),
    "scan under a costly aggregate": (f"SELECT sum(sqrt(key) * ln(key) + key % 7) + g FROM ({SCAN}) s", SCAN),
    "few costly rows beside many cheap": (
        f"SELECT count(*) + g FROM (SELECT key FROM big UNION ALL {COSTLY}) s",
        COSTLY,
    ),
}

# The plain query's length in seconds, and the runs of each mode as a share of the rounds.
LENGTHS = {"40 ms": (0.04, 1, 1), "1 s": (1, 0.25, 1), "10 s": (10, 0.05, 0.125)}


def repeated(whole: str, times: int) -> str:
    return f"SELECT sum(x) FROM generate_series(1, {times}) g, LATERAL ({whole}) w(x)"


def share(session: Session, mode: str, sql: str) -> float:
    session.set_mode(mode)
    plan = session.explain(sql, "BUFFERS off")
    return 100 * total_ms(find(plan, "measured")) / total_ms(plan["Plan"])


def accuracy(rounds: int) -> Table:
    """error in a node's share of the time, in points: median, and 95th percentile"""
    table = [["node", "true share", "length", "stock", "tsc", "sampled", "runs of sampled"]]
    data = "CREATE TABLE few AS SELECT key FROM big LIMIT 50000"
    with start("accuracy", data) as cluster, cluster.connect() as session:
        for label, (whole, part) in PLANS.items():
            parts = {"whole": repeated(whole, 1), "part": f"{part} OFFSET 1e9"}
            times = in_rounds(label, {name: partial(seconds, session, sql) for name, sql in parts.items()}, 5 * rounds)
            truth = 100 * median_ratio(times["part"], times["whole"])

            for length, (target, exact_runs, sampled_runs) in LENGTHS.items():
                sql = repeated(whole, max(round(target / median(times["whole"])), 1))
                table.append([label, f"{truth:.0f}%", length])
                for mode, runs in (("off", exact_runs), ("tsc", exact_runs), ("sampled", sampled_runs)):
                    progress(f"{label}: {length}, {mode}")
                    errors = sorted(abs(share(session, mode, sql) - truth) for _ in range(ceil(runs * rounds)))
                    table[-1].append(f"{median(errors):.1f} / {errors[ceil(0.95 * len(errors)) - 1]:.1f}")
                table[-1].append(str(len(errors)))
    return table
