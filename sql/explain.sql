LOAD 'pg_tsc_instr';
SET jit = off;
CREATE TABLE numbers AS SELECT generate_series(1, 5000) AS n;
VACUUM ANALYZE numbers;

-- EXPLAIN's output in a mode, with every number masked.
CREATE FUNCTION shape(mode text, format text) RETURNS text LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
    line text;
    result text = '';
BEGIN
    PERFORM set_config('pg_tsc_instr.mode', mode, true);
    FOR line IN EXECUTE format('EXPLAIN (ANALYZE, BUFFERS, WAL, VERBOSE, FORMAT %I) '
                               'SELECT count(*) FROM numbers a JOIN numbers b USING (n)', format) LOOP
        result = result || regexp_replace(line, '\d+', 'N', 'g') || E'\n';
    END LOOP;
    RETURN result;
END $$;

-- The first run also reads the catalogs.
SELECT shape('off', 'text') LIKE '%actual time=N.N..N.N%' AS has_times;

SELECT format, array_agg(mode ORDER BY mode COLLATE "C")
    FILTER (WHERE shape(mode, format) = shape('off', format)) AS modes_that_look_like_stock
FROM unnest('{text,json,xml,yaml}'::text[]) format, unnest('{auto,tsc,tsc_ordered,system,sampled}'::text[]) mode
GROUP BY 1 ORDER BY 1;

-- A plan names any mode but the default.
CREATE FUNCTION mode_in_plan() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    plan json;
BEGIN
    EXPLAIN (SETTINGS, FORMAT JSON) SELECT 1 INTO plan;
    RETURN plan -> 0 -> 'Settings' ->> 'pg_tsc_instr.mode';
END $$;
SET pg_tsc_instr.mode = auto;
SELECT mode_in_plan();
SET pg_tsc_instr.mode = sampled;
SELECT mode_in_plan();

SELECT set_config('pg_tsc_instr.mode', 'rdtsc', true), set_config('pg_tsc_instr.mode', 'RDTSCP', true);
SET pg_tsc_instr.mode = fast;

DROP TABLE numbers;
DROP FUNCTION shape, mode_in_plan;
