"""Incidents in the Django shop under a steady load. The manual's query explains each, and the report opens with it."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager

import pytest

from harness import ROOT
from histories import Clock, causes, report
from plans import wait_until
from profiles import select
from shops import needs_orms, shop_server

pytestmark = needs_orms

# The guide's queries, by their headings, and the README's queries of the history.
QUERIES = dict(re.findall(r"### (.*?)\n.*?```sql\n(.*?)```", (ROOT / "docs/symptoms.md").read_text(), re.S))
QUERIES |= {
    sql: sql for sql in re.findall(r"```sql\n(SELECT[^`]*now\(\)[^`]*;\n)```", (ROOT / "README.md").read_text())
}
PROFILE_QUERIES = re.findall(
    r"^SELECT .*pg_tsc_(?:profile|activity)\(.*",
    (ROOT / "docs/profile.md").read_text() + (ROOT / "README.md").read_text(),
    re.M,
)
UNFOLLOWED = "-c pg_tsc_instr.history=off -c search_path=chain,public"
PHASE_SECONDS = 1.5

SCHEMA = """
CREATE ROLE deployer LOGIN SUPERUSER;
CREATE TABLE sessions (id bigserial, active bool);
INSERT INTO sessions (active) SELECT true FROM generate_series(1, 50);
INSERT INTO coupons (code, percent, active) SELECT md5(i::text), i % 30, false FROM generate_series(1, 150000) i;
ANALYZE coupons, sessions
"""


class Shop:
    def __init__(self, cluster, clock, process, reader):
        self.cluster, self.clock, self.process, self.reader = cluster, clock, process, reader
        self.admin = cluster.connect(options=UNFOLLOWED)

    def send(self, endpoint, arguments, clients=1):
        print(json.dumps([endpoint, clients, arguments]), file=self.process.stdin, flush=True)

    def await_response(self):
        assert json.loads(self.process.stdout.readline()), "the steady load has stopped"

    def request(self, endpoint, arguments, clients=1):
        self.send(endpoint, arguments, clients)
        self.await_response()

    @contextmanager
    def phase(self, at_least=0):
        """Gives what happens within a step of its own. Afterwards "window" has that step, and any that it ran into."""
        since, end = self.clock.begin_step(self.reader), time.monotonic() + max(at_least, PHASE_SECONDS)
        yield
        time.sleep(max(end - time.monotonic(), 0))
        steps = self.reader.value(f"SELECT ceil(extract(epoch FROM now() - {since}) / 10)::int")
        self.window = f"{since}, {since} + '{10 * steps}s'"
        self.recent = f"{since} - interval '10s'"

    def query(self, heading):
        """Returns one of the guide's queries, for the last phase."""
        return (
            QUERIES[heading]
            .replace("'today 02:00', 'today 03:00'", self.window)
            .replace("now() - interval '10 min'", self.recent)
        )

    def ask(self, heading):
        """Runs one of the guide's queries. A column such as query_and_why gives two attributes."""
        self.clock.begin_step(self.reader)
        self.assert_all_queries_fit()
        rows = select(self.reader, "(" + re.sub(r";|\\gx", "", self.query(heading)) + ")")
        for row in rows:
            for name in [name for name in vars(row) if "_and_" in name]:
                vars(row).update(zip(name.split("_and_"), getattr(row, name).split("\n")))
        return rows

    def assert_fits(self, script):
        """Returns what psql prints for a script."""
        psql = ["psql", "-Xq", "-h", self.cluster.data, "-v", "ON_ERROR_STOP=1", "-P", "footer=off"]
        output = subprocess.check_output(psql, input=script, text=True, env=os.environ | {"PGOPTIONS": UNFOLLOWED})
        assert [line for line in output.splitlines() if len(line.rstrip()) > 120] == []
        return output

    def assert_all_queries_fit(self):
        script = "".join(f"\\echo @ {heading.split(',')[0]}\n{self.query(heading)}" for heading in QUERIES)
        self.save("txt", self.assert_fits(script))

    def save(self, suffix, text):
        """With REPORTS set to a directory, keeps what the manual's outputs and pictures are made from."""
        if directory := os.environ.get("REPORTS"):
            with open(
                f"{directory}/{os.environ['PYTEST_CURRENT_TEST'].split('::')[1].split()[0]}.{suffix}", "w"
            ) as file:
                file.write(text)

    def assert_heads_the_report(self, pattern):
        found = causes(self.reader, self.window)
        assert found and re.search(pattern, found[0]), found
        for text in found:
            assert re.search(r" What +\w.+\. When +\w.+:\d\d\. Who +This affected +\w.+\. Try +\w.+\. *$", text), text
        self.save("html", report(self.reader, self.window))


@pytest.fixture(scope="module")
def shop():
    clock = Clock("incidents")
    with shop_server("incidents", "work_mem = 32MB", fake=clock.fake) as cluster, cluster.connect(
        options=UNFOLLOWED
    ) as reader:
        reader.run(SCHEMA)
        command = [os.environ["ORM_PYTHON"], "-B", ROOT / "test/orm/incidents.py", cluster.data]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            running = Shop(cluster, clock, process, reader)
            with running.phase():
                running.request("ping", [False], clients=4)
                running.request("ping", [False])
            yield running
        assert process.returncode == 0


@contextmanager
def configured(shop, setting):
    shop.admin.run(f"ALTER SYSTEM SET {setting}")
    shop.admin.run("SELECT pg_reload_conf()")
    try:
        yield
    finally:
        shop.admin.run("ALTER SYSTEM RESET ALL")
        shop.admin.run("SELECT pg_reload_conf()")


def test_the_steady_load_gives_no_change_and_no_finding(shop):
    for _ in range(2):
        with shop.phase():
            time.sleep(2 * PHASE_SECONDS)
    assert shop.ask("What changed") == [] and causes(shop.reader, shop.window) == []
    assert "Nothing stands out" in report(shop.reader, shop.window)
    assert len(select(shop.reader, f"pg_tsc_calls({shop.window})")) > 15


def test_a_deploy_adds_a_loop(shop):
    """The phases end by the clock, so that they are equally long however slow the machine is."""
    for is_deployed in (False, True):
        with shop.phase():
            end = time.monotonic() + 4 * PHASE_SECONDS
            while time.monotonic() < end:
                shop.request("bestsellers", [is_deployed])
    change = shop.ask("Which endpoint sends it")[0]
    assert re.match(r"calls x\d\d", change.why) and "FROM authors WHERE" in change.query
    assert (change.application, change.action) == ("shop", "bestsellers")
    shop.assert_heads_the_report("called more often.*calls x.*Who.*authors.*action +bestsellers")


def test_an_index_is_lost(shop):
    codes = [f"SAVE{i}" for i in range(60)]
    with shop.phase():
        shop.request("redeem", codes)
    shop.admin.run("DROP INDEX coupons_code")
    with shop.phase():
        shop.request("redeem", codes)
    change = shop.ask("What changed")[0]
    top, tree = shop.ask("Which statements take the time")[0], shop.ask("Where the time goes inside a statement")
    assert "FROM coupons WHERE" in top.query and top.chiefly.startswith("Seq Scan on chain.coupons")
    assert "filter on code" in max(tree, key=lambda row: row.percent).note.replace("\n", " ")
    assert any(row.node.strip() == "Plan with Seq Scan on chain.coupons" for row in tree)
    assert not any(re.search(r"Plan -?\d", row.node) for row in tree), tree
    shop.admin.run("CREATE INDEX coupons_code ON coupons (code)")
    assert change.why.startswith("new plan: Seq Scan on chain.coupons") and change.ms > 5 * change.ms_before
    shop.assert_heads_the_report("plan got slower.*Seq Scan on chain.coupons")


def test_a_table_bloats_under_an_old_snapshot(shop):
    with shop.cluster.connect(options=UNFOLLOWED) as old:
        old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        began = time.monotonic()
        with shop.phase():
            shop.request("online", [None] * 100)
        shop.admin.run("INSERT INTO sessions (active) SELECT false FROM generate_series(1, 200000)")
        shop.admin.run("DELETE FROM sessions WHERE NOT active")
        shop.admin.run("VACUUM sessions")

        # The earlier step has gone on meanwhile. In a shorter one, as many calls would be a higher rate.
        with shop.phase(at_least=min(time.monotonic() - began, 8)):
            shop.request("online", [None] * 100)
    change = shop.ask("What changed")[0]
    assert re.match(r"buffers per row x\d\d\d", change.why) and "sessions" in change.query
    shop.assert_heads_the_report("reads more for each row.*sessions.*bloated")


def test_a_sort_begins_to_spill(shop):
    """The sort grows twentyfold, since a busy machine alone can make the earlier phase three times slower."""
    with shop.phase():
        shop.request("ranking", [2000] * 25)
    with configured(shop, "work_mem = '64kB'"), shop.phase():
        shop.request("ranking", [40000] * 25)
    change = shop.ask("What changed")[0]
    assert change.why.startswith("spills to disk") and "FROM coupons" in change.query
    shop.assert_heads_the_report("spills to disk.*coupons.*work_mem")


def test_a_pile_up_behind_a_migration(shop):
    with shop.cluster.connect(user="deployer", application_name="migrate") as migration:
        with shop.phase():
            migration.run("BEGIN")
            migration.run("ALTER TABLE chain.books ADD note text")
            while sum(row.seconds for row in select(shop.reader, "pg_tsc_blockers(now())")) < 2:
                time.sleep(0.2)
            migration.run("ROLLBACK")
    assert shop.ask("What the sessions wait for")[0].name == "Lock:relation"
    assert shop.ask("When exactly")[0].chiefly.startswith("Lock:relation")
    holder = shop.ask("Who held the lock")[0]
    assert (holder.pid, holder.role, holder.application) == (migration.pid, "deployer", "migrate")
    assert (holder.relation, holder.mode, holder.state) == ("chain.books", "AccessExclusiveLock", "idle in transaction")
    shop.assert_heads_the_report(f"for a lock.*chain.books.*ALTER TABLE.*pid {migration.pid}.*deployer.*migrate")


def test_the_queries_of_a_profile_fit_while_the_shop_waits_and_when_its_statements_are_repeated(shop):
    watching = "".join(sql.replace("\\watch 1", ";") + "\n" for sql in PROFILE_QUERIES if "activity" in sql)
    queued = "SELECT query FROM pg_stat_activity WHERE wait_event = 'relation' AND query ~ '^SELECT.*[*]/$'"
    with shop.cluster.connect(options=UNFOLLOWED) as migration:
        migration.run("BEGIN; LOCK books")

        # The steady clients may both come to wait in a write or a COMMIT, and only a SELECT can be repeated.
        shop.send("bestsellers", [False])
        wait_until(lambda: shop.reader.run(queued))
        statements = shop.reader.run(queued)
        assert f"blocked by {migration.pid}" in shop.assert_fits(watching)
        migration.run("ROLLBACK")
    shop.await_response()
    own = {sql for sql in PROFILE_QUERIES if "activity" not in sql}
    script = "".join(f"\\o /dev/null\n{statement};\n\\o\n{sql}\n" for statement, in statements for sql in own)
    assert len(own) >= 3 and " on books" in shop.assert_fits(f"SET pg_tsc_instr.profile = 'all';\n{script}")


def test_a_hot_row(shop):
    with shop.phase():
        pass
    with shop.phase():
        shop.request("reserve", [7] * 30, clients=4)
    holder = shop.ask("Who held the lock")[0]
    assert (holder.relation, holder.application, holder.state) == ("chain.stock", "shop", "idle in transaction")
    assert re.match('UPDATE "?stock', holder.query) and 3 <= holder.max_waiters <= 5
    shop.assert_heads_the_report("for a lock.*chain.stock.*UPDATE")


def test_one_call_among_thousands_is_slow(shop):
    for seconds in (0, 0.8):
        with shop.phase():
            shop.request("quote", [0] * 1000 + [seconds] + [0] * 1000)
    call = shop.ask("Which calls were slow")[0]
    assert call.ms >= 800 and call.application == "shop" and re.search(r"Timeout:PgSleep (9\d|100)%", call.chiefly)
    calls = shop.ask("How often that happens")[0]
    assert calls.calls >= 2001 and calls.p99_ms < 200 and calls.max_ms >= 800
    shop.assert_heads_the_report("A call was slow.*PgSleep.*Who.*pg_sleep.*application +shop")


def test_statements_time_out(shop):
    for seconds in (0, 9):
        with shop.phase():
            shop.request("impatient_quote", [0] * 20 + [seconds] * 20)
    change = shop.ask("What changed")[0]
    assert re.search(r"\b2\d errors$", change.why) and "FROM books" in change.query
    shop.assert_heads_the_report(r"fails more often.*2\d errors.*action +impatient_quote")


def test_a_storm_of_connections(shop):
    for reconnects in (False, True):
        with shop.phase():
            shop.request("ping", [reconnects] * 400 + [False])
    change = shop.ask("What changed")[0]
    assert (change.query, change.calls) == ("Connecting", 400)
    shop.assert_heads_the_report("connecting.*application +shop")


def test_forced_checkpoints(shop):
    shop.admin.run("CREATE TABLE dirty WITH (fillfactor = 10) AS SELECT generate_series(1, 60000) AS id")
    with shop.phase():
        pass
    with shop.phase():
        while (
            sum(row.seconds for row in select(shop.reader, "pg_tsc_load(now())") if "checkpointer" in row.query) < 0.8
        ):
            shop.admin.run("UPDATE dirty SET id = id WHERE id % 20 = 0")
            shop.admin.run("CHECKPOINT")
    assert shop.ask("What changed")[0].query == "Server: checkpointer"
    shop.assert_heads_the_report("checkpointer is busier")


def test_a_synchronous_standby_stalls(shop):
    with shop.phase():
        pass
    with shop.phase(), configured(shop, "synchronous_standby_names = 'stalled'"):
        while sum(row.seconds for row in select(shop.reader, "pg_tsc_load(now())") if row.wait == "IPC:SyncRep") < 2:
            time.sleep(0.2)
    change = shop.ask("What changed")[0]
    assert (change.query, change.why) == ("COMMIT", "waits: IPC:SyncRep")
    assert "IPC:SyncRep" in shop.ask("What the writes spend their time on")[0].chiefly
    shop.assert_heads_the_report("Waiting for a synchronous standby")
