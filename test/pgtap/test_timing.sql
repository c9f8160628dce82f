\ir begin.psql
SELECT has_signature('pg_test_timing', 'duration double precision DEFAULT 3, clock text DEFAULT NULL::text',
    'TABLE(clock text, below_ns bigint, count bigint, percent numeric, running_percent numeric, loop_ns numeric, bar text)');

SET ROLE ordinary;
SELECT is_refused(format('pg_test_timing(%L)', d)) FROM unnest('{0,-1,NaN,NULL,Infinity,-Infinity,3601}'::text[]) d;
SELECT is_refused(format('pg_test_timing(1, %L)', c)) FROM unnest('{"",auto,"tsc ",sampled}'::text[]) c;
SELECT is_refused($$pg_test_timing(1, 'hpet')$$, '42501');

SELECT clock_timestamp() AS began \gset
CREATE TEMP TABLE h AS SELECT * FROM pg_test_timing(0.1) WITH ORDINALITY;
SELECT ok(sum(count * loop_ns) / 1e9 BETWEEN 0.001 AND extract(EPOCH FROM clock_timestamp() - :'began') * 1.01,
          'the loops fit in the duration') FROM h;
SELECT is(min(clock), (SELECT value FROM pg_tsc_status() WHERE name = 'clock'), 'the default is the mode''s clock') FROM h;
SELECT ok(bool_and(below_ns = (SELECT min(below_ns) FROM h) << (ordinality - 1)::int AND bit_count(below_ns::bit(64)) = 1),
          'buckets are consecutive powers of two') FROM h;
SELECT ok(bool_and(abs(percent - 100.0 * count / total) < 0.0001 AND abs(running_percent - 100.0 * so_far / total) < 0.0001),
          'percentages follow the counts')
FROM (SELECT *, sum(count) OVER () AS total, sum(count) OVER (ORDER BY below_ns) AS so_far FROM h) s;
SELECT ok(sum(count * (below_ns / 2)) <= extract(EPOCH FROM clock_timestamp() - :'began') * 1.01e9 AND sum(count * below_ns) >= 1e8 / 2,
          'the buckets are in nanoseconds') FROM h;
SELECT ok(bool_and(abs(length(bar) - percent * 0.36) <= 0.51), 'bars follow the percentages') FROM h;
SELECT isnt_empty('SELECT * FROM pg_test_timing(1e-300)', 'the shortest duration gives a result');

SELECT is((SELECT min(clock) FROM pg_test_timing(0.001, upper(c))), c, c || ' is accepted in any case')
FROM unnest('{system,monotonic_raw,coarse,gettimeofday,syscall}'::text[]) c;
\if :has_counter
SELECT is((SELECT min(clock) FROM pg_test_timing(0.001, alias)), c, alias || ' is ' || c)
FROM (VALUES ('TSC', 'tsc'), ('rdtsc', 'tsc'), ('tsc_ordered', 'tsc_ordered'), ('RdTscP', 'tsc_ordered')) v(alias, c);
\else
SELECT is_refused($$pg_test_timing(1, 'tsc')$$, '0A000');
\endif
SET pg_tsc_instr.mode = off;
SELECT is(min(clock), (SELECT value FROM pg_tsc_status() WHERE name = 'postgresql_clock'),
          'stock timing reads PostgreSQL''s own clock') FROM pg_test_timing(0.001);

SET statement_timeout = '1s';
SELECT is_cancelled('pg_test_timing(3600)');
RESET statement_timeout;
\ir end.psql
