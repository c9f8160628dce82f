"""Sends the shop a steady, seeded mix of requests, and prints as JSON the client's count of its queries."""

import argparse
import importlib
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from counting import Counts
from visits import Visit


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orm", choices=["django", "sqlalchemy"])
    parser.add_argument("host", help="the directory of the server's socket, or of PgBouncer's")
    parser.add_argument("--pooled", action="store_true", help="keep nothing in a session beyond a transaction")
    parser.add_argument("--server-side-binding", action="store_true", help="for Django; SQLAlchemy always does")
    parser.add_argument("--clients", type=int, default=3)
    parser.add_argument("--requests", type=int, default=60, help="for each client")
    parser.add_argument("--pace", type=float, default=0, help="seconds from one request of a client to its next")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def run_client(shop, options, client):
    """Returns how often it asked for each endpoint."""
    served = Counter()
    began = time.monotonic()
    for request in range(options.requests):
        time.sleep(max(0, began + request * options.pace - time.monotonic()))
        visit = Visit(f"{options.seed} {client} {request}", client, options.clients)
        shop.serve(visit)
        served[visit.endpoint] += 1
    return served


def main():
    options = parse_arguments()
    module = importlib.import_module(f"{options.orm}_shop")
    counts = Counts(module.__file__)
    shop = module.Shop(options)
    with ThreadPoolExecutor(options.clients) as pool:
        served = sum(pool.map(lambda client: run_client(shop, options, client), range(options.clients)), Counter())
    print(json.dumps({"served": served, **counts.summary()}))


if __name__ == "__main__":
    main()
