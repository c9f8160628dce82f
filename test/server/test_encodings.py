"""Whatever was recorded, and wherever, a reader in any encoding can fetch it and cut it."""

import pytest

from harness import Cluster
from histories import history_cluster

ENCODINGS = ["UTF8", "WIN1252", "EUC_JP", "SQL_ASCII"]
READERS = [(encoding, "UTF8") for encoding in ENCODINGS]
READERS += [("UTF8", "LATIN1"), ("UTF8", "SJIS"), ("SQL_ASCII", "LATIN1"), ("SQL_ASCII", "SJIS")]
CALLS = ["top()", "history_nodes()", "history_stacks()", "timeline()", "report()", "activity()", "status()"]

cluster = history_cluster("pg_tsc_instr.profile = all")


@pytest.fixture(scope="module")
def recorded(cluster):
    """Fills the history from databases of each encoding, of which one is then dropped."""
    with cluster.connect() as admin:
        for name, encoding in [("Área", "UTF8"), *zip(ENCODINGS, ENCODINGS)]:
            admin.run(f'CREATE DATABASE "{name}" ENCODING {encoding} TEMPLATE template0')
            with cluster.connect(dbname=name) as session:
                session.run("CREATE EXTENSION pg_tsc_instr")
        admin.run("SELECT pg_tsc_history_reset()")
        for database, client, alias in [
            ("Área", "UTF8", "dropped Área"),
            ("UTF8", "UTF8", "unicode é表"),
            ("EUC_JP", "UTF8", "japanese 表"),
            ("SQL_ASCII", "UTF8", "bytes Área"),
            ("SQL_ASCII", "LATIN1", "latin é and more"),
        ]:
            with cluster.connect(dbname=database, client_encoding=client) as session:
                session.run(f'SELECT pg_sleep(0.1) AS "{alias}"' + ", 1" * (client == "LATIN1"))
        admin.run('DROP DATABASE "Área" WITH (FORCE)')


def aliases(session):
    return {
        query.split('"')[1] for query, in session.run("SELECT query FROM pg_tsc_top() WHERE query ~ '^SELECT pg_sl'")
    }


@pytest.mark.parametrize("database, client", READERS)
def test_every_function_can_be_fetched_and_cut(cluster, recorded, database, client):
    with cluster.connect(dbname=database, client_encoding=client, options="-c pg_tsc_instr.history=off") as session:
        for call in CALLS:
            session.run(f"SELECT * FROM pg_tsc_{call}")
        assert len(aliases(session)) == 5
        assert session.run("SELECT left(query, n), right(query, n) FROM pg_tsc_top(), generate_series(1, 60) n")
        assert session.value("SELECT pg_tsc_flamegraph(s) FROM pg_tsc_history_stacks() s").isascii()


@pytest.mark.parametrize(
    "database, client, expected",
    [
        ("UTF8", "UTF8", {"dropped Área", "unicode é表", "japanese 表", "bytes Área", "latin ? and more"}),
        ("UTF8", "LATIN1", {"dropped Área", "unicode é?", "japanese ?", "bytes Área", "latin ? and more"}),
        ("WIN1252", "UTF8", {"dropped Área", "unicode é?", "japanese ?", "bytes Área", "latin é and more"}),
        ("SQL_ASCII", "UTF8", {"dropped ?rea", "unicode ??", "japanese ?", "bytes ?rea", "latin ? and more"}),
    ],
)
def test_only_what_the_reader_cannot_have_is_replaced(cluster, recorded, database, client, expected):
    with cluster.connect(dbname=database, client_encoding=client, options="-c pg_tsc_instr.history=off") as session:
        assert aliases(session) == expected


def test_a_profile_with_a_name_that_the_client_lacks(cluster):
    with cluster.connect(client_encoding="LATIN1") as session:
        session.run(r'CREATE TEMP TABLE U&"é\8868" AS SELECT 1 AS id')
        session.run(r'TABLE U&"é\8868"')
        assert 'Seq Scan on "é?"' in [label for label, in session.run("SELECT label FROM pg_tsc_profile_nodes()")]
        assert "é?" in session.value("SELECT pg_tsc_profile_json()::text")
        assert any("é?" in stack for stack, in session.run("SELECT pg_tsc_stacks()"))


def test_advice_never_misspells_a_library():
    with Cluster("misspelt") as plain, plain.connect(client_encoding="LATIN1") as session:
        session.run("CREATE EXTENSION pg_tsc_instr")
        session.run(r"ALTER DATABASE postgres SET session_preload_libraries = U&'/\8868/auto_explain'")
        assert "cannot show" in session.status()["advice"] and "ALTER" not in session.status()["advice"]
