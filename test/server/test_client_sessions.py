"""In random sessions, each sleep lands under the statement and the role that caused it, in profile and history."""

import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import psycopg2
import pytest

from histories import History, history_cluster
from plans import wait_until
from profiles import PROTOCOLS, LogTail, Wire, ms_since

SLEEP_MS = 60
SECONDS = SLEEP_MS / 1000
MESSAGES = 14
MARKERS = 100
ROLES = ["postgres", "alice", "bob"]
FIRST_SEED, SEEDS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 40))

# Each statement of a session has a table and a procedure of its own, whose name tells it in any text.
cluster = history_cluster(
    "pg_tsc_instr.history_interval = 1ms",
    "pg_tsc_instr.profile = all",
    "pg_tsc_instr.log_min_duration = 10ms",
    "pg_tsc_instr.log_format = json",
    schema="""
    CREATE ROLE alice; CREATE ROLE bob; CREATE ROLE definer;
    CREATE FUNCTION doze(float8) RETURNS bool SECURITY DEFINER LANGUAGE plpgsql AS
        'BEGIN PERFORM pg_sleep($1); RETURN true; END';
    ALTER FUNCTION doze OWNER TO definer;
    CREATE FUNCTION folded(float8) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN doze($1); END';
    CREATE DOMAIN slow AS float8 CHECK (doze(VALUE));
    CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM doze(new.seconds); RETURN NULL; END';
    """
    + "".join(
        f"""CREATE TABLE s{i} AS SELECT 0::float8 AS seconds; GRANT ALL ON s{i} TO public;
        CREATE CONSTRAINT TRIGGER t AFTER UPDATE ON s{i} INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger();
        CREATE PROCEDURE s{i}() LANGUAGE plpgsql AS
            'BEGIN UPDATE s{i} SET seconds = {SECONDS}; COMMIT; ROLLBACK; PERFORM doze({SECONDS}); END';"""
        for i in range(MARKERS)
    ),
)


def name_of(text):
    """Returns a statement's marker, or for one without, its first word."""
    marker = re.search(r"\bs\d+\b", text)
    return marker[0] if marker else text.split()[0]


def phase_of(label):
    return label if label in ("Parsing and locks", "Planning", "Commit") else "running"


@dataclass
class Model:
    """Makes up a session's statements, and knows what the server will do with them."""

    rng: random.Random
    role: str = "postgres"
    in_block: bool = False
    has_failed: bool = False
    deferred_ms: int = 0
    savepoints: list = field(default_factory=list)
    cursors: list = field(default_factory=list)
    markers: int = 0

    def begin_message(self):
        self.texts, self.sleeps, self.locked, self.last = [], [], None, None
        if not self.in_block:
            self.role_at_start = self.role

    def add(self, text):
        self.texts.append(text)
        self.last = (name_of(text), self.role)

    def sleep(self, phase, chance=0.4):
        """Returns the seconds that the statement which was added last is to sleep in this phase."""
        if self.rng.random() >= chance:
            return 0
        self.sleeps.append((*self.last, phase, SLEEP_MS))
        return SECONDS

    def marker(self, text):
        self.markers += 1
        self.add(text.replace("@", f"s{self.markers}"))
        return f"s{self.markers}"

    def fill(self, **values):
        self.texts[-1] = self.texts[-1].format(**values)

    def end_transaction(self, commits):
        if commits and self.deferred_ms:
            self.sleeps.append((*self.last, "Commit", self.deferred_ms))
        self.role = self.role_at_start = self.role if commits else self.role_at_start
        self.in_block, self.has_failed, self.deferred_ms, self.savepoints, self.cursors = False, False, 0, [], []

    def query(self, start="SELECT doze({run}) FROM @", divisor=1):
        table = self.marker(start + " WHERE '{{{parse}}}'::slow[] IS NOT NULL AND folded({plan}) AND 1 / {divisor} > 0")
        if self.locked is None and self.rng.random() < 0.25:
            self.locked = table
            self.sleep("Parsing and locks", 1)
        parse, plan = self.sleep("Parsing and locks"), self.sleep("Planning", 0.2)
        deferred = SECONDS * ("UPDATE" in start and self.rng.random() < 0.7)
        self.deferred_ms += round(1000 * deferred)
        self.fill(parse=parse, plan=plan, run=self.sleep("running"), deferred=deferred, divisor=divisor)

    def update(self):
        self.query("UPDATE @ SET seconds = {deferred} * doze({run})::int")

    def error(self):
        self.query("SELECT 1 / (doze({run})::int - 1) FROM @")
        self.has_failed = True

    def prepared(self):
        name = self.marker("PREPARE @ AS SELECT doze($1) FROM @")
        self.add(f"EXECUTE {name}({{run}})")
        self.fill(run=self.sleep("running", 1))

    def declare(self):
        self.cursors.append(self.marker(f"DECLARE @ CURSOR FOR SELECT doze({SECONDS}) FROM @"))

    def fetch(self):
        self.add(f"FETCH ALL {self.cursors.pop()}")
        self.sleep("running", 1)

    def procedure(self):
        self.marker("CALL @()")
        self.sleep("running", 1)
        self.sleep("running", 1)

    def set_role(self):
        role = self.rng.choice(ROLES)
        self.add(f"SET ROLE {role}")
        self.role = role

    def begin(self):
        self.add("BEGIN")
        self.in_block = True

    def commit(self):
        self.add("COMMIT")
        self.end_transaction(not self.has_failed)

    def rollback(self):
        self.add("ROLLBACK")
        self.end_transaction(False)

    def savepoint(self):
        self.add("SAVEPOINT p")
        self.savepoints.append((self.role, self.deferred_ms))

    def rollback_to(self):
        self.add("ROLLBACK TO p")
        (self.role, self.deferred_ms), self.has_failed, self.cursors = self.savepoints[-1], False, []

    def choices(self):
        undo = [self.rollback_to] * 2 * bool(self.savepoints)
        if self.has_failed:
            return [self.rollback, self.commit, *undo]
        anywhere = [self.query, self.query, self.update, self.update, self.prepared, self.set_role, self.error]
        if not self.in_block:
            return [*anywhere, self.begin, self.begin]
        fetches = [self.fetch] * 4 * bool(self.cursors)
        return [*anywhere, self.commit, self.commit, self.rollback, self.savepoint, self.declare, *undo, *fetches]

    def make_message(self, protocol):
        """Makes what is sent before the client waits for an answer."""
        self.begin_message()
        if not self.in_block and self.rng.random() < 0.1:
            return self.procedure()
        for _ in range(1 if protocol == "extended" else self.rng.randint(1, 4)):
            choices = self.choices()
            self.rng.choice([choice for choice in choices if protocol != "extended" or choice != self.prepared])()
            if self.has_failed:
                break
        if not self.in_block:
            self.end_transaction(not self.has_failed)


def send(client, holder, protocol, model):
    """Returns by how many milliseconds the client waited longer than it slept."""

    def let_go():
        wait_until(lambda: holder.value("SELECT pg_blocking_pids(%s)", client.pid))
        time.sleep(SECONDS)
        holder.run("ROLLBACK")

    if model.locked:
        holder.run(f"BEGIN; LOCK {model.locked}")
    with ThreadPoolExecutor(1) as pool:
        began = time.monotonic()
        release = pool.submit(let_go if model.locked else lambda: None)
        fails = any("1 / (doze" in text for text in model.texts)
        with pytest.raises(psycopg2.DatabaseError, match="division") if fails else suppress():
            client.run_all(protocol, model.texts)
        release.result()
        return max(ms_since(began) - sum(ms for *_, ms in model.sleeps), 0)


def history_times(reader):
    roles = dict(reader.run("SELECT to_json(oid), rolname FROM pg_roles"))
    history, times = History(reader), Counter()
    for row in history.rows:
        root = row
        while root.above:
            root = root.above
        times[name_of(root.label), roles.get(root.userid), phase_of([*row.path, ""][1])] += row.self_ms
    return times, history.slack_ms


def profile_times(log, pid):
    times = Counter()
    for entry in log.entries(f"[{pid}] LOG:  duration"):
        (profile,) = json.loads(entry.split("profile:", 1)[1])
        name, top = name_of(profile["Query Text"]), profile["Plan"]
        times[name, "running"] += top["Self Time"]
        for child in top.get("Plans", []):
            times[name, phase_of(child["Label"])] += child["Actual Total Time"] * child["Actual Loops"]
    return times


def assert_only_its_role_sees_the_last_profile(client, name, role):
    for reader in ("alice", "bob"):
        client.run(f"SET ROLE {reader}")
        ((label,),) = client.run("SELECT label FROM pg_tsc_profile_nodes() WHERE parent IS NULL")
        assert name_of(label) == (name if reader == role else "<insufficient")
    client.run(f"SET ROLE {role}")


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + (SEEDS + 1) // 2))
def test_random_sessions(cluster, reader, connect, seed):
    model, log = Model(random.Random(seed)), LogTail(cluster)
    holder = connect(options="-c pg_tsc_instr.history=off -c pg_tsc_instr.profile=off")
    slept, overrun, script = Counter(), Counter(), []
    with Wire(cluster) as client:
        client.run("SELECT doze(0), folded(0), '{0}'::slow[], count(*) FROM pg_tsc_profile_nodes()")
        reader.run("SELECT pg_tsc_history_reset()")
        for _ in range(MESSAGES):
            protocol = model.rng.choice(PROTOCOLS)
            model.make_message(protocol)
            script.append((protocol, model.texts))
            late_ms = send(client, holder, protocol, model)
            for name, role, phase, ms in model.sleeps:
                slept[name, role, phase] += ms
            overrun.update({name_of(text): late_ms for text in model.texts})
            if not model.in_block and model.texts[-1].startswith("UPDATE"):
                began = time.monotonic()
                assert_only_its_role_sees_the_last_profile(client, *model.last)
                overrun.update({"SET": ms_since(began), "SELECT": ms_since(began)})
        client.run("CLOSE ALL" if model.in_block and not model.has_failed else "ROLLBACK")
        in_history, slack_ms = history_times(reader)
        in_profiles = profile_times(log, client.pid)

    assert sum(slept.values()) > 0
    for key in {*slept, *in_history}:
        error_ms = slack_ms + slept[key] / 10
        assert slept[key] - error_ms <= in_history[key] <= slept[key] + overrun[key[0]] + error_ms, (key, script)
    for name, phase in {*((name, phase) for name, _, phase in slept), *in_profiles}:
        ms = sum(slept[name, role, phase] for role in ROLES)
        assert 0.95 * ms <= in_profiles[name, phase] <= 1.01 * ms + overrun[name] or name == "SELECT", (name, script)
