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
