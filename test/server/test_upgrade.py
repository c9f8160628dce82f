"""Going from an earlier release to this one, with the library and the SQL out of step in either direction."""

import hashlib
import itertools

import psycopg2
import pytest

from harness import ROOT

RELEASED = {
    "pg_tsc_instr--1.0.0.sql": "15e95afe066ad531d11017813e7a1d56b81579cf202bdd42f50ac681e68410e4",
    "pg_tsc_instr--1.0.0--1.1.0.sql": "1b19d801c1772a22ecacf999289967bb0e834a469073530bb36a8ba5fc063312",
}
NEW_FUNCTIONS = ["pg_tsc_profile", "pg_tsc_profile_nodes", "pg_tsc_stacks", "pg_tsc_activity"]

MEMBERS = """
    SELECT (SELECT extversion FROM pg_extension WHERE extname = 'pg_tsc_instr'),
        pg_describe_object(classid, objid, 0), pg_get_functiondef(p.oid), proacl::text, obj_description(objid)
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


@pytest.mark.parametrize("version", ["1.0.0", "1.1.0"])
def test_upgraded_equals_fresh(connect, install, version):
    upgraded = connect("", dbname=install(f"VERSION '{version}'"))
    fresh = connect("", dbname=install())
    assert upgraded.run(MEMBERS) != fresh.run(MEMBERS)
    upgraded.run("ALTER EXTENSION pg_tsc_instr UPDATE")
    assert upgraded.run(MEMBERS) == fresh.run(MEMBERS)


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


def test_new_functions_with_the_old_library_say_what_to_do(connect, install):
    session = connect("old_library", dbname=install())
    session.run("UPDATE pg_proc SET probin = 'old_library' WHERE proname = ANY (%s)", NEW_FUNCTIONS)
    for function in NEW_FUNCTIONS:
        with pytest.raises(psycopg2.errors.UndefinedFunction, match="reconnect_or_restart"):
            session.run(f"SELECT * FROM {function}()")
