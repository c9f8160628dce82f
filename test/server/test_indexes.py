"""The insertions into each index have a row of their own, in the profile and in the history."""

import io

import psycopg2
import pytest

import sleepers
from histories import History, history_cluster, statement
from profiles import ALL, Profile, last_profile, profile_of, profile_of_failure, waiting
from sleepers import assert_has_sleeps, assert_history_has_sleeps, create_sleepy_class, slept_ms

# For each access method: the operator class to imitate, its support function that sleeps, a column's type and value.
METHODS = {
    "btree": ("int4_ops", 1, "int", "g"),
    "gin": ("array_ops", 2, "int[]", "ARRAY[g, -g]"),
    "gist": ("point_ops", 3, "point", "point(g, g)"),
    "brin": ("int4_minmax_ops", 2, "int", "g"),
    "hash": ("int4_ops", 1, "int", "g"),
}

cluster = history_cluster("fsync = off", schema=sleepers.SCHEMA)


@pytest.fixture(scope="module", autouse=True)
def operator_classes(cluster):
    with cluster.connect() as session:
        for method, (model, slow_function, _, _) in METHODS.items():
            create_sleepy_class(session, method, model, slow_function)


@pytest.fixture
def session(connect):
    """A session that profiles all statements, has written to no index yet, and has no table t."""
    session = connect("sleepy", ALL)
    session.run("DROP TABLE IF EXISTS t")
    return session


def create_table(session, method="hash", rows=0):
    """The table t has a slow index, t_slow, and a quick one, t_pkey. Its rows are there before the indexes."""
    _, _, column_type, value = METHODS[method]
    session.run(
        f"""CREATE TABLE t AS SELECT g AS id, ({value})::{column_type} AS v FROM generate_series(1, {rows}) g;
        ALTER TABLE t ADD PRIMARY KEY (id); CREATE INDEX t_slow ON t USING {method} (v sleepy_{method})"""
    )


def create_partitions(session, count):
    session.run("CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY RANGE (id)")
    for i in range(count):
        session.run(f"CREATE TABLE t{i} PARTITION OF t FOR VALUES FROM ({100 * i}) TO ({100 * i + 100})")
        session.run(f"CREATE INDEX t{i}_slow ON t{i} USING hash (v sleepy_hash)")


def insert(first, last, value="g"):
    return f"INSERT INTO t SELECT g, {value} FROM generate_series({first}, {last}) g"


def begin_sleeping(session, reader, us=5000):
    session.set({"sleepy.support_us": us})
    reader.run("SELECT pg_tsc_history_reset()")


def index_loops(profile):
    return {row.label: row.loops for row in profile.rows if row.kind == "index"}


def assert_in_both(session, reader, profile, node, loops):
    """The sleeps are in t_slow, under that node."""
    ms = slept_ms(session)
    row = profile.one("t_slow")
    assert (row.kind, row.loops, profile.by_id[row.parent].label) == ("index", loops, node)
    assert int(row.relation) == session.value("SELECT 't_slow'::regclass::oid")
    assert_has_sleeps(row, ms, profile)
    assert assert_history_has_sleeps(reader, ms, node, "t_slow").kind == "index"


@pytest.mark.parametrize("method", METHODS)
def test_each_access_method(session, reader, method):
    create_table(session, method, rows=1)
    session.run(insert(2, 2, METHODS[method][3]))
    begin_sleeping(session, reader, 2000 if method == "btree" else 8000)
    profile = profile_of(session, insert(3, 27, METHODS[method][3]))
    assert_in_both(session, reader, profile, "Insert on t", 25)
    assert profile.one("t_pkey").loops == 25


@pytest.mark.parametrize("mode", ["tsc", "system", "sampled"])
def test_each_mode(session, reader, mode):
    create_table(session)
    session.run(insert(0, 0))
    session.set_mode(mode)
    begin_sleeping(session, reader, 100)
    assert_in_both(session, reader, profile_of(session, insert(1, 1500)), "Insert on t", 1500)


WRITES = {
    "update": ("UPDATE t SET v = -v", "Update on t", 30),
    "merge": (
        """MERGE INTO t USING generate_series(21, 50) g ON id = g
        WHEN MATCHED THEN UPDATE SET v = -v WHEN NOT MATCHED THEN INSERT VALUES (g, g)""",
        "Merge on t",
        30,
    ),
    "do update": (insert(21, 50) + " ON CONFLICT (id) DO UPDATE SET v = -t.v", "Insert on t", 30),
    "do nothing": (insert(21, 50) + " ON CONFLICT DO NOTHING", "Insert on t", 20),
    "unread cte": (f"WITH w AS ({insert(31, 60)}) SELECT 1", "Insert on t", 30),
    "read cte": (f"WITH w AS ({insert(31, 60)} RETURNING id) SELECT count(*) FROM w", "Insert on t", 30),
    "in a function": (f"DO $$ BEGIN FOR i IN 31..60 LOOP {insert('i', 'i')}; END LOOP; END $$", "Insert on t", 30),
}


@pytest.mark.parametrize("name", WRITES)
def test_each_way_of_writing(session, reader, name):
    sql, node, loops = WRITES[name]
    if name == "merge" and session.version < 15:
        pytest.skip("MERGE is new in 15")
    create_table(session, rows=30)
    assert session.value("SELECT routine_owner('t_slow')") == "core"
    session.run(f"BEGIN; {sql}; ROLLBACK")
    begin_sleeping(session, reader)
    assert_in_both(session, reader, profile_of(session, sql), node, loops)


def test_a_sessions_first_insertion_stays_with_the_node(session):
    create_table(session)
    assert index_loops(profile_of(session, insert(1, 50))) == {"t_pkey": 49, "t_slow": 49}
    assert index_loops(profile_of(session, "INSERT INTO t VALUES (0, 0)")) == {"t_pkey": 1, "t_slow": 1}
    assert index_loops(profile_of(session, "DELETE FROM t")) == {}


@pytest.mark.parametrize("condition", ["", " WHERE v = id"])
def test_copy(session, reader, condition):
    sql = "COPY t FROM STDIN" + condition
    create_table(session)
    begin_sleeping(session, reader)
    with session.connection.cursor() as cursor:
        cursor.copy_expert(sql, io.StringIO("".join(f"{i}\t{i}\n" for i in range(30))))
    assert_in_both(session, reader, last_profile(session), sql, 30)


def test_the_history_needs_no_profile(session, reader):
    create_table(session)
    session.run("SET pg_tsc_instr.profile = off")
    session.run(insert(0, 0))
    begin_sleeping(session, reader)
    session.run(insert(1, 40))
    assert_history_has_sleeps(reader, slept_ms(session), "INSERT INTO t", "Plan", "Insert on t", "t_slow")
    assert statement(reader, "INSERT INTO t").chiefly.startswith("t_slow: Timeout:PgSleep")
    assert statement(reader, "INSERT INTO t").calls == 1


@pytest.mark.parametrize("copies", [False, True])
def test_an_insertion_counts_for_its_index_and_its_table(session, reader, copies):
    session.run('DROP SCHEMA IF EXISTS "a.b" CASCADE; CREATE SCHEMA "a.b"')
    create_table(session)
    session.run(
        'ALTER INDEX t_slow RENAME TO "T slow"; ALTER TABLE t SET SCHEMA "a.b"; SET search_path = "a.b", public'
    )
    session.run(insert(0, 0))
    begin_sleeping(session, reader)
    if copies:
        session.connection.cursor().copy_expert(
            "COPY t FROM STDIN", io.StringIO("".join(f"{g}\t{g}\n" for g in range(1, 61)))
        )
    else:
        session.run(insert(1, 60))
    for what, name in ("index", '"a.b"."T slow"'), ("table", '"a.b".t'):
        seconds = dict(reader.run(f"SELECT name, seconds FROM pg_tsc_top_by('{what}')"))
        assert 1000 * seconds[name] >= History(reader).one("T slow").self_ms - 1 > 100


def test_the_profile_needs_no_history(session):
    create_table(session)
    session.run("SET pg_tsc_instr.history = off; RESET pg_tsc_instr.profile; SET pg_tsc_instr.profile = 'explain'")
    assert index_loops(profile_of(session, "EXPLAIN ANALYZE " + insert(1, 50))) == {"t_pkey": 49, "t_slow": 49}


def test_partitions(session, reader):
    create_partitions(session, 4)
    loops = index_loops(profile_of(session, insert(50, 299)))
    assert loops == {f"t{i}_{name}": n for i, n in enumerate([49, 99, 99]) for name in ("pkey", "slow")}
    begin_sleeping(session, reader)
    profile = profile_of(session, insert(10, 39))
    ms = slept_ms(session)
    assert_has_sleeps(profile.one("t0_slow"), ms, profile)
    assert_history_has_sleeps(reader, ms, "Insert on t", "t0_slow")


def test_updates_of_partitions(session, connect):
    create_partitions(session, 4)
    session.run(insert(0, 199))
    loops = index_loops(profile_of(connect("sleepy", ALL), "UPDATE t SET v = -1 - v"))
    assert loops == {"t0_pkey": 99, "t0_slow": 99, "t1_pkey": 99, "t1_slow": 99}

    # The rows move to partitions that are targets of the UPDATE too, but have no rows yet.
    loops = index_loops(profile_of(connect("sleepy", ALL), "UPDATE t SET id = id + 200"))
    assert sorted(loops) == ["t2_pkey", "t2_slow", "t3_pkey", "t3_slow"] and min(loops.values()) >= 100 - 4


def test_a_watcher_sees_the_index(session, reader):
    create_table(session)
    session.run(insert(0, 0))
    session.set({"sleepy.support_us": 20000})
    with waiting(session, insert(1, 100000), reader):
        readings = [Profile(reader, session.pid) for _ in range(20)]
    assert any(profile.active()[-2:] == ["Insert on t", "t_slow"] for profile in readings), readings[-1]


def test_an_error_inside_an_index(session, reader):
    create_table(session)
    session.run(insert(0, 0))
    profile = profile_of_failure(session, insert(-3, 0), psycopg2.errors.UniqueViolation)
    assert profile.active()[1:] == ["Insert on t", "t_pkey"]
    assert index_loops(profile) == {"t_pkey": 4, "t_slow": 3}

    # What follows a caught error is not taken for part of the index.
    reader.run("SELECT pg_tsc_history_reset()")
    session.run("SET sleepy.support_fails = on")
    block = f"DO $$ BEGIN {insert(1, 1)}; EXCEPTION WHEN data_exception THEN PERFORM pg_sleep(0.2); END $$"
    profile = profile_of(session, block)
    assert profile.one("t_slow").loops == 1 and not profile.children(profile.one("t_slow"))
    assert profile.one("SELECT pg_sleep").total_ms >= 195
    History(reader).assert_slept(200, "inline_code_block", "line 1: PERFORM", "SELECT pg_sleep", "Plan", "Result")


def test_an_index_keeps_its_row_through_reindex_concurrently(session, reader):
    create_table(session)
    session.run(insert(0, 0))
    begin_sleeping(session, reader)
    session.run(insert(1, 20))
    reader.run("REINDEX TABLE CONCURRENTLY t")
    session.set({"sleepy.support_us": 0})
    session.run(insert(21, 21))
    session.set({"sleepy.support_us": 5000})
    assert index_loops(profile_of(session, insert(22, 41))) == {"t_pkey": 20, "t_slow": 20}
    assert_history_has_sleeps(reader, slept_ms(session), "Insert on t", "t_slow")


def test_a_renamed_index_has_its_new_name_at_once(session, reader):
    create_table(session)
    session.run(insert(1, 5))
    session.run("ALTER INDEX t_slow RENAME TO t_renamed")
    session.run(insert(6, 6))
    begin_sleeping(session, reader)
    session.run(insert(7, 36))
    assert_history_has_sleeps(reader, slept_ms(session), "Insert on t", "t_renamed")


def test_another_roles_indexes_are_hidden(session, reader, connect):
    create_table(session)
    session.run(
        f"""CREATE ROLE visitor LOGIN;
        CREATE FUNCTION fill() RETURNS void SECURITY DEFINER LANGUAGE plpgsql AS 'BEGIN {insert(1, 30)}; END'"""
    )
    visitor = connect("sleepy", ALL)
    visitor.run("SET SESSION AUTHORIZATION visitor")
    begin_sleeping(visitor, reader)
    assert index_loops(profile_of(visitor, "SELECT fill()")) == {}
    assert History(reader).all("t_slow") and not History(visitor).all("t_slow")


def test_mode_off_hooks_no_index_and_no_mode_hooks_a_catalogs(session):
    create_table(session)
    session.set_mode("off")
    session.run(insert(1, 5))
    with session.connection.cursor() as cursor:
        cursor.copy_expert("COPY t FROM STDIN", io.StringIO("6\t6\n"))
    assert session.value("SELECT routine_owner('t_slow')") == "core"
    session.set_mode("auto")
    session.run(insert(7, 7))
    assert session.value("SELECT routine_owner('t_slow')") == "other"
    session.run("UPDATE pg_class SET relpages = relpages WHERE oid = 't'::regclass")
    assert session.value("SELECT routine_owner('pg_class_oid_index')") == "core"


def test_an_unknown_access_method_is_left_alone(session):
    create_table(session)
    session.run(
        """CREATE FUNCTION own_handler(internal) RETURNS index_am_handler LANGUAGE internal AS 'gisthandler';
        CREATE ACCESS METHOD own TYPE INDEX HANDLER own_handler;
        CREATE OPERATOR CLASS own_ops DEFAULT FOR TYPE box USING own AS OPERATOR 3 &&,
            FUNCTION 1 gist_box_consistent, FUNCTION 2 gist_box_union, FUNCTION 5 gist_box_penalty,
            FUNCTION 6 gist_box_picksplit, FUNCTION 7 gist_box_same;
        CREATE INDEX t_own ON t USING own (box(point(id, id)))"""
    )
    assert index_loops(profile_of(session, insert(1, 5))) == {"t_pkey": 4, "t_slow": 4}
    assert session.value("SELECT routine_owner('t_own')") == "core"


def test_another_modules_routine_is_left_alone(session):
    create_table(session)
    session.run(insert(0, 0))
    session.run("SELECT wrap_index('t_slow')")
    assert index_loops(profile_of(session, insert(1, 5))) == {"t_pkey": 5, "t_slow": 5}
    assert session.value("SELECT routine_owner('t_slow')") == "sleepy"


def test_more_indexes_than_the_history_has_calls_lose_no_time(session, reader):
    session.run("CREATE TABLE t (id int, v int) PARTITION BY HASH (id)")
    session.run("; ".join(["CREATE INDEX ON t USING hash (v sleepy_hash)"] + ["CREATE INDEX ON t (id)"] * 29))
    for i in range(80):
        session.run(f"CREATE UNLOGGED TABLE t{i} PARTITION OF t FOR VALUES WITH (MODULUS 80, REMAINDER {i})")
    session.run("SET pg_tsc_instr.profile = off")
    begin_sleeping(session, reader, 200)
    session.run(insert(1, 1000))
    history = History(reader)
    node = history.one("Insert on t")
    assert node.total_ms >= 0.8 * slept_ms(session) - history.slack_ms, history
    assert sum(row.kind == "index" and row.above is node for row in history.rows) >= 10
    assert statement(reader, "INSERT INTO t").calls == 1
