\echo Use "ALTER EXTENSION pg_tsc_instr UPDATE" to load this file. \quit

-- A backend keeps the library that it loaded first. 1.0.0's lacks the second setting.
DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'pg_tsc_instr.mode') AND
        NOT EXISTS (SELECT FROM pg_catalog.pg_settings WHERE name = 'pg_tsc_instr.profile')
    THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'pg_tsc_instr 1.1.0 needs its new library, and this connection still holds the old one',
            HINT = 'Reconnect, or restart the server if pg_tsc_instr is in shared_preload_libraries. Then try again.';
    END IF;
END
$$;

ALTER FUNCTION pg_tsc_compare(text, int, bool) ROWS 8;

-- When such a backend calls a new function, none of our code runs. It only says
-- which symbol it could not find, so the symbols' names carry the remedy.

CREATE FUNCTION pg_tsc_profile(pid int DEFAULT NULL)
RETURNS TABLE (node text, percent numeric, self_ms numeric, total_ms numeric, loops bigint, rows bigint, note text)
AS 'MODULE_PATHNAME', 'pg_tsc_profile_needs_1_1_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 20;
COMMENT ON FUNCTION pg_tsc_profile(int) IS
'where the time went in this session''s last profiled statement, or in the one that a backend is running';

CREATE FUNCTION pg_tsc_profile_nodes(pid int DEFAULT NULL)
RETURNS TABLE (id int, parent int, kind text, label text, relation oid,
               self_ms numeric, total_ms numeric, error_ms numeric,
               loops bigint, rows bigint, planned_rows bigint, waits jsonb, active bool)
AS 'MODULE_PATHNAME', 'pg_tsc_profile_nodes_needs_1_1_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 20;
COMMENT ON FUNCTION pg_tsc_profile_nodes(int) IS
'the profile of pg_tsc_profile(), for programs';

CREATE FUNCTION pg_tsc_stacks(pid int DEFAULT NULL)
RETURNS SETOF text
AS 'MODULE_PATHNAME', 'pg_tsc_stacks_needs_1_1_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 20;
COMMENT ON FUNCTION pg_tsc_stacks(int) IS
'the profile of pg_tsc_profile() as folded stacks in microseconds, for flame graphs';

CREATE FUNCTION pg_tsc_activity()
RETURNS TABLE (pid int, elapsed_ms numeric, active_node text, wait text, costliest_node text,
               percent numeric, query text)
AS 'MODULE_PATHNAME', 'pg_tsc_activity_needs_1_1_reconnect_or_restart'
LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 20;
COMMENT ON FUNCTION pg_tsc_activity() IS
'each backend that is running a profiled statement, and where it is; needs shared_preload_libraries';
