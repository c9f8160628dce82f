"""Throwaway clusters and sessions, for the tests and the benchmark. Runs in a sandbox."""

import os
import subprocess
from collections import deque
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import psycopg2

ROOT = Path(__file__).resolve().parent.parent
Plan = dict[str, Any]


def sandbox() -> Path:
    return Path(os.environ["SANDBOX"])


def older_bindir() -> str:
    """Is empty unless the sandbox has a second, older server."""
    return os.environ.get("OLDER_BINDIR", "")


def library(name: str) -> str:
    return f"{os.environ['SANDBOX_LIBDIR']}/{name}.so"


def nodes(plan: Plan) -> Iterator[Plan]:
    """Yields every node of a JSON plan, parents first."""
    node = plan.get("Plan", plan)
    yield node
    for child in node.get("Plans", []):
        yield from nodes(child)


def find(plan: Plan, value: str) -> Plan:
    """Returns the first node with this type, alias or subplan name."""
    return next(n for n in nodes(plan) if value in (n["Node Type"], n.get("Alias"), n.get("Subplan Name")))


def total_ms(node: Plan) -> float:
    return float(node["Actual Total Time"] * node["Actual Loops"])


class Session:
    def __init__(self, host: Path, **options: Any) -> None:
        self.connection = psycopg2.connect(host=str(host), **options)
        self.connection.autocommit = True
        self.notices: deque[str] = deque()  # psycopg2 would cut a list to 50
        self.connection.notices = self.notices
        self.pid: int = self.connection.get_backend_pid()
        self.version: int = self.connection.server_version // 10000

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def run(self, sql: str, *args: object) -> list[tuple[Any, ...]]:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, args or None)
            return list(cursor.fetchall()) if cursor.description is not None else []

    def value(self, sql: str, *args: object) -> Any:
        return self.run(sql, *args)[0][0]

    def set(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            self.run("SELECT set_config(%s, %s, false)", name, str(value))

    def set_mode(self, mode: str) -> None:
        self.set({"pg_tsc_instr.mode": mode})

    def explain(self, sql: str, options: str = "") -> Plan:
        plan: Plan = self.value(f"EXPLAIN (ANALYZE, FORMAT JSON{options and ', ' + options}) {sql}")[0]
        return plan

    def status(self) -> dict[str, Any]:
        return {name: value for name, value in self.run("SELECT * FROM pg_tsc_status()")}


class Cluster:
    """A running server. "fake" holds the variables of modules/fake_system.c, and "bindir" is another version's."""

    def __init__(
        self, name: str, settings: Sequence[str] = (), fake: Mapping[str, object] | None = None, bindir: str = ""
    ) -> None:
        self.name = name
        self.data = sandbox() / "clusters" / name
        env = self.env = dict(os.environ)
        if bindir:
            env["PATH"] = f"{bindir}:{env['PATH']}"
        if fake:
            variables = " ".join(f"FAKE_{key}={value}" for key, value in fake.items())
            env["SERVER_WRAPPER"] = f"env LD_PRELOAD={library('fake_system')} {variables}"
        subprocess.run([str(ROOT / "scripts/cluster"), "start", name, *settings], check=True, env=env)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        subprocess.run([str(ROOT / "scripts/cluster"), "stop", self.name], check=True, env=self.env)

    def connect(self, **options: Any) -> Session:
        return Session(self.data, **options)

    def log(self) -> str:
        return (self.data / "server.log").read_text(errors="replace")


def fake_clocksource(current: str, available: str) -> Path:
    """Returns a directory for FAKE_CLOCKSOURCE."""
    directory = sandbox() / f"clocksource-{current}"
    directory.mkdir(exist_ok=True)
    (directory / "current_clocksource").write_text(current + "\n")
    (directory / "available_clocksource").write_text(available + " \n")
    return directory


def as_server_user(command: Sequence[str]) -> list[str]:
    return ["bash", "-c", 'source "$0" && as_server_user "$@"', str(ROOT / "scripts/common.sh"), *command]


# Instruments every statement, and logs none.
AUTO_EXPLAIN = {
    "auto_explain.log_min_duration": "1h",
    "auto_explain.log_analyze": "on",
    "auto_explain.log_nested_statements": "on",
}

PARALLEL = {
    "max_parallel_workers_per_gather": 2,
    "parallel_setup_cost": 0,
    "parallel_tuple_cost": 0,
    "min_parallel_table_scan_size": 0,
    "min_parallel_index_scan_size": 0,
}
