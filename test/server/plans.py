"""What tests demand of a plan."""

import json
import os
import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path

from harness import AUTO_EXPLAIN, nodes, total_ms

MODES = ["auto", "tsc", "tsc_ordered", "system", "sampled"]

# Times may be off by this fraction, and by EXPLAIN's rounding to a microsecond per loop.
TOLERANCE = 0.001
ROUNDING_MS = 0.001


def assert_within(inner, outer):
    loops = inner["Actual Loops"] + outer["Actual Loops"]
    assert total_ms(inner) <= total_ms(outer) * (1 + TOLERANCE) + ROUNDING_MS * (loops + 1), (inner, outer)


def self_ms(node):
    return total_ms(node) - sum(total_ms(child) for child in node.get("Plans", []))


def is_gather(node):
    return node["Node Type"].startswith("Gather")


def is_parallel(plan):
    return any(is_gather(node) for node in nodes(plan))


def assert_sound(plan):
    """No time is negative, and each lies within the one that contains it."""
    for node in nodes(plan):
        for figures in [node, *node.get("Workers", [])]:
            assert 0 <= figures.get("Actual Startup Time", 0) <= figures.get("Actual Total Time", 0) + ROUNDING_MS
        for child in node.get("Plans", []):
            # Workers run on while their leader is outside the Gather.
            if child["Parent Relationship"] not in ("InitPlan", "SubPlan") and not is_gather(node):
                assert_within(child, node)
    assert total_ms(plan["Plan"]) <= plan["Execution Time"] * (1 + TOLERANCE) + 2 * ROUNDING_MS


def assert_slept(node, ms):
    """Sampling may miss a period at each end of the sleep."""
    assert total_ms(node) >= 0.9 * ms, node


def counts(value, path=""):
    """Flattens a plan to all but its times, and the peak memory, which depends on earlier queries."""
    if isinstance(value, (dict, list)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        kept = [(key, item) for key, item in items if not re.search("Tim|Planning|Peak Memory", str(key))]
        return {name: leaf for key, item in kept for name, leaf in counts(item, f"{path}/{key}").items()}
    return {path: value}


def parallel_counts(plan):
    """How workers share the rows is chance. What comes out at the top is not."""
    return {"types": [node["Node Type"] for node in nodes(plan)], "rows": plan["Plan"]["Actual Rows"]}


def repeatable_counts(plan):
    return parallel_counts(plan) if is_parallel(plan) else counts(plan)


def assert_same_as_core(session, explain, modes=MODES, figures_of=repeatable_counts):
    """Compares each mode with the runs of stock before and after it, wherever those two agree.

    A background write can still get in between, so only a difference that repeats counts.
    """

    def run(mode):
        session.set_mode(mode)
        plan = explain()
        if "Actual Total Time" in plan["Plan"] and mode != "off":
            assert_sound(plan)
        return figures_of(plan)

    run("off")
    for _ in range(3):
        before, ours, after = run("off"), {mode: run(mode) for mode in modes}, run("off")
        repeatable = {key: value for key, value in before.items() if after.get(key) == value}
        differences = [
            (mode, key, value, figures.get(key))
            for mode, figures in ours.items()
            for key, value in repeatable.items()
            if figures.get(key) != value
        ]
        if not differences:
            break
    assert not differences, differences
    assert len(repeatable) >= 0.8 * len(before)


def log_plans(session):
    """Has auto_explain send each plan to the client."""
    session.set(AUTO_EXPLAIN | {"auto_explain.log_format": "json", "auto_explain.log_level": "notice"})
    session.run("SET auto_explain.log_min_duration = 0")
    session.notices.clear()


def logged_plans(session, text):
    """Returns those plans whose query contains the text."""
    plans = []
    for notice in session.notices:
        if "plan:\n" in notice:
            head, body = notice.split("plan:\n", 1)
            plans.append(json.JSONDecoder().raw_decode(body)[0] | {"Execution Time": float(head.split()[2])})
    return [plan for plan in plans if text in plan["Query Text"]]


def wrappers(session, sql, options=""):
    """Returns (process, kind of node, whose wrapper, rows) for each node of each process."""
    session.set({"meddler.report": "on"})
    session.notices.clear()
    session.explain(sql, options)
    return [tuple(notice.split()[1:5]) for notice in session.notices if re.match("NOTICE: +(leader|worker)", notice)]


def warnings(session):
    return [notice for notice in session.notices if notice.startswith("WARNING")]


def samples_in(message):
    """Returns the number of samples that a message owns up to, if it says that times are estimates."""
    match = re.search(r"times of busy nodes are estimates from (\d+) sample", message)
    return match and int(match[1])


def estimate_notices(session):
    return [notice for notice in session.notices if samples_in(notice.split("\n")[0]) is not None]


def assert_sampled(session):
    status = session.status()
    assert (status["last_query_mode"], status["why_exact"]) == ("sampled", None)
    assert int(status["last_query_samples"]) > 0


def assert_exact(session):
    status = session.status()
    assert (status["last_query_mode"], status["last_query_samples"]) == (status["clock"], "0")


def threads(pid):
    """Returns the ids of a process's threads, other than its first, and those that a sanitizer or an emulator adds."""
    tasks = [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
    return tasks[1 + int(os.environ.get("TOOL_THREADS", 0)) :]


def process_status(pid, field):
    return re.search(rf"^{field}:\s*(\S+)", Path(f"/proc/{pid}/status").read_text(), re.M)[1]


def worker_pid(session):
    """Returns None while the sampler's background worker is not sampling."""
    match = re.fullmatch(r"the background worker with pid (\d+)", session.status()["sampler"])
    return match and int(match[1])


def pauses(session):
    """Returns how the waits of modules/pause.h went since the last call, by place. One interruption counts."""
    found = re.findall(r"^NOTICE: +pause in (\w+): (\w+)", "".join(session.notices), re.M)
    session.notices.clear()
    return dict(sorted(found, reverse=True))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_event(observer, session, event):
    sql = "SELECT %s IN (wait_event, wait_event_type) FROM pg_stat_activity WHERE pid = %s"
    wait_until(lambda: observer.value(sql, event, session.pid))


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
