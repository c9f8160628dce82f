\ir begin.psql
SELECT has_signature('pg_tsc_compare',
    'query text DEFAULT NULL::text, runs integer DEFAULT 9, allow_writes boolean DEFAULT false',
    'TABLE(mode text, median_ms numeric, slowdown numeric, noise_percent numeric, ns_per_call numeric, bar text)');
CREATE TABLE secret ();
CREATE FUNCTION writes() RETURNS void LANGUAGE sql SECURITY DEFINER AS 'INSERT INTO secret DEFAULT VALUES';

SET ROLE ordinary;
SET client_min_messages = warning;
SET pg_tsc_instr.mode = system;
CREATE TEMP TABLE t AS SELECT 1 AS n;
CREATE TEMP SEQUENCE counter;
CREATE FUNCTION pg_temp.compares(query text, writes bool = false) RETURNS text LANGUAGE sql
AS $$ SELECT is(count(*), 8::bigint, 'accepts ' || query) FROM pg_tsc_compare(query, 1, writes) $$;

SELECT is_refused(format('pg_tsc_compare(runs => %L)', n)) FROM unnest('{0,-1,NULL,1001}'::text[]) n;
SELECT is_refused('pg_tsc_compare(allow_writes => NULL)');
SELECT is_refused(format('pg_tsc_compare(%L, 1, true)', q))
FROM unnest(ARRAY['', ';', 'SELECT 1; SELECT 2', 'explain select 1', '/* c */ EXPLAIN ANALYZE SELECT 1', 'COMMIT',
                  'DROP TABLE t', 'CREATE TABLE u AS SELECT 1', 'SELECT 1 INTO u', 'SET work_mem = 64']) q;
SELECT is_refused(format('pg_tsc_compare(%L)', q), '25006')
FROM unnest(ARRAY['UPDATE t SET n = 2', 'WITH d AS (DELETE FROM t) SELECT 1', 'SELECT * FROM t FOR UPDATE',
                  'SELECT writes()']) q;
SELECT is_refused($$pg_tsc_compare('SELECT * FROM secret')$$, '42501');
SELECT is_refused($$pg_tsc_compare('SELECT 1 / (n - 1) FROM t')$$, '22012');
SELECT is_refused($$pg_tsc_compare('SELECT $1')$$, '42P02');

SELECT pg_temp.compares(q)
FROM unnest(ARRAY['SELECT 1;', 'SELECT 1 -- why; not', '/* ; */ VALUES (''%s;'') ; /* end */', 'TABLE t']) q;
SELECT pg_temp.compares('UPDATE t SET n = n + 1 WHERE 1 / (2 - n) = 1 AND nextval(''counter'') > 0', true);
SELECT is(n, 1, 'each run is rolled back') FROM t;
SELECT cmp_ok(currval('counter'), '>=', 6::bigint, 'each variant ran; sequences are not rolled back');

CREATE TEMP TABLE c AS SELECT * FROM pg_tsc_compare('SELECT count(*) FROM generate_series(1, 20000), pg_sleep(0.002)', 3);
SELECT is(array_agg(mode), '{plain,timing_off,off,system,tsc_ordered,tsc,sampled,auto}', 'every mode has a row') FROM c;
SELECT ok(slowdown = 1 AND ns_per_call = 0 OR bar LIKE 'too % to tell', 'plain is the baseline') FROM c WHERE mode = 'plain';
SELECT ok(median_ms >= 2 AND noise_percent >= 0 AND abs(length(bar) - 36 * slowdown / worst) < 1
          AND abs(ns_per_call * 40006 / 1e6 - greatest(slowdown - 1, 0) * plain_ms) <= 0.006 * plain_ms + 0.01 * median_ms,
          mode || ' has consistent figures')
FROM c, (SELECT max(slowdown) AS worst, min(median_ms) FILTER (WHERE mode = 'plain') AS plain_ms FROM c) s
WHERE slowdown IS NOT NULL;
SELECT is(median_ms IS NOT NULL, :'has_counter'::bool, 'tsc has figures if it is available') FROM c WHERE mode = 'tsc';
SELECT is(count(noise_percent), 0::bigint, 'one run has no noise figure') FROM pg_tsc_compare('SELECT 1', 1);

SET statement_timeout = '1s';
SELECT is_cancelled($$pg_tsc_compare('SELECT pg_sleep(0.01)', 1000)$$);
RESET statement_timeout;
SELECT is(current_setting('pg_tsc_instr.mode'), 'system', 'the mode survives success, errors and a cancel');
SELECT is(current_setting('transaction_read_only'), 'off', 'and the transaction may still write');
\ir end.psql
