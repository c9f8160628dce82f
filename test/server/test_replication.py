"""A primary, a streaming standby and a logical subscriber, set up and upgraded as docs/production.md says."""

import os
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager

import psycopg2
import pytest

from harness import ROOT, Cluster, as_server_user, sandbox
from histories import SERVER, History, assert_counted, await_worker, reader_of, top
from plans import wait_until

RELEASE_1_2_0 = "ebbbf25"
BASE = ["wal_level = logical", "wal_retrieve_retry_interval = 100ms", "autovacuum = off", "wal_keep_size = 1GB"]
EVERY = ["standby", "subscriber", "primary"]


def manual(heading, language):
    """Returns the code blocks of one language in a section of the manual."""
    section = re.split(r"^#+ ", (ROOT / "docs/production.md").read_text().split(f"# {heading}\n")[1], flags=re.M)[0]
    return "".join(re.findall(rf"```{language}\n(.*?)```", section, re.S))


class Servers:
    """The three servers, by their roles. The table t is replicated to both others."""

    def __init__(self, name, settings=(), roles=EVERY, bindir=""):
        self.name, self.bindir, self.roles = name, bindir, roles
        self.settings = {role: [*BASE, *settings] for role in roles}
        self.running = {}

    def __enter__(self):
        self.restart("primary")
        source = self.running["primary"].data
        self.run(
            "primary", "CREATE TABLE t (id serial PRIMARY KEY, pad text); CREATE PUBLICATION everything FOR TABLE t"
        )
        copy = source.with_name(f"{self.name}_standby")
        subprocess.run(as_server_user(["pg_basebackup", "-h", source, "-D", copy, "-RN", "-c", "fast"]), check=True)
        next(copy.glob(".s.PGSQL.*.lock")).unlink()
        self.restart("standby")
        if "subscriber" in self.roles:
            self.restart("subscriber")
            self.run("subscriber", "CREATE TABLE t (id int PRIMARY KEY, pad text)")
            origin = f"host={source} port={os.environ['PGPORT']} user=postgres dbname=postgres"
            self.run("subscriber", "CREATE SUBSCRIPTION feed CONNECTION %s PUBLICATION everything", origin)
            wait_until(lambda: self.run("subscriber", "SELECT FROM pg_subscription_rel WHERE srsubstate = 'r'"))
        return self

    def __exit__(self, *_):
        for cluster in self.running.values():
            cluster.__exit__()

    def restart(self, role, *settings):
        if role in self.running:
            self.running.pop(role).__exit__()
        self.settings[role] += settings
        self.running[role] = Cluster(f"{self.name}_{role}", self.settings[role], bindir=self.bindir)

    def run(self, role, sql, *args):
        with self.running[role].connect() as session:
            return session.run(sql, *args)

    def status(self, role):
        return dict(self.run(role, "SELECT * FROM pg_tsc_status()"))

    def insert(self, count=1):
        self.run("primary", "INSERT INTO t (pad) SELECT repeat('x', 100) FROM generate_series(1, %s)", count)

    def await_rows(self, *roles):
        last = self.run("primary", "SELECT max(id) FROM t")
        for role in roles or self.roles:
            with self.running[role].connect(options="-c pg_tsc_instr.history=off") as session:
                while session.run("SELECT max(id) FROM t") != last:
                    assert "insufficient parameter settings" not in self.running["standby"].log()
                    time.sleep(0.02)

    def assert_replicates(self):
        self.insert()
        self.await_rows()

    def install(self, order):
        for role in order:
            self.restart(role, *manual("From install to production", "ini").splitlines())
            self.assert_replicates()
        for role in {"primary", "subscriber"} & {*self.roles}:
            self.run(role, manual("From install to production", "sql"))
        self.assert_replicates()

    def assert_keeps_history(self):
        for role, cluster in self.running.items():
            with cluster.connect() as session:
                await_worker(session)
                assert "max_worker_processes" not in (session.status()["advice"] or "")
                session.run("SELECT pg_sleep(0.2)")
                assert session.run("SELECT FROM pg_tsc_top() WHERE query ~ '^SELECT pg_sleep' AND seconds > 0.1"), role


@pytest.fixture(scope="module")
def servers():
    with Servers("fleet", ["pg_tsc_instr.history_interval = 2ms"]) as running:
        running.install(reversed(EVERY))
        yield running


def test_installing_on_the_primary_first_stops_no_standby(servers):
    servers.assert_keeps_history()
    for role in EVERY:
        assert servers.run(role, "SELECT source FROM pg_settings WHERE name = 'max_worker_processes'") == [("default",)]


def test_the_advice_for_a_server_without_a_free_slot():
    """The launcher of logical replication takes the only slot."""
    with Servers("full", ["max_worker_processes = 1"], ["standby", "primary"]) as full:
        full.install(["primary", "standby"])
        advice = full.status("primary")["advice"]
        assert all(line.startswith("--") for line in advice.splitlines()), "running it must change nothing"
        value = re.search(r"max_worker_processes to (\d+) and restart:\n-- first on every standby", advice)[1]
        assert value == "2"
        for role in ("standby", "primary"):
            full.restart(role, f"max_worker_processes = {value}")
            full.assert_replicates()
        full.assert_keeps_history()


def in_private_installation(command, *args):
    """Runs a command of scripts/sandbox.sh for an installation of this module's own, in which files can be replaced."""
    script = f'source "$0/common.sh"; source "$0/sandbox.sh"; SANDBOX+=/private; {command}'
    return subprocess.run(
        ["bash", "-c", script, ROOT / "scripts", *args], stdout=subprocess.PIPE, text=True, check=True
    )


def install_files(source):
    in_private_installation('pgxs_make -C "$1" LTO= CUSTOM_COPT="-O0 -g0" install DESTDIR="$SANDBOX/root"', source)


def install_old_release():
    """Returns the directory of the programs of an installation that has 1.2.0."""
    if os.environ.get("PG_IS_DISPOSABLE"):
        pytest.skip("this build of PostgreSQL may not work from a copy")
    archive = subprocess.run(f"git archive {RELEASE_1_2_0}", shell=True, cwd=ROOT, capture_output=True)
    if archive.returncode != 0:
        pytest.skip("1.2.0 is built from the git history")
    source = sandbox() / "private/source"
    source.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
    in_private_installation('rm -rf "$SANDBOX/root"; mirror_installation')
    install_files(source)
    return in_private_installation("sandbox_dir bindir").stdout.strip()


@pytest.mark.parametrize("start", ["library", "scripts"])
def test_upgrading_from_1_2_0(start):
    update = manual("Upgrading", "sql")
    installed = "SELECT extversion FROM pg_extension WHERE extname = 'pg_tsc_instr'"
    with Servers(f"old_{start}", bindir=install_old_release() if start == "library" else "") as old:
        old.install(EVERY)
        if start == "scripts":
            for role in ("primary", "subscriber"):
                old.run(role, "DROP EXTENSION pg_tsc_instr; CREATE EXTENSION pg_tsc_instr VERSION '1.2.0'")
            old.assert_replicates()
        assert [old.run(role, installed) for role in EVERY] == [[("1.2.0",)]] * 3
        old.assert_keeps_history()

        if start == "library":
            assert {old.status(role)["version"] for role in EVERY} == {"1.2.0"}
            install_files(sandbox() / "build")
            with pytest.raises(psycopg2.errors.ObjectNotInPrerequisiteState, match="restart the server"):
                old.run("primary", update)
        for role in EVERY:
            old.insert(1000)
            old.restart(role)
            old.assert_replicates()
        for role in ("primary", "subscriber"):
            old.run(role, update)
        old.assert_replicates()

        for role in EVERY:
            assert old.run(role, installed) == [(old.status(role)["version"],)] != [("1.2.0",)]
            with old.running[role].connect() as session:
                await_worker(session)
                # 1.2.0 kept a sample of a statement's parsing in a row of its own.
                slept = sum(row.seconds for row in top(session) if row.query.startswith("SELECT pg_sleep"))
                assert slept > 0.1, "the old history is still there"
        old.assert_keeps_history()


@contextmanager
def readers(servers):
    with ExitStack() as stack:
        yield {role: stack.enter_context(reader_of(cluster)) for role, cluster in servers.running.items()}


def test_replication_that_waits_for_work_is_no_load(servers):
    servers.assert_replicates()
    with readers(servers) as sessions:
        time.sleep(1)
        for reader in sessions.values():
            history = History(reader, server=True)
            assert history.total_ms < 200 + history.slack_ms, history


def test_each_process_of_replication_counts_while_it_works(servers):
    servers.assert_replicates()
    with readers(servers) as sessions, ExitStack() as stack:
        apply = "logical replication " + ("apply worker" if sessions["primary"].version >= 17 else "worker")
        for role, condition, label in [
            ("standby", "backend_type = 'startup'", "WAL replay"),
            ("standby", "backend_type = 'walreceiver'", "walreceiver"),
            ("primary", "backend_type = 'walsender' AND datid IS NULL", "walsender"),
            ("primary", "backend_type = 'walsender' AND datid IS NOT NULL", "logical walsender"),
            ("subscriber", f"backend_type = '{apply}'", apply),
        ]:
            stack.enter_context(assert_counted(sessions[role], condition, label))

        # The table that is not published gives the quick physical processes enough to do.
        servers.run("primary", "CREATE TABLE bulk AS SELECT repeat('x', 1000) FROM generate_series(1, 80000)")
        servers.insert(30000)
        servers.await_rows()
    servers.run("primary", "DROP TABLE bulk")


@pytest.mark.parametrize(
    "role, holder_sql, primary_sql, label",
    [
        ("standby", "SELECT max(id) FROM t", "BEGIN; LOCK t; COMMIT", "WAL replay"),
        ("subscriber", "LOCK t IN SHARE MODE", "SELECT", "logical replication"),
    ],
)
def test_replication_that_waits_for_a_session_counts(servers, role, holder_sql, primary_sql, label):
    servers.assert_replicates()
    with reader_of(servers.running[role]) as reader, servers.running[role].connect() as holder:
        holder.run(f"BEGIN; {holder_sql}")
        began = time.monotonic()
        servers.run("primary", primary_sql)
        servers.insert()
        wait_until(lambda: reader.run("SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock'"))
        time.sleep(1.5)
        holder.run("COMMIT")
        servers.await_rows()
        history = History(reader, server=True)
        elapsed_ms = 1000 * (time.monotonic() - began)
    waited_ms = history.waited("Lock:relation")
    assert 1400 - history.slack_ms < waited_ms < elapsed_ms + history.slack_ms
    assert waited_ms <= max(row.total_ms for row in history.all(SERVER + label)) + 0.01
    if role == "subscriber":
        assert (
            history.one(SERVER + label, "Blocked by idle in transaction").total_ms > 0.8 * waited_ms - history.slack_ms
        )


@pytest.mark.parametrize("event", ["RecoveryPause", "RecoveryApplyDelay"])
def test_replay_that_is_held_back_is_no_load(servers, event):
    with reader_of(servers.running["standby"]) as reader:
        if event == "RecoveryPause":
            reader.run("SELECT pg_wal_replay_pause()")
        else:
            reader.run("ALTER SYSTEM SET recovery_min_apply_delay = '1h'")
            reader.run("SELECT pg_reload_conf()")
        try:
            while not reader.run("SELECT FROM pg_stat_activity WHERE wait_event = %s", event):
                servers.insert()
            reader.run("SELECT pg_tsc_history_reset(); SELECT pg_sleep(1)")
            history = History(reader, server=True)
            assert history.total_ms < 200 + history.slack_ms, history
        finally:
            reader.run("ALTER SYSTEM RESET recovery_min_apply_delay")
            reader.run("SELECT pg_reload_conf(), pg_wal_replay_resume()")
    servers.await_rows()
