"""pg_tsc_blockers: who held the lock, on which table, and for how many waiters."""

import re
import time
from contextlib import ExitStack

import pytest

from histories import History, history_cluster, report, restart_worker
from plans import wait_until
from profiles import select, waiting

cluster = history_cluster(
    "max_prepared_transactions = 1",
    schema="""
    CREATE ROLE alice LOGIN SUPERUSER; CREATE SCHEMA shop;
    CREATE TABLE shop."Stock" (id int PRIMARY KEY); INSERT INTO shop."Stock" VALUES (1), (2);
    CREATE TABLE lines (id int REFERENCES shop."Stock");
    CREATE TABLE days (day int) PARTITION BY LIST (day); CREATE TABLE day1 PARTITION OF days FOR VALUES IN (1);
    INSERT INTO days VALUES (1);""",
)
STOCK = 'shop."Stock"'


def holders(reader):
    """Leaves out the samples that happen to find a holder while it lets go."""
    return [row for row in select(reader, "pg_tsc_blockers()") if row.query != "ROLLBACK"]


def block(reader, holder, waiters, seconds=0.1):
    """Has sessions run their statements, which must wait, and lets the holder go when they have waited for so long."""
    with ExitStack() as stack:
        queued = [stack.enter_context(waiting(session, sql, reader, "Lock")) for session, sql in waiters]
        before = sum(row.seconds for row in holders(reader))
        wait_until(lambda: sum(row.seconds for row in holders(reader)) > before + seconds * len(waiters))
        holder.run("ROLLBACK")
        for each in queued:
            each.result()


@pytest.mark.parametrize(
    "taken, wanted, relation, mode",
    [
        (f"LOCK {STOCK} IN SHARE MODE", f"DELETE FROM {STOCK} WHERE id = 9", STOCK, "ShareLock"),
        (f"UPDATE {STOCK} SET id = id", f"UPDATE {STOCK} AS s SET id = id WHERE id = 1", STOCK, "ExclusiveLock"),
        (f"DELETE FROM {STOCK}", f"SELECT FROM days, {STOCK} s FOR UPDATE OF s", STOCK, "ExclusiveLock"),
        (
            f"INSERT INTO {STOCK} VALUES (7)",
            f"BEGIN; INSERT INTO {STOCK} VALUES (6), (7); ROLLBACK",
            STOCK,
            "ExclusiveLock",
        ),
        (f"DELETE FROM {STOCK} WHERE id = 2", "BEGIN; INSERT INTO lines VALUES (2); ROLLBACK", STOCK, "ExclusiveLock"),
        (f"INSERT INTO {STOCK} VALUES (3)", f"BEGIN; INSERT INTO {STOCK} VALUES (3); ROLLBACK", STOCK, "ExclusiveLock"),
        ("UPDATE days SET day = day", "SELECT FROM days FOR SHARE", "days", "ExclusiveLock"),
        ("SELECT pg_advisory_xact_lock_shared(1)", "SELECT pg_advisory_xact_lock(1)", None, "ShareLock"),
    ],
)
def test_the_holder_and_its_table(reader, connect, taken, wanted, relation, mode):
    if "INTO lines" in wanted and reader.version >= 19:
        relation = None  # core checks that foreign key without a plan
    holder = connect(user="alice", application_name="migrate")
    holder.run("BEGIN")
    began = holder.value("SELECT to_json(now())")
    holder.run(taken)
    block(reader, holder, [(connect(), wanted)])

    # The wait's first sample may come before the worker has the waiter's plan, and then has no table.
    row, *rest = holders(reader)
    assert [other.relation for other in rest] in ([], [None])
    assert (row.relation, row.mode, row.max_waiters, row.query[:6]) == (relation, mode, 1, taken[:6])
    assert (row.pid, row.role, row.application) == (holder.pid, "alice", "migrate")
    assert (row.state, row.xact_start) == ("idle in transaction", began) and began < row.first_seen < row.last_seen
    assert 1000 * sum(each.seconds for each in (row, *rest)) == pytest.approx(
        sum(each.self_ms for each in History(reader).all("Blocked by idle")), abs=0.01
    )


def test_a_queue_counts_for_its_head(reader, connect):
    holder = connect()
    holder.run("BEGIN; TABLE lines")
    block(reader, holder, [(connect(), "TRUNCATE lines"), *((connect(), "TABLE lines") for _ in range(3))], 0.3)
    head = holders(reader)[0]
    assert (head.pid, head.relation, head.mode, head.max_waiters) == (holder.pid, "lines", "AccessShareLock", 4)
    assert head.seconds > 0.8 * History(reader).waited("Lock") / 1000


def test_waiters_are_counted_by_table(reader, connect):
    holder = connect()
    holder.run("BEGIN; LOCK lines, days")
    block(reader, holder, [(connect(), f"TABLE {table}") for table in ("lines", "days", "lines", "lines")])
    assert {(row.relation, row.max_waiters) for row in holders(reader)} == {("lines", 3), ("days", 1)}


def test_holders_of_one_kind_are_one_row_with_the_longest(reader, connect):
    sessions = [connect(application_name=name) for name in ("web", "web", "web", "cron")]
    for session, seconds in zip(sessions, (0.05, 0.8, 0.05, 0.05)):
        session.run(f"BEGIN; UPDATE {STOCK} SET id = id WHERE id = 1")
        block(reader, session, [(connect(), f"UPDATE {STOCK} SET id = 1 WHERE id = 1")], seconds)
    for _ in range(2):
        assert [(row.application, row.pid) for row in holders(reader)] == [
            ("web", sessions[1].pid),
            ("cron", sessions[3].pid),
        ]
        restart_worker(reader)


def test_only_the_tables_own_database_knows_its_name(reader, connect):
    holder, waiter, there = (connect(dbname="template1") for _ in range(3))
    holder.run("CREATE EXTENSION pg_tsc_instr; CREATE TABLE elsewhere ()")
    holder.run("BEGIN; LOCK elsewhere")
    block(reader, holder, [(waiter, "TABLE elsewhere")])
    assert holders(there)[0].relation == "elsewhere"
    assert holders(reader)[0].relation == there.value("SELECT 'elsewhere'::regclass::oid::text")


def test_a_holder_that_is_no_session(reader, connect):
    db = connect()
    db.run("BEGIN; LOCK lines; PREPARE TRANSACTION 'p'")
    with waiting(db, "TABLE lines", reader, "relation") as queued:
        wait_until(lambda: holders(reader))
        time.sleep(0.05)
        reader.run("ROLLBACK PREPARED 'p'")
        queued.result()
    (row,) = holders(reader)
    assert (row.query, row.relation, row.pid, row.role, row.application) == (
        "a prepared transaction",
        "lines",
        None,
        None,
        None,
    )


def test_the_report_names_a_waiter_of_each_table_of_one_holder(reader, connect):
    holder = connect()
    holder.run("BEGIN; LOCK lines, days")
    with waiting(connect(), "TABLE lines", reader, "Lock") as first:
        wait_until(lambda: sum(row.seconds for row in holders(reader)) > 0.3)
        block(reader, holder, [(connect(), "TABLE days")])
        first.result()
    rows = re.search(r'id="blockers".*?</table>', report(reader), re.S)[0].split("<tr>")
    found = [re.search(r"<td><code>(lines|days)<.*<code>TABLE (\w+)<", row) for row in rows if "LOCK lines" in row]
    assert sorted(match.groups() for match in found) == [("days", "days"), ("lines", "lines")]
