CREATE EXTENSION pg_tsc_instr;
CREATE TABLE orders AS SELECT g AS id, g % 25 AS region FROM generate_series(1, 20000) g;
CREATE TABLE items AS SELECT 1 + g % 20000 AS order_id, 1 + g % 7 AS quantity FROM generate_series(1, 500000) g;
ALTER TABLE orders ADD PRIMARY KEY (id);
ALTER TABLE items ADD FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE;
VACUUM (FREEZE, ANALYZE) orders, items;

\set ECHO queries
\echo '\n-- What does it cost to read the clock that times plans here?'
SELECT * FROM pg_test_timing(1);

\echo '-- In the default mode a plan looks as it always did. A notice says when its times are estimates.'
EXPLAIN ANALYZE SELECT region, sum(quantity) FROM items JOIN orders ON id = order_id GROUP BY region;

\echo '-- What timing costs a count: under stock EXPLAIN ANALYZE ("off"), and in our modes ("auto" is the default).'
SELECT * FROM pg_tsc_compare('SELECT count(*) FROM items');

\echo '-- Why is deleting 50 orders slow? The profile shows a scan of items for each: its foreign key has no index.'
DELETE FROM orders WHERE id <= 50;
SELECT * FROM pg_tsc_profile();
