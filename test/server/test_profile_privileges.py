"""A profile shows no more than its reader may see."""

from contextlib import ExitStack

import psycopg2
import pytest

from profiles import LogTail, Wire, everything_shown, last_profile, profile_of, profile_of_failure, report
from profiles import watchable_cluster

cluster = watchable_cluster(
    "pg_tsc_instr.log_min_duration = 0",
    schema="""
    CREATE ROLE deputy LOGIN IN ROLE bob;
    CREATE ROLE stranger LOGIN NOINHERIT IN ROLE bob;
    SET ROLE bob;
    CREATE TABLE secret AS SELECT generate_series(1, 4321) AS id;
    CREATE FUNCTION definer(divisor int = 1) RETURNS int LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
        PERFORM pg_sleep(0.02), count(id / divisor) FROM secret;
        RETURN 1;
    END $$;
    CREATE FUNCTION open_cursor() RETURNS refcursor LANGUAGE plpgsql SECURITY DEFINER AS $$
    DECLARE c refcursor := 'c'; BEGIN OPEN c FOR SELECT id FROM secret; RETURN c; END $$;
    CREATE TABLE parent (id int PRIMARY KEY);
    CREATE TABLE secret_child (id int CONSTRAINT link REFERENCES parent ON DELETE CASCADE);
    INSERT INTO parent VALUES (1);
    GRANT ALL ON parent TO PUBLIC;
    """,
)


@pytest.fixture
def login(cluster):
    with ExitStack() as sessions:
        yield lambda user: sessions.enter_context(cluster.connect(user=user))


def test_anyone_may_profile_and_only_a_superuser_may_log(login):
    alice = login("alice")
    alice.run("SET pg_tsc_instr.profile = 'explain'")
    assert profile_of(alice, "EXPLAIN ANALYZE TABLE dims").one("Seq Scan on dims").rows == 200
    with pytest.raises(psycopg2.errors.InsufficientPrivilege):
        alice.run("SET pg_tsc_instr.log_min_duration = -1")


def test_part_that_ran_as_another_role_is_one_row_with_its_total(login):
    alice = login("alice")
    profile = profile_of(alice, "SELECT definer()")
    (hidden,) = profile.children(profile.one("Result"))
    assert hidden.total_ms >= 18 and profile.children(hidden) == []
    assert not (hidden.rows or hidden.relation or hidden.planned_rows or hidden.waits)
    assert "secret" not in everything_shown(alice)
    assert sum("pg_read_all_stats" in (row.note or "") for row in report(alice)) == 1


@pytest.mark.parametrize(
    "user, sees", [("bob", True), ("deputy", True), ("monitor", True), ("postgres", True), ("stranger", False)]
)
def test_who_sees_that_part(login, user, sees):
    profile = profile_of(login(user), "SELECT definer()")
    assert [scan.rows for scan in profile.all("Seq Scan on secret")] == [4321] * sees


def test_failure_in_a_hidden_part(login):
    alice = login("alice")
    profile_of_failure(alice, "SELECT definer(0)", psycopg2.errors.DivisionByZero)
    assert "secret" not in everything_shown(alice)


def test_foreign_keys_queries_run_as_the_owner(login):
    for user, sees in (("alice", False), ("bob", True)):
        session = login(user)
        session.run("BEGIN; DELETE FROM parent; ROLLBACK")
        assert last_profile(session).one("Trigger for constraint link").loops == 1
        assert ("secret_child" in everything_shown(session)) == sees


@pytest.mark.parametrize("fetch", ["FETCH 5 c", "DO $$ DECLARE c refcursor := 'c'; BEGIN MOVE 5 FROM c; END $$"])
def test_cursor_that_another_role_opened(login, fetch):
    alice = login("alice")
    alice.run(f"BEGIN; SELECT open_cursor(); {fetch}")
    assert "secret" not in everything_shown(alice)


def test_whole_profile_is_hidden_after_a_change_of_role(login):
    session = login("postgres")
    session.run("SET ROLE bob; SELECT count(*) FROM secret; SET ROLE alice")
    shown = everything_shown(session)
    assert "secret" not in shown and "pg_read_all_stats" in shown
    session.run("SET ROLE bob")
    assert last_profile(session).one("Seq Scan on secret").rows == 4321


def test_another_role_is_another_statement(login):
    session = login("postgres")
    block = """DO $$ DECLARE name text; BEGIN FOREACH name IN ARRAY '{alice, bob, alice}'::text[] LOOP
        PERFORM set_config('role', name, false); EXECUTE 'SELECT FROM dims';
    END LOOP; RESET ROLE; END $$"""
    assert [row.loops for row in profile_of(session, block).all("SELECT FROM dims")] == [2, 1]


def test_log_entry_is_not_sent_to_the_client(login, cluster):
    alice, log = login("alice"), LogTail(cluster)
    alice.run("SET client_min_messages = debug5")
    alice.run("SELECT definer()")
    profile_of_failure(alice, "SELECT definer(0)", psycopg2.errors.DivisionByZero)
    assert len(log.entries("Seq Scan on secret")) == 2
    assert not [notice for notice in alice.notices if "Seq Scan" in notice or notice.startswith("LOG")]


def test_no_parameter_value_is_kept(cluster):
    log = LogTail(cluster)
    with Wire(cluster) as client:
        client.parse("SELECT FROM dims WHERE id::text <> $1").bind("hunter2").execute().sync()
        kept = last_profile(client).rows
        client.run("PREPARE p (text) AS SELECT FROM dims WHERE id::text <> $1")
        for sql in ("EXECUTE p ('hunter2')", "EXPLAIN ANALYZE EXECUTE p ('hunter2')"):
            client.run(sql)
            kept += last_profile(client).rows
    assert len(log.entries("Seq Scan on dims")) == 3
    assert "hunter2" not in repr(kept) + log.text()


def test_text_is_cut_to_its_own_statement(login, cluster):
    session, log = login("postgres"), LogTail(cluster)
    password = "ALTER ROLE alice PASSWORD 'hunter2'"
    for sql in ("TABLE dims", "EXPLAIN ANALYZE TABLE dims", "CREATE TEMP TABLE copied AS TABLE dims"):
        session.run(f"{password}; {sql}; {password}")
        shown = everything_shown(session)
        assert "Seq Scan on dims" in shown and "hunter2" not in shown + log.text()


def test_inner_text_is_cut_to_its_own_statement(login):
    session = login("postgres")
    session.run(
        """CREATE FUNCTION pg_temp.f() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE 'SET application_name = hunter2; SELECT FROM dims; CREATE TEMP TABLE t AS TABLE dims'; END $$"""
    )
    profile = profile_of(session, "SELECT pg_temp.f()")
    assert profile.one("SELECT FROM dims").label == "SELECT FROM dims"
    assert not [row for row in profile.rows if "hunter2" in row.label and "dims" in row.label]
