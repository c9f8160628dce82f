\ir begin.psql
SELECT has_signature('pg_tsc_clocks', 'duration double precision DEFAULT 0.2',
    'TABLE(clock text, loop_ns numeric, resolution_ns bigint, p50_ns bigint, p99_ns bigint, max_ns bigint, '
    'under_1us_percent numeric, backward_steps bigint, verdict text)');

SET ROLE ordinary;
SELECT is_refused(format('pg_tsc_clocks(%L)', d)) FROM unnest('{0,-1,NaN,NULL,Infinity,3601}'::text[]) d;

CREATE TEMP TABLE c AS SELECT * FROM pg_tsc_clocks(0.03);
SELECT is(array_agg(clock), '{tsc,tsc_ordered,system,monotonic_raw,coarse,gettimeofday,syscall,hpet}', 'every clock has a row') FROM c;
SELECT ok(p50_ns <= p99_ns AND p99_ns <= max_ns AND coalesce(resolution_ns BETWEEN 1 AND max_ns, max_ns = 0)
          AND under_1us_percent BETWEEN 0 AND 100 AND (under_1us_percent >= 50) = (p50_ns < 1000),
          clock || ' has consistent figures') FROM c WHERE loop_ns IS NOT NULL;
SELECT is(verdict, CASE WHEN backward_steps > 0 THEN 'backwards'
                        WHEN loop_ns >= 100 OR under_1us_percent <= 90 THEN 'slow'
                        WHEN coalesce(resolution_ns > 1000, true) THEN 'too coarse' ELSE 'good' END,
          clock || ' is judged by the thresholds') FROM c WHERE loop_ns <> 100;
SELECT is(resolution_ns % 1000, 0::bigint, 'gettimeofday moves in microseconds') FROM c WHERE clock = 'gettimeofday';
SELECT ok(coalesce(resolution_ns >= 900000, true), 'the coarse clock moves in ticks') FROM c WHERE clock = 'coarse';
SELECT is(loop_ns IS NOT NULL, :'has_counter'::bool, 'the counter has figures if it is usable') FROM c WHERE clock = 'tsc';
SELECT ok(num_nonnulls(loop_ns, resolution_ns, p50_ns, p99_ns, max_ns, under_1us_percent, backward_steps) = 0
          AND verdict = 'needs pg_monitor', 'hpet needs pg_monitor') FROM c WHERE clock = 'hpet';

SET ROLE monitor;
SELECT unalike(verdict, '%pg_monitor', 'pg_monitor may try hpet') FROM pg_tsc_clocks(0.001) WHERE clock = 'hpet';

SET statement_timeout = '1s';
SELECT is_cancelled('pg_tsc_clocks(3600)');
RESET statement_timeout;
\ir end.psql
