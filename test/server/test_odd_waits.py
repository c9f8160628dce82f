"""Another extension reports wait events that core cannot name."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from histories import History, history_cluster
from plans import worker_pid
from profiles import Profile, select

SCHEMA = """
CREATE FUNCTION odd_wait(bigint, float8) RETURNS void LANGUAGE C AS 'odd_waits';
CREATE FUNCTION register_wait(bytea) RETURNS bigint LANGUAGE C AS 'odd_waits';
"""
cluster = history_cluster("pg_tsc_instr.profile = all", "pg_tsc_instr.log_min_duration = 100ms", schema=SCHEMA)

EXTENSION = 0x07000000
UNKNOWN = "unknown wait event"


def names_everywhere(cluster, reader, event):
    """Waits in an event. Returns its names in pg_tsc_activity(), in the profile and in the history."""
    worker = worker_pid(reader)
    with cluster.connect() as session, ThreadPoolExecutor() as pool:
        waiting = pool.submit(session.run, "SELECT odd_wait(%s, 0.5)", event)
        names = set()
        while not waiting.done():
            names |= {row.wait for row in select(reader, "pg_tsc_activity()") if row.pid == session.pid}
        waiting.result()
        profiled = {name for row in Profile(session).rows for name, ms in (row.waits or {}).items() if ms > 200}
    history = History(reader)
    ((stored, ms),) = history.one("SELECT odd_wait", "Plan", "Result").waits.items()
    assert 450 - history.slack_ms < ms < 700 + history.slack_ms and worker_pid(reader) == worker
    return names & {stored}, profiled, {stored}


@pytest.mark.parametrize("event", [EXTENSION | 77, 0x0B000000, 0xFF000000, 0xFFFFFFFF, 0x0100FFF0, 0x0A00FFFF, 1])
def test_an_event_without_a_name(cluster, reader, event):
    name = {
        7: f"Extension:{UNKNOWN if reader.version >= 17 else 'Extension'}",
        11: f"{'InjectionPoint' if reader.version >= 17 else '???'}:{UNKNOWN}",
        1: f"LWLock:{UNKNOWN if reader.version >= 19 else 'extension'}",
        10: f"IO:{UNKNOWN}",
    }.get(event >> 24, f"???:{UNKNOWN}")
    assert names_everywhere(cluster, reader, event) == ({name},) * 3


@pytest.mark.parametrize("registered, name", [(b"OurQueue", "OurQueue"), (b"Caf\xe9", "Caf?")])
def test_a_registered_event_keeps_its_name(cluster, reader, registered, name):
    name = f"Extension:{name if reader.version >= 17 else 'Extension'}"
    assert names_everywhere(cluster, reader, reader.value("SELECT register_wait(%s)", registered)) == ({name},) * 3


def test_events_of_every_class_lose_no_time(cluster, reader):
    chance = random.Random(1)
    events = [kind << 24 | low for kind in [*range(14), 255] for low in (0, 1, 10, 0xFFFF, 0x10000, 0xA50000)]
    events += [chance.getrandbits(32) for _ in range(30)]
    worker = worker_pid(reader)
    with cluster.connect() as session:
        session.run("SELECT odd_wait(event, 0.01) FROM unnest(%s) event", events)
        elapsed_ms = Profile(session).top.total_ms
    history = History(reader)
    assert history.one("SELECT odd_wait").total_ms == pytest.approx(elapsed_ms, abs=50 + history.slack_ms)
    assert "(null)" not in repr(history) + reader.value("SELECT pg_tsc_report()")
    assert worker_pid(reader) == worker and "ERROR" not in cluster.log()
