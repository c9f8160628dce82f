CREATE EXTENSION pg_tsc_instr;
CREATE TABLE big AS SELECT generate_series(1, 1000000) AS key;
VACUUM (FREEZE, ANALYZE) big;

\set ECHO queries
\echo '\n-- What does it cost to read the clock that times plans here?'
SELECT * FROM pg_test_timing(3);

\echo '-- A plan looks as it always did.'
EXPLAIN ANALYZE SELECT count(*) FROM big;

\echo '-- The same query plain, under stock EXPLAIN ANALYZE ("off"), and in each of our modes.'
SELECT * FROM pg_tsc_compare('SELECT count(*) FROM big');
