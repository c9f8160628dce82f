"""The history's file: what a crash loses, where the file is, and what its reader makes of damage."""

import os
import random
import signal

import pytest

from harness import Cluster
from histories import SETTINGS, History, await_worker, history_server, kill_server, reader_of, restart_worker
from histories import statement, top
from history_file import CALL_COUNT, NAME, NODE, PLAN, STATEMENT, HistoryFile, present_beat, seal
from plans import wait_until, worker_pid

FUNCTIONS = ["top()", "history(1)", "timeline()", "history_nodes()", "history_stacks()", "history_info()"]
QUIET = "pg_tsc_instr.history = off"


def fill(server, name="kept"):
    with server.connect(options="-c pg_tsc_instr.history=on") as db:
        db.run(f"SELECT pg_sleep(0.2) AS {name}, {', '.join('0' * len(name))}")


def everything(server):
    with server.connect() as session:
        await_worker(session)
        return session.run("SELECT label, self_ms, calls, waits, first_seen FROM pg_tsc_history_nodes()")


def restarted(server, *settings):
    return Cluster(server.name, [*SETTINGS, QUIET, *settings])


def made_up(statements=3, steps=3):
    history = HistoryFile()
    rows = []
    for i in range(statements):
        plan = history.name("Plan 7", PLAN, history.name(f"SELECT {i}", STATEMENT, id=i + 1), id=7, role=0)
        rows.append((plan, history.name("Seq Scan on t", NODE, plan, role=0)))
    for step in range(steps):
        history.step(present_beat() - steps + step)
        for i, (plan, node) in enumerate(rows):
            history.cell(node, 1000 * (i + 1), wait=2 * (i % 2))
            history.cell(plan - 1, 5, CALL_COUNT)
    return history


@pytest.fixture
def stopped(request):
    """A server that has run, and whose history has one statement."""
    with history_server(request.node.originalname[:40], QUIET) as server:
        reader_of(server).connection.close()
        fill(server)
        server.before = everything(server)
    return server


def test_a_restart_loses_nothing(stopped):
    assert any(label.startswith("SELECT pg_sleep") and calls == 1 for label, _, calls, _, _ in stopped.before)
    with restarted(stopped) as server:
        assert everything(server) == stopped.before
        fill(server)
        with server.connect() as session:
            assert statement(session, "SELECT pg_sleep").calls == 2


def test_a_kill_during_a_save_leaves_the_last_file(stopped):
    new = stopped.data / f"{NAME}.new"
    made_up(300, 100).write(stopped.data)
    os.mkfifo(new)
    new.chmod(0o666)
    server = restarted(stopped)
    before = everything(server)
    with server.connect() as session:
        session.run("SELECT pg_terminate_backend(%s)", worker_pid(session))
    with open(new, "rb") as pipe:
        part = pipe.read(100000)
        kill_server(server)
    new.unlink()
    new.write_bytes(part)
    new.chmod(0o666)
    with restarted(stopped) as server:
        assert everything(server) == before and len(before) == 900
    with restarted(stopped) as server:
        assert everything(server) == before and not new.exists()


def test_a_backends_crash_goes_back_to_the_last_save(stopped):
    with restarted(stopped) as server:
        with server.connect() as victim:
            os.kill(victim.pid, signal.SIGKILL)
        wait_until(lambda: server.log().count("ready to accept") >= 3)
        assert everything(server) == stopped.before


def test_a_reset_is_saved_at_once(stopped):
    server = restarted(stopped)
    reader_of(server).connection.close()
    wait_until(lambda: b"pg_sleep" not in (server.data / NAME).read_bytes())
    kill_server(server)
    with restarted(stopped) as server:
        assert everything(server) == []


@pytest.mark.parametrize(
    "damage, detail",
    [
        (lambda data: b"", "does not begin"),
        (lambda data: data[:-1], "wrong length"),
        (lambda data: data.replace(b"pg_sleep", b"pg_slurp"), "wrong checksum"),
        (lambda data: seal(data[16:], version=3), "has format 3"),
    ],
)
def test_a_damaged_file_is_set_aside(stopped, damage, detail):
    damaged = damage((stopped.data / NAME).read_bytes())
    (stopped.data / NAME).write_bytes(damaged)
    logged = len(stopped.log())
    with restarted(stopped) as server:
        assert everything(server) == []
        assert "setting aside the history" in server.log()[logged:] and detail in server.log()[logged:]
        assert (server.data / f"{NAME}.damaged").read_bytes() == damaged


def test_random_damage_under_a_right_checksum(stopped):
    first_seed, count = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 40))
    for seed in range(first_seed, first_seed + count):
        rng = random.Random(seed)
        block = bytearray(made_up(statements=rng.choice([3, 900])).block())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(block) // 4) * 4
            block[at : at + 4] = rng.choice(
                [rng.randbytes(4), b"\xff" * 4, bytes(4), bytes([rng.randrange(9), 0, 0, 0])]
            )
        (stopped.data / NAME).write_bytes(seal(bytes(block)))
        with restarted(stopped, "pg_tsc_instr.history_memory = 1MB") as server, server.connect() as session:
            await_worker(session)
            for function in FUNCTIONS:
                session.run(f"SELECT * FROM pg_tsc_{function}")
    assert "terminated by signal" not in stopped.log() and "ERROR" not in stopped.log()
    assert 0 < stopped.log().count("setting aside") < count or count < 40


def test_format_1_opens_whole_and_with_less_memory_loses_no_time(stopped):
    made_up(2000, 50).write(stopped.data)
    true_seconds = 50 * sum(range(1, 2001)) / 1000
    with restarted(stopped) as server, server.connect() as session:
        await_worker(session)
        rows = top(session)
        assert len(rows) == 2000 and sum(row.seconds for row in rows) == pytest.approx(true_seconds)
        assert vars(rows[0]) | {"percent": 0} == {
            **dict(queryid=2000, percent=0, seconds=100, calls=250, ms_per_call=400, plans=1),
            **dict(chiefly="Seq Scan on t: IO:DataFileRead 100%", query="SELECT 1999"),
        }
        waited = History(session).waited("")
    with restarted(stopped, "pg_tsc_instr.history_memory = 1MB") as server, server.connect() as session:
        await_worker(session)
        rows = top(session)
        assert len(rows) < 1000 and sum(row.seconds for row in rows) == pytest.approx(true_seconds)
        assert History(session).waited("") == pytest.approx(waited)
        assert (statement(session, "SELECT 1999").seconds, statement(session, "SELECT 1999").calls) == (100, 250)


def test_a_full_disk_only_logs(stopped):
    with restarted(stopped) as server, server.connect() as session:
        await_worker(session)
        saved = (server.data / NAME).read_bytes()
        fill(server, "unsaved")
        (server.data / f"{NAME}.new").symlink_to("/dev/full")
        restart_worker(session)
        assert "could not save the history" in server.log() and "No space left" in server.log()
        assert (server.data / NAME).read_bytes() == saved and statement(session, "SELECT pg_sleep($1) AS unsaved")
    assert b"unsaved" in (server.data / NAME).read_bytes()
