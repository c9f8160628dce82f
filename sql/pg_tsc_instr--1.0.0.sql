\echo Use "CREATE EXTENSION pg_tsc_instr" to load this file. \quit

-- Everything here reads or changes the state of one backend, so nothing may run
-- in a parallel worker.

CREATE FUNCTION pg_test_timing(duration float8 DEFAULT 3, clock text DEFAULT NULL)
RETURNS TABLE (clock text, below_ns bigint, count bigint, percent numeric,
               running_percent numeric, loop_ns numeric, bar text)
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 20;
COMMENT ON FUNCTION pg_test_timing(float8, text) IS
'histogram of back-to-back reads of a clock, by default the current mode''s, for some seconds';

CREATE FUNCTION pg_tsc_status()
RETURNS TABLE (name text, value text)
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 20;
COMMENT ON FUNCTION pg_tsc_status() IS
'which clock times plan nodes in this session, why, and what would be better';

CREATE FUNCTION pg_tsc_cycles()
RETURNS bigint
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_cycles() IS
'current value of the CPU''s cycle counter';

CREATE FUNCTION pg_tsc_cycles_to_seconds(cycles bigint)
RETURNS float8
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE STRICT PARALLEL RESTRICTED;
COMMENT ON FUNCTION pg_tsc_cycles_to_seconds(bigint) IS
'a difference of pg_tsc_cycles() values, in seconds';

CREATE FUNCTION pg_tsc_clocks(duration float8 DEFAULT 0.2)
RETURNS TABLE (clock text, loop_ns numeric, resolution_ns bigint, p50_ns bigint, p99_ns bigint,
               max_ns bigint, under_1us_percent numeric, backward_steps bigint, verdict text)
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 8;
COMMENT ON FUNCTION pg_tsc_clocks(float8) IS
'cost, resolution and health of every clock, each read for some seconds';

CREATE FUNCTION pg_tsc_samples(clock text, samples int DEFAULT 100000)
RETURNS TABLE (n bigint, ns bigint)
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 100000;
COMMENT ON FUNCTION pg_tsc_samples(text, int) IS
'every difference between back-to-back reads of a clock, in order, for plotting';

CREATE FUNCTION pg_tsc_check_cpus()
RETURNS TABLE (cpu int, offset_ns bigint, uncertainty_ns bigint, backward_steps bigint, verdict text)
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE PARALLEL RESTRICTED ROWS 16;
COMMENT ON FUNCTION pg_tsc_check_cpus() IS
'whether the cycle counter agrees between the CPUs that this backend may run on; needs pg_monitor';
REVOKE ALL ON FUNCTION pg_tsc_check_cpus() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION pg_tsc_check_cpus() TO pg_monitor;

CREATE FUNCTION pg_tsc_compare(query text DEFAULT NULL, runs int DEFAULT 9, allow_writes bool DEFAULT false)
RETURNS TABLE (mode text, median_ms numeric, slowdown numeric, noise_percent numeric,
               ns_per_call numeric, bar text)
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE PARALLEL UNSAFE ROWS 7;
COMMENT ON FUNCTION pg_tsc_compare(text, int, bool) IS
'how much each timing mode slows a query down; "off" is stock timing, "timing_off" stock without it';

CREATE FUNCTION pg_tsc_warn_unless_preloaded() RETURNS void AS 'MODULE_PATHNAME' LANGUAGE C;
SELECT pg_tsc_warn_unless_preloaded();
DROP FUNCTION pg_tsc_warn_unless_preloaded();
