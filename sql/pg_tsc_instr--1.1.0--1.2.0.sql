\echo Use "ALTER EXTENSION pg_tsc_instr UPDATE" to load this file. \quit

-- A backend keeps the library that it loaded first. Only 1.2.0's status has this row.
DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_tsc_status() WHERE name = 'sampler') THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'pg_tsc_instr 1.2.0 needs its new library, and this connection still holds the old one',
            HINT = 'Reconnect, or restart the server if pg_tsc_instr is in shared_preload_libraries. Then try again.';
    END IF;
END
$$;

CREATE FUNCTION pg_tsc_profile_json(pid int DEFAULT NULL)
RETURNS json
AS 'MODULE_PATHNAME', 'pg_tsc_profile_json_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_profile_json(int) IS
'the profile of pg_tsc_profile() in the shape of EXPLAIN (ANALYZE, FORMAT JSON), for plan viewers';

CREATE FUNCTION pg_tsc_top(since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS TABLE (
    queryid bigint, percent numeric, seconds float8, calls bigint, ms_per_call numeric, plans bigint,
    chiefly text, query text
)
AS 'MODULE_PATHNAME', 'pg_tsc_top_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_top(timestamptz, timestamptz) IS
'the statements that took the server''s time in a window, costliest first';

CREATE FUNCTION pg_tsc_history(queryid bigint, since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS TABLE (node text, percent numeric, self_ms numeric, total_ms numeric, calls bigint, note text)
AS 'MODULE_PATHNAME', 'pg_tsc_history_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_history(bigint, timestamptz, timestamptz) IS
'where one statement''s time went in a window, by plan, node, line and wait; NULL for those without an id';

CREATE FUNCTION pg_tsc_timeline(
    since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, step interval DEFAULT NULL
)
RETURNS TABLE ("time" timestamptz, sessions numeric, running numeric, waiting numeric, chiefly text, bar text)
AS 'MODULE_PATHNAME', 'pg_tsc_timeline_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_timeline(timestamptz, timestamptz, interval) IS
'the mean number of active sessions in each step of a window';

CREATE FUNCTION pg_tsc_history_nodes(since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS TABLE (
    id int, parent int, dbid oid, userid oid, queryid bigint, planid bigint, kind text, label text,
    self_ms numeric, total_ms numeric, error_ms numeric, calls bigint, waits jsonb,
    first_seen timestamptz, last_seen timestamptz
)
AS 'MODULE_PATHNAME', 'pg_tsc_history_nodes_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_history_nodes(timestamptz, timestamptz) IS
'every row of the history in a window, for programs';

CREATE FUNCTION pg_tsc_history_stacks(
    since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, queryid bigint DEFAULT NULL
)
RETURNS SETOF text
AS 'MODULE_PATHNAME', 'pg_tsc_history_stacks_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_history_stacks(timestamptz, timestamptz, bigint) IS
'the history in a window as folded stacks, in microseconds, for flame graphs';

CREATE FUNCTION pg_tsc_history_info()
RETURNS TABLE (
    stats_reset timestamptz, oldest timestamptz, samples bigint, dealloc bigint,
    memory_bytes bigint, used_bytes bigint, interval_ms numeric, late_ms numeric, max_late_ms numeric
)
AS 'MODULE_PATHNAME', 'pg_tsc_history_info_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 1;
COMMENT ON FUNCTION pg_tsc_history_info() IS
'how far back the history goes, how full it is, and how late its worker has been';

CREATE FUNCTION pg_tsc_history_reset()
RETURNS timestamptz
AS 'MODULE_PATHNAME', 'pg_tsc_history_reset_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_history_reset() IS
'forgets the whole history, and returns the time';
REVOKE ALL ON FUNCTION pg_tsc_history_reset() FROM public;

CREATE FUNCTION pg_tsc_history_counters()
RETURNS TABLE (wait_type text, queryid bigint, seconds float8, inherited_seconds float8)
AS 'MODULE_PATHNAME', 'pg_tsc_history_counters_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_history_counters() IS
'the server''s time by type of wait and by statement, as totals that fall only at a reset or a restart';
REVOKE ALL ON FUNCTION pg_tsc_history_counters() FROM public;
GRANT EXECUTE ON FUNCTION pg_tsc_history_counters() TO pg_read_all_stats;

CREATE FUNCTION pg_tsc_report(since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS text
AS 'MODULE_PATHNAME', 'pg_tsc_report_needs_1_2_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_report(timestamptz, timestamptz) IS
'one page of HTML that shows where the server''s time went in a window';

CREATE FUNCTION pg_tsc_flamegraph_add(internal, text)
RETURNS internal
AS 'MODULE_PATHNAME', 'pg_tsc_flamegraph_add_needs_1_2_reconnect_or_restart'
LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION pg_tsc_flamegraph_add(internal, text) IS 'part of pg_tsc_flamegraph';

CREATE FUNCTION pg_tsc_flamegraph_draw(internal)
RETURNS text
AS 'MODULE_PATHNAME', 'pg_tsc_flamegraph_draw_needs_1_2_reconnect_or_restart'
LANGUAGE C IMMUTABLE PARALLEL SAFE;
COMMENT ON FUNCTION pg_tsc_flamegraph_draw(internal) IS 'part of pg_tsc_flamegraph';

CREATE AGGREGATE pg_tsc_flamegraph(stack text) (
    SFUNC = pg_tsc_flamegraph_add, STYPE = internal, FINALFUNC = pg_tsc_flamegraph_draw, PARALLEL = SAFE
);
COMMENT ON AGGREGATE pg_tsc_flamegraph(text) IS 'a flame graph in SVG, from folded stacks in microseconds';
