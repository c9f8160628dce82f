"""Made the two files beside it: a history that release 1.2.0 saved, and what its functions returned for that.

Run it in a sandbox that has release 1.2.0 installed, with test/ and test/server/ of that release on PYTHONPATH.
"""

import json
import shutil
import time
from pathlib import Path

import psycopg2

from histories import History, history_server, reader_of
from history_file import NAME
from plans import wait_until
from profiles import waiting

HERE = Path(__file__).parent
SCHEMA = """
CREATE TABLE items AS SELECT g AS id, g % 100 AS kind FROM generate_series(1, 300000) g;
CREATE INDEX ON items (kind);
CREATE TABLE users (name text, password text);
CREATE FUNCTION restock() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM count(*) FROM items WHERE id % 7 = 0;
    PERFORM pg_sleep(0.05);
END $$;
ANALYZE;
"""
QUERIES = [
    "SELECT queryid, seconds, calls, plans, chiefly, query FROM pg_tsc_top()",
    "SELECT queryid, planid, kind, label, self_ms, total_ms, calls, waits FROM pg_tsc_history_nodes()",
    "SELECT stats_reset AT TIME ZONE 'UTC' AS utc, dealloc FROM pg_tsc_history_info()",
]


def work(server, reader):
    with server.connect() as db, server.connect() as holder:
        for _ in range(3):
            db.run("SELECT restock()")
        db.run("SET enable_seqscan = off")
        for _ in range(20):
            db.run("SELECT sum(id) FROM items WHERE kind < 50")
        time.sleep(10)
        db.run("RESET enable_seqscan; SET max_parallel_workers_per_gather = 2; SET parallel_setup_cost = 0")
        db.run("SET enable_bitmapscan = off; SET enable_indexscan = off; SET min_parallel_table_scan_size = 0")
        for _ in range(5):
            db.run("SELECT sum(id) FROM items WHERE kind < 50")

        holder.run("SELECT pg_advisory_lock(1)")
        try:
            holder.run("INSERT INTO users VALUES ('D'Arcy', 'swordfish')")
        except psycopg2.errors.SyntaxError:
            pass
        with waiting(db, "SELECT pg_advisory_lock(1)", reader, "advisory"):
            wait_until(lambda: History(reader).all("Blocked by"))
    time.sleep(1)


with history_server("release", schema=SCHEMA) as server, reader_of(server) as reader:
    work(server, reader)
    answers = {sql: reader.value(f"SELECT json_agg(t) FROM ({sql}) t") for sql in QUERIES}
shutil.copyfile(server.data / NAME, HERE / "history")
(HERE / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
