\ir begin.psql
SELECT has_signature('pg_tsc_status', '', 'TABLE(name text, value text)');
CREATE FUNCTION status(item text) RETURNS text LANGUAGE sql AS 'SELECT value FROM pg_tsc_status() WHERE name = item';

SELECT is(status('kernel_clocksource'),
          btrim(pg_read_file('/sys/devices/system/clocksource/clocksource0/current_clocksource'), E' \n'), 'the clock source');
SELECT is(status('available_clocksources'),
          btrim(pg_read_file('/sys/devices/system/clocksource/clocksource0/available_clocksource'), E' \n'), 'and the others');
SELECT alike(status('advice'), '%ALTER DATABASE pgtap SET%', 'a superuser is told how to preload');
SELECT throws_ok($$SET pg_tsc_instr.sample_interval = '10us'$$, '22023', NULL, 'the interval has a floor');

SET ROLE ordinary;
SELECT alike(status('advice'), '%Ask a superuser%', 'others are told to ask');
SELECT throws_ok($$SET pg_tsc_instr.sample_interval = 2$$, '42501', NULL, 'the interval is for superusers');
SELECT alike(status('loaded_by'), 'this session%', 'a function call loaded the library');
SELECT is(status('queries_timed'), '0', 'plain queries are not counted');
SELECT is(status('last_query_mode'), NULL, 'so there is no last query');

SET pg_tsc_instr.mode = system;
SELECT is(status('mode') || ' ' || status('clock'), 'system system', 'anyone may set the mode');
DO $$ BEGIN EXECUTE 'EXPLAIN ANALYZE SELECT 1'; EXECUTE 'EXPLAIN SELECT 1'; END $$;
SET pg_tsc_instr.mode = off;
DO $$ BEGIN EXECUTE 'EXPLAIN ANALYZE SELECT 1'; END $$;
SELECT is(status('queries_timed'), '1', 'only the query that we timed is counted');
SELECT is(status('last_query_mode') || ' ' || status('last_query_samples'), 'system 0', 'and it is the last query');
\ir end.psql
