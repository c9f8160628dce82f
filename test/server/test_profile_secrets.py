"""No constant of a utility statement, or of one that a function has put together, is kept or shown."""

import psycopg2
import pytest

from harness import PARALLEL
from plans import wait_for_event
from profiles import ERRORS, LogTail, Profile, activity, either_protocol, everything_shown, last_profile
from profiles import profile_of, running, waiting, watchable_cluster

SECRET = "hunter2"
LOG_ALL = "-c pg_tsc_instr.log_min_duration=0"

cluster = watchable_cluster(
    schema="""
    CREATE PROCEDURE set_password(p text) LANGUAGE plpgsql
    AS $$ BEGIN EXECUTE format('ALTER ROLE alice PASSWORD %L', p); END $$;
    CREATE FUNCTION run(statement text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE statement; END';
    CREATE TABLE texts (t text); INSERT INTO texts VALUES ('');
    """
)
client = either_protocol(LOG_ALL)


@pytest.fixture
def log(cluster):
    """The top statement has the secret only as a parameter, or from a table."""
    tail = LogTail(cluster)
    yield tail
    assert SECRET not in tail.text()


def run_inside(session, statement):
    session.run("SET pg_tsc_instr.profile = off")
    session.run("UPDATE texts SET t = %s", statement)
    session.run("RESET pg_tsc_instr.profile")
    return profile_of(session, "SELECT run(t) FROM texts")


def inner_labels(profile):
    return [row.label for row in profile.rows[1:] if row.kind == "statement"]


def test_password_set_by_a_procedure(client, log):
    client.run("CALL set_password(%s)", SECRET)
    profile = last_profile(client)
    assert (profile.top.label, inner_labels(profile)) == ("CALL set_password($1)", ["ALTER ROLE alice PASSWORD $1"])
    assert len(log.entries("CALL set_password($1)")) == 1


@pytest.mark.parametrize(
    "statement, label",
    [
        ("SELECT 'hunter2', 42, 4.2e1, B'01', X'1f', -7 FROM dims", "SELECT $1, $2, $3, $4, $5, $6 FROM dims"),
        (r"SELECT E'hunter2\'', U&'hunter2', $x$ 'hunter2 $x$, N'hunter2'", "SELECT $1, $2, $3, N$4"),
        ("SELECT 'hun'\n'hunter2' AS \"it's\"", 'SELECT $1 AS "it\'s"'),
        ("/* hunter2 */ SELECT/* a /* hunter2 */ b */id -- hunter2\nFROM\n\tdims", "SELECT id FROM\n\tdims"),
        ("PREPARE p (int) AS SELECT $1, 'hunter2'", "PREPARE p (int) AS SELECT $1, $2"),
        ("SET application_name = 'hunter2'", "SET application_name = $1"),
        ("SELECT id, 'hunter2' FROM dims; DEALLOCATE ALL", "SELECT id, $1 FROM dims"),
        ("DO $$ BEGIN PERFORM 'hunter2'; END $$", "DO $$ BEGIN PERFORM $1; END $$"),
        ("DO LANGUAGE plpgsql 'BEGIN /* hunter2 */ END'", "DO LANGUAGE plpgsql $$ BEGIN END $$"),
        ("EXPLAIN ANALYZE SELECT 'hunter2' FROM dims", "SELECT $1 FROM dims"),
        ("CREATE TEMP TABLE copy AS SELECT 'hunter2' AS a", "CREATE TEMP TABLE copy AS SELECT $1 AS a"),
        (r"SELECT 'C:\', 'hunter2'", "SELECT $1, $2"),
        (r"SELECT id, 'C:\' FROM dims -- ' hunter2", "SELECT id, ..."),
        ("SELECT id, '" + "x" * 1100000 + "hunter2' FROM dims", "SELECT id, $1 FROM dims"),
    ],
    ids=lambda text: text[:30],
)
def test_inner_statement_loses_its_constants(connect, log, statement, label):
    session = connect(options=LOG_ALL)
    assert inner_labels(run_inside(session, statement))[0] == label
    assert not session.notices and SECRET not in everything_shown(session)


def test_string_that_ends_elsewhere_without_standard_conforming_strings(connect, log):
    session = connect(options=LOG_ALL)
    if session.version >= 19:
        pytest.skip("19 has only standard strings")
    session.set({"standard_conforming_strings": "off", "escape_string_warning": "off"})
    assert inner_labels(run_inside(session, r"SELECT id, 'a\' hunter2 \'b' FROM dims")) == ["SELECT id, $1 FROM dims"]


def test_statement_prepared_by_a_function(connect, log):
    session = connect(options=LOG_ALL)
    labels = inner_labels(run_inside(session, "PREPARE p AS SELECT 'hunter2' FROM dims; EXECUTE p"))
    assert labels == ["PREPARE p AS SELECT $1 FROM dims"]


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER ROLE alice PASSWORD 'hunter2'",
        "COMMENT ON TABLE dims IS 'hunter2' -- hunter2",
        "CREATE OR REPLACE FUNCTION pg_temp.f() RETURNS text LANGUAGE sql AS $$ SELECT 'hunter2' $$",
        "DO $$ DECLARE p text := 'hunter2'; BEGIN PERFORM FROM dims WHERE p = 'hunter2'; END $$",
        "COPY dims TO PROGRAM 'cat >/dev/null # hunter2'",
    ],
)
def test_clients_utility_statement(client, log, statement):
    client.run(statement)
    assert len(log.entries(statement[:12])) == 1


@pytest.mark.parametrize(
    "statement", ["DO LANGUAGE plnothing $$ # hunter2 $$", "DO $$ hunter2 $$ LANGUAGE 'plnothing'"]
)
def test_block_in_another_language_is_a_constant(connect, log, statement):
    session = connect(options=LOG_ALL)
    with pytest.raises(psycopg2.errors.UndefinedObject):
        session.run(statement)
    assert "$1" in last_profile(session).top.label


def test_normalizing_sends_no_message_of_its_own(connect):
    session = connect()
    run_inside(session, f"SELECT 1 AS {'x' * 70}")
    assert len(session.notices) == 1


def test_what_stands_in_a_functions_source_keeps_its_constants(connect):
    session = connect()
    session.run(
        """CREATE FUNCTION pg_temp.plain() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM dims WHERE a = 4';
        CREATE FUNCTION pg_temp.f() RETURNS void LANGUAGE plpgsql AS $$ DECLARE x xml; n int; BEGIN
            PERFORM FROM dims WHERE a = 1;
            n := (SELECT min(id) FROM dims WHERE a = 2);
            PERFORM ts_stat(format('SELECT %L::tsvector FROM dims WHERE a = 3', 'w'));
            n := pg_temp.plain();
        END $$"""
    )
    labels = [label for label in inner_labels(profile_of(session, "SELECT pg_temp.f()")) if "ts_stat" not in label]
    assert [label.split("a = ")[1] for label in labels if "a = " in label] == ["1", "2)", "$2", "4"]


def test_watchers_see_no_more(connect):
    session, watcher = connect(), connect()
    session.set(PARALLEL | {"debug_parallel_query" if session.version >= 16 else "force_parallel_mode": "on"})
    session.run("UPDATE texts SET t = %s", "SELECT pg_sleep(600)::text <> 'hunter2'")
    with running(session, "SELECT run(t) FROM texts"):
        sleeping = "SELECT max(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND leader_pid = %s"
        while (worker := watcher.value(sleeping, session.pid)) is None:
            pass
        shown = everything_shown(watcher, session.pid) + everything_shown(watcher, worker)
        assert "<> $2" in shown and SECRET not in shown


def test_statement_that_fails_in_a_lock_wait(client, connect, log):
    holder = connect()
    holder.run("BEGIN; LOCK dims")
    with running(client, "EXPLAIN SELECT 'hunter2' FROM dims") as statement:
        wait_for_event(holder, client, "relation")
        client.connection.cancel()
        assert isinstance(statement.exception(), ERRORS)
    assert len(log.entries("EXPLAIN SELECT $1 FROM dims")) == 1


def test_track_activities_hides_texts_from_watchers(connect):
    session, watcher = connect(options="-c track_activities=off"), connect()
    with waiting(session, "SELECT run('SELECT pg_sleep(600) AS hunter2 FROM dims')", watcher):
        assert SECRET not in everything_shown(watcher, session.pid) + str(activity(watcher, session.pid))
        assert Profile(watcher, session.pid).is_active("Seq Scan on dims")
    assert SECRET in last_profile(session).top.label


def test_track_activities_hides_the_query_id(connect):
    session, watcher = connect(options="-c compute_query_id=on"), connect()
    for is_tracked in (True, False):
        session.set({"track_activities": is_tracked})
        with waiting(session, "SELECT pg_sleep(600)", watcher):
            assert ("Query Identifier" in everything_shown(watcher, session.pid)) == is_tracked


def test_statement_that_is_queued_before_any_hook(connect):
    session, watcher = connect(), connect()
    watcher.run("BEGIN; LOCK dims")
    with waiting(session, "ALTER ROLE alice PASSWORD 'hunter2'; TABLE dims", watcher, "relation"):
        assert Profile(watcher, session.pid).top.label == "ALTER ROLE alice PASSWORD $1; TABLE dims"


def test_queued_block_whose_language_is_cut_off(connect):
    session, watcher = connect(), connect()
    watcher.run("BEGIN; LOCK dims")
    message = 'TABLE dims; DO $$ password = "hunter2" $$' + " " * 2000 + "LANGUAGE other"
    with waiting(session, message, watcher, "relation"):
        assert Profile(watcher, session.pid).top.label == "TABLE dims; DO $1"


def test_statement_that_is_queued_for_a_catalog_may_not_have_parsed(connect):
    session, watcher = connect(), connect()
    watcher.run("BEGIN; LOCK pg_seclabel")
    with waiting(session, "SELECT 1, 'a', hunter2 FROM pg_seclabel", watcher, "relation"):
        assert Profile(watcher, session.pid).top.label == "SELECT $1, ..."


def test_statement_that_a_function_has_prepared(connect, log):
    session = connect(options=LOG_ALL)
    session.run("SELECT run(format('PREPARE q AS SELECT %L', 'hun' || 'ter2'))")
    assert profile_of(session, "EXECUTE q").top.label == "PREPARE q AS SELECT $1"


def test_block_whose_quotes_are_escapes(connect):
    session = connect()
    if session.version >= 19:
        pytest.skip("all strings are standard")
    session.set({"standard_conforming_strings": "off"})
    assert profile_of(session, r"DO 'BEGIN PERFORM \x27 hunter2 \x27; END'").top.label == "DO $1"


def test_statement_of_very_many_tokens(connect):
    profile = profile_of(connect(), "SELECT run('SELECT ARRAY[' || repeat('1,', 100000) || '1]')")
    assert profile.one("SELECT ARRAY").label == "SELECT ARRAY[$1, ...]"


def test_a_utility_statement_has_no_query_id_that_hashes_its_constant(connect):
    session = connect(options="-c compute_query_id=on -c pg_tsc_instr.profile=all")
    session.run("DO $$ BEGIN PERFORM 'hunter2'; END $$")
    profile = str(session.value("SELECT pg_tsc_profile_json()"))
    assert "PERFORM" in profile and "Query Identifier" not in profile
