"""Going from an earlier release to this one, with the library and the SQL out of step in either direction."""

import hashlib
import itertools
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import psycopg2
import pytest

from harness import ROOT, Cluster, as_server_user, older_bindir, sandbox
from histories import await_worker
from history_file import HEADER, NAME
from plans import assert_sampled, wait_until, worker_pid
from profiles import waiting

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

VIEWS = "SELECT viewname, definition FROM pg_views WHERE schemaname = 'public' ORDER BY 1"

# For the functions that need arguments, or would take long without them.
VIEW_QUERIES = {
    "pg_test_timing": "SELECT * FROM pg_test_timing(0.01)",
    "pg_tsc_clocks": "SELECT * FROM pg_tsc_clocks(0.01)",
    "pg_tsc_compare": "SELECT * FROM pg_tsc_compare('SELECT 1')",
    "pg_tsc_cycles_to_seconds": "SELECT pg_tsc_cycles_to_seconds(1000)",
    "pg_tsc_flamegraph": "SELECT pg_tsc_flamegraph('a;b 1000')",
    "pg_tsc_history": "SELECT h.* FROM (SELECT * FROM pg_tsc_top() LIMIT 3) t, pg_tsc_history(t.queryid) h",
    "pg_tsc_samples": "SELECT * FROM pg_tsc_samples('system', 5)",
}
NEED_A_COUNTER = ["pg_tsc_cycles", "pg_tsc_cycles_to_seconds", "pg_tsc_check_cpus"]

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


def create_views(session):
    """Puts a view named FUNCTION_view on each function that users call, and returns the functions' names."""
    functions = session.run(
        """SELECT proname FROM pg_proc p JOIN pg_depend ON (classid, objid, deptype) = (p.tableoid, p.oid, 'e')
        WHERE refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_tsc_instr')
            AND 'internal'::regtype <> ALL (proargtypes)"""
    )
    for (name,) in functions:
        session.run(f"CREATE VIEW {name}_view AS {VIEW_QUERIES.get(name, f'SELECT * FROM {name}()')}")
    return [name for (name,) in functions]


@pytest.mark.parametrize("version, count", [("1.0.0", 8), ("1.1.0", 12), ("1.2.0", 23)])
def test_views_on_every_old_function_survive(preloaded_cluster, version, count):
    name = f"views_{next(numbers)}"
    with preloaded_cluster.connect() as other:
        other.run(f"CREATE DATABASE {name} TEMPLATE template0")
        with preloaded_cluster.connect(dbname=name) as session:
            session.run(f"CREATE EXTENSION pg_tsc_instr VERSION '{version}'")
            functions = create_views(session)
            before = session.run(VIEWS)
            session.run("ALTER EXTENSION pg_tsc_instr UPDATE")
            assert session.run(VIEWS) == before and len(before) == count

            await_worker(session)
            if not session.status()["frequency_hz"]:
                functions = [function for function in functions if function not in NEED_A_COUNTER]
            with waiting(other, "SELECT pg_sleep(60)", session):
                for function in sorted(functions, key="pg_tsc_history_reset".__eq__):
                    session.explain("SELECT pg_sleep(0.02)")
                    wait_until(lambda: session.run(f"TABLE {function}_view"))


@pytest.mark.skipif(sys.byteorder != "little", reason="1.2.0 saved in the byte order of its machine")
def test_a_history_of_1_2_0_is_in_users_views_through_the_upgrade():
    release = ROOT / "test/release_1_2_0"
    answers = json.loads((release / "answers.json").read_text().replace("$1Arcy$2swordfish ...", "..."))
    settings = ["shared_preload_libraries = pg_tsc_instr", "pg_tsc_instr.history = off"]

    def assert_views_have_the_answers(session):
        await_worker(session)
        for sql, rows in answers.items():
            found = session.value(f"SELECT json_agg(t) FROM ({sql.replace('()', '_view')}) t") or []
            assert [row for row in rows if row not in found] == []
        assert "SELECT restock()" in session.value("TABLE pg_tsc_report_view")

    with Cluster("upgrade", settings) as server, server.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr VERSION '1.2.0'")
        create_views(session)
    (server.data / NAME).unlink(missing_ok=True)
    subprocess.run(
        as_server_user(["dd", f"of={server.data / NAME}"]), input=(release / "history").read_bytes(), check=True
    )

    with Cluster("upgrade", settings) as server, server.connect() as session:
        assert_views_have_the_answers(session)
        session.run("ALTER EXTENSION pg_tsc_instr UPDATE")
        assert_views_have_the_answers(session)
    assert (server.data / NAME).read_bytes().startswith(HEADER), "the next start reads the converted file"
    with Cluster("upgrade", settings) as server, server.connect() as session:
        assert_views_have_the_answers(session)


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


def test_the_scripts_run_nothing_that_a_user_has_put_in_their_schema(connect, install):
    session = connect(dbname=install())
    session.run("DROP EXTENSION pg_tsc_instr")
    body = "LANGUAGE plpgsql AS $$ BEGIN RAISE 'a user''s function ran'; END $$"
    for kind in ("int[]", "text[]", "text", "name"):
        session.run(f"CREATE FUNCTION planted({kind}, {kind}) RETURNS bool {body}")
        session.run(f"CREATE FUNCTION string_to_array(text, {kind}) RETURNS text[] {body}")
        for operator in ("<", "="):
            session.run(f"CREATE OPERATOR {operator} (LEFTARG = {kind}, RIGHTARG = {kind}, FUNCTION = planted)")
    session.run("CREATE EXTENSION pg_tsc_instr")
    assert (
        session.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_tsc_instr'")
        == session.status()["version"]
    )
