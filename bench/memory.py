"""Suites that measure memory."""

from pathlib import Path

from harness import Cluster, Session

from . import workloads
from .method import PLAIN, PROFILED, Rounds, Table, Variant, auto_explained, progress, start

QUERY_MIX = """
DO $$ BEGIN
    FOR i IN 1..{} LOOP
        BEGIN
            PERFORM sum(1 / (g - 2 * (i % 2))) FROM generate_series(1, CASE WHEN i % 100 = 0 THEN 30000 ELSE 3 END) g;
        EXCEPTION WHEN division_by_zero THEN END;
    END LOOP;
END $$"""


def context_bytes(session: Session) -> int:
    """Asks with the mode off, so that the last profile stays in place and no other is made."""
    session.run("RESET ALL; SET pg_tsc_instr.mode = off")
    return int(session.value("SELECT sum(used_bytes) FROM pg_backend_memory_contexts"))


def memory(_rounds: Rounds) -> Table:
    """a backend's memory over 100,000 timed queries, half of them failing"""
    table = [["variant", "queries", "memory contexts, bytes", "private resident memory, kB"]]
    with start() as cluster:
        for name, variant in {"auto, auto_explain": auto_explained("auto"), "profile = all": PROFILED}.items():
            progress(f"memory: {name}")
            with cluster.connect() as session:
                for batch in range(1, 101):
                    variant.time(session, QUERY_MIX.format(1000))
                    contexts = context_bytes(session)
                    resident = Path(f"/proc/{session.pid}/status").read_text().split("RssAnon:")[1].split()[0]
                    if batch in (10, 100):
                        table.append([name, f"{1000 * batch:,}", f"{contexts:,}", f"{int(resident):,}"])
    return table


def distinct_statements(count: int) -> str:
    return f"DO $$ BEGIN FOR i IN 1..{count} LOOP EXECUTE 'SELECT ' || i; END LOOP; END $$"


def held_after(cluster: Cluster, variant: Variant, sql: str) -> tuple[int, int]:
    """Returns a new backend's bytes after one statement, and the rows of its profile."""
    with cluster.connect() as session:
        variant.time(session, sql)
        return context_bytes(session), session.value("SELECT count(*) FROM pg_tsc_profile_nodes()")


def profile_size(_rounds: Rounds) -> Table:
    """the memory that a profile holds, as rows, executions and distinct nodes grow"""
    statements = {
        "a count of 1,000 rows": "SELECT count(*) FROM dim",
        "a count of 1,000,000 rows": "SELECT count(*) FROM big",
        **{f"a loop that runs one statement {n:,} times": workloads.lookup_loop(n) for n in (100, 100000)},
        **{f"a loop of {n:,} different statements": distinct_statements(n) for n in (100, 1000, 10000, 100000)},
    }
    table = [["statement", "rows in the profile", "bytes"]]
    with start() as cluster:
        for label, sql in statements.items():
            held_after(cluster, PLAIN, sql)  # the first connection to a server builds caches that later ones read
            used, rows = held_after(cluster, PROFILED, sql)
            table.append([label, f"{rows:,}", f"{used - held_after(cluster, PLAIN, sql)[0]:,}"])
    return table


def shared_memory(_rounds: Rounds) -> Table:
    """the shared memory that watching, sampling and the history take"""
    table = [["max_connections", "shared memory, kB"]]
    for connections in (100, 1000):
        with start(
            f"max_connections = {connections}", "pg_tsc_instr.history_memory = 64MB"
        ) as cluster, cluster.connect() as session:
            size = session.value("SELECT sum(allocated_size) FROM pg_shmem_allocations WHERE name ~ '^pg_tsc_instr'")
        table.append([f"{connections:,}", f"{size / 1024:,.0f}"])
    return table
