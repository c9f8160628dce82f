"""Errors, cancels and terminated backends under load, at the shortest sample interval."""

import os
import random
import re
import subprocess
import time

import pytest

from harness import AUTO_EXPLAIN, Cluster, sandbox

SETTINGS = [
    "shared_preload_libraries = 'pg_tsc_instr, auto_explain'",
    "pg_tsc_instr.sample_interval = 0.1",
    "auto_explain.log_buffers = on",
    "auto_explain.log_wal = on",
    "min_parallel_table_scan_size = 0",
    "parallel_setup_cost = 100",
    *(f"{name} = '{value}'" for name, value in AUTO_EXPLAIN.items()),
]

SETUP = """
CREATE TABLE numbers AS SELECT generate_series(1, 20000) AS n;
CREATE TABLE tally AS SELECT 0 AS n;
CREATE FUNCTION churn() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c CURSOR FOR SELECT * FROM numbers;
BEGIN
    PERFORM set_config('pg_tsc_instr.mode', ('{auto,system,sampled,sampled}'::text[])[1 + floor(random() * 4)], true);
    PERFORM set_config('pg_tsc_instr.profile', ('{explain,all}'::text[])[1 + floor(random() * 2)], true);
    OPEN c;
    MOVE FORWARD 9000 FROM c;
    ASSERT (SELECT count(*) FROM numbers a JOIN numbers b USING (n)) = 20000;
    UPDATE tally SET n = n + 1;
    PERFORM sum(1 / (15000 - n)) FROM numbers;
EXCEPTION WHEN division_by_zero OR query_canceled THEN
END $$;
"""


def test_pgbench_under_fire():
    script = sandbox() / "churn.sql"
    query = "SELECT count(*) FROM numbers WHERE n % 7000 <> 0 OR churn() IS NULL"
    script.write_text(f"{query};\nEXPLAIN ANALYZE {query};")
    others = "FROM pg_stat_activity WHERE application_name = 'pgbench' ORDER BY random() LIMIT 1"
    deadline = time.monotonic() + float(os.environ.get("STRESS_SECONDS", 5))

    with Cluster("stress", SETTINGS) as cluster, cluster.connect() as session:
        session.run(SETUP)
        while time.monotonic() < deadline or "terminating connection" not in cluster.log():
            command = ["pgbench", "-n", "-h", cluster.data, "-c4", "-T1", "-f", script]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as pgbench:
                while pgbench.poll() is None:
                    time.sleep(0.03)
                    session.run(
                        f"SELECT pg_{'cancel' if random.random() < 0.85 else 'terminate'}_backend(pid) {others}"
                    )
        assert session.value("SELECT n FROM tally") == 0
        complaints = re.findall(
            r"(?:ERROR|WARNING|PANIC):.*|TRAP.*|terminated by signal.*|cycle counter.*", cluster.log()
        )
        # A worker that starts after its leader was cancelled finds what they shared gone.
        expected = "canceling|terminating|is not a PostgreSQL|division by zero|dynamic shared|SharedFileSet"
        assert {line for line in complaints if not re.search(expected, line)} == set()


@pytest.mark.parametrize("mode", ["auto", "sampled"])
def test_queries_leave_no_memory_behind(db, mode):
    batch = """DO $$ BEGIN FOR i IN 1..500 LOOP BEGIN
        PERFORM sum(1 / (id - 1500 * (i % 2))) FROM facts WHERE id < CASE WHEN i % 25 = 0 THEN 5000 ELSE 5 END;
        PERFORM 1 / (i % 2) FROM dims;
    EXCEPTION WHEN division_by_zero THEN END; END LOOP; END $$"""
    db.set(AUTO_EXPLAIN | {"pg_tsc_instr.mode": mode})
    used = []
    for _ in range(4):
        db.run(batch)
        used.append(db.value("SELECT sum(used_bytes) FROM pg_backend_memory_contexts"))

    # A leak shows in every batch. A cache of core's may grow in any one.
    assert min(used[2] - used[1], used[3] - used[2]) < 4000
