\echo Use "ALTER EXTENSION pg_tsc_instr UPDATE" to load this file. \quit

-- A backend keeps the library that it loaded first. The status has the version of that library.
DO $$
BEGIN
    -- A user's operator for int[] in the extension's schema would be a better match than pg_catalog's for any array.
    IF (SELECT pg_catalog.string_to_array(value, '.')::int[] FROM pg_tsc_status() WHERE name = 'version')
        OPERATOR(pg_catalog.<) '{1,3,0}'::int[]
    THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'pg_tsc_instr 1.3.0 needs its new library, and this connection still holds the old one',
            HINT = 'Reconnect, or restart the server if pg_tsc_instr is in shared_preload_libraries. Then try again.';
    END IF;
END
$$;

COMMENT ON FUNCTION pg_tsc_history(bigint, timestamptz, timestamptz) IS
'where one statement''s time went in a window, by plan, node, line and wait; takes a statementid or a queryid';

COMMENT ON FUNCTION pg_tsc_history_stacks(timestamptz, timestamptz, bigint) IS
'the history in a window as folded stacks, in microseconds, for flame graphs; takes a statementid or a queryid';

CREATE FUNCTION pg_tsc_load(
    since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, step interval DEFAULT NULL
)
RETURNS TABLE (
    "time" timestamptz, database text, role text, application text, backend_type text, tags jsonb,
    statementid bigint, queryid bigint, wait text, seconds float8, query text
)
AS 'MODULE_PATHNAME', 'pg_tsc_load_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_load(timestamptz, timestamptz, interval) IS
'the sampled time in a window, by who sent it, statement and wait';

CREATE FUNCTION pg_tsc_calls(
    since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, step interval DEFAULT NULL
)
RETURNS TABLE (
    "time" timestamptz, database text, role text, statementid bigint, queryid bigint,
    calls bigint, errors bigint, rows bigint, mean_ms numeric, p50_ms numeric, p99_ms numeric, max_ms numeric,
    shared_blks_hit bigint, shared_blks_read bigint, temp_bytes bigint, wal_bytes bigint, query text
)
AS 'MODULE_PATHNAME', 'pg_tsc_calls_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_calls(timestamptz, timestamptz, interval) IS
'the calls, errors, latencies, rows, buffers and WAL of the top-level statements in a window';

CREATE FUNCTION pg_tsc_top_by(what text, since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS TABLE (name text, percent numeric, seconds float8, chiefly text)
AS 'MODULE_PATHNAME', 'pg_tsc_top_by_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_top_by(text, timestamptz, timestamptz) IS
'the time in a window by database, role, application, backend_type, wait, table, index or a tag''s key';

CREATE FUNCTION pg_tsc_latency(id bigint, since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS TABLE (below_ms numeric, count bigint, percent numeric, running_percent numeric, bar text)
AS 'MODULE_PATHNAME', 'pg_tsc_latency_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_latency(bigint, timestamptz, timestamptz) IS
'a histogram of one statement''s latencies in a window; takes a statementid or a queryid';

CREATE FUNCTION pg_tsc_slowest(since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, id bigint DEFAULT NULL)
RETURNS TABLE (
    started timestamptz, ms numeric, pid int, role text, application text, statementid bigint, queryid bigint,
    outcome text, chiefly text, query text
)
AS 'MODULE_PATHNAME', 'pg_tsc_slowest_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_slowest(timestamptz, timestamptz, bigint) IS
'single executions in a window that took 50 ms or more, slowest first';

CREATE FUNCTION pg_tsc_blockers(since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS TABLE (
    first_seen timestamptz, last_seen timestamptz, seconds float8, max_waiters int, relation text, mode text,
    pid int, role text, application text, state text, xact_start timestamptz, query text
)
AS 'MODULE_PATHNAME', 'pg_tsc_blockers_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_blockers(timestamptz, timestamptz) IS
'the holders of the locks that others waited for in a window, by the wait that they caused';

CREATE FUNCTION pg_tsc_changes(
    since timestamptz, until timestamptz DEFAULT NULL,
    before_since timestamptz DEFAULT NULL, before_until timestamptz DEFAULT NULL
)
RETURNS TABLE (
    statementid bigint, queryid bigint, added_seconds float8, calls_before bigint, calls bigint,
    ms_before numeric, ms numeric, why text, query text
)
AS 'MODULE_PATHNAME', 'pg_tsc_changes_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_changes(timestamptz, timestamptz, timestamptz, timestamptz) IS
'the statements that take more time or fail more often than in an earlier window, and why';

CREATE FUNCTION pg_tsc_database_counters()
RETURNS TABLE (database text, calls bigint, errors bigint, connections bigint, seconds jsonb)
AS 'MODULE_PATHNAME', 'pg_tsc_database_counters_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_database_counters() IS
'each database''s calls, errors, connections and time, as totals that fall only at a reset or a restart';
REVOKE ALL ON FUNCTION pg_tsc_database_counters() FROM public;
GRANT EXECUTE ON FUNCTION pg_tsc_database_counters() TO pg_read_all_stats;

CREATE FUNCTION pg_tsc_statement_counters()
RETURNS TABLE (statementid bigint, seconds float8)
AS 'MODULE_PATHNAME', 'pg_tsc_statement_counters_needs_1_3_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_statement_counters() IS
'the time of the costliest statements by statementid, as running totals';
REVOKE ALL ON FUNCTION pg_tsc_statement_counters() FROM public;
GRANT EXECUTE ON FUNCTION pg_tsc_statement_counters() TO pg_read_all_stats;

CREATE FUNCTION pg_tsc_short(query text, width int DEFAULT 50) RETURNS text
AS 'MODULE_PATHNAME', 'pg_tsc_short_needs_1_3_reconnect_or_restart'
LANGUAGE C STABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION pg_tsc_short(text, int) IS
'a statement''s text in about so many columns, without its quotes and lists but with its table';
