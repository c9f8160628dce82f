"""pg_tsc_profile_json(): the same profile in EXPLAIN's shape, which pev2 opens."""

import json
import os
import re
from pathlib import Path

import pytest

from browser import dom_of
from harness import PARALLEL, find, nodes, total_ms
from profiles import last_profile, waiting, watch_until, watchable_cluster

cluster = watchable_cluster(
    "compute_query_id = on",
    schema="""
    CREATE TABLE "odd ""one"" on it" AS TABLE dims; CREATE INDEX "odd using" ON "odd ""one"" on it" (id);
    CREATE TABLE many AS SELECT generate_series(1, 30000) AS id; ANALYZE many;
    CREATE FUNCTION check_all(seconds float8) RETURNS bigint LANGUAGE plpgsql PARALLEL SAFE AS $$ BEGIN
        RETURN (SELECT count(*) FROM dims WHERE id <> 100 OR pg_sleep(seconds) IS NULL);
    END $$;
    """,
)

# The dear scan runs three times, deep within a CTE.
NESTED = "WITH c AS MATERIALIZED (SELECT check_all({}) FROM many WHERE id <= 3) SELECT * FROM c a, c b"


@pytest.fixture
def db(connect):
    return connect()


def as_json(session, pid=None):
    return session.value("SELECT pg_tsc_profile_json(%s)", pid)


def own_ms(node):
    return total_ms(node) - sum(total_ms(child) for child in node.get("Plans", []))


def test_it_has_the_profiles_rows(db):
    db.run(NESTED.format(0.01))
    (profile,), rows = as_json(db), last_profile(db).rows
    assert [(node["Kind"], node["Label"]) for node in nodes(profile)] == [(row.kind, row.label) for row in rows]
    for node, row in zip(nodes(profile), rows):
        assert own_ms(node) == pytest.approx(row.self_ms, abs=1e-6) and node["Self Time"] == row.self_ms
        assert node["Actual Rows"] * node["Actual Loops"] == pytest.approx(row.rows or 0)
        assert node.get("Waits", {}) == (row.waits or {})
    scan = next(node for node in nodes(profile) if node.get("Relation Name") == "dims")
    assert (scan["Node Type"], scan["Actual Loops"], scan["Actual Rows"]) == ("Seq Scan", 3, 199)
    assert (profile["Execution Time"], profile["Outcome"]) == (rows[0].total_ms, "finished")


def test_names_are_taken_apart(db):
    db.set({"enable_seqscan": "off", "enable_bitmapscan": "off"})
    db.run('SELECT a FROM "odd ""one"" on it" x WHERE id = 1')
    scan = find(as_json(db)[0], "Index Scan")
    assert (scan["Index Name"], scan["Relation Name"], scan["Alias"]) == ('"odd using"', '"odd ""one"" on it"', "x")


@pytest.mark.parametrize("prefix", ["", "EXPLAIN ANALYZE "])
def test_query_id_is_cores(db, prefix):
    expected = db.explain("TABLE dims", "VERBOSE")["Query Identifier"]
    db.run(f"{prefix}TABLE dims")
    assert as_json(db)[0]["Query Identifier"] == expected
    db.run("SET compute_query_id = off")
    db.run(f"{prefix}TABLE dims")
    assert "Query Identifier" not in as_json(db)[0]


def test_nothing_to_show_is_null(db):
    assert as_json(db) is None and "no profile" in db.notices[-1]


def test_parallel_plan_adds_up_to_its_elapsed_time(db):
    db.set(PARALLEL)
    db.run("SELECT count(*) FROM many WHERE id % 3000 <> 0 OR check_all(0.03) > 0")
    (profile,) = as_json(db)
    assert min(map(own_ms, nodes(profile))) > -1e-6
    assert total_ms(profile["Plan"]) == pytest.approx(profile["Execution Time"])


PAGE = """<!doctype html><meta charset="utf-8">
<link rel="stylesheet" href="{modules}/bootstrap/dist/css/bootstrap.min.css">
<link rel="stylesheet" href="{modules}/pev2/dist/pev2.css">
<script src="{modules}/vue/dist/vue.global.prod.js"></script>
<script src="{modules}/pev2/dist/pev2.umd.js"></script>
<div id="app" style="height: 100vh; display: flex"></div>
<script>Vue.createApp(pev2.Plan, {{planSource: {source}, planQuery: ""}}).mount("#app")</script>
"""


@pytest.fixture
def slowest_in_pev2(tmp_path):
    """Returns the text of the nodes to which pev2 gives its mark for the slowest."""
    if "PEV2_MODULES" not in os.environ:
        pytest.skip("scripts/with-pev2 provides pev2 and a browser")

    def open_in_browser(profile):
        page = tmp_path / "pev2.html"
        modules = Path(os.environ["PEV2_MODULES"]).as_uri()
        page.write_text(PAGE.format(modules=modules, source=json.dumps(json.dumps(profile))))
        dom = dom_of(page, "--window-size=1600,1200")
        boxes = re.split(r'class="[^"]*\bplan-node\b(?!-)', dom)[1:]
        assert len(boxes) >= len(list(nodes(profile[0])))
        return [" ".join(re.sub(r"^[^>]*>|<[^>]*>", " ", box).split()) for box in boxes if re.search(SLOWEST, box)]

    return open_in_browser


# The clock in pev2's darkest colour, which a node gets for over 90% of the time.
SLOWEST = r'class="[^"]*\bc-4\b[^"]*"[^>]*>\s*<svg[^>]*data-icon="clock"'


@pytest.mark.parametrize("state", ["finished", "cancelled", "running"])
def test_pev2_shows_the_slowest_node(db, connect, slowest_in_pev2, state):
    watcher = connect()
    db.run(NESTED.format(0))
    if state == "finished":
        db.run(NESTED.format(0.5))
        profile = as_json(db)
    else:
        with waiting(db, NESTED.format(600), watcher):
            watch_until(watcher, db.pid, lambda profile: profile.top.total_ms > 1500)
            profile = as_json(watcher, db.pid)
        profile = profile if state == "running" else as_json(db)
    (box,) = slowest_in_pev2(profile)
    assert profile[0]["Outcome"] == state and re.match(r"Seq Scan .*on dims", box)
