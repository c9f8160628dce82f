"""The history keeps no constant, and shows no more than the reader may see."""

import re

import psycopg2
import pytest

from histories import History, history_cluster, restart_worker, top
from history_file import NAME
from plans import wait_until
from profiles import activity, select, waiting

cluster = history_cluster(
    schema="""
    CREATE ROLE alice LOGIN;
    CREATE ROLE bob LOGIN;
    CREATE ROLE auditor LOGIN IN ROLE pg_monitor;
    CREATE TABLE ledger AS SELECT 1 AS id;
    GRANT ALL ON ledger TO public;
    CREATE FUNCTION definer() RETURNS void SECURITY DEFINER LANGUAGE plpgsql AS $$ BEGIN
        PERFORM nap(0.2, 0) AS private_work FROM ledger WHERE 'hunter2 in a function' > '';
    END $$"""
)

FUNCTIONS = ["top()", "timeline()", "history_nodes()", "history_stacks()", "history(NULL)"]


def all_shown(session):
    said = [text for function in FUNCTIONS for text, in session.run(f"SELECT r::text FROM pg_tsc_{function} r")]
    return "\n".join(
        said + [text for text, in session.run("SELECT h::text FROM pg_tsc_top() t, pg_tsc_history(t.queryid) h")]
    )


def our_shared_memory(session):
    """Reads our arrays from the main segment, which is a process's largest shared mapping."""
    with open(f"/proc/{session.pid}/maps") as maps:
        ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if " rw-s " in line]
    base = max(ranges, key=lambda ends: ends[1] - ends[0])[0]
    arrays = session.run("SELECT off, size FROM pg_shmem_allocations WHERE name ~ '^pg_tsc_instr history'")
    assert len(arrays) == 2
    with open(f"/proc/{session.pid}/mem", "rb", buffering=0) as memory:
        return b"".join(memory.read(size) for offset, size in arrays if memory.seek(base + offset))


def test_no_constant_is_in_shared_memory_or_the_file(cluster, reader, connect):
    db, holder = connect(), connect()
    for sql in (
        "SELECT pg_sleep(0.05), 'hunter2', 271828182 /* hunter2 */",
        "ALTER ROLE alice PASSWORD 'hunter2'",
        "DO $$ BEGIN EXECUTE 'SELECT pg_sleep(0.05), $x$hunter2$x$'; END $$",
        "SELECT definer()",
        "PREPARE p(text) AS SELECT pg_sleep(0.05), $1, E'hunter2\\n'; EXECUTE p('hunter2')",
        f"SELECT pg_sleep(0.05) AS long, '{'hunter2 ' * 5000}'",
    ):
        db.run(sql)
    holder.run("BEGIN; LOCK ledger; SELECT 'hunter2' AS holding")
    with waiting(db, f"SELECT * FROM ledger AS queued WHERE '{'hunter2 ' * 500}' > ''", reader, "relation"):
        wait_until(lambda: History(reader).all("Blocked by"))
    restart_worker(reader)
    for kept in (all_shown(reader).encode(), our_shared_memory(reader), (cluster.data / NAME).read_bytes()):
        assert all(word in kept for word in (b"PASSWORD $1", b"private_work", b"AS holding", b"AS queued", b"AS long"))
        assert b"hunter2" not in kept and b"271828182" not in kept


def test_other_roles_rows_are_one_row(reader, connect):
    alice, bob = connect(options="-c role=alice"), connect(options="-c role=bob")
    alice.run("SELECT pg_sleep(0.2) AS alices_own")
    alice.run("SELECT definer()")
    bob.run("SELECT nap(0.2, id) AS bobs_own FROM ledger")
    bobs_id = next(row.queryid for row in top(reader) if "bobs_own" in row.query and row.queryid)
    bob.run("BEGIN; LOCK ledger; SELECT 1 AS bobs_lock")
    with waiting(alice, "DO 'BEGIN LOCK ledger; END'", reader, "relation"):
        wait_until(lambda: History(reader).all("Blocked by"))

    reader.run("SET ROLE alice")
    shown, history = all_shown(reader), History(reader)
    assert "alices_own" in shown and not re.search(f"bobs|private_work|{bobs_id}|Seq Scan", shown)
    (others,) = [row for row in history.all("<insufficient privilege>") if row.parent is None]
    assert others.self_ms == others.total_ms > 150
    assert (others.calls, others.waits, others.queryid, others.userid, others.dbid) == (None,) * 5
    assert history.one("SELECT definer()", "Plan", "Result", "<insufficient privilege>").self_ms > 150
    assert "Lock:relation" in history.one("Blocked by <insufficient privilege>").waits
    assert (
        select(reader, f"pg_tsc_history({bobs_id})")
        == []
        == reader.run(f"SELECT pg_tsc_history_stacks(NULL, NULL, {bobs_id})")
    )
    with pytest.raises(psycopg2.errors.InsufficientPrivilege):
        reader.run("SELECT pg_tsc_history_reset()")

    reader.run("SET ROLE auditor")
    assert all(word in all_shown(reader) for word in ("alices_own", "bobs_own", "bobs_lock", "private_work"))
    assert History(reader, server=True).total_ms == pytest.approx(history.total_ms, abs=50)


@pytest.mark.parametrize("way", ["a deferred key", "a domain's check"])
def test_the_owner_of_what_runs_between_hooks_does_not_get_the_senders_message(cluster, reader, way):
    reader.run(
        """CREATE SCHEMA bobs AUTHORIZATION bob; GRANT USAGE ON SCHEMA bobs TO alice; SET ROLE bob;
        CREATE TABLE bobs.parent AS SELECT 1 AS id; ALTER TABLE bobs.parent ADD PRIMARY KEY (id);
        CREATE TABLE bobs.child (id int REFERENCES bobs.parent INITIALLY DEFERRED); GRANT ALL ON bobs.child TO alice;
        CREATE FUNCTION bobs.checks() RETURNS bool SECURITY DEFINER LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_sleep(0.1); RETURN true; END';
        CREATE DOMAIN bobs.checked AS int CHECK (bobs.checks())"""
    )
    first = {
        "a deferred key": "BEGIN; INSERT INTO bobs.child VALUES (1); COMMIT",
        "a domain's check": "SELECT '{1}'::bobs.checked[] AS alices_first",
    }
    with cluster.connect(user="alice") as alice:
        alice.run(f"{first[way]}; SELECT 1 AS alices_secret")
    shown_to_bob = all_shown(reader)
    reader.run("RESET ROLE; DROP SCHEMA bobs CASCADE")
    assert "alices_secret" in all_shown(reader) and "alices_" not in shown_to_bob


def test_a_watcher_needs_the_rights_too(cluster, reader):
    with cluster.connect(user="bob") as bob, waiting(bob, "SELECT pg_sleep(60) AS bobs_own", reader):
        wait_until(lambda: activity(reader, bob.pid))
        reader.run("SET ROLE alice")
        assert activity(reader, bob.pid) is None and reader.run("SELECT * FROM pg_tsc_profile(%s)", bob.pid) == []


def test_track_activities_off_keeps_a_sessions_text_out(reader, connect):
    connect(options="-c track_activities=off").run("DO 'BEGIN PERFORM pg_sleep(0.3) AS unspoken; END'")
    History(reader).assert_slept(300, "(track_activities is off)", "Plan", "Result")
    assert b"unspoken" not in our_shared_memory(reader)


def test_odd_names_stay_text(reader, connect):
    name = "a;b\n'); DROP TABLE ledger; --%s%n é"
    db = connect()
    db.run(f'CREATE TABLE "{name}" AS SELECT 1 AS id')
    db.run(f'SELECT nap(0.2, id) FROM "{name}"')
    History(reader).assert_slept(200, f'Seq Scan on "{name}"')
    (stack,) = [line for line, in reader.run("SELECT pg_tsc_history_stacks()") if "PgSleep" in line]
    assert len(stack.split(";")) == 4 and "\n" not in stack and "%s%n é" in stack
    assert "\n" not in top(reader)[0].chiefly and reader.value("SELECT count(*) FROM ledger") == 1


def test_text_from_a_database_of_another_encoding(cluster, reader):
    reader.run("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
    with cluster.connect(dbname="latin", client_encoding="UTF8") as db:
        db.run("SELECT pg_sleep(0.1) AS café")
    assert top(reader)[0].query == "SELECT pg_sleep($1) AS café"
    reader.run("DROP DATABASE latin WITH (FORCE)")
    assert top(reader)[0].query == "SELECT pg_sleep($1) AS caf?"
