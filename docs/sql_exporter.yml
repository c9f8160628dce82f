# For sql_exporter, which Debian has as prometheus-sql-exporter:
#   prometheus-sql-exporter -config.file sql_exporter.yml
# Connect to one database of the server that has the extension, as a member of pg_monitor.
# The exporter calls every metric a gauge. Those that end in _total are counters, and want rate().
# It sets the label "database" to the one that it connects to, so the label for where the work was done is "datname".
jobs:
  - name: pg_tsc_instr
    interval: 15s
    connections:
      - postgres://monitor@localhost/postgres?sslmode=disable
    queries:
      - name: pg_tsc_wait_seconds_total
        help: Database time by type of wait
        labels: [datname, wait_type]
        values: [seconds]
        query: |
          SELECT coalesce(database, '') AS datname, key AS wait_type, value::float8 AS seconds
          FROM pg_tsc_database_counters(), jsonb_each_text(seconds)

      - name: pg_tsc_calls_total
        help: Top-level statements that have ended
        labels: [datname]
        values: [calls]
        query: SELECT coalesce(database, '') AS datname, calls::float8 FROM pg_tsc_database_counters()

      - name: pg_tsc_errors_total
        help: Top-level statements that failed or were cancelled
        labels: [datname]
        values: [errors]
        query: SELECT coalesce(database, '') AS datname, errors::float8 FROM pg_tsc_database_counters()

      - name: pg_tsc_connections_total
        help: Connections that were made
        labels: [datname]
        values: [connections]
        query: SELECT coalesce(database, '') AS datname, connections::float8 FROM pg_tsc_database_counters()

      - name: pg_tsc_statement_seconds_total
        help: Database time of the 20 statements that took the most in the last five minutes
        labels: [statementid]
        values: [seconds]
        allow_zero_rows: true
        query: |
          SELECT statementid::text, c.seconds
          FROM pg_tsc_load(now() - interval '5 min') l JOIN pg_tsc_statement_counters() c USING (statementid)
          GROUP BY statementid, c.seconds ORDER BY sum(l.seconds) DESC LIMIT 20

      - name: pg_tsc_statement_info
        help: The text and queryid of those statements, and the database in which each took most, to join by statementid
        labels: [statementid, queryid, datname, query]
        values: [one]
        allow_zero_rows: true
        query: |
          WITH by_database AS (
            SELECT statementid, database, min(queryid) AS queryid, min(query) AS query, sum(seconds) AS seconds
            FROM pg_tsc_load(now() - interval '5 min') JOIN (SELECT statementid FROM pg_tsc_statement_counters()) c
              USING (statementid)
            GROUP BY statementid, database)
          SELECT statementid::text, (array_agg(coalesce(queryid::text, '') ORDER BY seconds DESC))[1] AS queryid,
            (array_agg(coalesce(database, '') ORDER BY seconds DESC))[1] AS datname,
            left(min(query), 200) AS query, 1::float8 AS one
          FROM by_database GROUP BY statementid ORDER BY sum(seconds) DESC LIMIT 20
