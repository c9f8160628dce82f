"""Runs benchmark suites. Start it through "make bench", on an otherwise idle machine."""

import argparse
import time

from . import report
from .accuracy import accuracy
from .fixed_costs import cursor, instructions, lookups, startup
from .memory import memory, profile_size, shared_memory
from .method import Rounds
from .overhead import agreement, freund, long_plans, overhead, parallel, shapes, slow_clock, slow_clock_long
from .profiling import pgbench, profile

SUITES = {
    suite.__name__: suite
    for suite in (overhead, long_plans, shapes, parallel, slow_clock, slow_clock_long, accuracy, agreement)
    + (lookups, startup, profile, pgbench, memory, profile_size, shared_memory, cursor, instructions, freund)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="suites:\n" + "".join(f"  {name:17}{suite.__doc__}\n" for name, suite in SUITES.items()),
    )
    parser.add_argument("suites", nargs="*", default=["overhead"], help='default: overhead; or "all"')
    parser.add_argument("--time", type=float, default=1, metavar="FACTOR", help="multiplies each measurement's time")
    parser.add_argument("--rounds", type=int, default=400, help="the most that a measurement runs; default: 400")
    parser.add_argument("--write", action="store_true", help="put the results into docs/benchmark.md")
    args = parser.parse_args()

    names = list(SUITES) if "all" in args.suites else list(dict.fromkeys(args.suites))
    if not set(names) <= set(SUITES):
        parser.error(f"the suites are: {', '.join(SUITES)}, all")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.time > 0:
        parser.error("--time must be above 0")

    for name in names:
        began = time.monotonic()
        rounds = Rounds(args.rounds, args.time)
        table = SUITES[name](rounds)
        print(f"\n{name}, in {time.monotonic() - began:.0f} s: {SUITES[name].__doc__}\n")
        print(report.section(table, rounds.counts), flush=True)
        if args.write:
            report.write(name, table, rounds.counts)


main()
