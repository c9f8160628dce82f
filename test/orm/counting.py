"""
The client's own count of the statements that it sends, taken where psycopg calls libpq.

A query is known by the line of the shop that sent it, and not by its text, so the count owes nothing to the extension's
normalizer. One line can send several queries, as a prefetch does. Their headings tell them apart, so
the shop never has two queries with the same heading on one line.
"""

import re
import sys
import threading
from collections import Counter

# The libraries write these once, for all lines of the shop. The ORMs spell RELEASE in one way, psycopg in another.
CONTROL = re.compile(r"BEGIN|COMMIT|ROLLBACK( TO)?|SAVEPOINT|RELEASE( SAVEPOINT)?|FETCH|CLOSE|DEALLOCATE( ALL)?")


def heading(sql):
    """Returns a statement's command and first table, such as "UPDATE stock", or else its first two words."""
    if control := CONTROL.match(sql):
        return control[0]
    words = re.findall(r"[\w.]+", sql.replace('"', ""))
    tables = [after for word, after in zip(words, words[1:]) if word in ("FROM", "INTO", "UPDATE")]
    return " ".join([words[0], *(tables or words[1:])[:1]])


class Counts:
    """Counts all that psycopg sends from now on. "source" is the path of the shop's file."""

    def __init__(self, source):
        from psycopg.pq import PGconn  # the tests import heading() without psycopg

        self.source = source
        self.lock = threading.Lock()
        self.calls = Counter()  # by place and heading
        self.texts = {}  # the distinct texts of each of those
        self.prepared = {}  # texts, by connection and name
        self.prepared_calls = 0
        self.connections = set()

        for method in ("exec_", "exec_params", "send_query", "send_query_params"):
            self.observe(PGconn, method, self.count)
        self.observe(PGconn, "send_prepare", self.remember)
        self.observe(PGconn, "send_query_prepared", self.count_prepared)

    def observe(self, owner, method, observer):
        original = getattr(owner, method)

        def wrapper(connection, *args, **options):
            with self.lock:
                observer(connection, *args)
            return original(connection, *args, **options)

        setattr(owner, method, wrapper)

    def remember(self, connection, name, text, *_):
        self.prepared[connection, name] = text

    def count_prepared(self, connection, name, *_):
        self.prepared_calls += 1
        self.count(connection, self.prepared[connection, name])

    def count(self, connection, text, *_):
        sql = bytes(text).decode()
        key = ("library" if CONTROL.match(sql) else self.place(), heading(sql))
        self.calls[key] += 1
        self.texts.setdefault(key, set()).add(sql)
        self.connections.add(connection)

    def place(self):
        frame = sys._getframe()
        while frame and frame.f_code.co_filename != self.source:
            frame = frame.f_back
        return f"{frame.f_code.co_name}:{frame.f_lineno}" if frame else "library"

    def summary(self):
        queries = [
            {"place": place, "heading": head, "calls": calls, "texts": len(self.texts[place, head])}
            for (place, head), calls in self.calls.items()
        ]
        return {"queries": queries, "prepared_calls": self.prepared_calls, "connections": len(self.connections)}
