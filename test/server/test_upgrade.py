"""Going from an earlier release to this one, with the library and the SQL out of step in either direction."""

import hashlib
import itertools
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import psycopg2
import pytest

from harness import ROOT, Cluster, as_server_user, older_bindir, sandbox
from plans import assert_sampled, wait_until, worker_pid

RELEASED = {
    "pg_tsc_instr--1.0.0.sql": "15e95afe066ad531d11017813e7a1d56b81579cf202bdd42f50ac681e68410e4",
    "pg_tsc_instr--1.0.0--1.1.0.sql": "1b19d801c1772a22ecacf999289967bb0e834a469073530bb36a8ba5fc063312",
    "pg_tsc_instr--1.1.0--1.2.0.sql": "d5b94af27c02818ae0d2428723f800038127492335441b8b5904c1d891dca081",
}
NEW_FUNCTIONS = ["pg_tsc_profile", "pg_tsc_profile_nodes", "pg_tsc_stacks", "pg_tsc_activity"]
NEW_FUNCTIONS += ["pg_tsc_profile_json", "pg_tsc_top", "pg_tsc_timeline", "pg_tsc_report"]

MEMBERS = """
    SELECT (SELECT extversion FROM pg_extension WHERE extname = 'pg_tsc_instr'),
        pg_describe_object(classid, objid, 0), CASE WHEN prokind = 'f' THEN pg_get_functiondef(p.oid) END,
        proacl::text, obj_description(objid)
    FROM pg_depend LEFT JOIN pg_proc p ON p.oid = objid
    WHERE refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_tsc_instr') AND deptype = 'e'
    ORDER BY 2
"""

numbers = itertools.count()


@pytest.fixture
def install(connect):
    """Makes a database with the extension in it, and returns its name."""

    def create(options=""):
        name = f"upgrade_{next(numbers)}"
        connect("").run(f"CREATE DATABASE {name} TEMPLATE template0")
        connect("", dbname=name).run(f"CREATE EXTENSION pg_tsc_instr {options}")
        return name

    return create


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_script_never_changes(name):
    assert hashlib.sha256((ROOT / "sql" / name).read_bytes()).hexdigest() == RELEASED[name]


@pytest.mark.parametrize("version", ["1.0.0", "1.1.0", "1.2.0"])
def test_upgraded_equals_fresh(connect, install, version):
    upgraded = connect("", dbname=install(f"VERSION '{version}'"))
    fresh = connect("", dbname=install())
    assert upgraded.run(MEMBERS) != fresh.run(MEMBERS)
    upgraded.run("ALTER EXTENSION pg_tsc_instr UPDATE")
    assert upgraded.run(MEMBERS) == fresh.run(MEMBERS)


@pytest.mark.parametrize("version, count", [("1.0.0", 6), ("1.1.0", 10), ("1.2.0", 10)])
def test_views_on_the_old_functions_survive(connect, install, version, count):
    session = connect(dbname=install(f"VERSION '{version}'"))
    calls = ["pg_tsc_status()", "pg_test_timing(0.01)", "pg_tsc_clocks(0.01)", "pg_tsc_samples('system', 5)"]
    calls += ["pg_tsc_compare('SELECT 1')", "pg_tsc_check_cpus()"]
    calls += ["pg_tsc_profile()", "pg_tsc_profile_nodes()", "pg_tsc_stacks()", "pg_tsc_activity()"]
    for i, call in enumerate(calls[:count]):
        session.run(f"CREATE VIEW v{i} AS SELECT * FROM {call}")
    views = "SELECT viewname, definition FROM pg_views WHERE schemaname = 'public' ORDER BY 1"
    before = session.run(views)
    session.run("ALTER EXTENSION pg_tsc_instr UPDATE")
    assert session.run(views) == before and len(before) == count
    for i in [*range(5), *range(6, min(count, 9))]:
        session.explain("SELECT pg_sleep(0.01)")
        assert session.run(f"TABLE v{i}")


def test_installing_warns_once(connect, install):
    session = connect("", dbname=install())
    session.run("DROP EXTENSION pg_tsc_instr; CREATE EXTENSION pg_tsc_instr")
    assert sum(notice.startswith("WARNING") for notice in session.notices) == 1


def test_the_new_library_serves_an_old_database(connect, install):
    session = connect(dbname=install("VERSION '1.0.0'"))
    session.explain("SELECT 1")
    assert session.status()["queries_timed"] == "1"
    calls = ["pg_test_timing(0.01)", "pg_tsc_clocks(0.01)", "pg_tsc_samples('system', 5)", "pg_tsc_compare('SELECT 1')"]
    for call in calls:
        assert session.run(f"SELECT * FROM {call}")


def test_updating_with_the_old_library_says_what_to_do(connect, install):
    session = connect("old_library", dbname=install("VERSION '1.0.0'"))
    with pytest.raises(psycopg2.errors.ObjectNotInPrerequisiteState, match="Reconnect, or restart"):
        session.run("ALTER EXTENSION pg_tsc_instr UPDATE")
    assert session.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_tsc_instr'") == "1.0.0"


@pytest.mark.parametrize("library, version", [("1.2.0", "1.2.0"), ("1.10.0", "1.3.0")])
def test_updating_to_1_3_goes_by_the_librarys_version(connect, install, library, version):
    session = connect(dbname=install("VERSION '1.2.0'"))
    session.run(
        "CREATE OR REPLACE FUNCTION pg_tsc_status() RETURNS TABLE (name text, value text) LANGUAGE sql AS %s",
        f"SELECT 'version', '{library}'",
    )
    refusal = pytest.raises(psycopg2.errors.ObjectNotInPrerequisiteState, match="1.3.0 needs its new library")
    with refusal if version == "1.2.0" else nullcontext():
        session.run("ALTER EXTENSION pg_tsc_instr UPDATE TO '1.3.0'")
    assert session.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_tsc_instr'") == version


def test_new_functions_with_the_old_library_say_what_to_do(connect, install):
    session = connect("old_library", dbname=install())
    session.run("UPDATE pg_proc SET probin = 'old_library' WHERE proname = ANY (%s)", NEW_FUNCTIONS)
    for function in NEW_FUNCTIONS:
        with pytest.raises(psycopg2.errors.UndefinedFunction, match="reconnect_or_restart"):
            session.run(f"SELECT * FROM {function}()")


@pytest.mark.skipif(not older_bindir(), reason="needs an older server, as scripts/debian-server 19 has")
def test_pg_upgrade_with_the_extension_installed_and_preloaded():
    settings = ["shared_preload_libraries = pg_tsc_instr", "pg_tsc_instr.profile = all"]
    settings.append("max_parallel_workers_per_gather = 0")
    with Cluster("before", settings, bindir=older_bindir()) as before, before.connect() as session:
        session.run(
            """CREATE EXTENSION pg_tsc_instr; CREATE TABLE t AS SELECT generate_series(1, 500000) AS id;
            CREATE VIEW scans AS SELECT label, rows FROM pg_tsc_profile_nodes() WHERE relation = 't'::regclass;
            ALTER DATABASE postgres SET pg_tsc_instr.mode = sampled"""
        )
        old_version, members = session.version, session.run(MEMBERS)
    with Cluster("after", settings) as after:
        pass

    bindir = Path(shutil.which("postgres")).parent
    command = ["pg_upgrade", "-b", older_bindir(), "-B", bindir, "-d", before.data, "-D", after.data, "--no-sync"]
    command = ["env", "-u", "PGHOST", "-u", "PGPORT", "-C", sandbox() / "clusters", *command]
    result = subprocess.run(as_server_user(command), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    with Cluster("after", settings) as after, after.connect() as session:
        assert session.version > old_version and session.run(MEMBERS) == members
        wait_until(lambda: worker_pid(session))
        assert session.value("SELECT count(*) FROM t") == 500000
        assert session.run("TABLE scans") == [("Seq Scan on t", 500000)] and session.status()["mode"] == "sampled"
        assert_sampled(session)
        assert not session.run("SELECT FROM pg_tsc_top() WHERE query ~ '^CREATE TABLE t'")
