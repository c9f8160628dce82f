"""Runs benchmark suites. Start it through "make bench", on an otherwise idle machine."""

import argparse
import sys
import time

from . import report
from .accuracy import accuracy, stated_error
from .blockers import blockers
from .fixed_costs import cursor, instructions, short_statements, startup
from .full_history import history_month, history_readers
from .history import history, history_clients, history_partitions, history_worker
from .memory import memory, profile_size, shared_memory
from .method import Rounds
from .overhead import agreement, analytic, freund, hardships, long_plans, overhead, parallel, shapes
from .profiling import pgbench, profile

PUBLISHED = [
    overhead,
    shapes,
    freund,
    hardships,
    accuracy,
    stated_error,
    short_statements,
    instructions,
    history,
    history_clients,
    history_partitions,
    history_worker,
    history_readers,
    history_month,
    blockers,
]
OTHERS = [
    long_plans,
    analytic,
    parallel,
    agreement,
    profile,
    pgbench,
    startup,
    cursor,
    memory,
    profile_size,
    shared_memory,
]
SUITES = {suite.__name__: suite for suite in PUBLISHED + OTHERS}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="suites:\n" + "".join(f"  {name:17}{suite.__doc__}\n" for name, suite in SUITES.items()),
    )
    parser.add_argument("suites", nargs="*", default=["overhead"], help='default: overhead; or "page", or "all"')
    parser.add_argument("--time", type=float, default=1, metavar="FACTOR", help="multiplies each measurement's time")
    parser.add_argument("--rounds", type=int, default=400, help="the most that a measurement runs; default: 400")
    parser.add_argument("--write", action="store_true", help="put the page's tables into docs/benchmark.md")
    args = parser.parse_args()

    groups = {"all": list(SUITES), "page": [suite.__name__ for suite in PUBLISHED]}
    names = list(dict.fromkeys(name for given in args.suites for name in groups.get(given, [given])))
    if not set(names) <= set(SUITES):
        parser.error(f"the suites are: {', '.join(SUITES)}, page, all")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.time > 0:
        parser.error("--time must be above 0")

    refused = []
    for name in names:
        began = time.monotonic()
        rounds = Rounds(args.rounds, args.time)
        table = SUITES[name](rounds)
        print(f"\n{name}, in {time.monotonic() - began:.0f} s: {SUITES[name].__doc__}\n")
        print(report.section(table, rounds.counts), flush=True)
        if not all(control.is_sound() for control in rounds.controls):
            print("A control is too far off for these figures to be trusted. Try a quieter machine, or --time.")
            refused.append(name)
        elif args.write and name in groups["page"]:
            report.write(name, table, rounds.counts)
    if args.write and refused:
        sys.exit(f"not written, because of their controls: {', '.join(refused)}")


main()
