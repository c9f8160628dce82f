"""Reading profiles, what tests demand of one, and ways to hold a statement up."""

import json
import re
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from math import sqrt
from pathlib import Path
from types import SimpleNamespace

import psycopg
import psycopg2
import pytest

from harness import Cluster, nodes
from plans import wait_for_event

ALL = "-c pg_tsc_instr.profile=all"
READERS = ["pg_tsc_profile", "pg_tsc_profile_nodes", "pg_tsc_stacks"]
ERRORS = (psycopg.Error, psycopg2.Error)
PROTOCOLS = ["simple", "extended", "pipelined"]
OVERFLOW = "Beyond the profile's limits"

# pg_tsc_profile_nodes() may round each time by this much.
ROUNDING_MS = 0.001

# Sleeps for good in a Seq Scan on dims, after 100 rows.
STUCK = "SELECT count(*) FROM dims WHERE CASE WHEN id = 100 THEN pg_sleep(600) IS NULL ELSE true END"


def select(session, call):
    """Returns a function's rows, with their columns as attributes. The session may be a Wire."""
    rows = session.run(f"SELECT to_json(r)::text FROM {call} r")
    return [SimpleNamespace(**json.loads(text)) for text, in rows]


class Profile:
    """One reading of pg_tsc_profile_nodes()."""

    def __init__(self, session, pid=None):
        self.rows = select(session, f"pg_tsc_profile_nodes({pid or ''})")
        self.top = self.rows[0] if self.rows else None
        self.by_id = {row.id: row for row in self.rows}
        self._children = {}
        for row in self.rows:
            self._children.setdefault(row.parent, []).append(row)

    def __repr__(self):
        return "".join(
            f"\n{'  ' * len(self.callers(row))}{row.label[:70]!r} self={row.self_ms} total={row.total_ms}"
            f" loops={row.loops} rows={row.rows} waits={row.waits}{' active' * row.active}"
            for row in self.rows[:60]
        )

    def all(self, start):
        """Returns the rows, other than the top, whose label starts so."""
        return [row for row in self.rows[1:] if row.label.startswith(start)]

    def one(self, start):
        found = self.all(start)
        assert len(found) == 1, f"{len(found)} rows for {start!r} in {self}"
        return found[0]

    def children(self, row):
        return self._children.get(row.id, [])

    def callers(self, row):
        """Returns the rows above this one, the nearest first."""
        callers = []
        while row.parent is not None:
            row = self.by_id[row.parent]
            callers.append(row)
        return callers

    def path(self, row):
        """Returns the labels from below the top down to this row."""
        return [row.label for row in [*self.callers(row)[-2::-1], row]]

    def outer(self, row):
        """Returns the nearest row above this one that is no function or line."""
        return next(row for row in self.callers(row) if row.kind not in ("function", "line"))

    def active(self):
        return [row.label for row in self.rows if row.active]

    def is_active(self, start):
        return any(row.active for row in self.all(start))

    def assert_adds_up(self):
        """Rule 1, for a serial statement."""
        assert self.top and (self.top.kind, self.top.parent) == ("statement", None), f"no top row in {self}"
        assert len(self.by_id) == len(self.rows), f"an id repeats in {self}"
        for row in self.rows:
            children = self.children(row)
            parts = row.self_ms + sum(child.total_ms for child in children)
            assert row is self.top or row.parent in self.by_id, f"{row} has no parent in {self}"
            assert row.self_ms >= 0, f"{row} is negative in {self}"
            assert abs(row.total_ms - parts) <= ROUNDING_MS * (len(children) + 2), f"{row} is not its parts in {self}"
            waited = sum((row.waits or {}).values())
            assert waited <= row.self_ms + ROUNDING_MS * (len(row.waits or {}) + 1), f"{row} waits too long in {self}"
        whole = sum(row.self_ms for row in self.rows)
        assert abs(whole - self.top.total_ms) <= ROUNDING_MS * (len(self.rows) + 1), f"the sum is {whole} in {self}"
        return self


def last_profile(session):
    return Profile(session).assert_adds_up()


def ms_since(began):
    return 1000 * (time.monotonic() - began)


def profile_of(session, sql):
    """Runs a serial statement. Its profile must add up to no more than the client waited.

    So a sleep that is found in one row is in no other, and no test needs an upper bound on a time.
    """
    began = time.monotonic()
    session.run(sql)
    waited_ms = ms_since(began)
    profile = last_profile(session)
    assert profile.top.total_ms <= 1.01 * waited_ms, f"the client waited only {waited_ms} ms for {profile}"
    return profile


def profile_of_failure(session, sql, error):
    with pytest.raises(error):
        session.run(sql)
    session.run("ROLLBACK")
    return last_profile(session)


def report(session, pid=None):
    return select(session, f"pg_tsc_profile({pid or ''})")


def notes(session, pid=None):
    """Returns each row's label and note, also of the rows that the table folds."""
    (profile,) = json.loads(session.run(f"SELECT pg_tsc_profile_json({pid or ''})::text")[0][0])
    return [(node["Label"], node.get("Note", "")) for node in nodes(profile)]


def note(session, start=None, pid=None):
    """Returns the note of the first row below the top whose label starts so, or else the top row's."""
    top, *rows = notes(session, pid)
    return next(text for label, text in rows if label.startswith(start)) if start else top[1]


def stacks(session, pid=None):
    """Returns (frames, microseconds) for each line."""
    lines = [line for line, in session.run("SELECT pg_tsc_stacks(%s)", pid)]
    assert all(re.fullmatch(r"[^\n\r]+ \d+", line) for line in lines), lines
    return [(line.rsplit(" ", 1)[0].split(";"), int(line.rsplit(" ", 1)[1])) for line in lines]


def everything_shown(session, pid=None):
    """Returns all that the three functions say, with their messages, as one string."""
    said = []
    session.notices.clear()
    for function in [*READERS, "pg_tsc_profile_json"]:
        try:
            said += [text or "" for text, in session.run(f"SELECT r::text FROM {function}(%s) r", pid)]
        except psycopg2.errors.InsufficientPrivilege as error:
            said.append(str(error))
    return "\n".join([*said, *session.notices])


def activity(watcher, pid):
    """Returns that backend's row of pg_tsc_activity(), or None."""
    rows = [row for row in select(watcher, "pg_tsc_activity()") if row.pid == pid]
    assert len(rows) <= 1, rows
    return rows[0] if rows else None


def watch_until(watcher, pid, condition):
    """Returns the first reading that meets the condition."""
    deadline = time.monotonic() + 60
    while not ((profile := Profile(watcher, pid)).rows and condition(profile)):
        assert time.monotonic() < deadline, f"the last reading was {profile}"
        time.sleep(0.01)
    return profile


@contextmanager
def running(session, sql):
    """Runs a statement in the background, and cancels what is left of it on the way out."""
    with ThreadPoolExecutor(1) as pool:
        statement = pool.submit(session.run, sql)
        try:
            yield statement
        finally:
            while not statement.done():
                if not session.connection.closed:
                    session.connection.cancel()
                wait([statement], 0.5)


@contextmanager
def waiting(session, sql, observer, event="PgSleep"):
    """Like running(), but first lets the statement reach a wait event, or a type of one."""
    with running(session, sql) as statement:
        wait_for_event(observer, session, event)
        yield statement


def profile_of_blocked(session, sql, holder, lock, ms):
    """Runs a statement that has to wait at least this long for the holder's lock."""
    holder.run(f"BEGIN; {lock}")
    with running(session, sql) as statement:
        while not holder.value("SELECT pg_blocking_pids(%s)", session.pid):
            assert not statement.done(), statement.exception()
            time.sleep(0.005)
        time.sleep(ms / 1000)
        holder.run("ROLLBACK")
        statement.result()
    return last_profile(session)


class LogTail:
    """What a server logs from now on."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.start = len(cluster.log())

    def text(self):
        return self.cluster.log()[self.start :]

    def entries(self, text):
        """Returns the messages that contain the text. The server indents all lines of one but the first."""
        return [entry for entry in re.split(r"\n(?!\t)", self.text()) if text in entry]


WATCHABLE = [
    "shared_preload_libraries = pg_tsc_instr",
    "pg_tsc_instr.profile = all",
    "autovacuum = off",
    "jit = off",
    "max_parallel_workers_per_gather = 0",
    "log_min_error_statement = panic",
]

WATCHABLE_SCHEMA = """
CREATE EXTENSION pg_tsc_instr;
CREATE TABLE dims AS SELECT g AS id, g % 10 AS a FROM generate_series(0, 199) g;
CREATE FUNCTION meddler_interruptions(ms int) RETURNS int AS 'meddler' LANGUAGE C;
CREATE ROLE alice LOGIN;
CREATE ROLE bob LOGIN;
CREATE ROLE monitor LOGIN IN ROLE pg_read_all_stats;
GRANT ALL ON dims TO PUBLIC;
GRANT ALL ON SCHEMA public TO PUBLIC;
ANALYZE dims;
"""


def watchable_cluster(*settings, schema=""):
    """Returns a fixture for a server that preloads the library and profiles all statements.

    A module that names it "cluster" has the fixture "connect" lead there.
    """

    @pytest.fixture(scope="module")
    def cluster(request):
        with Cluster(Path(request.module.__file__).stem, [*WATCHABLE, *settings]) as server:
            with server.connect() as session:
                session.run(WATCHABLE_SCHEMA + schema)
            yield server

    return cluster


class Psycopg3:
    """A session that sends each new statement as a Parse of its own, and then as Bind, Execute and Sync."""

    def __init__(self, cluster, options=""):
        self.connection = psycopg.connect(host=str(cluster.data), options=options, autocommit=True, prepare_threshold=0)
        self.pid = self.connection.info.backend_pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def run(self, sql, *args):
        cursor = self.connection.execute(sql, args or None)
        return cursor.fetchall() if cursor.description else []


def either_protocol(options=""):
    """Returns a fixture for a session that speaks the simple protocol, and then for one that speaks the extended."""

    @pytest.fixture(params=["simple", "extended"])
    def client(request, cluster):
        with cluster.connect(options=options) if request.param == "simple" else Psycopg3(cluster, options) as session:
            yield session

    return client


class Wire:
    """A client that sends single messages of the extended protocol. Nothing is sent before sync()."""

    def __init__(self, cluster, options=""):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(120)
        self.socket.connect(str(next(cluster.data.glob(".s.PGSQL.*[0-9]"))))
        self.input = self.socket.makefile("rb")
        self.output = b""
        self.answers_due = 1
        self._put(b"", struct.pack("!i", 3 << 16), "user", "postgres", "options", options, "")
        self.send()
        self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.input.close()
        self.socket.close()

    def _put(self, tag, *fields):
        body = b"".join(field.encode() + b"\0" if isinstance(field, str) else field for field in fields)
        self.output += tag + struct.pack("!i", len(body) + 4) + body
        return self

    def parse(self, sql, statement=""):
        return self._put(b"P", statement, sql, struct.pack("!h", 0))

    def bind(self, *values, portal="", statement=""):
        fields = [struct.pack("!i", len(value.encode())) + value.encode() for value in values]
        return self._put(b"B", portal, statement, struct.pack("!hh", 0, len(values)), *fields, struct.pack("!h", 0))

    def execute(self, portal="", rows=0):
        return self._put(b"E", portal, struct.pack("!i", rows))

    def close_portal(self, portal=""):
        return self._put(b"C", b"P", portal)

    def query(self, sql):
        self.answers_due += 1
        return self._put(b"Q", sql)

    def call(self, function, argument):
        """Calls a function by the fast path, as libpq does for large objects."""
        self.answers_due += 1
        self._put(b"F", struct.pack("!Ihhhi", function, 1, 1, 1, len(argument)), argument, struct.pack("!h", 1)).send()
        self.receive()

    def send(self):
        self.socket.sendall(self.output)
        self.output = b""

    def sync(self, receive=True):
        self.answers_due += 1
        self._put(b"S").send()
        return self.receive() if receive else None

    def run(self, sql):
        self.query(sql).send()
        return self.receive()

    def send_all(self, protocol, statements):
        """Sends them as one query, or each with a Sync of its own, or with one Sync after all."""
        if protocol == "simple":
            return self.query("; ".join(statements)).send()
        for sql in statements:
            self.parse(sql).bind().execute()
            if protocol == "extended":
                self.answers_due += 1
                self._put(b"S")
        return self.sync(receive=False) if protocol == "pipelined" else self.send()

    def receive_all(self):
        """Reads the answers to all that has been sent, and then raises the first error."""
        errors = []
        while self.answers_due:
            try:
                self.receive()
            except psycopg2.DatabaseError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def run_all(self, protocol, statements):
        self.send_all(protocol, statements)
        self.receive_all()

    def receive(self):
        """Reads until the server is ready. Returns the rows as text, or raises the error."""
        rows, error = [], None
        self.answers_due -= 1
        while True:
            tag, length = struct.unpack("!ci", self.input.read(5))
            body = self.input.read(length - 4)
            if tag == b"K":
                self.pid = struct.unpack_from("!i", body)[0]
            elif tag == b"D":
                rows.append(self._columns(body))
            elif tag == b"E":
                error = psycopg2.DatabaseError(body.replace(b"\0", b" ").decode())
            elif tag == b"Z" and error:
                raise error
            elif tag == b"Z":
                return rows

    @staticmethod
    def _columns(body):
        columns, at = [], 2
        while at < len(body):
            length = struct.unpack_from("!i", body, at)[0]
            columns.append(None if length < 0 else body[at + 4 : at + 4 + length].decode())
            at += 4 + max(length, 0)
        return columns


def running_ms(row):
    """A row's self time without its waits."""
    return row.self_ms - sum((row.waits or {}).values())


def bias_of_tight_loop(own_ms, around_ms):
    """BiasBoundNs of timing/errors.c, without its bound by the number of calls."""
    return min(0.196 * sqrt(max(own_ms * (around_ms - own_ms), 0)), own_ms)
