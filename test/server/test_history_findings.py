"""The report's findings and the timeline say what a DBA with all the facts would say, and no more."""

import random
import re
import time
from contextlib import contextmanager

import pytest

from histories import Clock, History, causes, history_server, report, statement, top
from history_file import CALL_COUNT, PLAN, POSTGRES_EPOCH, STATEMENT, HistoryFile, present_beat
from plans import wait_until
from profiles import running, select, waiting

TENANTS = 200
SCHEMA = f"""
CREATE ROLE alice;
CREATE TABLE hot AS SELECT 1 AS id;
CREATE TABLE items AS SELECT generate_series(1, 50000) AS id;
CREATE INDEX ON items (id);
CREATE SCHEMA small; CREATE TABLE small.items AS SELECT 1 AS id;
CREATE SCHEMA "Huge"; CREATE TABLE "Huge".items AS SELECT * FROM items;
CREATE TABLE small.parts (id int, day int) PARTITION BY LIST (day);
DO $$ BEGIN
    FOR i IN 1..{TENANTS} LOOP
        EXECUTE format('CREATE SCHEMA t%s; CREATE TABLE t%1$s.items AS SELECT generate_series(1, 300) AS id', i);
        EXECUTE format('CREATE INDEX ON t%s.items (id)', i);
    END LOOP;
    FOR i IN 1..3 LOOP
        EXECUTE format('CREATE TABLE small.part%s PARTITION OF small.parts FOR VALUES IN (%1$s)', i);
    END LOOP;
END $$;
INSERT INTO small.parts SELECT i, 1 + i % 3 FROM generate_series(1, 60000) i;
CREATE INDEX ON small.parts (id);
ANALYZE"""

LOOKUP = "SELECT id FROM items WHERE id = 7"
PLAN_ID_IN_1_2 = -4823871238955534596


@pytest.fixture(scope="module")
def clock():
    return Clock("findings")


@pytest.fixture(scope="module")
def cluster(clock):
    settings = ["synchronous_standby_names = absent", "synchronous_commit = local"]
    with history_server("findings", *settings, schema=SCHEMA, fake=clock.fake) as server:
        yield server


@pytest.fixture
def next_step(reader, clock):
    """Begins a new step of the history, with the calls so far in the old one. Returns the new step's start."""

    def begin():
        top(reader)
        clock.jump(reader, 10 - int(reader.value("SELECT extract(epoch FROM now())")) % 10)
        return reader.value("SELECT date_bin('10s', now(), '2000-01-01')")

    begin()
    reader.run("SELECT pg_tsc_history_reset()")
    return begin


@pytest.fixture
def app(connect):
    """Runs a query some times, by an index or by reading all of the table. Its settings leave no trace."""
    session = connect(options="-c compute_query_id=off")

    def run(calls, index=True, schema="public", sql=LOOKUP):
        session.run("SET pg_tsc_instr.history = off")
        scans = {"enable_seqscan": not index, "enable_indexscan": index, "enable_bitmapscan": False}
        session.set({**scans, "search_path": schema})
        session.run("SET pg_tsc_instr.history = on")
        for _ in range(calls):
            session.run(sql)

    return run


def changed_calls(reader):
    """Returns the calls of each plan under "Plans that changed"."""
    table = re.search(r'id="plans".*?</table>', report(reader), re.S)
    return [int(calls) for calls in re.findall(r'<td class="n">(\d+)<', table[0])] if table else []


def play(app, next_step, steps):
    """Each step is the calls of the quick plan and of the slow one. Like real steps, they have about one length."""
    for quick, slow in steps:
        end = time.monotonic() + 0.15
        app(quick)
        app(slow, index=False)
        time.sleep(max(end - time.monotonic(), 0))
        next_step()


@pytest.mark.parametrize(
    "steps, calls",
    [
        pytest.param([(100, 0), (0, 60)], [100, 60], id="at once"),
        pytest.param([(100, 0), (50, 10), (20, 10), (0, 60)], [170, 80], id="session by session"),
        pytest.param([(200, 0), (1, 40), (1, 40)], [202, 80], id="but for a rare value"),
        pytest.param([(100, 0), (0, 60), (120, 0)], [220, 60, 60, 220], id="and back"),
        pytest.param([(50, 0), (0, 0), (50, 0), (0, 0), (0, 50)], [100, 50], id="in a job that runs now and then"),
        pytest.param([(100, 1), (100, 0), (0, 60)], [200, 61], id="to a plan that was seen once before"),
    ],
)
def test_a_slower_plan_takes_over(reader, app, next_step, steps, calls):
    play(app, next_step, steps)
    (finding,) = causes(reader)
    assert re.search(r"A plan got slower: \d+%.*SELECT id FROM items.*Seq Scan on items", finding)
    assert changed_calls(reader) == calls


def test_a_quicker_plan_is_a_change_and_no_finding(reader, app, next_step):
    play(app, next_step, [(0, 10), (1000, 0)])
    assert causes(reader) == [] and changed_calls(reader) == [10, 1000]


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([(50, 30)], id="within one step"),
        pytest.param([(50, 0), (50, 20), (50, 20), (50, 20)], id="side by side"),
        pytest.param([(3, 0), (3, 0), (3, 30), (3, 30)], id="a busy job beside a steady one"),
        pytest.param([(2, 0), (0, 0), (0, 0), (0, 0), (2, 0), (0, 40)], id="a burst between rare calls"),
        pytest.param([(10, 0), (0, 10)] * 5, id="jobs that take turns"),
        pytest.param([(1, 1), (3, 0), (0, 2), (0, 2), (1, 0), (1, 1)], id="few calls at random"),
        pytest.param([(100, 0), (0, 1)], id="seen once"),
    ],
)
def test_two_plans_are_no_change(reader, app, next_step, steps):
    play(app, next_step, steps)
    assert statement(reader, "SELECT id").plans == 2
    assert causes(reader) == [] and changed_calls(reader) == []


def test_plans_seen_once_do_not_stand_above_the_real_change(reader, app, next_step):
    once = "SELECT pg_sleep(0.2) FROM items WHERE id = 7"
    for index in (True, False):
        app(1, index, sql=once)
        app(60, index)
        next_step()
    assert statement(reader, "SELECT pg_sleep").plans == 2 and changed_calls(reader) == [60, 60]


def test_a_lock_makes_no_plan_slower(reader, app, next_step, connect):
    holder, update = connect(), "UPDATE items SET id = id WHERE id = 7"
    app(30, False, sql=update)
    next_step()
    app(15, sql=update)
    holder.run("BEGIN; " + update)
    client = connect(options="-c compute_query_id=off -c enable_seqscan=off -c enable_bitmapscan=off")
    with waiting(client, update, reader, "transactionid"):
        time.sleep(statement(reader, "UPDATE").seconds * 3 + 0.1)
    holder.run("ROLLBACK")
    assert changed_calls(reader)[0] == 30 and not any("plan" in text for text in causes(reader))


def test_plans_over_different_tables_name_their_schema_and_are_no_change(reader, app, next_step):
    for schema in ("small", "public", '"Huge"'):
        app(50, False, schema, "SELECT public.nap(0.002, 0) FROM items i WHERE id = 1")
        next_step()
    history = History(reader)
    scans = [history.one(f"Seq Scan on {table} i") for table in ("small.items", "items", '"Huge".items')]
    assert len({scan.planid for scan in scans}) == 3 and [scan.above.calls for scan in scans] == [50] * 3
    assert causes(reader) == [] and changed_calls(reader) == []


def test_public_keeps_its_plan_ids_and_the_profile_its_labels(reader, app, connect):
    app(1, False, sql="SELECT nap(0.05, 0) FROM items WHERE id = 1")
    assert History(reader).one("Seq Scan on items").planid == PLAN_ID_IN_1_2
    db = connect(options="-c pg_tsc_instr.profile=all")
    db.run("SELECT nap(0.05, 0) FROM small.items")
    assert any("Seq Scan on items" in stack for (stack,) in db.run("SELECT pg_tsc_stacks()"))


def test_a_change_is_found_among_hundreds_of_tenants(reader, app, next_step):
    def serve_tenants():
        for i in range(1, TENANTS + 1):
            app(2, i % 2 == 0, f"t{i}")
        next_step()

    app(500)
    serve_tenants()
    app(500)
    serve_tenants()
    assert causes(reader) == [] and changed_calls(reader) == []
    app(100, index=False)
    serve_tenants()
    assert statement(reader, "SELECT id").plans == TENANTS + 2
    assert "Seq Scan on items" in causes(reader)[0] and changed_calls(reader) == [1000, 100]


@pytest.mark.parametrize(
    "before, after",
    [
        ("SELECT min(id) FROM items", "SELECT min(id) FROM items"),
        ("SELECT * FROM small.parts WHERE id = 7 AND day > 2", "SELECT * FROM small.parts WHERE id = 7 AND day > 0"),
    ],
)
def test_the_tables_are_the_same_however_they_are_read(reader, app, next_step, before, after):
    app(60, sql=before)
    next_step()
    app(50, False, sql=after)
    assert changed_calls(reader) == [60, 50]


def test_tenants_that_all_lose_an_index_are_one_finding(reader, app, next_step):
    for index in (True, False):
        for i in range(1, 25):
            app(40, index, f"t{i}", "SELECT id FROM items WHERE id = 7 AND id IN (SELECT id FROM public.items)")
        next_step()
    (finding,) = causes(reader)
    assert re.search(r"slower: [4-9]\d%.*costliest of \d+ such changes", finding)
    assert "had 24 changes" in report(reader) and changed_calls(reader) == [40] * 8


def test_a_full_shape_has_one_id_whichever_partitions_are_read(reader, connect):
    db = connect()
    for day in (0, 1, 2):
        db.run("SELECT random() UNION ALL " * 300 + f"SELECT id FROM small.parts WHERE day > {day}")
    row = statement(reader, "SELECT random")
    assert (row.calls, row.plans) == (3, 1)


def test_a_window_inside_a_plans_life(reader, connect, next_step):
    db, starts = connect(), []
    for _ in range(4):
        starts.append(next_step())
        for _ in range(5):
            db.run(LOOKUP)
    window = f"'{starts[2]}', '{starts[3]}'"
    plan = History(reader, window).one("SELECT id", "Plan")
    assert (plan.calls, plan.first_seen) == (5, starts[0].isoformat())
    (note,) = [
        row.note for row in select(reader, f"pg_tsc_history({plan.queryid}, {window})") if row.node.strip() == "Plan"
    ]
    assert re.match(rf"first\sseen\s{starts[0]:%H:%M:%S};\sstill\sin\suse\sat\s{starts[3]:%H:%M:%S}", note)


def stall(reader, connect, seconds):
    with waiting(connect(options="-c synchronous_commit=on"), "INSERT INTO hot VALUES (2)", reader, "SyncRep"):
        wait_until(lambda: History(reader).waited("IPC:SyncRep") > 1000 * seconds)


def test_a_stall_on_a_synchronous_standby(reader, connect):
    sleepers = [connect() for _ in range(3)]
    with running(sleepers[0], "SELECT pg_sleep(60)"), running(sleepers[1], "SELECT pg_sleep(60)"):
        with running(sleepers[2], "SELECT pg_sleep(60)"):
            stall(reader, connect, 0.6)
            wait_until(lambda: (history := History(reader)).waited("IPC:SyncRep") < 0.15 * history.total_ms)
    history = History(reader)
    (finding,) = causes(reader)
    found = re.search(r"synchronous standby: (\d+)%.*IPC:SyncRep.*INSERT INTO hot.*pg_stat_replication", finding)
    assert int(found[1]) == pytest.approx(100 * float(history.waited("IPC:SyncRep")) / float(history.total_ms), abs=1)
    reader.run("SET ROLE alice")
    assert causes(reader) == []


def test_a_moments_wait_on_an_idle_server_is_no_finding(reader, connect):
    stall(reader, connect, 0.02)
    assert (causes(reader) == []) == (History(reader).waited("IPC:SyncRep") < 500)


def test_a_pinned_page(reader, connect):
    holder = connect()
    holder.run("CREATE TABLE pinned AS SELECT generate_series(1, 9) AS id")
    holder.run("DELETE FROM pinned WHERE id = 9")
    holder.run("BEGIN; DECLARE c CURSOR FOR SELECT * FROM pinned; FETCH c")
    with running(connect(), "VACUUM FREEZE pinned"):
        wait_until(lambda: History(reader).waited("Buffer") > 600)
    holder.run("ROLLBACK")
    (finding,) = causes(reader)
    assert re.search(r"pinned page: \d+%.*open cursor.*VACUUM FREEZE pinned", finding)


def test_the_timeline_names_the_statement_that_had_its_wait(reader, next_step, connect):
    """Three statements run, and together outweigh an UPDATE that only waits, though none does so alone."""
    holder, db = connect(), connect()
    holder.run("BEGIN; UPDATE hot SET id = id")
    with waiting(db, "UPDATE hot SET id = 3", reader, "transactionid"):
        time.sleep(0.4)
    holder.run("ROLLBACK")
    waited = statement(reader, "UPDATE hot SET id = $1").seconds
    for aggregate in ("sum", "avg", "count"):
        sql = f"SELECT {aggregate}(id) FROM items"
        while sum(row.seconds for row in top(reader) if row.query == sql) < 0.6 * waited:
            db.run(sql)
    (period,) = select(reader, "pg_tsc_timeline(step => '366 days')")
    assert top(reader)[0].query.startswith("UPDATE") and re.match(
        r"running [5-7]\d%; SELECT (sum|avg|count)", period.chiefly
    )


def test_an_open_end_leaves_out_the_future(reader, app, next_step, clock):
    app(10, False)
    top(reader)
    clock.jump(reader, 365 * 86400)
    app(7, False)
    top(reader)
    clock.jump(reader, -365 * 86400)
    next_step()
    assert statement(reader, "SELECT id").calls == 10
    assert statement(reader, "SELECT id", "until => now() + '2 years'").calls == 17
    for step in ("NULL", "'10s'"):
        assert 2 <= len(select(reader, f"pg_tsc_timeline(step => {step})")) <= 4
    assert 2 <= report(reader).count("<g><title>") <= 4


@contextmanager
def reader_of_file(made):
    with history_server("made_findings") as server:
        pass
    made.write(server.data)
    with history_server("made_findings") as server, server.connect(options="-c pg_tsc_instr.history=off") as session:
        yield session


def test_which_waits_are_called_out():
    """Each case is one step, with none before it to compare with. It has the seconds of running and of some waits."""
    cases = [
        (88, {"IPC:SyncRep": 12}, "Waiting for a synchronous standby: 12%"),
        (96, {"IPC:SyncRep": 4}, None),
        (80, {"IO:WALSync": 20}, None),
        (70, {"IO:WalSync": 10, "LWLock:WALWrite": 20}, "Waiting for WAL: 30%.*LWLock:WALWrite"),
        (0.2, {"IO:DataFileRead": 0.8}, None),
        (2, {"IO:DataFileRead": 8}, "Waiting to read data: 80%"),
        (90, {"IO:BuffileWrite": 10}, "temporary files: 10%.*work_mem"),
        (92, {"Lock:tuple": 4, "Lock:transactionid": 4}, "Waiting for locks: 8%"),
        (90, {"Lock:extend": 10}, "extend a table: 10%"),
        (90, {"LWLock:SubtransSLRU": 10}, "subtransactions: 10%"),
        (90, {"LWLock:NotifyQueue": 10}, "internal lock: 10%.*LWLock:NotifyQueue"),
        (90, {"Client:ClientWrite": 10}, "clients to read: 10%"),
        (10, {"Extension:<b>": 90}, "in an extension: 90%.*Extension:&#60;b&#62;"),
        (10, {"Timeout:PgSleep": 30, "IPC:ExecuteGather": 30, "LWLock:ParallelHashJoin": 30}, None),
    ]
    made, first = HistoryFile(), present_beat() - 100
    runner, waiter = made.name("SELECT runner", STATEMENT, id=1), made.name("SELECT waiter", STATEMENT, id=2)
    for i, (seconds, waits, _) in enumerate(cases):
        made.step(first + 2 * i)
        made.cell(runner, int(seconds * 1e6))
        for name, seconds in waits.items():
            made.waits += [name] * (name not in made.waits)
            made.cell(waiter, int(seconds * 1e6), made.waits.index(name))
    with reader_of_file(made) as reader:
        for i, (_, waits, expected) in enumerate(cases):
            start = POSTGRES_EPOCH + 10 * (first + 2 * i)
            found = causes(reader, window := f"to_timestamp({start}), to_timestamp({start + 10})")
            assert len(found) == bool(expected), waits
            assert not expected or re.search(f"{expected}.*SELECT waiter", found[0])
        assert select(reader, f"pg_tsc_timeline({window})")[0].chiefly.endswith("SELECT waiter")


def test_each_finding_says_what_when_who_and_what_to_try():
    """Of six steps, a plan is slower from the third on, and commits stall in the fourth and fifth."""
    made, first = HistoryFile(waits=["running", "Other", "IPC:SyncRep"]), present_beat() - 100
    lookup, commit = made.name("SELECT <a>", STATEMENT, id=1), made.name("COMMIT", STATEMENT, id=2)
    plans = [made.name(f"Plan {id}", PLAN, lookup, id=id) for id in (1, 2)]
    for i in range(6):
        made.step(first + i)
        made.cell(plans[i >= 2], 5000000 if i >= 2 else 500000)
        made.cell(plans[i >= 2], 100, CALL_COUNT)
        made.cell(commit, *((4000000, 2) if i in (3, 4) else (1000,)))
    with reader_of_file(made) as reader:
        reader.run("SET timezone = 'UTC'")
        cards = re.findall("<dl>(.*)</dl>", report(reader))
    plan, stall = [dict(re.findall("<dt>(.*?)<dd>(.*?)(?=<dt>|$)", card)) for card in cards]

    def clock_times(*steps):
        return [time.strftime("%H:%M:%S", time.gmtime(POSTGRES_EPOCH + 10 * (first + i))) for i in steps]

    assert list(plan) == list(stall) == ["What", "When", "Who", "Try"]
    assert "from 5.00&#160;ms to <b>50.0&#160;ms</b>" in plan["What"] and "IPC:SyncRep" in stall["What"]
    assert re.findall(r"\d+:\d+:\d+", plan["When"] + stall["When"]) == clock_times(2, 6, 3, 5)
    assert "SELECT &#60;a&#62;" in plan["Who"] and "COMMIT" in stall["Who"]
    assert "lost index" in plan["Try"] and "pg_stat_replication" in stall["Try"]


def test_plans_that_are_chosen_at_random_make_no_change():
    """Hundreds of statements choose between a quick and a slow plan, at all rates. One of them really changes."""
    made, chance = HistoryFile(), random.Random(1)
    statements = []
    for i in range(300):
        node = made.name(f"SELECT {i}", STATEMENT, id=i + 1)
        plans = [made.name(f"Plan {id}", PLAN, node, id=id) for id in (1, 2)]
        statements.append((plans, 10 ** chance.uniform(-1.5, 1), chance.choice([0.01, 0.1, 0.5, 0.9, 0.99])))
    for step in range(100):
        made.step(present_beat() - 200 + step)
        statements[0] = (statements[0][0], 1, step >= 60)
        for plans, rate, slow_share in statements:
            calls = [chance.random() < slow_share for _ in range(20) if chance.random() < rate / 20]
            for is_slow, plan in enumerate(plans):
                if count := calls.count(is_slow):
                    made.cell(plan, count, CALL_COUNT)
                    made.cell(plan, count * (100000 if is_slow else 1000))
    with reader_of_file(made) as reader:
        assert re.findall(r'colspan="5"><b><code>(.*?)<', report(reader)) == ["SELECT 0"]


def test_the_timelines_bar_and_chiefly_show_the_larger_part():
    """Each case is one step, with the seconds of running, of Lock:tuple and of Lock:transactionid."""
    cases = [
        ((30, 0, 10), "running 75%; SELECT runner", "############----"),
        ((1.2, 0, 0.4), "running 75%; SELECT runner", "#"),
        ((0.4, 0, 1.2), "Lock:transactionid 75%; UPDATE waiter", "-"),
        ((4.4, 3, 2.6), "Lock:tuple 30%; UPDATE waiter", "##--"),
    ]
    made = HistoryFile(waits=["running", "Other", "Lock:tuple", "Lock:transactionid"])
    runner, waiter = made.name("SELECT runner", STATEMENT, id=1), made.name("UPDATE waiter", STATEMENT, id=2)
    for start, (times, _, _) in enumerate(cases, present_beat() - 100):
        made.step(start)
        for node, wait, seconds in zip((runner, waiter, waiter), (0, 2, 3), times):
            made.cell(node, int(seconds * 1e6), wait)
    with reader_of_file(made) as reader:
        periods = reader.run("SELECT chiefly, bar FROM pg_tsc_timeline(until => now() - '1 min'::interval)")
    assert periods == [(chiefly, bar) for _, chiefly, bar in cases]
