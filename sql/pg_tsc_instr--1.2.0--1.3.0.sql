\echo Use "ALTER EXTENSION pg_tsc_instr UPDATE" to load this file. \quit

-- A backend keeps the library that it loaded first. The status has the version of that library.
DO $$
BEGIN
    IF (SELECT string_to_array(value, '.')::int[] FROM pg_tsc_status() WHERE name = 'version') < '{1,3,0}' THEN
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
