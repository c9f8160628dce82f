\ir begin.psql
SELECT has_signature('pg_tsc_samples', 'clock text, samples integer DEFAULT 100000', 'TABLE(n bigint, ns bigint)');

SET ROLE ordinary;
SELECT is_refused(format('pg_tsc_samples(''system'', %L)', n)) FROM unnest('{0,-1,NULL,10000001}'::text[]) n;
SELECT is_refused($$pg_tsc_samples('sundial')$$);
SELECT is_refused($$pg_tsc_samples('hpet')$$, '42501');

SELECT clock_timestamp() AS began \gset
CREATE TEMP TABLE s AS SELECT * FROM pg_tsc_samples(NULL) WITH ORDINALITY;
SELECT ok(count(*) = 100000 AND bool_and(n = ordinality), 'samples are numbered in order') FROM s;
SELECT ok(min(ns) >= 0 AND sum(ns) BETWEEN 100000 AND 1e9 * extract(EPOCH FROM clock_timestamp() - :'began'),
          'the differences are nanoseconds') FROM s;
SELECT is((SELECT count(*) FROM pg_tsc_samples(clock, 4097)), 4097::bigint, clock || ' can be sampled')
FROM pg_tsc_clocks(0.001) WHERE loop_ns IS NOT NULL;
SELECT ok(bool_and(ns % 1000 = 0), 'the clock named is the one read') FROM pg_tsc_samples('gettimeofday', 1000);

-- Also shows that the limit itself is accepted.
SET statement_timeout = '200ms';
SELECT is_cancelled($$pg_tsc_samples('syscall', 10000000)$$);
RESET statement_timeout;
\ir end.psql
