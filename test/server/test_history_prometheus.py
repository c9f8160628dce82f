"""The counters, and the exporter's configuration with the real exporter."""

import re
import shutil
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg2
import pytest

from harness import ROOT
from histories import history_server, reader_of, restart_worker, statement, top
from plans import wait_until
from profiles import waiting

SETTINGS = ["pg_tsc_instr.history_memory = 1MB", "pg_tsc_instr.history_interval = 1ms"]


def counters(reader):
    rows = reader.run("SELECT coalesce(wait_type, queryid::text), seconds FROM pg_tsc_history_counters()")
    assert len(dict(rows)) == len(rows) <= 2056
    return dict(rows)


def statement_counters(reader):
    return dict(reader.run("SELECT statementid::text, seconds FROM pg_tsc_statement_counters()"))


def of_statements(counted):
    """Leaves out the types of wait, which the server's own processes may add to at any time."""
    return {key: seconds for key, seconds in counted.items() if not key[0].isalpha()}


def test_counters_fall_only_at_a_reset():
    with history_server("counters", *SETTINGS) as server, reader_of(server) as reader:
        db = server.connect()
        db.run("SELECT pg_sleep(0.3)")
        sleep = statement(reader, "SELECT pg_sleep")
        highest = counters(reader)
        assert highest[str(sleep.queryid)] == pytest.approx(sleep.seconds, abs=0.002) and highest["Lock"] == 0
        assert 0.8 * sleep.seconds < highest["Timeout"] <= sleep.seconds + 0.002

        # More statements than there are counters or names, and then some of them again.
        for batch in [*range(8), *range(2)]:
            for i in range(400):
                columns = ("now()" if bit == "1" else "pi()" for bit in f"{400 * batch + i:b}")
                db.run(f"SELECT pg_sleep(0.001), {', '.join(columns)}")
            now = counters(reader)
            assert all(seconds >= highest[key] for key, seconds in now.items() if key[0].isalpha())

            # A statement that loses its counter and gets another starts from 0, and has none of the others' seconds.
            share = sum(of_statements(now).values()) / sum(now[key] for key in now.keys() - of_statements(now).keys())
            assert share <= (0.9 if len(highest) > 2700 else 1.001)
            highest |= now
        assert len(highest) > len(now) and reader.value("SELECT dealloc FROM pg_tsc_history_info()") > 0
        restart_worker(reader)
        assert (
            of_statements(counters(reader)) == of_statements(now)
            and now[str(sleep.queryid)] == highest[str(sleep.queryid)]
        )
        assert sum(row.seconds for row in top(reader, server=True)) == pytest.approx(
            sum(seconds for key, seconds in now.items() if key[0].isalpha()), rel=0.05
        )
        reader.run("SELECT pg_tsc_history_reset()")
        assert of_statements(counters(reader)) == {} and counters(reader)["Timeout"] == 0


@pytest.mark.parametrize("compute_query_id", ["on", "off"])
def test_a_statements_counter_goes_by_its_text(compute_query_id):
    """Core has one query id for the first two statements from 18 on, and before that one for each length of a list."""
    tables = "CREATE TABLE IF NOT EXISTS small AS SELECT 1 AS id; CREATE TABLE IF NOT EXISTS big AS TABLE small"
    with history_server("by_text", f"compute_query_id = {compute_query_id}", schema=tables) as server:
        with reader_of(server) as reader, server.connect() as db, server.connect() as holder:
            db.run("SELECT pg_sleep(0.2) FROM small t")
            db.run("SELECT pg_sleep(0.4) FROM big t")
            for length in range(2, 8):
                db.run(f"SELECT pg_sleep(0.1) FROM big WHERE id IN (1{', 2' * length})")
            holder.run("BEGIN; LOCK small")
            with waiting(db, f"SELECT {'id, ' * 400} 1 FROM small", reader, "relation") as queued:
                wait_until(lambda: counters(reader)["Lock"] > 0.2)
                holder.run("ROLLBACK")
                queued.result()
            load = "SELECT statementid::text, sum(seconds) FROM pg_tsc_load() WHERE query ~ '^SELECT' GROUP BY 1"
            sampled, counted = dict(reader.run(load)), statement_counters(reader)
            assert len(sampled) == 4 and min(sampled.values()) > 0.15
            assert {id: counted[id] for id in sampled} == pytest.approx(sampled, abs=0.02)
            assert sum(counted.values()) < sum(sampled.values()) + 0.15
            reader.run("SET ROLE pg_signal_backend")
            with pytest.raises(psycopg2.errors.InsufficientPrivilege):
                statement_counters(reader)


def test_a_connection_that_fails_is_in_the_counter_and_the_tree_of_connecting():
    with history_server("connecting", "max_connections = 10") as server, reader_of(server) as reader:
        holder = server.connect()
        holder.run("CREATE DATABASE going")
        holder.run("BEGIN; ALTER DATABASE going RENAME TO gone")
        with ThreadPoolExecutor() as pool:
            connecting = pool.submit(server.connect, dbname="going")
            wait_until(lambda: counters(reader)["Lock"] > 0.3)
            holder.run("COMMIT")
            assert "does not exist" in str(connecting.exception())
        for _ in range(10):  # the worker gives up on a connection when another has taken its place
            server.connect().connection.close()
        load = "SELECT statementid, sum(seconds) FROM pg_tsc_load() WHERE query = 'Connecting' GROUP BY 1"
        ((id, seconds),) = reader.run(load)
        assert statement_counters(reader)[str(id)] == pytest.approx(seconds, abs=0.1) and seconds > 0.3
        assert reader.value("SELECT node FROM pg_tsc_history(%s) LIMIT 1", id) == "Connecting"


@contextmanager
def exporter(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    text = (ROOT / "docs/sql_exporter.yml").read_text().replace("interval: 15s", "interval: 200ms")
    (config := tmp_path / "config.yml").write_text(
        text.replace("localhost/postgres?", f"/postgres?host={server.data}&")
    )

    def scrape():
        with suppress(ConnectionError, urllib.error.URLError):
            page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics")
            return re.findall(r"^sql_pg_tsc_(\w+)\{(.*)\} (\S+)$", page.read().decode(), re.M)
        return []

    with subprocess.Popen(
        ["prometheus-sql-exporter", "-config.file", config, "-web.listen-address", address]
    ) as process:
        try:
            yield scrape
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("prometheus-sql-exporter"), reason="needs prometheus-sql-exporter")
def test_the_exporter_as_pg_monitor(tmp_path):
    roles = "CREATE ROLE monitor LOGIN IN ROLE pg_monitor; CREATE ROLE app LOGIN; CREATE TABLE t ()"
    with history_server("exporter", schema=roles) as server, reader_of(server) as reader:
        app, db = server.connect(user="app"), server.connect()
        with pytest.raises(psycopg2.errors.InsufficientPrivilege):
            counters(app)
        for session in (app, db):
            session.run('SELECT pg_sleep(0.3) AS "a\\ \n""b"')
            for i in range(30):
                session.run(f"SELECT pg_sleep(0.01){', 0.5, now()' * (i + 1)}")
        reader.run("GRANT SELECT ON t TO app")
        db.run("BEGIN; LOCK t")
        with waiting(app, "TABLE t", reader, "relation"):
            wait_until(lambda: counters(reader)["Lock"] > 0.2)
        with pytest.raises(psycopg2.errors.DivisionByZero):
            app.run("SELECT 1 / 0")
        with pytest.raises(psycopg2.errors.InsufficientPrivilege):
            app.run("SELECT pg_tsc_database_counters()")
        server.connect(dbname="template1").run("SELECT pg_sleep(0.25) AS elsewhere")
        true = counters(reader) | statement_counters(reader)
        with exporter(server, tmp_path) as scrape:
            wait_until(lambda: len(scrape()) == 3 * 11 + 40)
            series = scrape()

    def by_label(metric, label, having=""):
        rows = [(labels, value) for name, labels, value in series if name == metric and having in labels]
        return {re.search(f'{label}="(.*?)"', labels)[1]: float(value) for labels, value in rows}

    # The exporter's own connection and statements count too. Two calls were refused, one was cancelled, and one failed.
    calls, errors, connections = (by_label(f"{name}_total", "datname") for name in ("calls", "errors", "connections"))
    assert (calls["template1"], errors["template1"], connections["template1"], errors["postgres"]) == (1, 0, 1, 4)
    assert calls["postgres"] >= 68 and connections["postgres"] >= 3
    assert list(by_label("statement_info", "datname", "AS elsewhere")) == ["template1"]
    assert list(by_label("statement_info", "datname", "now()")) == ["postgres"]
    waits = by_label("wait_seconds_total", "wait_type", 'datname="postgres"')
    statements = by_label("statement_seconds_total", "statementid")
    assert (len(waits), len(statements)) == (8, 20) and len({row[:2] for row in series}) == len(series)
    slept_elsewhere = by_label("wait_seconds_total", "wait_type", 'datname="template1"')["Timeout"]
    assert waits["Lock"] == true["Lock"] and 0.2 < slept_elsewhere < waits["Timeout"]
    assert waits["Timeout"] + slept_elsewhere == pytest.approx(true["Timeout"], abs=1e-5)
    costliest = max(statements, key=statements.get)
    assert statements[costliest] == true[costliest] > 0.5
    assert any(costliest in labels and r"AS \"a\\ \n\"\"b\"" in labels for _, labels, _ in series)
