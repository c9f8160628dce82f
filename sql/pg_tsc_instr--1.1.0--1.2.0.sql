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
