"""Every way of loading the library, the advice about it, and its life in a cluster."""

import re
import subprocess

import pytest

from harness import PARALLEL, Cluster, as_server_user, find, sandbox
from plans import assert_slept, assert_sound, log_plans, logged_plans, warnings


def assert_times_plans(session, loaded_by):
    assert_slept(session.explain("SELECT pg_sleep(0.01)")["Plan"], 10)
    status = session.status()
    assert status["queries_timed"] == "1"
    assert status["loaded_by"].startswith(loaded_by)


@pytest.mark.parametrize("statement", ["LOAD 'pg_tsc_instr'", "SELECT pg_tsc_status()"])
def test_loaded_by_a_statement(connect, statement):
    session = connect("")
    session.run("SET pg_tsc_instr.mode = system")
    session.run(statement)
    assert_times_plans(session, "this session")
    assert session.status()["last_query_mode"] == "system"


def test_loaded_for_the_session(connect):
    assert_times_plans(connect(), "session_preload_libraries")


def test_load_then_a_parallel_plan(connect):
    session = connect("")
    session.run("LOAD 'pg_tsc_instr'")
    session.set(PARALLEL | {"parallel_leader_participation": "off"})
    assert_slept(find(session.explain("SELECT count(*) FROM facts WHERE id <> 5 OR nap(0.05)"), "facts"), 50)


def test_loading_reads_no_counter(machine):
    assert machine().value("SELECT scripted_reads()") == 0


def test_loaded_in_the_middle_of_a_query(connect):
    session = connect("auto_explain")
    session.run(
        "CREATE FUNCTION pg_temp.load() RETURNS bool LANGUAGE plpgsql"
        " AS $$ BEGIN LOAD 'pg_tsc_instr'; RETURN true; END $$"
    )
    log_plans(session)
    session.run("BEGIN; DECLARE c CURSOR FOR SELECT * FROM dims; MOVE 5 c")
    assert_sound(session.explain("SELECT count(*) FROM dims WHERE id <> 100 OR pg_temp.load()"))
    session.run("MOVE ALL c; COMMIT")
    assert logged_plans(session, "DECLARE c")[0]["Plan"]["Actual Rows"] == 200


@pytest.fixture(scope="module")
def advised():
    """Advice speaks of every role, so it gets a cluster in which other tests create none."""
    with Cluster("advised") as running:
        yield running


def preload_advice(session):
    """Returns the advice without what a slow clock adds."""
    found = re.match(r"-- (To load|Your new).*?(?=\n-- (A clock|The system)|$)", session.status()["advice"] or "", re.S)
    return found and found[0]


@pytest.mark.parametrize("number, level", [*enumerate([None, "DATABASE {}", "ROLE {}", "ROLE {0} IN DATABASE {0}"])])
def test_advice_works(advised, number, level):
    name = f"Odd 'name\" %s {number}"
    quoted = '"' + name.replace('"', '""') + '"'
    with advised.connect() as admin:
        admin.run(f"CREATE DATABASE {quoted}")
        admin.run(f"CREATE ROLE {quoted} SUPERUSER LOGIN")
        if level:
            admin.run(f"ALTER {level.format(quoted)} SET session_preload_libraries = 'auto_explain', '$libdir/plpgsql'")

    with advised.connect(dbname=name, user=name) as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        statements = preload_advice(session)
        (warning,) = warnings(session)
        assert "this connection only" in warning and statements in warning
        session.run(statements)
        assert preload_advice(session) is None

    with advised.connect(dbname=name, user=name) as session:
        assert_times_plans(session, "session_preload_libraries")
        kept = 'auto_explain, "$libdir/plpgsql", ' if level else ""
        assert session.value("SHOW session_preload_libraries") == f"{kept}pg_tsc_instr"


def test_a_superusers_advice_serves_every_role(advised):
    with advised.connect() as admin:
        admin.run("CREATE DATABASE shared")
    with advised.connect(dbname="shared") as admin:
        admin.run(
            """CREATE ROLE app LOGIN; CREATE ROLE here LOGIN; CREATE ROLE tuned LOGIN; CREATE ROLE bare LOGIN;
            CREATE ROLE elsewhere LOGIN; CREATE ROLE team;
            ALTER ROLE app SET session_preload_libraries = auto_explain;
            ALTER ROLE here SET session_preload_libraries = pg_tsc_instr;
            ALTER ROLE here IN DATABASE shared SET session_preload_libraries = '';
            ALTER ROLE tuned SET work_mem = '8MB';
            ALTER ROLE elsewhere IN DATABASE postgres SET session_preload_libraries = auto_explain;
            ALTER ROLE team SET session_preload_libraries = auto_explain;
            ALTER ROLE postgres IN DATABASE shared SET session_preload_libraries = pg_tsc_instr;
            CREATE EXTENSION pg_tsc_instr"""
        )
        assert "not loaded for every role" in warnings(admin)[0]
        with advised.connect(dbname="shared", user="app") as app:
            assert "Ask a superuser" in preload_advice(app)
        statements = preload_advice(admin)
        assert statements.count("ALTER") == 3
        admin.run(statements)
        assert preload_advice(admin) is None

    for role in ("app", "here", "tuned", "bare", "elsewhere"):
        with advised.connect(dbname="shared", user=role) as session:
            assert (session.status()["loaded_by"], preload_advice(session)) == ("session_preload_libraries", None)


def test_configuration_files_are_read_only_for_those_who_may_see_them():
    with Cluster("files") as cluster, cluster.connect(options="-c session_preload_libraries=pg_tsc_instr") as db:
        db.run("CREATE EXTENSION pg_tsc_instr; CREATE ROLE ordinary; SET client_min_messages = debug5")
        with (cluster.data / "postgresql.auto.conf").open("a") as file:
            file.write("work_mem = 1 confidential\n")
        for role, parsed in [("postgres", True), ("ordinary", False)]:
            db.run(f"SET ROLE {role}")
            db.notices.clear()
            db.status()
            assert any("confidential" in notice for notice in db.notices) == parsed


def test_advice_goes_by_new_connections_and_hides_their_list():
    with Cluster("listed", ["session_preload_libraries = auto_explain"]) as cluster:
        with cluster.connect(options="-c session_preload_libraries=pg_tsc_instr") as session:
            session.run("CREATE EXTENSION pg_tsc_instr")
            assert "= 'auto_explain', 'pg_tsc_instr';" in session.status()["advice"]
            session.run("CREATE ROLE ordinary; SET ROLE ordinary")
            assert "auto_explain" not in session.status()["advice"]


def test_drop_extension_while_loaded(db):
    db.run("BEGIN; DROP EXTENSION pg_tsc_instr")
    assert_slept(db.explain("SELECT pg_sleep(0.01)")["Plan"], 10)
    db.run("ROLLBACK")
    assert db.status()["queries_timed"] == "1"


def test_dump_and_restore(cluster):
    with cluster.connect() as admin:
        admin.run("CREATE DATABASE dumped")
        admin.run("CREATE DATABASE restored")
    with cluster.connect(dbname="dumped") as session:
        session.run("CREATE SCHEMA tools; CREATE EXTENSION pg_tsc_instr SCHEMA tools")
        session.run("CREATE VIEW clock AS SELECT value FROM tools.pg_tsc_status() WHERE name = 'mode'")
        session.run("CREATE FUNCTION f() RETURNS text LANGUAGE sql SET pg_tsc_instr.mode = system AS 'TABLE clock'")
    dump = subprocess.check_output(["pg_dump", "-h", cluster.data, "-Fc", "dumped"])
    subprocess.run(["pg_restore", "-h", cluster.data, "-d", "restored", "--exit-on-error"], input=dump, check=True)
    with cluster.connect(dbname="restored") as session:
        assert session.value("SELECT f()") == "system"


def test_shared_preload_and_hot_standby():
    preload = ["shared_preload_libraries = pg_tsc_instr"]
    with Cluster("primary", preload) as primary, primary.connect() as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        assert warnings(session) == []
        assert_times_plans(session, "shared_preload_libraries")

        backup = ["pg_basebackup", "-h", primary.data, "-D", sandbox() / "clusters/standby", "-R", "-N", "-c", "fast"]
        subprocess.run(as_server_user(backup), check=True)
        next(sandbox().glob("clusters/standby/.s.PGSQL.*.lock")).unlink()
        with Cluster("standby", preload) as standby, standby.connect() as session:
            assert session.value("SELECT pg_is_in_recovery()")
            assert_times_plans(session, "shared_preload_libraries")
            assert session.value("SELECT median_ms FROM pg_tsc_compare(runs => 1) WHERE mode = 'sampled'") > 0
            with pytest.raises(Exception, match="on the primary"):
                session.run("SELECT pg_tsc_compare('DELETE FROM pg_am WHERE false')")
