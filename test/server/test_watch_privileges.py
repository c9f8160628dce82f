"""A watcher sees no more than it may."""

from contextlib import ExitStack

import pytest

from profiles import Profile, activity, everything_shown, waiting, watchable_cluster

cluster = watchable_cluster(
    schema="""
    CREATE ROLE deputy LOGIN IN ROLE bob;
    CREATE ROLE both_roles LOGIN IN ROLE alice, bob;
    CREATE TABLE secret AS SELECT 1 AS id;
    ALTER TABLE secret OWNER TO bob;
    CREATE FUNCTION definer() RETURNS void LANGUAGE sql SECURITY DEFINER AS 'SELECT pg_sleep(600) FROM secret';
    ALTER FUNCTION definer OWNER TO bob;
    """
)

SECRET = "SELECT pg_sleep(600) FROM secret"


@pytest.fixture
def login(cluster):
    with ExitStack() as sessions:
        yield lambda user: sessions.enter_context(cluster.connect(user=user))


def sees_the_secret(watcher, session):
    shown = everything_shown(watcher, session.pid)
    assert "secret" in shown or "pg_read_all_stats" in shown, shown
    return "secret" in shown + repr(activity(watcher, session.pid))


def test_who_may_watch(login):
    bob = login("bob")
    with waiting(bob, SECRET, login("postgres")):
        for user in ("bob", "deputy", "monitor", "postgres"):
            assert Profile(login(user), bob.pid).is_active("Seq Scan on secret")
            assert activity(login(user), bob.pid).query == SECRET
        assert not sees_the_secret(login("alice"), bob)


def test_activity_hides_what_pg_stat_activity_would(login):
    bob, alice = login("bob"), login("alice")
    with waiting(bob, SECRET, login("postgres")):
        row = activity(alice, bob.pid)
        assert "PgSleep" not in everything_shown(alice, bob.pid)
    assert row is None or {*vars(row).values()} <= {bob.pid, None, "<insufficient privilege>"}


def test_it_takes_the_sessions_role_and_the_current_one(login):
    session = login("both_roles")
    session.run("SET ROLE bob")
    with waiting(session, SECRET, login("postgres")):
        assert [sees_the_secret(login(user), session) for user in ("bob", "both_roles")] == [False, True]

    session = login("postgres")
    session.run("SET ROLE bob")
    with waiting(session, SECRET, login("postgres")):
        assert [sees_the_secret(login(user), session) for user in ("bob", "monitor")] == [False, True]


def test_it_is_the_watchers_current_role_that_counts(login):
    bob, watcher = login("bob"), login("postgres")
    with waiting(bob, SECRET, watcher):
        watcher.run("SET ROLE alice")
        assert not sees_the_secret(watcher, bob)


def test_part_that_runs_as_another_role(login):
    alice = login("alice")
    with waiting(alice, "SELECT definer()", login("postgres")):
        watcher = login("alice")
        profile = Profile(watcher, alice.pid).assert_adds_up()
        (hidden,) = profile.children(profile.one("Result"))
        assert hidden.active and profile.children(hidden) == []
        assert activity(watcher, alice.pid).query == "SELECT definer()"
        seen = [sees_the_secret(login(user), alice) for user in ("alice", "bob", "both_roles", "monitor")]
        assert seen == [False, False, True, True]


def test_statement_that_is_still_queued(login):
    bob, holder = login("bob"), login("postgres")
    holder.run("BEGIN; LOCK secret")
    with waiting(bob, "TABLE secret", login("postgres"), "relation"):
        assert [sees_the_secret(login(user), bob) for user in ("alice", "bob")] == [False, True]


def test_text_is_cut_to_its_own_statement(login):
    bob, watcher = login("bob"), login("monitor")
    with waiting(bob, f"SELECT 'hunter2'; {SECRET}; SELECT 'hunter2'", watcher):
        assert Profile(watcher, bob.pid).top.label == activity(watcher, bob.pid).query == SECRET
