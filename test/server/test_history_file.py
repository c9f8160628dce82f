"""The history's file: what a crash loses, where the file is, and what its reader makes of damage."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import psycopg2
import pytest

from harness import ROOT, Cluster, as_server_user, sandbox
from histories import SETTINGS, Clock, History, await_worker, history_server, kill_server, reader_of, restart_worker
from histories import statement, top
from history_file import CALL_COUNT, CHANGED_ENTRIES, CHANGED_NODES, HEADER, LINE, LOSSES, NAME, NODE, NODES
from history_file import OTHER, PLAN, STATEMENT, STEP, TOTALS, WAITS, HistoryFile, join_records, present_beat, record
from history_file import COUNTS, HOLDS, LATENCIES, NAMED, SENDERS, SLOW_CALLS
from history_file import entry, node, seal, split_records, texts
from plans import wait_until, worker_pid
from profiles import select, waiting

FUNCTIONS = ["top()", "history(1)", "timeline()", "history_nodes()", "history_stacks()", "history_info()", "report()"]
FUNCTIONS += [
    "load(step => '1 day')",
    "calls()",
    "latency(1)",
    "slowest()",
    "blockers()",
    "changes(now() - interval '30s')",
]
FUNCTIONS += [f"top_by('{what}')" for what in ("application", "table", "wait", "job")]
QUIET = "pg_tsc_instr.history = off"
FOLLOWED = "-c pg_tsc_instr.history=on"
SMALL = "pg_tsc_instr.history_memory = 1MB"
FIRST_SEED, SEEDS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 12))


def fill(server, name="kept"):
    with server.connect(options=FOLLOWED) as db:
        db.run(f"SELECT pg_sleep(0.1) AS {name}, {', '.join('0' * len(name))}")


@contextmanager
def reading(server):
    with server.connect() as session:
        await_worker(session)
        yield session


def everything(server):
    """Returns the rows of all that ran in a database, which leaves out the server's own processes."""
    with reading(server) as session:
        return session.run(
            "SELECT label, self_ms, calls, waits, first_seen FROM pg_tsc_history_nodes() WHERE dbid IS NOT NULL"
        )


def statements(server):
    """Returns the seconds and calls of each SELECT, by its text."""
    with reading(server) as session:
        return {row.query: (row.seconds, row.calls) for row in top(session) if row.query.startswith("SELECT")}


def restarted(server, *settings):
    return Cluster(server.name, [*SETTINGS, QUIET, *settings])


def saved(server):
    return (server.data / NAME).read_bytes()


def crash(server, pid=None, file=None):
    """Kills a process, by default the worker, so that the server loads "file" or else its own."""
    starts = server.log().count("ready to accept")
    with reading(server) as session:
        pid = pid or worker_pid(session)
    if file is not None:
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: all(") T " in path.read_text() for path in Path(f"/proc/{pid}").glob("task/*/stat")))
        (server.data / NAME).unlink(missing_ok=True)
        (server.data / NAME).write_bytes(file)
        (server.data / NAME).chmod(0o666)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: server.log().count("ready to accept") > starts)


def load(server, file):
    """Makes the server load a file, and returns what it logged on that."""
    logged = len(server.log())
    crash(server, file=file)
    with reading(server) as session:
        session.run("SELECT FROM pg_tsc_history_info()")
    return server.log()[logged:]


def close_step(server, clock, seconds=10):
    with reading(server) as session:
        clock.jump(session, seconds)


def close_and_save_step(server, clock):
    """Lets two steps close. The worker begins no save before the previous one has ended."""
    for _ in range(2):
        fill(server, "closing")
        before = saved(server)
        close_step(server, clock)
        wait_until(lambda: saved(server) != before)


def made_up(statements=3, steps=3):
    history = HistoryFile()
    rows = []
    for i in range(statements):
        plan = history.name("Plan 7", PLAN, history.name(f"SELECT {i}", STATEMENT, id=i + 1), id=7, role=0)
        rows.append((plan, history.name("Seq Scan on t", NODE, plan, role=0)))
    for step in range(steps):
        history.step(present_beat() - steps + step)
        for i, (plan, scan) in enumerate(rows):
            history.cell(scan, 1000 * (i + 1), wait=2 * (i % 2))
            history.cell(plan - 1, 5, CALL_COUNT)
    return history


def step(number, *entries, buckets=1, packed=b"", ends=None):
    """Any packed bytes are times, unless "ends" says where the sections end."""
    head = record(STEP, number, present_beat() - 20 + number, buckets, 10000, 10**7, *(ends or [len(packed)] * 4))
    return head + packed + record(0, len(entries), *(n for each in entries for n in each))[1:]


def three_steps():
    """Returns records in which step i has the statement "SELECT i" as node 2 + i, for a second and five calls."""
    records = [record(TOTALS, 0, 9, 0), record(WAITS, b"IO:DataFileRead")]
    for i in range(3):
        records.append(record(NODES, *node(STATEMENT, -1, 100 + i, i + 1), *texts(b"SELECT %d" % i)))
        records.append(step(i, entry(2 + i, 2, 10**6), entry(2 + i, 0, 5, COUNTS)))
    return records


def of_steps(count):
    return {f"SELECT {i}": (1, 5) for i in range(count)}


@pytest.fixture(scope="module")
def shared():
    with history_server("history_file", QUIET) as server:
        yield server


@pytest.fixture
def server(shared):
    """A server with an empty history, which follows only the sessions that ask for it."""
    reader_of(shared).connection.close()
    return shared


@pytest.fixture(scope="module")
def clocked():
    clock = Clock("history_file")
    with history_server("history_file_clock", QUIET, SMALL, schema="CREATE TABLE t ();", fake=clock.fake) as server:
        server.clock = clock
        yield server


@pytest.fixture
def hurried(clocked):
    """Like "server", but with little memory, and a clock by which the test closes steps."""
    reader_of(clocked).connection.close()
    return clocked


# Saving


def test_a_restart_loses_nothing_and_only_appends():
    with history_server("restarted", QUIET) as server:
        fill(server)
        before = everything(server)
    assert any(label.startswith("SELECT pg_sleep") and calls == 1 for label, _, calls, _, _ in before)
    file = saved(server)
    with restarted(server) as server:
        assert everything(server) == before
        fill(server)
    assert saved(server).startswith(file)
    with restarted(server) as server, reading(server) as session:
        assert statement(session, "SELECT pg_sleep").calls == 2
    assert "setting aside" not in server.log()


def test_a_killed_backend_is_in_the_history_up_to_its_last_step(hurried):
    with hurried.connect(options=FOLLOWED) as victim, reading(hurried) as reader:
        with waiting(victim, "SELECT pg_sleep(100) AS culprit", reader):
            file = saved(hurried)
            wait_until(lambda: History(reader).waited("Timeout:PgSleep") > 200)
            least = statements(hurried)["SELECT pg_sleep($1) AS culprit"][0]
            close_and_save_step(hurried, hurried.clock)
            most = statements(hurried)["SELECT pg_sleep($1) AS culprit"][0]
            began = time.monotonic()
            crash(hurried, victim.pid)
    assert least <= statements(hurried)["SELECT pg_sleep($1) AS culprit"][0] <= most + time.monotonic() - began
    assert saved(hurried).startswith(file)


@pytest.mark.parametrize("sql", ["SELECT FROM t", "SELECT 1 AS earlier; SELECT FROM t"])
def test_what_changes_after_its_step_was_saved_changes_in_the_file(hurried, sql):
    """Once it has its lock, a statement gets a query id, and its samples may move to another node."""
    with hurried.connect() as holder, hurried.connect(options=FOLLOWED) as db, reading(hurried) as reader:
        holder.run("BEGIN; LOCK t")
        with waiting(db, sql, reader, "relation") as queued:
            wait_until(lambda: History(reader).waited("Lock") > 200)
            close_and_save_step(hurried, hurried.clock)
            holder.run("COMMIT")
            queued.result()
        close_and_save_step(hurried, hurried.clock)
        before = statement(reader, "SELECT FROM t")
    assert before.seconds >= 0.2 and before.queryid is not None
    crash(hurried)
    with reading(hurried) as reader:
        after = statement(reader, "SELECT FROM t")
    assert (after.queryid, after.seconds, after.calls) == (before.queryid, before.seconds, 1)


def test_what_compactions_change_reaches_the_file(hurried):
    def text(batch, i, seconds):
        return f"SELECT pg_sleep({seconds}) AS n{batch}_{i}_{'x' * 40}"

    options = f"{FOLLOWED} -c compute_query_id=off"
    with hurried.connect(options=options) as db, reading(hurried) as reader:
        for batch in range(100):
            db.run(";".join(text(batch, i, 0) for i in range(100)))
            if reader.value("SELECT dealloc FROM pg_tsc_history_info()") > 0:
                break
    close_and_save_step(hurried, hurried.clock)
    before = {sql: row for sql, row in statements(hurried).items() if " AS n" in sql}
    crash(hurried)
    assert {sql: row for sql, row in statements(hurried).items() if " AS n" in sql} == before

    # A statement whose count was removed with its node has no count when it comes back.
    gone = next(i for i in range(100) if text(0, i, "$1") not in before)
    with hurried.connect(options=options) as db:
        db.run(text(0, gone, 0.1))
    assert statements(hurried)[text(0, gone, "$1")][1] is None


def test_an_idle_server_writes_next_to_nothing_and_was_present(hurried):
    file, began = saved(hurried), present_beat() + hurried.clock.offset // 10
    inode, sizes = (hurried.data / NAME).stat().st_ino, set()
    for _ in range(32):
        close_step(hurried, hurried.clock)
        sizes.add(len(saved(hurried)))
    wait_until(lambda: saved(hurried) != file)
    assert len(sizes) <= 5 and len(saved(hurried)) < len(file) + 1500
    assert (hurried.data / NAME).stat().st_ino == inode
    crash(hurried)
    with reading(hurried) as session:
        window = f"timestamptz '2000-01-01 UTC' + '{10 * began}s', timestamptz '2000-01-01 UTC' + '{10 * began + 250}s'"
        periods = select(session, f"pg_tsc_timeline({window}, '10s')")
        assert len(periods) == 25 and sum(period.sessions is not None for period in periods) >= 20


def test_a_file_that_has_grown_too_large_is_written_anew(hurried):
    records = three_steps()
    assert "setting aside" not in load(hurried, join_records(records) + join_records(records[-1:])[12:] * 70000)
    wait_until(lambda: len(saved(hurried)) < 2000)
    crash(hurried)
    assert statements(hurried) == of_steps(3)


def test_a_save_that_hangs_delays_no_sample_and_a_kill_leaves_the_last_file():
    with history_server("hanging", QUIET) as server:
        fill(server)
    server = restarted(server)
    before, new = everything(server), server.data / f"{NAME}.new"
    os.mkfifo(new)
    new.chmod(0o666)
    with reading(server) as session:
        restart_worker(session)
        fill(server, "meanwhile")
        assert 0.05 < statement(session, "SELECT pg_sleep($1) AS meanwhile").seconds < 1
    kill_server(server)
    with restarted(server) as server:
        assert everything(server) == before and not new.exists()


def test_a_failed_save_only_logs_and_is_tried_again(hurried):
    fill(hurried, "unsaved")
    logged = len(hurried.log())
    (hurried.data / NAME).unlink()
    close_step(hurried, hurried.clock)
    wait_until(lambda: "could not save the history" in hurried.log()[logged:])
    close_step(hurried, hurried.clock)
    wait_until((hurried.data / NAME).exists)
    before = everything(hurried)
    crash(hurried)
    assert everything(hurried) == before != []


# Resetting


def test_a_reset_is_saved_before_it_returns(server):
    load(server, join_records(three_steps()))
    with reader_of(server) as session:
        assert b"SELECT" not in saved(server) and not session.notices
    crash(server)
    assert statements(server) == {}


def test_a_reset_on_a_full_disk_warns_and_the_old_history_stays_away(server):
    load(server, join_records(three_steps()))
    (server.data / f"{NAME}.new").symlink_to("/dev/full")
    with reader_of(server) as session:
        assert "could not be saved" in session.notices[0] and "No space left" in session.notices[0]
    crash(server)
    assert statements(server) == {}


def test_a_reset_that_cannot_remove_the_file_fails(server):
    load(server, join_records(three_steps()))
    (server.data / NAME).parent.chmod(0o500)
    try:
        with reading(server) as session, pytest.raises(psycopg2.Error, match="could not reset .* Permission denied"):
            session.run("SELECT pg_tsc_history_reset()")
    finally:
        (server.data / NAME).parent.chmod(0o700)
    reader_of(server).connection.close()
    assert b"SELECT" not in saved(server)


# The directory


def test_a_directory_outlasts_pg_rewind_and_serves_one_server():
    directory = sandbox() / "clusters/histories"
    settings = [f"pg_tsc_instr.history_directory = '{directory}'", "wal_log_hints = on", "wal_keep_size = 64MB"]
    with history_server("old_primary", QUIET, *settings) as old:
        clone = sandbox() / "clusters/new_primary"
        subprocess.run(as_server_user(["pg_basebackup", "-h", old.data, "-D", clone, "-c", "fast", "-N"]), check=True)
        (clone / ".s.PGSQL.5432.lock").unlink(missing_ok=True)
        (clone / "standby.signal").touch(0o644)
        with Cluster("new_primary", [*SETTINGS, QUIET, *settings]) as new, reading(new) as session:
            session.run("SELECT pg_promote(); CHECKPOINT")
            fill(new, "promoted")
        with reading(old) as session:
            session.run("CREATE TABLE diverged ()")
        fill(old, "incident")
        before = everything(old)
    assert "Another server keeps its history there" in new.log() and b"promoted" in saved(new)
    assert "cannot keep the history" not in old.log().split("ready to accept")[-1] and not (old.data / NAME).exists()

    rewind = ["pg_rewind", "-D", old.data, "--source-pgdata", new.data, "--no-sync"]
    result = subprocess.run(as_server_user(rewind), capture_output=True, text=True)
    assert "rewinding from" in result.stderr, result.stderr
    with restarted(old, *settings) as old:
        assert everything(old) == before and any("incident" in row[0] for row in before)


def test_a_directory_that_cannot_be_made_only_logs():
    with history_server("no_directory", QUIET, "pg_tsc_instr.history_directory = 'no/such/place'") as server:
        fill(server)
    assert 'cannot keep the history in directory "no/such/place"' in server.log() and b"kept" in saved(server)


# Damage


def test_records_that_change_nodes_and_entries(server):
    changes = [
        record(CHANGED_NODES, 2, *node(STATEMENT, -1, 100, 77, uncounted=(0, present_beat()), has_folded=1)),
        record(CHANGED_ENTRIES, 2, *entry(4, 2, 10**6)),
        step(2, entry(4, 0, 3 * 10**6), entry(4, 0, 8, COUNTS)),
    ]
    assert "setting aside" not in load(server, join_records(three_steps() + changes))
    assert statements(server) == {"SELECT 0": (1, None), "SELECT 1": (0, 5), "SELECT 2": (4, 8)}
    with reading(server) as session:
        assert statement(session, "SELECT 0").queryid == 77
        assert "may hold folded rows" in select(session, "pg_tsc_history(77)")[0].note


def test_packed_entries_are_read_as_the_manual_says(server):
    """The times are at another node, another measure and the next node. The second count is at the next measure."""
    times = bytes([0xC3, 0x9A, 0x0C, 2, 0, 0x81, 0xB5, 0x18, 2, 0xC2, 0x9A, 0x0C])
    counts = bytes([7 * 4 + 3, 2, 0, 6 * 4])
    last = step(3, packed=times + counts, ends=[12, 16, 16, 16])
    assert "setting aside" not in load(server, join_records([*three_steps(), last]))
    assert statements(server) == {"SELECT 0": (1.15, 12), "SELECT 1": (1.05, 5), "SELECT 2": (1, 5)}
    with reading(server) as session:
        assert session.run("SELECT query, calls FROM pg_tsc_calls() WHERE query ^@ 'SELECT'") == [("SELECT 0", 6)]


def test_a_cut_at_any_byte_keeps_the_whole_steps_before_it(server):
    records = three_steps()
    file = join_records(records)
    ends = list(accumulate([len(HEADER), *(len(each) + 8 for each in records)]))
    for size in random.Random(FIRST_SEED).sample(range(len(file)), min(SEEDS, len(file))) + [ends[4] - 1, ends[4]]:
        log = load(server, file[:size])
        assert statements(server) == of_steps(sum(end <= size for end in ends[4::2])), size
        assert ("setting aside" in log) == (size not in ends), size
        assert size in ends or (server.data / f"{NAME}.damaged").read_bytes() == file[:size]


def test_a_changed_byte_keeps_the_steps_before_it_and_the_file_is_mended(server):
    damaged = join_records(three_steps()).replace(b"SELECT 2", b"SELECT 9")
    log = load(server, damaged)
    assert "wrong checksum" in log and "goes on from the 2 steps" in log and statements(server) == of_steps(2)
    wait_until(lambda: saved(server) != damaged)
    assert "setting aside" not in load(server, saved(server)) and statements(server) == of_steps(2)
    assert (server.data / f"{NAME}.damaged").read_bytes() == damaged


def test_a_later_format_is_set_aside_for_good(server):
    later = b"TSCHIST\0\3\0\0\0 and what a later release writes"
    assert "has format 3" in load(server, later) and statements(server) == {}
    assert "does not begin" in load(server, b"damage")
    assert (server.data / f"{NAME}.format3").read_bytes() == later


NONSENSE = {
    "a kind of record": record(99, 1),
    "a kind of node": record(NODES, *node(99, 2, 7), *texts()),
    "a class of node": record(NODES, *node(NODE, 2, 7, node_class=9), *texts()),
    "a plan at the top": record(NODES, *node(PLAN, -1, 7), *texts()),
    "a plan of a line": record(NODES, *node(LINE, 2, 7), *texts(), *node(PLAN, 5, 8), *texts()),
    "a later parent": record(NODES, *node(NODE, 5, 7), *texts()),
    "a key twice": record(NODES, *node(NODE, 2, 100), *texts()),
    "depth": record(NODES, *(part for i in range(33000) for part in (*node(NODE, 4 + i, 200 + i), *texts()))),
    "another parent": record(CHANGED_NODES, 3, *node(STATEMENT, 4, 101)),
    "a plan node in a name": record(NODES, *node(NAMED, -1, 7), *texts(), *node(NODE, 5, 8), *texts()),
    "no such node": step(3, entry(2, 0, 1), entry(5, 0, 1)),
    "no such wait": step(3, entry(2, 3, 1)),
    "no such count": step(3, entry(2, 11, 1, COUNTS)),
    "no such bin": step(3, entry(2, 176, 1, LATENCIES)),
    "no such section": step(3, entry(2, 0, 1, 4)),
    "a statement as an application": step(3, entry(2, 0, 1, SENDERS, (3, -1))),
    "negative time": step(3, entry(2, 0, -1)),
    "endless time": step(3, entry(2, 0, 2**50)),
    "an empty interval": step(3, entry(2, 0, 1), buckets=0),
    "an early step": step(0, entry(2, 0, 1)),
    "no such packed node": step(3, packed=bytes([7, 5, 0])),
    "a packed entry that is cut": step(3, packed=bytes([7, 2, 0x80])),
    "a packed entry across sections": step(3, packed=bytes([7, 2, 0]), ends=[2, 3, 3, 3]),
    "no such entry": record(CHANGED_ENTRIES, 6, *entry(2, 0, 0)),
    "a slow call of no node": record(SLOW_CALLS, 0, 5, 0, 1, 0, 10**6, 2, 0, -1, 0, 0),
    "a statement as a locked table": record(HOLDS, 0, 2, 0, 3, 1, 10**6, 0, 0, 1, 1, 1, 0, 1, 1),
    "no such cell": record(LOSSES, 32767, 2, 0),
}


@pytest.mark.parametrize("what", NONSENSE)
def test_nonsense_under_a_right_checksum_is_refused(server, what):
    assert "does not fit the rest" in load(server, join_records([*three_steps(), NONSENSE[what]]))
    assert statements(server) == of_steps(3)


def test_random_damage_under_a_right_checksum(hurried):
    load(hurried, seal(made_up(20, 4).block()))
    wait_until(lambda: saved(hurried).startswith(HEADER))
    good, logged = split_records(saved(hurried)), len(hurried.log())
    for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
        rng = random.Random(seed)
        is_old = seed % 3 == 0
        parts = [bytearray(made_up(rng.choice([3, 900])).block())] if is_old else [*map(bytearray, good)]
        for _ in range(rng.randint(1, 3)):
            part, size = rng.choice(parts), 4 if is_old else 1
            at = rng.randrange(len(part) // size) * size
            values = [rng.randbytes(size), b"\xff" * size, rng.randrange(20).to_bytes(size, "little")]
            part[at : at + size] = rng.choice(values)
        load(hurried, seal(bytes(parts[0])) if is_old else join_records([*map(bytes, parts)]))
        with reading(hurried) as session:
            for function in FUNCTIONS:
                session.run(f"SELECT * FROM pg_tsc_{function}")
    log = hurried.log()[logged:]
    assert log.count("terminated by signal") == log.count("by signal 9") == SEEDS and "ERROR" not in log
    assert 0 < log.count("setting aside") < SEEDS or SEEDS < 12


# Format 1


@pytest.mark.skipif(sys.byteorder != "little", reason="format 1 has the byte order of the machine that wrote it")
def test_a_file_of_release_1_2_0_opens_whole_but_for_its_secret(server):
    file, answers = ((ROOT / "test/release_1_2_0" / name).read_bytes() for name in ("history", "answers.json"))
    secret = b"VALUES ($1Arcy$2swordfish ..."
    assert secret in file and secret in answers
    for _ in range(2):
        assert "setting aside" not in load(server, file)
        with reading(server) as session:
            for sql, rows in json.loads(answers.replace(secret, b"VALUES (...")).items():
                found = session.value(f"SELECT json_agg(t) FROM ({sql}) t")
                assert [row for row in rows if row not in found] == []
        wait_until(lambda: saved(server).startswith(HEADER))
        file = saved(server)
        assert b"swordfish" not in file


def test_format_1_has_only_texts_with_inverted_quotes_cut(server):
    texts = {
        "SELECT a$ FROM t WHERE b = $1 AND c IN ($22)": None,
        "SELECT $1, $2Arcy$3swordfish$4": "SELECT ...",
        "SELECT 1, $1 Brien$2éswordfish": "SELECT 1, ...",
    }
    history = HistoryFile()
    history.step(present_beat() - 1)
    for text in texts:
        history.cell(history.name(text, STATEMENT), 10**6)
    load(server, seal(history.block()))
    assert set(statements(server)) == {cut or text for text, cut in texts.items()}


def test_format_1_keeps_its_doubts_about_counts(server):
    history = HistoryFile(forgotten_until=present_beat() - 5)
    nodes = [history.name("SELECT with_id", STATEMENT, id=1), history.name("SELECT without", STATEMENT)]
    nodes += [history.name("Plan 7", PLAN, nodes[0], id=7), history.name("Blocked by x", OTHER, nodes[0])]
    nodes.append(history.name("SELECT inner", STATEMENT, nodes[2], id=2))
    for age, lost_counts in ((9, 1 << 1), (3, 0)):
        history.step(present_beat() - age, lost_counts=lost_counts)
        for each in nodes:
            history.cell(each, 1000)
            history.cell(each, 4, CALL_COUNT)
    load(server, seal(history.block()))
    wait_until(lambda: saved(server).startswith(HEADER))
    crash(server)
    fill(server)
    paths = [["SELECT with_id"], ["SELECT with_id", "Plan"], ["SELECT without"], ["SELECT inner"], ["SELECT pg_sleep"]]
    with reading(server) as session:
        whole, late = History(session), History(session, "now() - interval '45s'")
    assert [whole.one(*path).calls for path in paths] == [None, None, 8, 8, None]
    assert [late.one(*path).calls for path in paths] == [4, 4, 4, 4, 1]


def test_a_file_larger_than_the_memory_loses_no_time(server, hurried):
    file, true_seconds = seal(made_up(2000, 20).block()), 20 * sum(range(1, 2001)) / 1000
    load(server, file)
    with reading(server) as session:
        row = statement(session, "SELECT 1999")
        assert (row.queryid, row.seconds, row.calls, row.plans) == (2000, 40, 100, 1)
        assert row.chiefly == "Seq Scan on t: IO:DataFileRead 100%" and len(statements(server)) == 2000
        total = "SELECT sum(self_ms) / 1000, sum((waits->>'IO:DataFileRead')::numeric) FROM pg_tsc_history_nodes()"
        seconds, waited = map(float, session.run(total)[0])
    assert seconds == pytest.approx(true_seconds, abs=2)
    wait_until(lambda: saved(server).startswith(HEADER))
    for each in (file, saved(server)):
        assert "setting aside" not in load(hurried, each)
        assert len(statements(hurried)) < 1000 and statements(hurried)["SELECT 1999"] == (40, 100)
        with reading(hurried) as session:
            assert [*map(float, session.run(total)[0])] == pytest.approx([true_seconds, waited], rel=1e-4)
