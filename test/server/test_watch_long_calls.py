"""A watcher is right while the backend is inside one long call, and passes no boundary at which to say more."""

import time

import pytest

from profiles import Profile, running, waiting, watch_until, watchable_cluster

cluster = watchable_cluster(
    schema="""
    CREATE FUNCTION doze(us int, account int, per_row int) RETURNS bool AS 'meddler', 'meddler_doze'
    LANGUAGE C IMMUTABLE COST 0.99;
    CREATE TABLE many AS SELECT g AS id FROM generate_series(1, 300000) g;

    -- An operator class whose hash function sleeps, and with it an index scan.
    CREATE FUNCTION slow_hash(a int) RETURNS int AS 'meddler', 'meddler_slow_hash' LANGUAGE C IMMUTABLE;
    CREATE OPERATOR CLASS slow_hash_ops FOR TYPE int USING hash AS OPERATOR 1 =, FUNCTION 1 slow_hash(int);
    SET test.nap = 0;
    CREATE TABLE hashed AS SELECT 1 AS id;
    CREATE INDEX ON hashed USING hash (id slow_hash_ops);
    """
)

ONLY_BITMAPS = {"enable_seqscan": "off", "enable_indexscan": "off", "enable_indexonlyscan": "off"}


@pytest.fixture(params=["auto", "tsc"])
def db(connect, request):
    return connect(options=f"-c pg_tsc_instr.mode={request.param}")


@pytest.fixture
def watcher(connect):
    return connect()


def has_waits(session):
    return "auto" in session.connection.dsn


def waits(row):
    """Any row may have to read the catalog, or a first page."""
    return [name for name in row.waits if not name.startswith(("IO:", "LWLock:"))]


def test_second_of_two_after_triggers(db, watcher):
    """Neither runs a statement."""
    define = """CREATE FUNCTION pg_temp.{}() RETURNS trigger LANGUAGE plpgsql
        AS 'DECLARE v text := {}; BEGIN RETURN NULL; END'"""
    db.run("CREATE TEMP TABLE t (id int)")
    for name, call in (("first", "pg_sleep(0.3)"), ("second", "pg_advisory_xact_lock(1)")):
        db.run(define.format(name, call))
        db.run(f"CREATE TRIGGER {name} AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION pg_temp.{name}()")
    watcher.run("SELECT pg_advisory_lock(1)")
    with waiting(db, "INSERT INTO t VALUES (1)", watcher, "advisory"):
        time.sleep(0.15)
        profile = Profile(watcher, db.pid).assert_adds_up()
    first, second = profile.one("first"), profile.one("second")
    for row in (first, second):
        trigger = profile.outer(row)
        assert (trigger.label, trigger.loops, trigger.active) == (f"Trigger {row.label}", 1, row is second)
    assert first.self_ms >= 295 and second.self_ms >= 145
    if has_waits(db):
        assert (waits(first), waits(second)) == (["Timeout:PgSleep"], ["Lock:advisory"])


def test_scan_that_returns_no_rows_shows_its_waits(connect, watcher):
    session = connect()
    with running(session, "SELECT FROM many WHERE NOT doze(2000, 0, id) OR pg_sleep(0.002) IS NULL"):
        profile = watch_until(watcher, session.pid, lambda profile: profile.top.total_ms > 500)
    scan = profile.assert_adds_up().one("Seq Scan on many")
    assert min(scan.waits["Extension:Extension"], scan.waits["Timeout:PgSleep"]) > 0.25 * scan.self_ms


def test_finished_bitmap_index_scan(db, watcher):
    db.set(ONLY_BITMAPS | {"test.nap": 0.2})
    watcher.run("SELECT pg_advisory_lock(1)")
    with waiting(db, "SELECT FROM hashed WHERE id = 1 AND pg_advisory_xact_lock(id) IS NULL", watcher, "advisory"):
        time.sleep(0.1)
        profile = Profile(watcher, db.pid).assert_adds_up()
    index, heap = profile.one("Bitmap Index Scan"), profile.one("Bitmap Heap Scan")
    assert (index.loops, index.rows, index.active, heap.active) == (1, 1, False, True)
    assert index.self_ms >= 195 and heap.self_ms >= 95
    if has_waits(db):
        assert (waits(index), waits(heap)) == (["Timeout:PgSleep"], ["Lock:advisory"])


def test_running_bitmap_index_scan(db, watcher):
    db.set(ONLY_BITMAPS | {"test.nap": 600})
    with waiting(db, "SELECT FROM hashed WHERE id = 1", watcher):
        time.sleep(0.1)
        index = Profile(watcher, db.pid).assert_adds_up().one("Bitmap Index Scan")
    assert index.active and index.self_ms >= 95

    # Its own profile of the cancelled statement agrees.
    index = Profile(db).assert_adds_up().one("Bitmap Index Scan")
    assert index.active and index.self_ms >= 95
    assert not has_waits(db) or waits(index) == ["Timeout:PgSleep"]
