\ir begin.psql
SELECT has_signature('pg_tsc_cycles', '', 'bigint');
SELECT has_signature('pg_tsc_cycles_to_seconds', 'cycles bigint', 'double precision');
SELECT has_signature('pg_tsc_check_cpus', '',
    'TABLE(cpu integer, offset_ns bigint, uncertainty_ns bigint, backward_steps bigint, verdict text)');

CREATE FUNCTION affinity() RETURNS text LANGUAGE sql SECURITY DEFINER
AS $$ SELECT substring(pg_read_file('/proc/self/status') FROM 'Cpus_allowed:\s*(\S+)') $$;
SELECT affinity() AS affinity \gset

SET ROLE ordinary;
SELECT is_refused('pg_tsc_check_cpus()', '42501');

\if :has_counter
SELECT clock_timestamp() AS began, pg_tsc_cycles() AS cycles, pg_sleep(0.1) \gset
SELECT ok(pg_tsc_cycles_to_seconds(pg_tsc_cycles() - :cycles)
          BETWEEN 0.09 AND 1.1 * extract(EPOCH FROM clock_timestamp() - :'began'), 'cycles convert to seconds');
SELECT ok(abs(pg_tsc_cycles_to_seconds(-value::bigint) + 1) < 0.01, 'the conversion uses the frequency shown')
FROM pg_tsc_status() WHERE name = 'frequency_hz';
SELECT cmp_ok(pg_tsc_cycles_to_seconds(9223372036854775807), '>', 1e8::float8, 'the largest count does not overflow');
SELECT is(pg_tsc_cycles_to_seconds(NULL), NULL, 'NULL converts to NULL');

SET ROLE monitor;
CREATE TEMP TABLE cpus AS SELECT * FROM pg_tsc_check_cpus();
SELECT is(count(DISTINCT cpu), bit_count(('x' || replace(:'affinity', ',', ''))::varbit), 'each allowed CPU has a row') FROM cpus;
SELECT ok(bool_and(uncertainty_ns >= 0 AND (verdict = 'in step') = (backward_steps = 0)
                   AND (backward_steps > 0 OR abs(offset_ns) <= uncertainty_ns + 1)), 'verdicts follow the figures') FROM cpus;
SELECT is(affinity(), :'affinity', 'the affinity is restored');

SET statement_timeout = '1s';
SELECT is_cancelled('count(*) FROM (SELECT pg_tsc_check_cpus() FROM generate_series(1, 100000)) s');
RESET statement_timeout;
SELECT is(affinity(), :'affinity', 'the affinity is restored after a cancel');
\else
SELECT is_refused('pg_tsc_cycles()', '0A000');
SELECT is_refused('pg_tsc_cycles_to_seconds(1)', '0A000');
SET ROLE monitor;
SELECT is_refused('pg_tsc_check_cpus()', '0A000');
\endif
\ir end.psql
