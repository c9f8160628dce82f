# For sql_exporter, which Debian has as prometheus-sql-exporter:
#   prometheus-sql-exporter -config.file sql_exporter.yml
# Connect to one database of the server that has the extension, as a member of pg_monitor.
# The exporter calls every metric a gauge. Those that end in _total are counters, and want rate().
jobs:
  - name: pg_tsc_instr
    interval: 15s
    connections:
      - postgres://monitor@localhost/postgres?sslmode=disable
    queries:
      - name: pg_tsc_wait_seconds_total
        help: Database time by type of wait
        labels: [wait_type]
        values: [seconds]
        query: SELECT wait_type, seconds FROM pg_tsc_history_counters() WHERE wait_type IS NOT NULL

      - name: pg_tsc_statement_seconds_total
        help: Database time of the 20 statements that took the most in the last five minutes
        labels: [queryid]
        values: [seconds]
        allow_zero_rows: true
        query: |
          SELECT queryid::text, c.seconds
          FROM pg_tsc_top(now() - interval '5 min') t JOIN pg_tsc_history_counters() c USING (queryid)
          GROUP BY queryid, c.seconds ORDER BY sum(t.seconds) DESC LIMIT 20

      - name: pg_tsc_statement_info
        help: The text of those statements, to join by queryid
        labels: [queryid, query]
        values: [one]
        allow_zero_rows: true
        query: |
          SELECT queryid::text, left(min(query), 200) AS query, 1::float8 AS one
          FROM pg_tsc_top(now() - interval '5 min') WHERE queryid IS NOT NULL
          GROUP BY queryid ORDER BY sum(seconds) DESC LIMIT 20
