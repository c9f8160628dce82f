"""Reading the history, and giving it work whose true time is known."""

import os
import re
import signal
import struct
import time
from contextlib import contextmanager

import pytest

from harness import Cluster, sandbox
from plans import wait_until, worker_pid
from profiles import select

PRELOAD = "shared_preload_libraries = 'pg_stat_statements, pg_tsc_instr'"
SETTINGS = [
    PRELOAD,
    "pg_tsc_instr.history_interval = 2ms",
    "autovacuum = off",
    "jit = off",
    "max_parallel_workers_per_gather = 0",
]

# The label of each of the server's own processes begins so.
SERVER = "Server: "

# pg_sleep in a function that the planner may put anywhere.
SCHEMA = """
CREATE EXTENSION IF NOT EXISTS pg_tsc_instr;
CREATE EXTENSION IF NOT EXISTS pg_stat_statements;
CREATE OR REPLACE FUNCTION nap(seconds float8, anything anyelement) RETURNS bool PARALLEL SAFE
    LANGUAGE internal AS 'pg_sleep';
"""


@contextmanager
def history_server(name, *settings, schema="", fake=None):
    with Cluster(name, [*SETTINGS, *settings], fake) as cluster:
        with cluster.connect() as session:
            session.run(SCHEMA + schema)
            await_worker(session)
        yield cluster


def history_cluster(*settings, schema=""):
    """Returns a fixture for a server with a history. A module that names it "cluster" has "connect" lead there."""

    @pytest.fixture(scope="module")
    def cluster(request):
        with history_server(request.module.__name__, *settings, schema=schema) as running:
            yield running

    return cluster


def reader_of(cluster):
    """Opens a session that leaves no trace in the history, and empties that."""
    session = cluster.connect(options="-c pg_tsc_instr.history=off")
    await_worker(session)
    session.run("SELECT pg_tsc_history_reset()")
    return session


def await_worker(session):
    wait_until(lambda: not session.status()["history"].startswith("no:"))


def restart_worker(session):
    """It saves the history as it ends."""
    old = worker_pid(session)
    session.run("SELECT pg_terminate_backend(%s)", old)
    wait_until(lambda: worker_pid(session) not in (None, old))
    await_worker(session)


def kill_server(cluster):
    """Kills the postmaster and its children at once, and waits until they have gone."""
    postmaster = int((cluster.data / "postmaster.pid").read_text().split()[0])
    os.kill(postmaster, signal.SIGSTOP)
    with open(f"/proc/{postmaster}/task/{postmaster}/children") as children:
        pids = [*map(int, children.read().split()), postmaster]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}/exe") for pid in pids))
    for lock in (cluster.data / "postmaster.pid", *cluster.data.glob(".s.PGSQL.*.lock")):
        lock.unlink()


class Clock:
    """Moves the time of day of the servers that are started with its "fake"."""

    def __init__(self, name):
        path = sandbox() / f"{name}.clock"
        self.file = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        self.fake = {"TIME_OF_DAY": path}
        self.offset = 0
        self.move(0)

    def move(self, seconds):
        self.offset += seconds
        os.pwrite(self.file, struct.pack("q", self.offset), 0)

    def jump(self, reader, seconds):
        """Moves, and waits for the step of the new time."""
        self.move(seconds)
        wait_until(lambda: reader.run("SELECT FROM pg_tsc_timeline(now(), now() + '1s') WHERE sessions >= 0"))

    def begin_step(self, reader):
        """Moves to the first second of the next step, and returns the step's start as an SQL literal."""
        self.jump(reader, 10 - reader.value("SELECT floor(extract(epoch FROM now()))::bigint % 10"))
        return reader.value("SELECT quote_literal(date_bin('10s', now(), '2000-01-01 UTC')) || '::timestamptz'")


def timed(session, sql):
    """Runs a statement, and returns the milliseconds that the client waited."""
    began = time.monotonic()
    session.run(sql)
    return 1000 * (time.monotonic() - began)


def top(session, window="", server=False):
    """The server's own processes work when they please, so their rows are left out unless "server" is set."""
    return [row for row in select(session, f"pg_tsc_top({window})") if server or not row.query.startswith(SERVER)]


def client_sessions(session, step):
    """Returns the active sessions of each period of a timeline, less the share of the server's own processes."""
    sessions = []
    for period in select(session, f"pg_tsc_timeline(step => '{step}')"):
        window = f"'{period.time}', '{period.time}'::timestamptz + '{step}'"
        rows = top(session, window, server=True) if period.sessions else []
        percent = sum(row.percent for row in rows if row.query.startswith(SERVER))
        sessions.append(float((period.sessions or 0) * (100 - percent) / 100))
    return sessions


def statement(session, start, window=""):
    """Returns the one row of pg_tsc_top() that starts so."""
    rows = [row for row in top(session, window, server=True) if row.query.startswith(start)]
    assert len(rows) == 1, top(session, window)[:20]
    return rows[0]


def is_named(label, start):
    return label == start if start == "Plan" else label.startswith(start)


class History:
    """One reading of pg_tsc_history_nodes(). As in top(), "server" keeps the rows of the server's own processes."""

    def __init__(self, session, window="", server=False):
        self.rows = select(session, f"pg_tsc_history_nodes({window})")
        by_id = {row.id: row for row in self.rows}
        for row in self.rows:
            row.above = by_id.get(row.parent)
            row.path = [*(row.above.path if row.above else []), "Plan" if row.kind == "plan" else row.label]
            row.below_ms = 0
        for row in self.rows:
            if row.above:
                row.above.below_ms += row.total_ms
        assert all(abs(row.self_ms + row.below_ms - row.total_ms) < 0.01 for row in self.rows), self
        self.rows = [row for row in self.rows if server or not row.path[0].startswith(SERVER)]
        self.total_ms = sum(row.self_ms for row in self.rows)

        # How far sampling can be off for a stretch of time: a sample at each end, and the worker's delays.
        ((interval_ms, late_ms),) = session.run("SELECT interval_ms, late_ms FROM pg_tsc_history_info()")
        self.slack_ms = float(4 * interval_ms + late_ms)

    def __repr__(self):
        lines = (f"{'  ' * len(r.path)}{r.label[:90]}: {r.self_ms} {r.calls} {r.waits}" for r in self.rows[:80])
        return "\n" + "\n".join(lines)

    def all(self, *path):
        """Returns the rows whose own label and nearest ancestors' start so."""
        return [
            row for row in self.rows if len(row.path) >= len(path) and all(map(is_named, row.path[-len(path) :], path))
        ]

    def one(self, *path):
        rows = self.all(*path)
        assert len(rows) == 1, self
        return rows[0]

    def waited(self, wait):
        return sum(ms for row in self.rows for name, ms in (row.waits or {}).items() if name.startswith(wait))

    def assert_slept(self, ms, *path):
        """That row has so long in pg_sleep, which is nearly all that there is. A busy machine makes sleeps longer."""
        slept = sum((row.waits or {}).get("Timeout:PgSleep", 0) for row in self.all(*path))
        assert 0.9 * ms - self.slack_ms <= slept <= 1.4 * ms + self.slack_ms, self
        assert slept >= 0.9 * self.waited("Timeout:PgSleep"), self


def report(session, window=""):
    return session.value(f"SELECT pg_tsc_report({window})")


def findings(html):
    """Returns the text of each of a report's findings."""
    return [re.sub("<.*?>", " ", card) for card in re.findall(r'<div class="finding t\d">(.*)', html)]


def causes(session, window=""):
    """Returns the report's findings, but for the costliest statement, which it names under any load."""
    return [text for text in findings(report(session, window)) if "The costliest statement" not in text]


def cpu_ms(pid):
    with open(f"/proc/{pid}/stat") as stat:
        user, system = stat.read().rpartition(")")[2].split()[11:13]
    return 1000 * (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def assert_counted(reader, condition, label):
    """
    The row with this label must get about as much as the CPU time of the processes that "condition" selects from
    pg_stat_activity, and no more than their elapsed time. A process that wakes often has CPU time inside its waits.
    """
    pids = [pid for pid, in reader.run(f"SELECT pid FROM pg_stat_activity WHERE {condition}")]
    began = time.monotonic()
    reader.run("SELECT pg_tsc_history_reset()")
    before = sum(map(cpu_ms, pids))
    yield
    used_ms = sum(map(cpu_ms, pids)) - before
    history = History(reader, server=True)
    elapsed_ms = 1000 * (time.monotonic() - began)
    row = history.one(SERVER + label)
    assert 0.4 * used_ms - 20 - history.slack_ms <= row.total_ms <= len(pids) * elapsed_ms + history.slack_ms, history
    assert (row.parent, row.queryid, row.calls, int(row.userid)) == (None, None, None, 10)
