"""The history under the traffic of a real application: the shop of test/orm, in Django and in SQLAlchemy."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from histories import causes, top
from orm.counting import heading
from orm.visits import MIX
from plans import wait_until
from shops import SHOPS, drive, needs_orms, pgbouncer, shop_server

pytestmark = needs_orms


@pytest.fixture(scope="module")
def cluster():
    with shop_server("orm") as running:
        yield running


def assert_one_row_for_each_query(reader, sent, connections, others=()):
    """
    Pairs the client's queries with the history's rows by heading and count. None may be left on either side.
    "others" are the statements that the test itself has sent, once each.
    """
    queries = [query for query in sent.queries if query.heading != "FETCH"]  # it belongs to its DECLARE
    rows = top(reader)
    expected = Counter([("Connecting", connections), *((query.heading, query.calls) for query in queries)])
    expected.update((heading(sql), 1) for sql in others)
    shown = Counter((heading(row.query), row.calls) for row in rows)
    differences = [
        *(f"sent: {query}" for query in queries if (query.heading, query.calls) in expected - shown),
        *(f"shown: {row.calls} x {row.query}" for row in rows if (heading(row.query), row.calls) in shown - expected),
    ]
    assert shown == expected, "\n".join(differences)


def assert_the_traffic_was_varied(sent):
    """Guards against a shop or a count that has become too simple to show anything."""
    assert set(sent.served) == set(MIX)
    varied = {query.heading.split()[0] for query in sent.queries if query.texts > 2}
    assert varied >= {"SELECT", "DECLARE", "CLOSE", "SAVEPOINT", "RELEASE", "DELETE"}
    assert {query.heading for query in sent.queries} >= {"FETCH", "ROLLBACK", "ROLLBACK TO"}


@pytest.mark.parametrize("shop", SHOPS)
def test_directly(cluster, reader, shop):
    sent = drive(shop, cluster.data, f"--seed={list(SHOPS).index(shop)}")
    assert_the_traffic_was_varied(sent)
    assert (sent.prepared_calls > 0) == (shop != "django")
    assert_one_row_for_each_query(reader, sent, sent.connections)
    assert causes(reader) == []


@pytest.mark.parametrize("shop", SHOPS)
def test_through_pgbouncer(cluster, reader, shop):
    with pgbouncer(cluster) as directory:
        sent = drive(shop, directory, "--pooled", f"--seed={10 + list(SHOPS).index(shop)}")
    connections = (directory / "log").read_text().count("new connection to server")
    assert 0 < connections < sent.connections
    assert_the_traffic_was_varied(sent)
    assert_one_row_for_each_query(reader, sent, connections)
    assert causes(reader) == []


def test_an_injected_lock_is_the_only_finding(cluster, reader):
    begin, lock, end = own = ["START TRANSACTION", "LOCK jobs", "END"]
    with ThreadPoolExecutor(1) as pool, cluster.connect() as holder:
        holder.run(begin)
        holder.run(lock)
        load = pool.submit(drive, "django", cluster.data, "--seed=20", "--requests=30")
        wait_until(lambda: load.done() or reader.run("SELECT FROM pg_locks WHERE NOT granted"))
        time.sleep(1.5)
        holder.run(end)
    sent = load.result()
    assert_one_row_for_each_query(reader, sent, sent.connections + 1, own)
    (cause,) = causes(reader)
    assert "Waiting for a lock" in cause and lock in cause
