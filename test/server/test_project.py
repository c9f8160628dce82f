"""The build, the version number and the manual."""

import json
import re
import subprocess

import pytest

from harness import ROOT, Cluster

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_version_is_the_same_everywhere(db):
    version = re.search(r"default_version = '(.*)'", (ROOT / "pg_tsc_instr.control").read_text())[1]
    meta = json.loads((ROOT / "META.json").read_text())
    provided = meta["provides"]["pg_tsc_instr"]
    assert {meta["version"], provided["version"], db.status()["version"]} == {version}
    assert (ROOT / provided["file"]).is_file()
    assert (ROOT / "debian/changelog").read_text().startswith(f"pg-tsc-instr ({version})")


@pytest.mark.parametrize("version", ["13.9", "20devel"])
def test_other_versions_are_refused(version):
    make = subprocess.run(
        ["make", "-n", f"PG_CONFIG=echo PostgreSQL {version}"], cwd=ROOT, capture_output=True, text=True
    )
    assert make.returncode != 0 and "needs PostgreSQL 14 to 19" in make.stderr


def test_sql_in_the_manual_runs(db, tmp_path):
    has_counter = db.status()["frequency_hz"] is not None
    settings = ["shared_preload_libraries = auto_explain"]
    with Cluster("manual", settings) as cluster:
        with cluster.connect() as session:
            session.run("CREATE DATABASE shop")
        psql = ["psql", "-Xq", "-h", cluster.data, "-d", "shop", "-v", "ON_ERROR_STOP=1"]
        examples = [sql for page in PAGES for sql in re.findall(r"```sql\n(.*?)```", page.read_text(), re.S)]
        assert len(examples) >= 10
        for sql in examples:
            subprocess.run(
                [*psql, "-c", "CREATE EXTENSION IF NOT EXISTS pg_tsc_instr"], capture_output=True, check=True
            )
            if "CREATE EXTENSION" in sql:
                sql = "DROP EXTENSION pg_tsc_instr;" + sql
            result = subprocess.run(psql, input=sql, text=True, capture_output=True, cwd=tmp_path)
            needs_counter = not has_counter and "no usable cycle counter" in result.stderr
            assert result.returncode == 0 or needs_counter, sql + result.stderr


def paste(cluster, connect, database, page):
    """Runs a page's SQL in one psql session, in an empty database of a server that preloads nothing."""
    connect().run(f"CREATE DATABASE {database}")
    sql = "".join(re.findall(r"```sql\n(.*?)```", (ROOT / page).read_text(), re.S))
    psql = ["psql", "-Xq", "-h", cluster.data, "-d", database, "-v", "ON_ERROR_STOP=1"]
    return subprocess.run(psql, input=sql, text=True, stdout=subprocess.PIPE, check=True).stdout


def test_readme_works_in_an_empty_database(cluster, connect):
    output = paste(cluster, connect, "readme", "README.md")
    assert "self_ms" in output and "Nested Loop" in output.split("self_ms")[1] and "below_ns" in output


def test_the_manual_finds_the_unindexed_foreign_key(cluster, connect):
    profile = paste(cluster, connect, "incident", "docs/profile.md").split("self_ms")[1]
    assert re.search(r"Trigger for constraint.*Seq Scan on items[^\n]*\| +50 \| +1000 \|", profile, re.S)


def test_links_in_the_manual_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []

    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_readme_repeats_the_benchmark():
    table = (ROOT / "docs/benchmark.md").read_text().split("<!-- bench: overhead -->")[1]
    for variant in ("stock", "auto", "tsc"):
        slowdown = re.search(rf"^\| {variant} +\| (\S+)", table, re.M)[1]
        assert f"{slowdown} times" in (ROOT / "README.md").read_text()
