"""The server's own processes count while they work. Those of replication are in test_replication.py."""

import subprocess
import time

import pytest

from harness import as_server_user, sandbox
from histories import SERVER, History, assert_counted, history_cluster, history_server, reader_of, timed, top
from plans import paused, wait_until

cluster = history_cluster(
    "shared_buffers = 32MB",
    "archive_mode = on",
    "archive_command = 'test ! -f slow || sleep 0.5'",
    schema="CREATE TABLE big AS SELECT g AS id, repeat('x', 500) AS pad FROM generate_series(1, 100000) g;",
)

AUTOVACUUM = ["autovacuum = on", "autovacuum_naptime = 1"]


def await_event(reader, event):
    wait_until(lambda: reader.run("SELECT FROM pg_stat_activity WHERE wait_event = %s", event))


def assert_idle(reader):
    reader.run("SELECT pg_tsc_history_reset()")
    time.sleep(1)
    history = History(reader, server=True)
    assert history.total_ms < 200 + history.slack_ms, history
    return history


def test_idle_and_departed_processes_are_no_load(cluster, reader):
    reader.run("SET max_parallel_workers_per_gather = 2; SELECT count(*) FROM big; CHECKPOINT")
    assert not assert_idle(reader).all(SERVER + "pg_tsc_instr")


def test_forced_checkpoints(cluster, reader):
    with assert_counted(reader, "backend_type = 'checkpointer'", "checkpointer"):
        for _ in range(10):
            reader.run("UPDATE big SET id = id WHERE id % 50 = 0; CHECKPOINT")
    assert any(row.query == SERVER + "checkpointer" for row in top(reader, server=True))
    assert not History(reader).all(SERVER)


def test_only_those_who_may_see_all_statistics_see_the_processes(cluster, reader):
    reader.run("CREATE ROLE nosy; UPDATE big SET id = id WHERE id < 30000; CHECKPOINT")
    assert History(reader, server=True).all(SERVER)
    reader.run("SET ROLE nosy")
    assert not History(reader, server=True).all(SERVER)


def test_the_archiver(cluster, reader):
    def archive():
        name = reader.value("SELECT pg_walfile_name(pg_switch_wal()) FROM pg_create_restore_point('point')")
        wait_until(lambda: reader.value("SELECT last_archived_wal >= %s FROM pg_stat_archiver", name))

    archive()
    (cluster.data / "slow").touch()
    began = time.monotonic()
    reader.run("SELECT pg_tsc_history_reset()")
    archive()
    (cluster.data / "slow").unlink()
    history = History(reader, server=True)
    elapsed_ms = 1000 * (time.monotonic() - began)
    assert 450 - history.slack_ms < history.one(SERVER + "archiver").total_ms < elapsed_ms + history.slack_ms


def test_another_extensions_worker_counts_only_while_it_works(cluster, reader):
    reader.run("CREATE FUNCTION run_chores() RETURNS void LANGUAGE C AS 'chores'")
    idle_ms = 1400
    elapsed_ms = timed(reader, "SELECT run_chores()")
    history = History(reader, server=True)
    worked_ms = sum(row.total_ms for row in history.all(SERVER + "chores"))  # it has no database while it starts
    assert 950 - history.slack_ms < worked_ms < elapsed_ms - idle_ms + history.slack_ms

    # It reports this as running, and waits on its latch for 700 ms. Only the moments before and after are work.
    assert sum(row.total_ms for row in history.all("chores are done")) < 300 + history.slack_ms


def test_io_workers(cluster, reader):
    if reader.version < 18:
        pytest.skip("I/O workers came with 18")
    with assert_counted(reader, "backend_type = 'io worker'", "io worker"):
        for _ in range(20):
            reader.run("SELECT count(*) FROM big")


@pytest.mark.parametrize("checkpoint, event", [("fast", "BaseBackupThrottle"), ("spread", "CheckpointWriteDelay")])
def test_throttling_is_no_load(cluster, reader, checkpoint, event):
    reader.run("UPDATE big SET id = id WHERE id < 20000")
    target = sandbox() / "clusters" / f"throttled_{checkpoint}"
    command = ["pg_basebackup", "-h", cluster.data, "-D", target, "-c", checkpoint, "-r", "32k", "-X", "none"]
    with subprocess.Popen(as_server_user(command), stderr=subprocess.DEVNULL):
        try:
            await_event(reader, event)
            assert assert_idle(reader).waited("Timeout") == 0
        finally:
            reader.run("SELECT pg_terminate_backend(pid) FROM pg_stat_replication; CHECKPOINT")


def test_a_client_waits_for_its_own_throttled_vacuum(cluster, reader):
    with cluster.connect(options="-c vacuum_cost_delay=10 -c vacuum_cost_limit=1") as client:
        client.run("CREATE TABLE small AS SELECT generate_series(1, 3000) AS id")
        elapsed_ms = timed(client, "VACUUM small")
    history = History(reader)
    assert history.one("VACUUM small").total_ms == pytest.approx(elapsed_ms, abs=0.1 * elapsed_ms + history.slack_ms)
    assert history.waited("Timeout:VacuumDelay") > 0.5 * elapsed_ms - history.slack_ms


def test_a_throttled_autovacuum_stays_below_a_busy_client():
    with history_server("throttled", *AUTOVACUUM, "autovacuum_vacuum_cost_limit = 1") as server:
        with reader_of(server) as reader, server.connect() as client:
            reader.run("CREATE TABLE t AS SELECT generate_series(1, 500000) AS id; DELETE FROM t")
            sleeping = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'VacuumDelay' AND query ~ '^autovacuum: '"
            wait_until(lambda: reader.run(sleeping))
            wait_until(lambda: reader.run(f"SELECT FROM pg_tsc_activity() WHERE pid IN ({sleeping})"))
            reader.run("SELECT pg_tsc_history_reset()")
            time.sleep(1)
            client.run("SELECT count(*) FROM generate_series(1, 3000000)")
            assert top(reader, server=True)[0].query.startswith("SELECT count(*)")
            assert History(reader, server=True).waited("Timeout:VacuumDelay") == 0
            wait_until(lambda: reader.run(sleeping))


def test_autovacuum_goes_by_its_text():
    with history_server("autovacuum", *AUTOVACUUM, "autovacuum_vacuum_cost_delay = 0") as server:
        with reader_of(server) as reader:
            reader.run("CREATE TABLE t AS SELECT generate_series(1, 500000) AS id; CREATE INDEX ON t (id)")
            reader.run("DELETE FROM t WHERE id % 2 = 0")

            def find_rows():
                return [row for row in History(reader).all("autovacuum: VACUUM") if row.label.endswith(" public.t")]

            wait_until(find_rows)
            assert {(row.kind, row.parent, row.queryid, row.calls) for row in find_rows()} == {
                ("statement", None, None, None)
            }


def test_parallel_autovacuum_counts_under_its_leader(reader):
    """A worker that is stopped in mid-work keeps its leader waiting, so the row's time is that worker's alone."""
    if reader.version < 19:
        pytest.skip("parallel autovacuum came with 19")
    settings = [*AUTOVACUUM, "autovacuum_max_parallel_workers = 1", "autovacuum_vacuum_cost_delay = 0"]
    with history_server("parallel_autovacuum", *settings) as server, reader_of(server) as reader:
        reader.run(
            """CREATE TABLE t WITH (autovacuum_parallel_workers = 2, autovacuum_enabled = off) AS
                SELECT g AS a, g AS b, g AS c FROM generate_series(1, 500000) g;
            CREATE INDEX ON t (a); CREATE INDEX ON t (b); CREATE INDEX ON t (c); DELETE FROM t WHERE a % 2 = 0"""
        )
        # The stopped worker may hold any lock of the buffer manager. So the reader must need no page meanwhile.
        activity = "SELECT pid FROM pg_stat_get_activity(NULL) WHERE "
        working = activity + "leader_pid <> pid AND state = 'active' AND wait_event IS NULL"
        finishing = activity + "wait_event = 'ParallelFinish'"
        reader.run(f"{working}; {finishing}; SELECT pg_sleep(0.1)")
        History(reader)
        reader.run("ALTER TABLE t RESET (autovacuum_enabled)")
        while not (found := reader.run(working)):
            assert not reader.value("SELECT autovacuum_count FROM pg_stat_user_tables WHERE relname = 't'")
        with paused(found[0][0]):
            wait_until(lambda: reader.run(finishing))
            began = time.monotonic()
            reader.run("SELECT pg_tsc_history_reset()")
            time.sleep(1)
            history = History(reader, server=True)
            elapsed_ms = 1000 * (time.monotonic() - began)
        (row,) = [row for row in history.all("autovacuum: VACUUM") if row.label.endswith(" public.t")]
        assert 900 - history.slack_ms < row.total_ms < 1.3 * elapsed_ms + history.slack_ms
        assert history.waited("IPC:ParallelFinish") == 0
