"""All the time for which a client waits goes to one statement, under the role that sent it."""

import struct
import subprocess
import time

import psycopg2
import pytest

from harness import sandbox
from histories import History, history_cluster, history_server, reader_of, statement, top
from plans import wait_for_event, wait_until
from profiles import PROTOCOLS, Wire, last_profile, ms_since, select

cluster = history_cluster(
    "pg_tsc_instr.profile = all",
    schema="""
    CREATE ROLE alice LOGIN; CREATE ROLE bob LOGIN; GRANT bob TO alice;
    CREATE ROLE unfollowed LOGIN; ALTER ROLE unfollowed SET pg_tsc_instr.history = off;
    CREATE TABLE keyed (id int PRIMARY KEY, filler text); INSERT INTO keyed SELECT generate_series(1, 200);
    CREATE TABLE other (id int); CREATE TABLE late (seconds float8); CREATE TABLE ruled (id int);
    CREATE RULE nothing AS ON INSERT TO ruled DO INSTEAD NOTHING;
    CREATE FUNCTION doze(float8) RETURNS bool SECURITY DEFINER LANGUAGE plpgsql AS
        'BEGIN PERFORM pg_sleep($1); RETURN true; END';
    CREATE FUNCTION doze_as_bob(float8) RETURNS bool SET role = bob LANGUAGE sql AS 'SELECT doze($1)';
    CREATE DOMAIN slow AS float8 CHECK (doze(VALUE));
    CREATE DOMAIN slow_as_bob AS float8 CHECK (doze_as_bob(VALUE));
    CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN PERFORM pg_sleep(new.seconds); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger();
    GRANT ALL ON ALL TABLES IN SCHEMA public TO public; GRANT ALL ON SCHEMA public TO public;
    ANALYZE""",
)
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)

LONG_COLUMNS = ", ".join(f"id AS column_{i}" for i in range(100))


@pytest.fixture
def wire(cluster, reader):
    with Wire(cluster) as client:
        yield client


def oid(reader, role):
    return reader.value("SELECT to_json(%s::regrole::oid)", role)


def assert_took(history, row, least_ms, most_ms):
    assert least_ms - history.slack_ms <= row.total_ms <= most_ms + history.slack_ms, history


def ms_of(run):
    """How long an earlier call of a statement takes. The history has its time in the same rows."""
    began = time.monotonic()
    run()
    return ms_since(began)


def queue_behind(holder, reader, client, send, meanwhile=lambda: None):
    """Has the client wait for a table's lock for 400 ms. Returns for how long it waited in all."""
    holder.run("BEGIN; ALTER TABLE keyed ADD extra int")
    began = time.monotonic()
    send()
    wait_for_event(reader, client, "relation")
    time.sleep(0.4)
    meanwhile()
    holder.run("ROLLBACK")
    client.receive_all()
    return ms_since(began)


@pytest.mark.parametrize("protocol", ["simple", "extended"])
def test_an_unprepared_lookup_is_one_row(cluster, reader, protocol):
    (script := sandbox() / "lookup.pgbench").write_text(f"SELECT {LONG_COLUMNS} FROM keyed WHERE id = :client_id;\n")
    subprocess.run(["pgbench", "-h", cluster.data, "-nM", protocol, "-f", script, "-t5000"], check=True)
    (row,) = [row for row in top(reader) if row.query.startswith("SELECT id AS")]
    assert row.queryid is not None and row.calls == 5000 and row.query.endswith("WHERE id = $1")
    assert History(reader).one("SELECT id AS", "Parsing and locks").total_ms > 0


@every_protocol
def test_a_wait_behind_alter_table_is_the_statements_own(wire, reader, connect, protocol):
    sql = f"UPDATE keyed SET filler = NULL WHERE id = 1 RETURNING {LONG_COLUMNS}"

    def meanwhile():
        wait_until(lambda: History(reader).waited("Lock:relation") > 300)
        text = "TABLE other; UPDATE keyed" if protocol == "simple" else "UPDATE keyed"
        assert History(reader).one(text, "Parsing and locks").total_ms > 300

    wire.run("SET ROLE alice")
    waited_ms = queue_behind(connect(), reader, wire, lambda: wire.send_all(protocol, ["TABLE other", sql]), meanwhile)
    history, row = History(reader), statement(reader, "UPDATE keyed")
    parsing = history.one("UPDATE keyed", "Parsing and locks")
    assert_took(history, parsing, 400, waited_ms)
    assert (row.calls, parsing.userid) == (1, oid(reader, "alice")) and row.query.endswith("column_99")
    assert history.one("Parsing and locks", "Blocked by idle in transaction: BEGIN; ALTER").above is parsing
    counted = reader.value("SELECT seconds FROM pg_tsc_history_counters() WHERE queryid = %s", row.queryid)
    assert counted == pytest.approx(row.seconds, abs=0.002)
    assert 395 <= last_profile(wire).one("Parsing and locks").waits["Lock"] <= waited_ms


def test_a_wait_in_the_bind_of_a_prepared_update(wire, reader, connect):
    sql = f"UPDATE keyed SET filler = NULL WHERE id = 1 RETURNING {LONG_COLUMNS}"
    waited_ms = ms_of(lambda: wire.parse(sql, "s").bind(statement="s").execute().sync())
    waited_ms += queue_behind(connect(), reader, wire, lambda: wire.bind(statement="s").execute().sync(receive=False))
    history = History(reader)
    assert_took(history, history.one("UPDATE keyed", "Parsing and locks"), 400, waited_ms)
    assert statement(reader, "UPDATE keyed").calls == 2


def test_a_wait_in_one_bind_is_not_the_next_binds(wire, reader, connect):
    def prepare():
        wire.parse("DELETE FROM keyed WHERE id = 0", "a").parse("TABLE other", "b").bind(statement="a").execute().sync()

    def send():
        wire.bind(statement="a", portal="a").bind(statement="b").execute("a").execute().sync(receive=False)

    waited_ms = ms_of(prepare) + queue_behind(connect(), reader, wire, send)
    history = History(reader)
    assert_took(history, history.one("DELETE FROM keyed", "Parsing and locks"), 400, waited_ms)
    assert statement(reader, "DELETE FROM keyed").calls == 2


def test_a_wait_of_an_execute_is_its_prepared_statements(wire, reader, connect):
    waited_ms = ms_of(lambda: wire.run("PREPARE p AS DELETE FROM keyed WHERE id = 0; EXECUTE p"))
    waited_ms += queue_behind(connect(), reader, wire, lambda: wire.send_all("simple", ["EXECUTE p"]))
    history = History(reader)
    (parsing,) = [row for row in history.all("Parsing and locks") if row.total_ms > 300]
    assert_took(history, parsing, 400, waited_ms)
    assert parsing.above.calls == 2 and parsing.queryid is not None


def test_prometheus_sees_a_pile_up_of_a_known_statement_while_it_lasts(wire, reader, connect):
    sql = "UPDATE keyed SET filler = NULL WHERE id = 1"
    wire.run(sql)
    counter = (
        f"SELECT FROM pg_tsc_history_counters() WHERE seconds > 0.3 AND queryid = {statement(reader, 'UPD').queryid}"
    )
    queue_behind(
        connect(), reader, wire, lambda: wire.send_all("simple", [sql]), lambda: wait_until(lambda: reader.run(counter))
    )
    seconds = reader.value(counter.replace("SELECT", "SELECT seconds"))
    assert seconds == pytest.approx(statement(reader, "UPDATE").seconds, abs=0.002)


@every_protocol
def test_a_statement_that_times_out_in_parsing_keeps_its_wait(wire, reader, connect, protocol):
    connect().run("BEGIN; LOCK keyed")
    wire.run("SET ROLE alice; SET lock_timeout = '300ms'")
    began = time.monotonic()
    with pytest.raises(psycopg2.DatabaseError, match="lock timeout"):
        wire.run_all(protocol, ["TABLE other", "SELECT ';' FROM keyed", "SELECT 1 AS never"])
    waited_ms, history = ms_since(began), History(reader)
    (parsing,) = [row for row in history.all("Parsing and locks") if row.total_ms > 100]
    assert (parsing.above.label, parsing.userid) == ("SELECT $1 FROM keyed", oid(reader, "alice"))
    assert_took(history, parsing, 300, waited_ms)
    if protocol != "extended":  # which has gone on to the next statement
        assert last_profile(wire).top.label == "SELECT $1 FROM keyed"


@every_protocol
@pytest.mark.parametrize(
    "before, sql",
    [
        ([], "UPDATE keyed SET id = id RETURNING repeat('x', 20000)"),
        (["BEGIN", "DECLARE c CURSOR FOR SELECT repeat('x', 20000) FROM keyed"], "FETCH ALL c"),
    ],
    ids=["RETURNING", "FETCH"],
)
def test_a_client_that_reads_late(wire, reader, protocol, before, sql):
    wire.run_all("extended", before)
    began = time.monotonic()
    wire.send_all(protocol, [sql, "SET work_mem = '5MB'"])
    wait_for_event(reader, wire, "ClientWrite")
    time.sleep(0.4)
    wire.receive_all()
    waited_ms, history = ms_since(began), History(reader)
    (sending,) = [row for row in history.all("Sending rows") if row.path[0].startswith([sql, *before][-1][:7])]
    assert_took(history, sending, 400, waited_ms)
    assert sending.waits["Client:ClientWrite"] >= 400 - history.slack_ms
    assert 400 <= last_profile(wire).one("Sending rows").total_ms <= waited_ms


def test_the_last_bytes_of_an_answer(wire, reader):
    """Each answer is so short that it is sent only when the backend is idle again. In the end the socket is full."""
    wire.send_all("extended", ["SELECT repeat('x', 6000)"] * 100)
    wait_for_event(reader, wire, "ClientWrite")
    assert reader.value("SELECT state FROM pg_stat_activity WHERE pid = %s", wire.pid) == "idle"
    wait_until(lambda: History(reader).waited("Client:ClientWrite") > 300)
    wire.receive_all()
    assert History(reader).one("SELECT repeat", "Plan", "Sending rows").waits["Client:ClientWrite"] > 300


@pytest.mark.parametrize("function", ["pg_sleep", "doze"])
def test_a_fast_path_call_is_not_the_statement_before(wire, reader, function):
    wire.run("SET ROLE alice; SELECT 1")
    began = time.monotonic()
    wire.call(reader.value("SELECT %s::regproc::oid", function), struct.pack("!d", 0.3))
    waited_ms, history = ms_since(began), History(reader)
    call = history.one("Fast-path function call")
    assert_took(history, call, 300, waited_ms)
    assert call.userid == oid(reader, "alice") and history.one("SELECT $1").total_ms < 100 + history.slack_ms


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TEMP TABLE t AS SELECT nap(0.2, id) FROM keyed WHERE id = 1",
        "EXPLAIN ANALYZE SELECT nap(0.2, id) FROM keyed WHERE id = 1",
        "COPY (SELECT nap(0.2, id) FROM keyed WHERE id = 1) TO '/dev/null'",
        "DECLARE c CURSOR FOR SELECT nap(0.2, id) FROM keyed WHERE id = 1",
    ],
)
@pytest.mark.parametrize("scope", ["all", "off"])
def test_an_enclosed_plan_is_not_labelled_with_the_whole_message(connect, reader, sql, scope):
    db = connect(options=f"-c pg_tsc_instr.profile={scope}")
    db.run(f"BEGIN; SELECT 1 AS first; {sql}; SELECT 2 AS last")
    db.run("FETCH ALL c" if "DECLARE" in sql else "SHOW work_mem")
    (row,) = [row for row in History(reader).rows if row.kind == "statement" and "nap($" in row.label]
    assert row.label.startswith(sql[:7]) and "last" not in row.label and row.total_ms > 150


@pytest.mark.parametrize("order", ["pg_stat_statements, pg_tsc_instr", "pg_tsc_instr, pg_stat_statements"])
def test_a_prepared_commit_is_one_row(order):
    (script := sandbox() / "commit.pgbench").write_text("BEGIN;\nCOMMIT;\n")
    with history_server("commit", f"shared_preload_libraries = '{order}'") as server, reader_of(server) as reader:
        subprocess.run(["pgbench", "-h", server.data, "-nM", "prepared", "-f", script, "-c2", "-t2000"], check=True)
        assert [row.calls for row in top(reader) if row.query in ("BEGIN", "COMMIT")] == [4000, 4000]


def test_connecting_is_a_row_with_its_count(cluster, reader):
    for _ in range(200):
        with cluster.connect(user="alice") as db:
            db.run("SELECT 1")
    history = History(reader)
    (row,) = [row for row in history.all("Connecting") if row.userid == oid(reader, "alice")]
    assert (row.calls, row.kind, row.parent) == (200, "other", None) and row.total_ms > 0
    assert statement(reader, "SELECT $1").calls == 200


@pytest.mark.parametrize("history", ["on", "off"])
def test_a_slow_connection(cluster, reader, history):
    """The delay is a plain sleep, after the session's settings have been applied."""
    began = time.monotonic()
    with cluster.connect(user="bob", options="-c post_auth_delay=1") if history == "on" else cluster.connect(
        options="-c post_auth_delay=1 -c pg_tsc_instr.history=off"
    ):
        waited_ms, found = ms_since(began), History(reader)
    if history == "off":
        assert found.rows == []
    else:
        assert_took(found, found.one("Connecting"), 1000, waited_ms)
        assert (found.one("Connecting").userid, found.one("Connecting").calls) == (oid(reader, "bob"), 1)


def test_a_connection_that_waits_for_a_lock_before_its_settings_apply(cluster, reader, connect):
    holder = connect(options="-c pg_tsc_instr.history=off")
    for role, rows in (("unfollowed", []), ("bob", [1])):
        holder.run("BEGIN; LOCK pg_db_role_setting")
        with subprocess.Popen(["psql", "-Xqh", cluster.data, "-U", role, "-c", ""]):
            try:
                wait_until(lambda: History(reader).waited("Lock:relation") > 200)
                assert History(reader).one("Connecting").calls is None
            finally:
                holder.run("ROLLBACK")
        assert [row.calls for row in History(reader).all("Connecting")] == rows


@every_protocol
def test_a_function_in_parsing_stands_under_its_statement(wire, reader, protocol):
    wire.run("SET ROLE alice")
    began = time.monotonic()
    wire.run_all(protocol, ["TABLE other", "SELECT '{0.3}'::slow[] FROM keyed WHERE id = 1"])
    waited_ms, history = ms_since(began), History(reader)
    function = history.one("SELECT $1::slow[] FROM keyed WHERE id = $2", "Parsing and locks", "doze")
    assert_took(history, function, 300, waited_ms)
    row = statement(reader, "SELECT $1::slow")
    assert row.calls == 1 and row.queryid is not None and function.above.userid == oid(reader, "alice")
    assert 300 <= last_profile(wire).one("Parsing and locks").total_ms <= waited_ms


@pytest.mark.parametrize("sql", ["SELECT $1::slow", "INSERT INTO other SELECT $1::slow"])
def test_a_function_in_a_bind_stands_under_its_statement(wire, reader, sql):
    began = time.monotonic()  # the history has all eight calls, of which the first also loads PL/pgSQL
    wire.parse(sql, "s")
    for _ in range(7):  # so that the last Bind finds a generic plan, and reaches no hook
        wire.bind("0", statement="s").execute().sync()
    wire.bind("0.3", statement="s").execute().sync()
    waited_ms, history = ms_since(began), History(reader)
    assert_took(history, history.one(sql, "Parsing and locks", "doze"), 300, waited_ms)
    assert statement(reader, sql).calls == 8
    assert 300 <= last_profile(wire).one("Parsing and locks").total_ms <= waited_ms


def test_a_function_in_the_parameters_of_an_execute(wire, reader):
    wire.run("PREPARE p(bool) AS SELECT $1 FROM keyed; SELECT 1 AS first; EXECUTE p(doze(0.3))")
    function = History(reader).one("doze")
    assert function.path[:2] == ["PREPARE ?(bool) AS SELECT $1 FROM keyed", "Parsing and locks"]
    assert function.above.above.calls == 1 and function.above.queryid is not None


def test_a_function_that_sets_the_role_does_not_get_the_statement(cluster, reader):
    with cluster.connect(user="alice") as alice:
        alice.run("SELECT '{0.1}'::slow_as_bob[] AS alices_own")
    reader.run("SET ROLE bob")
    assert not any("alices_own" in row.label for row in select(reader, "pg_tsc_history_nodes()"))


@pytest.mark.parametrize("protocol", ["simple", "pipelined"])
def test_an_implicit_commit_is_the_last_statements(wire, reader, protocol):
    wire.run_all(protocol, ["INSERT INTO late VALUES (0.3)", "TABLE other"])
    History(reader).assert_slept(300, "TABLE other", "Commit", "linger", "line 1", "SELECT", "Plan", "Result")
    profile = last_profile(wire)
    assert profile.top.label == "TABLE other" and profile.one("Commit").total_ms >= 300


def test_a_parse_before_the_sync_does_not_take_the_commit(wire, reader):
    wire.parse("INSERT INTO late VALUES (0.3)").bind().execute().parse("TABLE other", "later").sync()
    History(reader).assert_slept(300, "INSERT INTO late", "Commit", "linger", "line 1", "SELECT", "Plan", "Result")
    assert last_profile(wire).one("Commit").total_ms >= 300


def test_a_nested_comment_is_no_further_statement(wire, reader):
    wire.run("INSERT INTO late VALUES (0.3); /* a /* b */ c */")
    History(reader).assert_slept(300, "INSERT INTO late", "Commit", "linger", "line 1", "SELECT", "Plan", "Result")
    assert last_profile(wire).one("Commit").total_ms >= 300


def test_the_statement_after_one_that_a_rule_has_dropped(wire, reader):
    wire.run("INSERT INTO ruled VALUES (1); SELECT pg_sleep(0.3)")
    History(reader).assert_slept(300, "SELECT pg_sleep", "Plan", "Result")
    assert last_profile(wire).top.label == "SELECT pg_sleep(0.3)"


def test_a_call_whose_rollback_frees_its_own_plan(wire, reader):
    """Only an assertion build, which overwrites freed memory, can fail this."""
    wire.run("CREATE PROCEDURE pg_temp.p(s float8) LANGUAGE plpgsql AS 'BEGIN ROLLBACK; END'")
    wire.parse("CALL pg_temp.p($1)").bind("0.1").execute().sync()
    assert statement(reader, "CALL").calls == 1


def test_the_commit_of_an_execute_does_not_read_its_dropped_portal(connect, reader):
    db = connect(options="-c pg_tsc_instr.profile=explain")
    db.run(f"PREPARE i AS INSERT INTO other VALUES (1) /* {'x' * 40_000_000} */ RETURNING 1")
    for sql in ("EXECUTE i", "EXPLAIN ANALYZE SELECT 1", "EXECUTE i"):
        db.run(sql)
    assert db.value("SELECT count(*) FROM other") >= 2


def test_an_execute_within_the_parameters_of_an_execute(wire, reader):
    wire.run(
        """PREPARE q AS SELECT pg_sleep(0.3); PREPARE p(int) AS SELECT $1;
        CREATE FUNCTION pg_temp.f() RETURNS int LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'EXECUTE q'; RETURN 1; END $$"""
    )
    wire.run("EXECUTE p(pg_temp.f())")
    (sleep,) = [row for row in History(reader).rows if (row.waits or {}).get("Timeout:PgSleep")]
    assert sleep.path[0].endswith("AS SELECT $1") and "f" in sleep.path
