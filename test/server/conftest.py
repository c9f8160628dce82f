"""One cluster with test data serves most tests. It preloads nothing, so each session picks its libraries."""

import faulthandler
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import ROOT, Cluster

pytest.register_assert_rewrite("plans", "histories", "sleepers")

from histories import reader_of  # noqa: E402

ALL_LIBRARIES = "pg_tsc_instr,auto_explain,meddler,custom_scan"

SETTINGS = [
    "autovacuum = off",
    "jit = off",
    "max_parallel_workers_per_gather = 0",
    "max_worker_processes = 16",
    "synchronize_seqscans = off",
]


def pytest_configure(config):
    config.real_stderr = os.fdopen(os.dup(sys.stderr.fileno()), "w")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item):
    """Ends the run if a test hangs. A signal would not do, because libpq goes on waiting after one."""
    seconds = float(os.environ.get("TEST_SECONDS", 400)) + 5 * float(os.environ.get("STRESS_SECONDS", 0))

    def stop():
        print(f"\n{item.nodeid} was stopped after {seconds:g} s:", file=item.config.real_stderr, flush=True)
        faulthandler.dump_traceback(item.config.real_stderr)
        os._exit(1)

    timer = threading.Timer(seconds, stop)
    timer.daemon = True
    timer.start()
    yield
    timer.cancel()


@contextmanager
def cluster_with_data(name, *settings, fake=None):
    with Cluster(name, [*SETTINGS, *settings], fake) as running:
        with running.connect() as session:
            session.set({"test.host": running.data})
            session.run((Path(__file__).parent / "schema.sql").read_text())
            session.run("VACUUM FREEZE ANALYZE")
        yield running


@pytest.fixture(scope="session")
def cluster():
    with cluster_with_data("tests") as running:
        yield running


@pytest.fixture(scope="session")
def preloaded_cluster():
    with cluster_with_data("tests_preloaded", "shared_preload_libraries = pg_tsc_instr") as running:
        yield running


@pytest.fixture(params=["thread", "worker"])
def hosted(request):
    """A session that its own thread samples, and then one that the background worker does."""
    server = request.getfixturevalue("cluster" if request.param == "thread" else "preloaded_cluster")
    with server.connect(options=f"-c session_preload_libraries={ALL_LIBRARIES}") as session:
        yield session


@pytest.fixture
def connect(cluster):
    """Opens sessions that last for the test, with libraries loaded in the order given."""
    sessions = []

    def open_session(libraries="pg_tsc_instr", options="", **others):
        session = cluster.connect(options=f"-c session_preload_libraries={libraries} {options}", **others)
        sessions.append(session)
        return session

    yield open_session
    for session in sessions:
        session.connection.close()


@pytest.fixture
def reader(cluster):
    """For a module whose cluster has a history."""
    with reader_of(cluster) as session:
        yield session


@pytest.fixture
def db(connect):
    """A session in which hot nodes are sampled almost at once."""
    return connect(ALL_LIBRARIES, "-c pg_tsc_instr.sample_interval=0.1")


@pytest.fixture(params=["auto", "tsc_ordered", "system", "sampled"])
def timed(request, db):
    """That session, in each way of timing."""
    db.set_mode(request.param)
    return db


@pytest.fixture(scope="session")
def scripted_database(cluster):
    """A database whose functions are those of the library with a scripted counter."""
    path = subprocess.check_output([ROOT / "scripts/build-scripted"], text=True).strip()
    scripts = sorted((ROOT / "sql").glob("pg_tsc_instr--*.sql"), key=lambda script: script.stem)
    functions = ["step(float8)", "rate(float8)", "cpu_offset(int, float8)", "stutter(int)"]
    with cluster.connect() as session:
        session.run("CREATE DATABASE scripted")
    with cluster.connect(dbname="scripted") as session:
        for script in scripts:
            session.run(script.read_text().split("\n", 1)[1].replace("MODULE_PATHNAME", path))
        for function in functions:
            session.run(f"CREATE FUNCTION scripted_{function} RETURNS bool AS %s LANGUAGE C PARALLEL SAFE", path)
        session.run("CREATE FUNCTION scripted_reads() RETURNS bigint AS %s LANGUAGE C", path)
        session.run("CREATE TABLE facts AS SELECT generate_series(1, 20000) AS id")
    return path


@pytest.fixture
def machine(connect, scripted_database):
    """Opens a session on one of the machines of scripted/facts.c."""

    def open_session(name="good", options=""):
        return connect(f"{scripted_database},auto_explain", f"-c scripted.machine={name} {options}", dbname="scripted")

    return open_session
