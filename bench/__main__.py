"""Runs benchmark suites. Start it through "make bench", on an otherwise idle machine."""

import argparse
import shutil

from harness import sandbox

from . import report
from .accuracy import accuracy
from .fixed_costs import instructions, lookups, memory, startup
from .overhead import agreement, freund, overhead, parallel, scale, shapes, slow_clock

SUITES = {
    suite.__name__: suite
    for suite in (overhead, shapes, parallel, slow_clock, scale, freund, agreement)
    + (lookups, instructions, startup, memory, accuracy)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="suites:\n" + "".join(f"  {name:14}{suite.__doc__}\n" for name, suite in SUITES.items()),
    )
    parser.add_argument("suites", nargs="*", default=["overhead"], help='default: overhead; or "all"')
    parser.add_argument("--rounds", type=int, default=40, help="default: 40")
    parser.add_argument("--write", action="store_true", help="put the results into docs/benchmark.md")
    args = parser.parse_args()

    names = list(SUITES) if "all" in args.suites else list(dict.fromkeys(args.suites))
    if not set(names) <= set(SUITES):
        parser.error(f"the suites are: {', '.join(SUITES)}, all")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    for name in names:
        table = SUITES[name](args.rounds)
        shutil.rmtree(sandbox() / "clusters" / name)
        print(f"\n{name}: {SUITES[name].__doc__}\n\n{report.markdown(table)}", flush=True)
        if args.write:
            report.write(name, table)


main()
