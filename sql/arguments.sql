-- What users read when they get something wrong.
SELECT * FROM pg_test_timing(0);
SELECT * FROM pg_test_timing('NaN');
SELECT * FROM pg_test_timing(NULL);
SELECT * FROM pg_test_timing(3600.5);
SELECT * FROM pg_test_timing(1, 'sundial %s');
SELECT * FROM pg_tsc_samples('system', 10000001);
SELECT * FROM pg_tsc_compare(runs => 0);
SELECT * FROM pg_tsc_compare('-- nothing');
SELECT * FROM pg_tsc_compare('SELECT 1; SELECT 2');
SELECT * FROM pg_tsc_compare('EXPLAIN ANALYZE SELECT 1');
SELECT * FROM pg_tsc_compare('VACUUM');
SELECT * FROM pg_tsc_compare('SELECT 1 INTO copy');
SELECT * FROM pg_tsc_compare('SELECT nonesuch FROM pg_class');

CREATE TABLE written (n int);
CREATE FUNCTION writes() RETURNS void LANGUAGE plpgsql AS 'BEGIN INSERT INTO written VALUES (1); END';
SELECT * FROM pg_tsc_compare('DELETE FROM written');
\set SHOW_CONTEXT never
SELECT * FROM pg_tsc_compare('SELECT writes()');
DROP TABLE written;
DROP FUNCTION writes;
