CREATE EXTENSION pg_tsc_instr;
CREATE EXTENSION postgres_fdw;

CREATE TABLE facts AS SELECT g AS id, g % 100 AS a, g % 37 AS b, md5(g::text) AS note FROM generate_series(1, 20000) g;
ALTER TABLE facts ADD PRIMARY KEY (id);
CREATE INDEX ON facts (a);
CREATE INDEX ON facts (b);
CREATE TABLE dims AS SELECT g AS id, g % 10 AS a, g % 7 AS b, 'dim' || g AS note FROM generate_series(0, 199) g;
ALTER TABLE dims ADD PRIMARY KEY (id);
CREATE TABLE big AS SELECT generate_series(1, 1000000) AS id;

CREATE TABLE parts (LIKE facts) PARTITION BY HASH (id);
CREATE TABLE parts0 PARTITION OF parts FOR VALUES WITH (MODULUS 3, REMAINDER 0);
CREATE TABLE parts1 PARTITION OF parts FOR VALUES WITH (MODULUS 3, REMAINDER 1);
CREATE TABLE parts2 PARTITION OF parts FOR VALUES WITH (MODULUS 3, REMAINDER 2);
CREATE INDEX ON parts (id);
INSERT INTO parts SELECT * FROM facts WHERE id <= 6000;

-- Two connections back to this cluster.
DO $$ BEGIN
    FOR i IN 0..1 LOOP
        EXECUTE format('CREATE SERVER loop%s FOREIGN DATA WRAPPER postgres_fdw '
                       'OPTIONS (host %L, port %L, dbname ''postgres'', async_capable ''on'')',
                       i, current_setting('test.host'), current_setting('port'));
        EXECUTE format('CREATE USER MAPPING FOR PUBLIC SERVER loop%s', i);
        EXECUTE format('CREATE FOREIGN TABLE remote%1$s (id int, a int) SERVER loop%1$s OPTIONS (table_name ''parts%1$s'')', i);
    END LOOP;
END $$;

CREATE TABLE target (id int PRIMARY KEY, a int);
CREATE FUNCTION pass_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN new; END';
CREATE TRIGGER before_row BEFORE UPDATE ON target FOR EACH ROW EXECUTE FUNCTION pass_row();
CREATE TRIGGER after_row AFTER UPDATE ON target FOR EACH ROW EXECUTE FUNCTION pass_row();

-- A transition table exists only inside a trigger, so the trigger explains its own query.
CREATE TABLE watched (id int);
CREATE FUNCTION explain_new_rows() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    plan text;
BEGIN
    EXECUTE 'EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT count(*) FROM new_rows' INTO plan;
    PERFORM set_config('test.plan', plan, false);
    RETURN NULL;
END $$;
CREATE TRIGGER explain AFTER INSERT ON watched REFERENCING NEW TABLE AS new_rows EXECUTE FUNCTION explain_new_rows();

CREATE FUNCTION nap(seconds float8) RETURNS bool LANGUAGE plpgsql PARALLEL SAFE COST 1
AS 'BEGIN PERFORM pg_sleep(seconds); RETURN true; END';

CREATE FUNCTION meddler_calls() RETURNS bigint AS 'meddler' LANGUAGE C;
CREATE FUNCTION meddler_spun_ms(account int) RETURNS float8 AS 'meddler' LANGUAGE C;
CREATE FUNCTION meddler_forbid_threads() RETURNS void AS 'meddler' LANGUAGE C;
CREATE FUNCTION meddler_found_function_hooks() RETURNS bool AS 'meddler' LANGUAGE C;
CREATE FUNCTION meddler_instrument_flags() RETURNS int AS 'meddler' LANGUAGE C;

-- These claim to be immutable, as careless code does. A column as "per_row" keeps the planner from making the call.
-- With a cost below 1 a function gets no row in a profile, so its time is that of its node.
CREATE FUNCTION meddler_doze(us int, account int, per_row int) RETURNS bool AS 'meddler' LANGUAGE C IMMUTABLE COST 0.99;
CREATE FUNCTION meddler_interruptions(ms int, per_row int = 0) RETURNS int AS 'meddler' LANGUAGE C IMMUTABLE;
CREATE FUNCTION meddler_spin(us int, account int, per_row int) RETURNS bool AS 'meddler' LANGUAGE C IMMUTABLE COST 0.99;
CREATE FUNCTION costly_spin(int, int, int) RETURNS bool AS 'meddler', 'meddler_spin' LANGUAGE C IMMUTABLE;

CREATE FUNCTION outsider_handler() RETURNS fdw_handler AS 'outsider' LANGUAGE C;
CREATE FOREIGN DATA WRAPPER outsider HANDLER outsider_handler;
CREATE SERVER outsider FOREIGN DATA WRAPPER outsider;
CREATE TABLE routed (id int) PARTITION BY LIST (id);
CREATE FOREIGN TABLE outside PARTITION OF routed FOR VALUES IN (15000) SERVER outsider;

CREATE FUNCTION run(statement text) RETURNS bool LANGUAGE plpgsql AS 'BEGIN EXECUTE statement; RETURN true; END';
