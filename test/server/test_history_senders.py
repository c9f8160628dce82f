"""Who sent the time: applications, tags and the like, their limits, and who may see them."""

import os
import re
import subprocess
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from contextlib import suppress

import psycopg2
import pytest

from harness import PARALLEL, sandbox
from histories import history_cluster, history_server, reader_of, report, restart_worker, statement, top
from history_file import NAME
from plans import wait_for_event, wait_until, worker_pid
from profiles import PROTOCOLS, Wire, running, select, waiting
from shops import needs_orms, pgbouncer

cluster = history_cluster(
    schema="""
    CREATE ROLE alice LOGIN; CREATE ROLE bob LOGIN; CREATE ROLE monitor LOGIN IN ROLE pg_read_all_stats;
    CREATE SCHEMA shop; CREATE TABLE shop.items (id int PRIMARY KEY);
    INSERT INTO shop.items SELECT generate_series(1, 999);
    CREATE TABLE days (day int PRIMARY KEY) PARTITION BY LIST (day);
    CREATE TABLE day1 PARTITION OF days FOR VALUES IN (1); CREATE TABLE day2 PARTITION OF days FOR VALUES IN (2);
    INSERT INTO days VALUES (1), (2); CREATE TABLE bobs_table (id int); INSERT INTO bobs_table VALUES (1);
    CREATE FUNCTION sleep_as_owner() RETURNS void SECURITY DEFINER LANGUAGE sql AS 'SELECT pg_sleep(0.1)';
    GRANT ALL ON bobs_table TO public; ANALYZE;""",
)

DIMENSIONS = ["database", "role", "application", "backend_type", "wait", "table", "index", "controller", "job"]
SLEEP = "SELECT pg_sleep(0.1)"


def seconds_by(reader, what, window="NULL"):
    return {row.name: row.seconds for row in select(reader, f"pg_tsc_top_by('{what}', {window})")}


def sleeps(reader):
    return [row for row in select(reader, "pg_tsc_load()") if row.wait == "Timeout:PgSleep"]


def tags_of_sleep(reader):
    (tags,) = {str(row.tags): row.tags for row in sleeps(reader)}.values()
    return tags


def test_each_view_sums_to_the_same_time_and_gives_it_to_its_sender(cluster, reader, connect):
    cluster.connect(user="alice", application_name="web").run("SELECT pg_sleep(0.6) /*controller='cart'*/")
    connect(dbname="template1", application_name="cron").run("/*job:mail*/ SELECT pg_sleep(0.2)")
    db = connect(options="-c enable_seqscan=off -c enable_bitmapscan=off")
    db.run("SELECT nap(0.3, id) FROM shop.items WHERE id = 1")
    db.run("SELECT FROM days WHERE day > 0 AND nap(0.2, day) IS NOT NULL")
    db.set({"enable_seqscan": "on", "parallel_leader_participation": "off", "application_name": "bi", **PARALLEL})
    db.run("SELECT FROM shop.items WHERE id + 0 = 1 AND nap(0.1, id) IS NULL OR id + 0 = 0 /*job='sum'*/")

    # The server's own processes may add to the last step at any time.
    def totals():
        views = ["load()", "load(step => '10s')", *(f"top_by('{what}')" for what in DIMENSIONS)]
        return [float(reader.value(f"SELECT sum(seconds) FROM pg_tsc_{view}")) for view in views]

    rows = top(reader, server=True)
    assert totals() == pytest.approx([sum(row.seconds for row in rows)] * 11, abs=0.01 + 0.0005 * len(rows))
    slack = float(reader.value("SELECT late_ms + 10 FROM pg_tsc_history_info()")) / 1000
    expected = {
        "database": {"template1": 0.2},
        "role": {"alice": 0.6},
        "application": {"web": 0.6, "cron": 0.2},
        "controller": {"cart": 0.6},
        "job": {"mail": 0.2},
        "table": {"days": 0.4},
        "index": {"shop.items_pkey": 0.3, "days (day)": 0.4},
    }
    for what, names in expected.items():
        found = seconds_by(reader, what)
        assert all(0.9 * s - slack <= found[name] <= 1.4 * s + slack + 0.05 for name, s in names.items()), found
    (worker,) = [row for row in sleeps(reader) if row.backend_type == "parallel worker"]
    assert (worker.application, worker.role, worker.database, worker.tags) == (
        "bi",
        "postgres",
        "postgres",
        {"job": "sum"},
    )
    assert re.fullmatch(r"SELECT pg_sleep\(\$1\) \d+%", select(reader, "pg_tsc_top_by('controller')")[1].chiefly)


LONG = ", ".join(f"{i} AS column_{i}" for i in range(400))
CART = {"controller": "cart", "action": "show"}
TAGGED = {
    "sqlcommenter": (f"{SLEEP} /*action='show',controller='cart',traceparent='00-a-b'*/", CART),
    "rails": (f"{SLEEP} /*application:Shop,controller:cart,action:show*/;", CART),
    "leading": (f"\n /*+ a hint */ -- a remark\n /* controller='cart', action='show' */ {SLEEP}", CART),
    "after the semicolon": (f"{SLEEP}; /*controller:cart,action:show*/", CART),
    "two comments": (f"{SLEEP} /*controller:cart*/ /*action:show*/ /* and more */\n", CART),
    "long": (f"/*controller:cart*/ {SLEEP}, {LONG} /*action:show*/", CART),
    "module": (f"{SLEEP} /*job:Mail::Daily*/", {"job": "Mail::Daily"}),
    "dashes": (f"{SLEEP} /*job='a--b'*/", {"job": "a--b"}),
    "decoded": (f"{SLEEP} /*job='a%2Fb%20%C3%A9'*/", {"job": "a/b é"}),
    "quote": (f"{SLEEP} /*job='it\\'s%27\"',action='a,b'*/", {"job": "it's'\"", "action": "a,b"}),
    "newline and markup": (f"{SLEEP} /*job='a%0A<b>&\nc'*/", {"job": "a\n<b>&\nc"}),
    "bad percents": (f"{SLEEP} /*job='100% %zz%4',action='%FF%00%41'*/", {"job": "100% %zz%4", "action": "%FF%00A"}),
    "cut between characters": (
        f"{SLEEP} /*job='a{'é' * 40}',action='a{'%C3%A9' * 40}'*/",
        dict.fromkeys(["job", "action"], "a" + "é" * 31),
    ),
    "in the middle": ("SELECT /*job:middle*/ pg_sleep(0.1)", {}),
    "in a string": (f"{SLEEP}, '/*job:secret*/'", {}),
    "a string and a line comment": (f"{SLEEP}, '/*job:secret' -- */", {}),
    "a string and nested comments": (f"{SLEEP}, '/*job:secret,' /*/ /* */ */", {}),
    "dashes in the second comment": (f"{SLEEP} /*action:a*/ /* b */ /*job='a--b'*/", {"job": "a--b", "action": "a"}),
    "prose": (f"/* action: rotate the key */ {SLEEP}", {}),
    "not closed": (f"{SLEEP} /*job='open*/", {}),
}


@pytest.mark.parametrize("case", TAGGED)
def test_tags(reader, connect, case):
    sql, tags = TAGGED[case]
    connect().run(sql)
    assert tags_of_sleep(reader) == tags
    assert "<b>&" not in report(reader) and ("a &#60;b&#62;&#38; c" in report(reader)) == ("markup" in case)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_statement_has_only_its_own_tags(cluster, reader, protocol):
    with Wire(cluster) as wire:
        wire.run_all(protocol, [f"{SLEEP} AS a /*job:a*/", f"{SLEEP} AS b", f"/*job:c*/ {SLEEP} AS c", f"{SLEEP} AS d"])
        wire.parse(f"{SLEEP} AS e /*job:e*/", "known").sync()
        wire.run(f"PREPARE f AS {SLEEP} AS f")
        for _ in range(2):
            wire.bind(statement="known").execute().sync()
            wire.run("/*job:f*/ EXECUTE f")
    assert {(row.query[-1], row.tags.get("job")) for row in sleeps(reader)} == {
        *zip("acef", "acef"),
        ("b", None),
        ("d", None),
    }


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("own, job", [("", "export"), (" /*job:own*/", "own")])
@pytest.mark.parametrize("declare", ["{} /*job:export*/", "/*job:export*/ {}"])
def test_a_fetch_has_the_tags_of_its_cursor(cluster, reader, protocol, own, job, declare):
    with Wire(cluster) as wire:
        for sql in ("BEGIN", declare.format(f"DECLARE c CURSOR FOR {SLEEP}"), f"FETCH c{own}", "COMMIT"):
            wire.run_all(protocol, [sql])
    assert tags_of_sleep(reader) == {"job": job}


def test_a_fetch_has_the_tags_before_a_declare_that_follows_another_statement(reader, connect):
    db = connect()
    db.run(f"/*job:other*/ BEGIN; /*job:export*/ DECLARE c CURSOR FOR {SLEEP}")
    db.run("FETCH c")
    assert tags_of_sleep(reader) == {"job": "export"}


def test_a_lock_wait_in_parsing_gets_its_tags_afterwards(reader, connect):
    holder, db = connect(), connect(application_name="web")
    holder.run("BEGIN; LOCK bobs_table")
    with waiting(db, f"SELECT {LONG} FROM bobs_table /*job:late*/", reader, "relation") as queued:
        wait_until(lambda: seconds_by(reader, "wait").get("Lock:relation", 0) > 0.1)
        holder.run("ROLLBACK")
        queued.result()
    (wait,) = [row for row in select(reader, "pg_tsc_load()") if row.wait == "Lock:relation"]
    assert (wait.application, wait.tags, wait.queryid) == (
        "web",
        {"job": "late"},
        statement(reader, "SELECT $1 AS").queryid,
    )


def memory_of_the_history(reader):
    """Returns the worker's own memory, and the shared memory from the history's first text on."""
    pid = worker_pid(reader)
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(number, 16) for number in line.split()[0].split("-"))
            if line.split()[1].startswith("rw"):
                with suppress(OSError):  # the rings of io_uring cannot be read
                    yield os.pread(memory.fileno(), end - start, start)


def test_a_key_that_is_not_listed_is_nowhere():
    """Core keeps a session's last text, and pg_stat_statements its own copy, so both are cleared of the marker."""
    settings = ["shared_preload_libraries = pg_tsc_instr", "shared_buffers = 1MB", "max_connections = 8"]
    with history_server("unlisted", *settings, "pg_tsc_instr.history_memory = 1MB") as server, reader_of(
        server
    ) as reader:
        with server.connect() as db:
            db.run(f"{SLEEP} /*job='listed_value',user='unlisted_value'*/")
            db.run("SET pg_tsc_instr.history_tags = 'route, user'")
            db.run(f"{SLEEP} /*job='unlisted_value',route='/cart'*/")
            with pytest.raises(psycopg2.errors.SyntaxError):
                db.run("SELEC 1 /*route='unlisted_value'*/")
            db.run("SELECT" + " " * 1000)
            assert sorted(map(str, (row.tags for row in sleeps(reader)))) == [
                "{'job': 'listed_value'}",
                "{'route': '/cart'}",
            ]
            assert "/cart" in seconds_by(reader, "route")
            restart_worker(reader)
            for contents in (b"".join(memory_of_the_history(reader)), (server.data / NAME).read_bytes()):
                assert b"\1listed_value" in contents and b"unlisted_value" not in contents


@pytest.mark.parametrize("keys", ["a b", "a,,b", "a, b, c, d, e, f, g, h, i", "x" * 33, "a=b"])
def test_bad_keys_get_the_remedy(reader, keys):
    with pytest.raises(psycopg2.errors.InvalidParameterValue, match="up to 8 keys"):
        reader.run("SELECT set_config('pg_tsc_instr.history_tags', %s, false)", keys)


def test_a_flood_of_names_ends_in_other_and_pushes_out_nothing_steady():
    settings = ["pg_tsc_instr.history_memory = 1MB", "pg_tsc_instr.history_interval = 1ms"]
    (script := sandbox() / "flood.pgbench").write_text(
        "\\set n random(1, 1000000000000)\nSET application_name = 'pod-:n';\n"
        "SELECT count(*) FROM generate_series(1, 100) /*controller='cart',job=':n'*/;\n"
    )
    with history_server("flood", *settings) as server, reader_of(server) as reader:
        early, late = server.connect(application_name="early"), server.connect(application_name="late")
        for i in range(50):
            early.run(f"SELECT 1 AS quick_{i}")
        with running(early, "SELECT pg_sleep(900) AS early"), ThreadPoolExecutor() as pool:
            command = ["pgbench", "-h", server.data, "-n", "-f", script, "-c4", "-t25000"]
            flood = pool.submit(subprocess.run, command, check=True)
            wait_until(lambda: "other" in seconds_by(reader, "application"))
            late.run("SELECT pg_sleep(2.5) AS late /*job='late'*/")
            flood.result()
        applications, jobs, controllers = (seconds_by(reader, what) for what in ("application", "job", "controller"))
        flooded, slept = statement(reader, "SELECT count"), statement(reader, "SELECT pg_sleep($1) AS early")
        assert flooded.calls == 100000 and len(applications) + len(jobs) < 200
        assert (
            applications["early"] == pytest.approx(slept.seconds, abs=0.05)
            and min(applications["late"], jobs["late"]) > 0.7
        )
        assert min(applications["other"], jobs["other"]) > 0.5 * flooded.seconds < controllers["cart"]
        assert [row.calls for row in top(reader) if "quick" in row.query] == [1] * 50
        assert reader.value("SELECT dealloc FROM pg_tsc_history_info()") == 0


@needs_orms
def test_behind_pgbouncer_time_goes_to_the_name_that_was_set(cluster, reader):
    def visit(name):
        with psycopg2.connect(host=str(directory), application_name=name) as client:
            for _ in range(6):
                client.cursor().execute(f"SELECT pg_sleep(0.03) AS {name}")
                client.commit()

    with pgbouncer(cluster) as directory, ThreadPoolExecutor() as pool:
        list(pool.map(visit, "abcde"))
    assert {(row.application, row.query[-1]) for row in sleeps(reader)} == set(zip("abcde", "abcde"))


def test_a_role_learns_nothing_of_anothers(cluster, reader):
    since = f"'{reader.value('SELECT now()')}'"
    bob, other_bob = (cluster.connect(user="bob", application_name="bobs_app") for _ in range(2))
    alice = cluster.connect(user="alice", application_name="alices_app")
    alice.run("SELECT sleep_as_owner()")
    reader.run("SET pg_tsc_instr.history_tags = job")
    bob.run("SELECT pg_sleep(0.1) AS bobs_column FROM bobs_table /*controller='bobs_tag',job='bobs_tag'*/")
    (bobs_id,) = [row.statementid for row in select(reader, "pg_tsc_calls()") if "bobs_column" in row.query]

    # Each role waits for the other, and bob for himself.
    for holder, waiter, lock in ((bob, other_bob, "bobs"), (bob, alice, "bobs"), (alice, bob, "alices")):
        holder.run(f"SELECT pg_advisory_lock(1) AS {lock}_lock")
        holder_pid = holder.pid
        with waiting(waiter, "SELECT pg_advisory_xact_lock(1)", reader, "advisory") as queued:
            time.sleep(0.15)
            holder.run("SELECT pg_advisory_unlock(1)")
            queued.result()
    wait_for_event(reader, bob, "ClientRead")

    views = [
        "load()",
        "calls()",
        "slowest()",
        "blockers()",
        f"latency({bobs_id})",
        f"slowest(id => {bobs_id})",
        "report()",
    ]
    views += [
        f"changes({since}, NULL, '2000-01-01', 'infinity')",
        *(f"top_by('{what}')" for what in (*DIMENSIONS, "job") if what != "controller"),
    ]
    secrets = rf"bobs_app|bobs_column|bobs_table|bobs_tag|bobs_lock|\bbob\b|PgSleep|{bobs_id}|pid\W+{bob.pid}\b"

    def seen_by(role):
        reader.run(f"SET ROLE {role}")
        return {view: reader.value(f"SELECT json_agg(r)::text FROM pg_tsc_{view} r") or "" for view in views}

    assert len(set(re.findall(secrets, "".join(seen_by("monitor").values())))) >= 9
    total = sum(seconds_by(reader, "role").values())
    assert "bobs_tag" in seconds_by(reader, "job") and f"{socket.gethostname()}, port" in seen_by("monitor")["report()"]
    seen = seen_by("alice")
    assert "<p>port " in seen["report()"]
    assert {view: re.findall(secrets, text) for view, text in seen.items() if re.search(secrets, text)} == {}
    assert (
        seen[f"latency({bobs_id})"] == "" and "alices_app" in seen["slowest()"] and str(holder_pid) in seen["slowest()"]
    )
    assert set(seconds_by(reader, "role")) == {"alice", "<insufficient privilege>"}
    assert sum(seconds_by(reader, "role").values()) == pytest.approx(total, abs=0.05)
    assert Counter(row.role for row in select(reader, "pg_tsc_calls()")).keys() == {"alice"}
    (hidden,) = select(reader, "pg_tsc_blockers()")
    assert {name for name, value in vars(hidden).items() if value} == {"first_seen", "last_seen", "seconds", "query"}
    with pytest.raises(psycopg2.errors.InvalidParameterValue):
        seconds_by(reader, "controller")


@pytest.mark.parametrize(
    "call, remedy",
    [
        ("top_by('user')", "backend_type.*controller, action, job"),
        ("top_by(NULL)", "Give database"),
        ("top_by(repeat('é', 100000))", "Give database"),
        ("latency(NULL)", "Give a statementid"),
        ("changes(NULL)", "Give the time"),
        ("changes(now() - interval '1h', NULL, now() + '1h')", "Give an earlier time"),
        ("changes(now(), NULL, '2001-01-02', '2001-01-01')", "earlier time first"),
        *((f"{name}now(), '2001-01-01')", "earlier time first") for name in ("top_by('role', ", "latency(1, ")),
        *(
            (f"{name}(now(), '2001-01-01')", "earlier time first")
            for name in ("load", "calls", "slowest", "blockers", "changes")
        ),
        *((f"{name}('2001-01-01', NULL, '10s')", "longer step") for name in ("load", "calls")),
        *((f"{name}(step => '1s')", "multiple of 10") for name in ("load", "calls")),
    ],
)
def test_bad_arguments_get_the_remedy(reader, call, remedy):
    with pytest.raises(psycopg2.DataError, match=remedy):
        reader.run(f"SELECT * FROM pg_tsc_{call}")
