"""A DBA's three questions, each answered by one query."""

import re
import time

import pytest

from histories import Clock, History, history_server, statement, top
from plans import wait_until
from profiles import running, select, waiting

SHOP = """
CREATE TABLE coupons AS SELECT g AS id, md5(g::text) AS code FROM generate_series(1, 30000) g;
CREATE TABLE orders AS SELECT g AS id FROM generate_series(1, 100000) g;
CREATE INDEX orders_id ON orders (id);
CREATE FUNCTION checkout(wanted text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE found_id int;
BEGIN
    PERFORM FROM orders WHERE id = 7;
    SELECT id INTO found_id FROM coupons WHERE code = wanted;
    RETURN found_id;
END $$;
ANALYZE"""


@pytest.fixture(scope="module")
def clock():
    return Clock("questions")


@pytest.fixture(scope="module")
def cluster(clock):
    with history_server("questions", schema=SHOP, fake=clock.fake) as server:
        yield server


def test_the_cpu_is_busy_and_no_query_is_slow(reader, connect):
    db = connect()
    for i in range(2000):
        db.run(f"SELECT checkout('code {i}')")
        db.run(f"SELECT * FROM orders WHERE id = {i}")
    first = top(reader)[0]
    assert (first.query, first.calls, first.plans) == ("SELECT checkout($1)", 2000, 1)
    assert first.percent > 50 and int(re.fullmatch(r"Seq Scan on coupons (\d+)%", first.chiefly)[1]) > 50
    assert first.ms_per_call == pytest.approx(first.seconds / 2, rel=0.3)
    scan = History(reader).one(
        "Result", "checkout", "line 5: SQL statement", "SELECT id", "Plan", "Seq Scan on coupons"
    )
    assert scan.above.calls == scan.above.above.calls == 2000 and scan.calls is None
    assert (scan.queryid, scan.planid) == (
        scan.above.above.queryid,
        scan.above.planid,
    ) and scan.queryid != first.queryid


def test_checkout_was_slow_at_two(reader, connect, clock):
    holder, migration, clients = connect(), connect(), [connect(), connect()]
    clock.jump(reader, 600)
    since = reader.value("SELECT now()")
    holder.run("BEGIN; SELECT count(*) FROM orders WHERE id = 42")
    with waiting(migration, "ALTER TABLE orders ADD note text", reader, "relation"):
        with running(clients[0], "SELECT checkout('a')"), running(clients[1], "SELECT checkout('b')"):
            wait_until(lambda: sum(row.self_ms for row in History(reader).all("Blocked by A", "Blocked by")) > 1500)
    holder.run("ROLLBACK")
    window = f"'{since}', '{reader.value('SELECT now()')}'"
    clock.jump(reader, 3600)
    holder.run("SELECT pg_sleep(3)")

    first, second = top(reader, window)[:2]
    assert first.query == "SELECT checkout($1)" and second.query.startswith("ALTER TABLE orders")
    for row in (first, second):
        assert re.match(r"Blocked by idle in transaction: .*: Lock:relation \d+%", row.chiefly)
    assert not any("pg_sleep" in row.query for row in top(reader, window))
    assert "pg_sleep" in top(reader, "now() - interval '1 min'")[0].query
    blocker = History(reader, window).one("Blocked by ALTER TABLE orders", "Blocked by idle")
    assert blocker.label.endswith("SELECT count(*) FROM orders WHERE id = $1") and "checkout" in blocker.path
    busiest = max(select(reader, f"pg_tsc_timeline({window})"), key=lambda row: row.sessions or 0)
    assert busiest.chiefly.startswith("Lock:relation") and "SELECT checkout" in busiest.chiefly
    assert 0.3 < busiest.waiting <= busiest.sessions <= 3.01 and "-" in busiest.bar


def test_this_query_got_slower_yesterday(reader, connect, clock):
    db, old_calls = connect(), 0
    while not any(plan.total_ms > 0 for plan in History(reader).all("SELECT id FROM orders", "Plan")):
        for i in range(300):
            db.run(f"SELECT id FROM orders WHERE id = {i}")
        old_calls += 300
    clock.jump(reader, 86400)
    db.run("DROP INDEX orders_id")
    began, calls = time.monotonic(), 0
    while time.monotonic() < began + 1:
        db.run(f"SELECT id FROM orders WHERE id = {calls}")
        calls += 1
    each_ms = 1000 * (time.monotonic() - began) / calls

    row = statement(reader, "SELECT id FROM orders")
    assert (row.plans, row.calls) == (2, old_calls + calls)
    old, new = [row for row in select(reader, f"pg_tsc_history({row.queryid})") if row.node.startswith("  Plan ")]
    assert (old.calls, new.calls) == (old_calls, calls)
    old_ms, new_ms = (float(re.search(r"([\d.]+)\sms\sper\scall", plan.note)[1]) for plan in (old, new))
    assert old_ms < new_ms and 0.4 * each_ms < new_ms < 1.2 * each_ms
    assert re.search(r"last\sseen\s\d{4}-", old.note) and re.search(r"first\sseen\s\d\d:", new.note)
