-- For psql, as a superuser in an empty database of a server that preloads the library. The PG* variables must lead there.
-- The shop is open for about so many seconds, unless "psql -v seconds=N" says otherwise.
\if :{?seconds}
\else
\set seconds 20
\endif

CREATE EXTENSION pg_tsc_instr;
SET pg_tsc_instr.profile = 'all';
CREATE TABLE orders AS SELECT g AS id, g % 25 AS region FROM generate_series(1, 20000) g;
CREATE TABLE items AS SELECT 1 + g % 20000 AS order_id, 1 + g % 7 AS quantity FROM generate_series(1, 500000) g;
CREATE TABLE coupons AS SELECT 'SAVE' || g AS code, g % 30 AS discount FROM generate_series(1, 60000) g;
CREATE TABLE stock AS SELECT g AS product, 1000000 AS quantity FROM generate_series(1, 1000) g;
ALTER TABLE orders ADD PRIMARY KEY (id);
ALTER TABLE items ADD FOREIGN KEY (order_id) REFERENCES orders ON DELETE CASCADE;
ALTER TABLE stock ADD PRIMARY KEY (product);
CREATE INDEX coupons_code ON coupons (code);
VACUUM (FREEZE, ANALYZE) orders, items, coupons, stock;

CREATE FUNCTION checkout(wanted int, coupon text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE saved int;
BEGIN
    SELECT discount INTO saved FROM coupons WHERE code = coupon;
    UPDATE stock SET quantity = quantity - 1 WHERE product = wanted;
    RETURN saved;
END $$;

\set ECHO queries
\echo '\n-- 1. EXPLAIN ANALYZE for less. A plan looks as it always did; a notice says when its times are estimates.'
EXPLAIN (ANALYZE, COSTS OFF) SELECT region, sum(quantity) FROM items JOIN orders ON id = order_id GROUP BY region;

\echo '-- What timing costs a count: under stock EXPLAIN ANALYZE ("off"), and in our modes ("auto" is the default).'
SELECT * FROM pg_tsc_compare('SELECT count(*) FROM items');

\echo '-- What does it cost to read the clock here?'
SELECT * FROM pg_test_timing(1);

\echo '-- 2. Why is deleting 50 orders slow? The profile shows a scan of items for each: its foreign key has no index.'
DELETE FROM orders WHERE id <= 50;
SELECT * FROM pg_tsc_profile();

\set ECHO none
\echo '-- 3. The shop opens for about' :seconds 'seconds. A migration drops an index, and a job leaves a transaction open.'
SET pg_tsc_instr.history = off;
SELECT pg_tsc_history_reset() AS opened, :seconds / 10.0 AS tenth, :seconds / 20.0 AS lock_seconds \gset

-- The history has steps of ten seconds. The incident begins with one, so that the steps before it are healthy.
SELECT date_bin('10s', now() + (10 + 2.5 * :tenth) * interval '1s', '2000-01-01') AS incident \gset
SELECT ceil(extract(epoch FROM :'incident' - now()) + 4.5 * :tenth) AS open_seconds \gset
\setenv SHOP_SECONDS :open_seconds
\setenv LOCK_SECONDS :lock_seconds
\setenv SHOP_BROWSE 'SELECT region, count(*) FROM orders WHERE id < :n GROUP BY region /*action=''browse''*/;'
\setenv SHOP_PAY 'SELECT checkout(:n, $$SAVE$$ || 60 * :n) /*action=''pay''*/;'
\setenv SHOP_VISIT '\\set n random(1, 1000)'
\setenv PGAPPNAME shop
\! printf '%s\n' "$SHOP_VISIT" "$SHOP_BROWSE" "$SHOP_PAY" | pgbench -n -c 4 -R 100 -L 100 -T "$SHOP_SECONDS" -f - >/dev/null &
SELECT pg_sleep_until(:'incident') \gset
DROP INDEX coupons_code;
SELECT pg_sleep(3.5 * :tenth) \gset
\! (echo 'BEGIN; UPDATE stock SET quantity = quantity + 10;'; sleep "$LOCK_SECONDS") | PGAPPNAME=restock psql -Xq
SELECT pg_sleep(0.5 * :tenth + 1.2) \gset

\set ECHO queries
\echo '-- When was it busy, and with what?'
SELECT time, sessions, waiting, chiefly, bar FROM pg_tsc_timeline();

\echo '-- What changed? A checkout takes far longer than before.'
\x on
SELECT added_seconds, ms_before, ms, why, query FROM pg_tsc_changes(:'incident') LIMIT 1;
\x off

\echo '-- Which part of the shop suffered? Its statements name their action in a comment.'
SELECT name, percent, seconds FROM pg_tsc_top_by('action', :'incident') WHERE name IS NOT NULL;

\echo '-- Which call was the slowest, and who held the lock that it waited for?'
SELECT ms, application, chiefly FROM pg_tsc_slowest(:'incident') LIMIT 1;
\x on
SELECT seconds, relation, application, state, query FROM pg_tsc_blockers(:'incident') LIMIT 1;
\x off

\echo '-- The tree of that statement has both culprits: a new plan on line 4, and an idle blocker on line 5.'
SELECT h.* FROM (SELECT queryid FROM pg_tsc_top() LIMIT 1) t, pg_tsc_history(t.queryid) h;

\set ECHO none
SELECT pg_tsc_report() \g (format=unaligned tuples_only) demo-report.html
