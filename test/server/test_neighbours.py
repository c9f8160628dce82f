"""Real extensions beside this one, each where the server has it. docs/loading.md names them."""

from pathlib import Path

import pytest

from harness import PARALLEL, Cluster, find, library
from plans import assert_same_as_core, assert_slept

# In an order that they accept: pg_stat_kcache needs pg_stat_statements before it.
NEIGHBOURS = ["pg_stat_statements", "pg_stat_kcache", "pg_qualstats", "pg_wait_sampling", "pgaudit", "hypopg"]
SETTINGS = ["jit = off", "autovacuum = off", "max_parallel_workers_per_gather = 0"]

SCAN = "SELECT count(*) FROM t WHERE id > 50000"
SLEEPY = "SELECT count(*) FROM t WHERE id <> 150000 OR pg_sleep(0.1) IS NULL"


def installed():
    return [name for name in NEIGHBOURS if Path(library(name)).exists()]


def need(name):
    if name not in installed():
        pytest.skip(f"this server has no {name}")


@pytest.fixture(scope="module", params=["first", "last"])
def street(request):
    """A server that preloads them all, with this library first or last."""
    names = ["pg_tsc_instr", *installed()] if request.param == "first" else [*installed(), "pg_tsc_instr"]
    with Cluster(f"street_{request.param}", [f"shared_preload_libraries = '{','.join(names)}'", *SETTINGS]) as cluster:
        with cluster.connect() as session:
            for name in names:
                session.run(f"CREATE EXTENSION {name}")
            session.run("CREATE TABLE t AS SELECT generate_series(1, 200000) AS id")
            session.run("VACUUM FREEZE ANALYZE t")
        yield cluster


@pytest.fixture(params=["auto", "sampled"])
def session(request, street):
    with street.connect(options=f"-c pg_tsc_instr.mode={request.param}") as opened:
        yield opened


def test_plans_are_right(street):
    with street.connect() as session:
        assert_same_as_core(session, lambda: session.explain(SCAN, "BUFFERS"), ["auto", "sampled"])
        assert_slept(find(session.explain(SLEEPY), "t"), 100)
        session.set(PARALLEL)
        assert_same_as_core(session, lambda: session.explain(SCAN), ["auto", "sampled"])
        assert int(session.status()["queries_timed"]) > 0


def test_pg_stat_statements(session):
    need("pg_stat_statements")
    session.run("SELECT pg_stat_statements_reset(); SET pg_stat_statements.track = 'all'")
    session.explain(SLEEPY)
    assert session.value("SELECT max(total_exec_time) FROM pg_stat_statements WHERE NOT toplevel AND rows = 1") >= 100


def test_pg_stat_kcache(session):
    need("pg_stat_kcache")
    session.run("SET pg_stat_kcache.track = 'all'; SELECT pg_stat_kcache_reset()")
    session.explain(f"{SCAN} AND md5(id::text) <> ''")
    assert session.value("SELECT max(exec_user_time + exec_system_time) FROM pg_stat_kcache()") > 0.005


@pytest.mark.parametrize("statement", [SCAN, f"EXPLAIN ANALYZE {SCAN}"], ids=["plain", "explained"])
def test_pg_qualstats(session, statement):
    """It reads each node's counts of rows, for which it instruments plain statements too."""
    need("pg_qualstats")
    session.run("SELECT pg_qualstats_reset(); SET pg_qualstats.sample_rate = 1")
    session.run(statement)
    counts = session.run("SELECT execution_count, nbfiltered FROM pg_qualstats() WHERE lrelid = 't'::regclass")
    assert counts == [(200000, 50000)]


def test_pg_wait_sampling(session):
    need("pg_wait_sampling")
    session.explain(SLEEPY.replace("0.1", "0.3"))
    assert ("PgSleep",) in session.run("SELECT event FROM pg_wait_sampling_profile WHERE pid = %s", session.pid)


def test_pgaudit(session):
    need("pgaudit")
    session.set({"pgaudit.log": "read", "pgaudit.log_client": "on", "pgaudit.log_level": "notice"})
    session.explain(SCAN)
    assert sum("AUDIT" in notice and SCAN in notice for notice in session.notices) == 1


def test_hypopg(session):
    """A hypothetical index shows in EXPLAIN, and stays out of a plan that runs."""
    need("hypopg")
    query = "SELECT * FROM t WHERE id = 7"
    session.run("SELECT hypopg_create_index('CREATE INDEX ON t (id)')")
    assert "Index" in session.value(f"EXPLAIN {query}")
    assert find(session.explain(query), "Seq Scan")["Actual Rows"] == 1
    session.run("SET pg_qualstats.sample_rate = 0")
    assert session.value("SELECT median_ms FROM pg_tsc_compare(%s, 1)", query) > 0
