"""The build, the version number and the manual."""

import graphlib
import json
import os
import re
import subprocess
import sys

import pytest

from harness import ROOT, Cluster

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_version_is_the_same_everywhere(db):
    version = re.search(r"default_version = '(.*)'", (ROOT / "pg_tsc_instr.control").read_text())[1]
    meta = json.loads((ROOT / "META.json").read_text())
    provided = meta["provides"]["pg_tsc_instr"]
    assert {meta["version"], provided["version"], db.status()["version"]} == {version}
    assert (ROOT / provided["file"]).is_file()
    assert (ROOT / "debian/changelog").read_text().startswith(f"pg-tsc-instr ({version})")
    spec = (ROOT / "rpm/pg_tsc_instr.spec").read_text()
    assert re.search(r"^Version: +(.*)", spec, re.M)[1] == re.search(r"^\* .* - (.*)-\d+$", spec, re.M)[1] == version
    assert set(re.findall(r"\d+\.\d+\.\d+", (ROOT / "docs/packages.md").read_text())) == {version}


def test_the_changelog_has_each_version_newest_first():
    versions = [script.stem.split("--")[-1] for script in (ROOT / "sql").glob("pg_tsc_instr--*.sql")]
    versions.sort(key=lambda version: [*map(int, version.split("."))], reverse=True)
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M) == versions


@pytest.mark.parametrize("version", ["13.9", "20devel"])
def test_other_versions_are_refused(version):
    make = subprocess.run(
        ["make", "-n", f"PG_CONFIG=echo PostgreSQL {version}"], cwd=ROOT, capture_output=True, text=True
    )
    assert make.returncode != 0 and "needs PostgreSQL 14 to 19" in make.stderr


@pytest.mark.parametrize(
    "command, version, error",
    [
        ("image", "17.2", "an image needs PostgreSQL 18 or later"),
        ("rpm", "13.9", "needs PostgreSQL 14 to 19"),
        ("image 18", "18.0", "PG_CONFIG picks the version"),
        ("rpm 18", "18.0", "PG_CONFIG picks the version"),
        ("test-packages msi", "18.0", "The kinds are zip, deb, rpm, image and git"),
    ],
)
def test_a_package_that_cannot_be_made_is_refused(tmp_path, command, version, error):
    pg_config = tmp_path / "pg_config"
    pg_config.write_text(f"#!/bin/sh\necho PostgreSQL {version}\n")
    pg_config.chmod(0o755)
    env = os.environ | {"PG_CONFIG": str(pg_config), "PG_IS_PREPARED": "1"}
    run = subprocess.run(f"scripts/{command}".split(), cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 1 and error in run.stderr


def test_a_test_that_hangs_is_stopped_with_its_name():
    hanging = "test/server/test_project.py::test_the_version_is_the_same_everywhere"
    hang = "import subprocess, time; subprocess.run = lambda *a, **k: time.sleep(600); import pytest; pytest.main()"
    command = [sys.executable, "-B", "-c", hang, "-o", "addopts=-p no:cacheprovider", hanging]
    env = os.environ | {"TEST_SECONDS": "1", "STRESS_SECONDS": "0", "PYTEST_ADDOPTS": ""}
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1 and f"{hanging} was stopped after 1 s" in run.stderr


def test_each_subsystem_includes_only_those_below_it():
    layers = ["clock", "statement", "sampler", "timing", "profile", "history", "output", "hooks", "functions"]
    assert sorted(layers) == sorted(path.name for path in (ROOT / "src").iterdir() if path.is_dir())
    includes = {
        str(path.relative_to(ROOT / "src")): [
            name for name in re.findall(r'^#include "(.*)"', path.read_text(), re.M) if (ROOT / "src" / name).exists()
        ]
        for path in (ROOT / "src").glob("*/*.[ch]")
    }
    for file, names in includes.items():
        above = layers[layers.index(file.split("/")[0]) + 1 :]
        assert [name for name in names if name.split("/")[0] in above] == [], file
    assert len(list(graphlib.TopologicalSorter(includes).static_order())) >= len(includes)


def paste(cluster, database, sql, cwd):
    """Runs SQL in one psql session. Returns its output, and its errors but for the one that an example is about."""
    psql = ["psql", "-Xq", "-h", cluster.data, "-d", database]
    result = subprocess.run(psql, input=sql, text=True, capture_output=True, cwd=cwd, check=True)
    errors = re.findall(r"(?:ERROR|error): +(.*)", result.stderr)
    if "statement_timeout" in sql:
        errors.remove("canceling statement due to statement timeout")
    return result.stdout, errors


def examples(page):
    return "".join(re.findall(r"```sql\n(.*?)```", page.read_text(), re.S))


def test_each_pages_sql_runs_in_order_and_leaves_no_setting_behind(db, tmp_path):
    excused = [] if db.status()["frequency_hz"] else ["no usable cycle counter"]
    left_behind = "SELECT 'left: ' || name FROM pg_settings WHERE source = 'session';"
    pages = [sql for page in PAGES if (sql := examples(page))]
    assert len(pages) >= 5
    with Cluster(
        "manual", ["shared_preload_libraries = 'auto_explain, pg_tsc_instr'"]
    ) as cluster, cluster.connect() as session:
        for sql in pages:
            session.run("DROP DATABASE IF EXISTS shop")
            session.run("CREATE DATABASE shop")
            install = "" if "CREATE EXTENSION" in sql else "CREATE EXTENSION pg_tsc_instr;"
            output, errors = paste(cluster, "shop", install + sql + left_behind, tmp_path)
            assert [error for error in errors if not any(words in error for words in excused)] == [], sql
            assert "left: " not in output, sql


def test_readme_works_in_an_empty_database(preloaded_cluster, tmp_path):
    with preloaded_cluster.connect() as session:
        session.run("CREATE DATABASE readme")
    before = "CREATE EXTENSION pg_tsc_instr; SELECT pg_tsc_history_reset(); SELECT pg_sleep(0.2);"
    output, errors = paste(preloaded_cluster, "readme", before + examples(ROOT / "README.md"), tmp_path)
    assert errors == [] and "slowdown" in output and "total_ms" in output and "SELECT" in output.split("chiefly")[1]
    assert "Timeout:PgSleep" in (tmp_path / "report.html").read_text()


def test_the_manual_solves_its_incidents(cluster, connect, tmp_path):
    connect().run("CREATE DATABASE incident")
    output, _ = paste(cluster, "incident", examples(ROOT / "docs/profile.md"), tmp_path)
    _, delete, function, insert, scan, pooled = output.split("self_ms")
    assert re.search(r"Commit.*Seq Scan on items[^\n]*\| +50 \| +0 \|", delete, re.S)
    assert re.search(r"cancelled.*settle.*line 6: .*Seq Scan on items", function, re.S)
    assert re.search(r"Insert on reviews.*reviews_tags_idx[^\n]*\| +49999", insert, re.S)
    assert re.search(r"Seq Scan on reviews.*to_tsvector[^\n]*\| +50000", scan, re.S)
    assert "SELECT count(*) FROM items" in pooled
    assert json.loads((tmp_path / "profile.json").read_text())[0]["Query Text"] == "SELECT count(*) FROM items"
    assert "Seq Scan on items" in (tmp_path / "profile.svg").read_text()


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
        assert f"{float(slowdown):.2f} times" in (ROOT / "README.md").read_text()
