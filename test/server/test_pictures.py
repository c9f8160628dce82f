"""The flame graph and the report: their figures, and what a browser makes of them."""

import re
from xml.etree import ElementTree

import psycopg2
import pytest

from browser import evaluate
from histories import History, findings, history_cluster, history_server, report
from history_file import CALL_COUNT, LINE, NODE, OTHER, PLAN, STATEMENT, HistoryFile, present_beat
from plans import wait_until
from profiles import waiting

ODD = "<script>a&b</script>"
cluster = history_cluster(
    schema=f"""CREATE TABLE "{ODD}" AS SELECT 1 AS id; CREATE ROLE alice;
    CREATE FUNCTION settle() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_sleep(0.05);
        PERFORM nap(0.5, id) FROM "{ODD}";
    END $$"""
)

SVG = "{http://www.w3.org/2000/svg}"


def flamegraph(session, *stacks):
    return session.value("SELECT pg_tsc_flamegraph(s) FROM unnest(%s::text[]) s", list(stacks))


def frames(svg):
    """Returns each frame's title, with its depth, left edge, width and class."""
    return {
        frame.findtext(f"{SVG}title").replace("\xa0", " "): (
            int(frame.get("y")) // 22,
            *(float(frame.get(name)[:-1]) for name in ("x", "width")),
            frame.get("class"),
        )
        for frame in ElementTree.fromstring(svg).findall(f"{SVG}svg")
    }


def test_stacks_are_merged_and_laid_out(reader):
    svg = flamegraph(reader, "a;b 1000", None, "c;Lock:relation 3000", "a;x y 4000\r\n\na;b 1500.0\n", "a 500", "d 0")
    assert frames(svg) == {
        "all\n10.0 ms, 100.0%": (0, 0, 100, "via"),
        "a\n7.00 ms, 70.0%": (1, 0, 70, "via"),
        "x y\n4.00 ms, 40.0%": (2, 0, 40, "t0"),
        "b\n2.50 ms, 25.0%": (2, 40, 25, "t0"),
        "c\n3.00 ms, 30.0%": (1, 70, 30, "via"),
        "Lock:relation\n3.00 ms, 30.0%": (2, 70, 30, "t2"),
    }


@pytest.mark.parametrize("stacks", [[], [None], ["a 0"]])
def test_a_flame_graph_of_nothing_says_so(reader, stacks):
    assert "No time was recorded" in "".join(ElementTree.fromstring(flamegraph(reader, *stacks)).itertext())


@pytest.mark.parametrize("stack", ["a", "a;b ", "a -1", "a 1x", "a nan", "a 1e999"])
def test_what_is_no_stack_gets_the_remedy(reader, stack):
    with pytest.raises(psycopg2.errors.InvalidTextRepresentation, match="a space and a count"):
        flamegraph(reader, stack)


def test_any_label_stays_text_and_any_number_of_frames_stays_small(reader):
    svg = flamegraph(reader, f"{ODD} ]]> \" ' %s \x01 é \uffff \U0001f525 5")
    assert svg.isascii() and f"{ODD} ]]> \" ' %s é \ufffd \U0001f525\n0.005 ms, 100.0%" in frames(svg)
    svg = flamegraph(reader, ";".join(["<" * 100] * 20000) + " 1", *(f"{i} 0.001" for i in range(5000)))
    assert len(svg) < 700000 and len(frames(svg)) > 1


@pytest.mark.parametrize("dark", [False, True])
def test_a_profiles_flame_graph_in_a_browser(connect, tmp_path, dark):
    db = connect(options="-c pg_tsc_instr.profile=all")
    db.run(f'SELECT nap(0.3, id) FROM "{ODD}"')
    (page := tmp_path / "flames.svg").write_text(db.value("SELECT pg_tsc_flamegraph(s) FROM pg_tsc_stacks() s"))
    boxes = """all('svg > svg').map(
        e => [e.firstChild.textContent, e.children[1].getBoundingClientRect().width, style(e.children[1]).fill])"""
    others, paper, boxes = evaluate(
        page, f"[all('script, parsererror').length, style(page.documentElement).backgroundColor, {boxes}]", 360, dark
    )
    by_label = {title.split("\n")[0]: box for title, *box in boxes}
    scan, sleep = by_label[f'Seq Scan on "{ODD}"'], by_label["Timeout:PgSleep"]
    assert others == 0 and (brightness(paper) < 60) == dark
    assert 200 < sleep[0] <= scan[0] + 1 <= 365 and sleep[1] != scan[1]


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


def report_of(made):
    with history_server("made_up") as server:
        pass
    made.write(server.data)
    with history_server("made_up") as server, server.connect() as session:
        return report(session)


def lock_storm(reader, connect):
    holder, db = connect(), connect()
    holder.run(f'BEGIN; UPDATE "{ODD}" SET id = 1')
    with waiting(db, f'DELETE FROM "{ODD}"', reader, "transactionid"):
        wait_until(lambda: sum(row.self_ms for row in History(reader).all("Blocked by")) > 1500)
    holder.run("ROLLBACK")


def test_a_lock_storm_comes_first_and_is_no_slow_line(reader, connect):
    holder, db = connect(), connect()
    holder.run(f'BEGIN; LOCK "{ODD}"')
    with waiting(db, "SELECT settle()", reader, "relation"):
        wait_until(lambda: sum(row.self_ms for row in History(reader).all("Blocked by")) > 3000)
    (only,) = findings(report(reader))
    assert re.search(r"Waiting for a lock: [6-9]\d%.*BEGIN; LOCK.*idle in transaction.*SELECT settle", only)


def test_a_slow_line_comes_first(reader, connect):
    connect().run("SELECT settle()")
    assert re.search(
        r"slow line: [6-9]\d%.*line 3: PERFORM +of +settle.*Seq Scan on .*PgSleep", findings(report(reader))[0]
    )


def test_one_sample_gives_no_time_per_call():
    made = HistoryFile()
    top = made.name("SELECT", STATEMENT, id=1)
    for id, us in ((1, 2000), (2, 900000)):
        made.step(present_beat() - 3 + id)
        made.cell(plan := made.name(f"Plan {id}", PLAN, top, id=id), us)
        made.cell(plan, 100, CALL_COUNT)
    assert "from too little to see to  9.00&#160;ms  a call" in findings(report_of(made))[0]


def test_flame_graphs_tell_plans_apart_by_what_differs():
    made = HistoryFile()
    top = made.name("SELECT", STATEMENT, id=1)
    made.step(present_beat() - 3)
    for id, scan in enumerate(["Index Scan on t", "Seq Scan on t"], 1):
        limit = made.name("Limit", NODE, made.name(f"Plan {id}", PLAN, top, id=id))
        made.cell(limit, 3000000)
        made.cell(made.name(scan, NODE, limit), id * 1000000, wait=2)
    made.cell(made.name("Plan 3", PLAN, top, id=3), 1000000)
    with history_server("made_up") as server:
        pass
    made.write(server.data)
    with history_server("made_up", "pg_tsc_instr.history = off") as server, server.connect() as session:
        drawn = frames(session.value("SELECT pg_tsc_flamegraph(s) FROM pg_tsc_history_stacks(until => now()) s"))
        in_report = frames(re.search("Flame graph</h2>.*?(<svg.*</svg>)", report(session), re.S)[1])
    plans = [title for title in drawn if title.startswith("Plan")]
    assert sorted(plans) == [
        "Plan with Index Scan on t\n4.00 s, 40.0%",
        "Plan with Seq Scan on t\n5.00 s, 50.0%",
        "Plan without sampled nodes\n1.00 s, 10.0%",
    ]
    assert sorted(in_report) == sorted(drawn)


@pytest.mark.parametrize("width, dark", [(1100, False), (360, True)])
def test_the_report_in_a_browser(reader, connect, tmp_path, width, dark):
    connect().run("SELECT settle()")
    lock_storm(reader, connect)
    (page := tmp_path / "report.html").write_text(report(reader))
    seen = evaluate(
        page,
        """({
            active: all('script, [src], [href]').length,
            overflow: page.documentElement.scrollWidth - page.defaultView.innerWidth,
            paper: style(page.body).backgroundColor, ink: style(page.body).color,
            cards: all('.finding').map(e => [e.textContent, e.getBoundingClientRect().bottom]),
            blockers: all('#blockers td')[0].textContent, hot: all('.hot code').map(e => e.textContent),
            flames: all('.flame title').map(e => e.textContent),
            bars: ['t2', 't6'].map(t => Math.max(...all('.chart .' + t).map(e => e.getBoundingClientRect().height)))
        })""",
        width,
        dark,
    )
    assert seen["active"] == 0 and seen["overflow"] <= 0 and min(seen["bars"]) > 5
    assert (brightness(seen["paper"]) < 60) == dark and abs(brightness(seen["paper"]) - brightness(seen["ink"])) > 150
    (lock, bottom), (line, _) = seen["cards"]
    assert bottom < (550 if width > 500 else 740), "the first finding must fit on the first screen"
    assert f'UPDATE "{ODD}"' in lock and f'Seq Scan on "{ODD}"' in line and ODD in seen["blockers"]
    assert f'Seq Scan on "{ODD}"' in seen["hot"] and any(
        title.startswith(f'Seq Scan on "{ODD}"\n') for title in seen["flames"]
    )


def test_an_empty_report_in_a_browser(reader, tmp_path):
    (page := tmp_path / "report.html").write_text(reader.value("SELECT pg_tsc_report('2001-01-01', '2001-01-02')"))
    assert "No time was recorded" in evaluate(page, "page.body.textContent")


def test_the_reader_sees_no_more_than_the_functions_show(reader, connect):
    connect().run("SELECT settle()")
    lock_storm(reader, connect)
    connect(options="-c role=alice").run("SELECT count(*) AS alices_own FROM generate_series(1, 300000)")
    secrets = r"settle|a&#38;b|UPDATE|Lock\b|PgSleep|Timeout|Blockers"
    assert len(set(re.findall(secrets, report(reader)))) == 7
    reader.run("SET ROLE alice")
    assert "alices_own" in report(reader) and not re.findall(secrets, report(reader))
    assert not re.findall(secrets, str(reader.run("SELECT * FROM pg_tsc_timeline()")))


def test_a_month_of_the_longest_texts_gives_under_two_megabytes():
    made, rows, text = HistoryFile(), [], "<" * 1000
    for i in range(30):
        top = made.name(f"{i}{text}", STATEMENT, id=i + 1)
        for id in range(1, 13):
            plan = made.name(f"Plan {id}", PLAN, top, id=id)
            rows += [plan, made.name(f"Blocked by {i}{text}", OTHER, plan)]
            rows += [made.name(f"{n}{text}", (NODE, LINE)[n % 2], plan) for n in range(4)]
    for step in range(720):
        made.step(360 * (present_beat() // 360 - 720 + step), 360)
        for row in rows[step % 8 :: 8]:
            made.cell(row, 10**7, wait=row % 3)
            made.cell(row, 1, CALL_COUNT)
    html = report_of(made)
    assert 500000 < len(html) < 2000000 and html.count("<details") > 3 and html.count("<g><title>") > 100
