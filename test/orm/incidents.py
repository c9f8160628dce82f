"""
Keeps the Django shop under a steady load, and sends it further requests on command, until its input ends.

Each line of input is a JSON list: an endpoint, the number of clients, and the arguments of each client's requests.
A line is printed when they have been served. A comment on each statement names its endpoint, as sqlcommenter's would.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

from django_shop import DATABASE, Book, Coupon, Shop, Stock, table
from django.db import OperationalError, connection, models, transaction
from django.db.models import F
from visits import Visit

STEADY_CLIENTS = 2
PACE_SECONDS = 0.04


class Session(models.Model):
    Meta = type("Meta", (table("sessions"),), {"app_label": "django_shop"})
    active = models.BooleanField()


class Extras:
    """The endpoints that only the incidents need."""

    def bestsellers(self, is_deployed):
        books = Book.objects.order_by("id") if is_deployed else Book.objects.select_related("author").order_by("id")
        return [book.author.name for book in books[:200]]

    def redeem(self, code):
        return list(Coupon.objects.filter(code=code).values_list("percent"))

    def online(self, _):
        return Session.objects.filter(active=True).count()

    def ranking(self, rows):
        return list(Coupon.objects.filter(id__lte=rows).order_by("percent", "-code").values_list("id")[rows - 1 :])

    def reserve(self, book):
        with transaction.atomic():
            Stock.objects.filter(book_id=book).update(quantity=F("quantity") - 1)
            threading.Event().wait(0.01)

    def quote(self, seconds):
        """Stands for a lookup that asks a slow service."""
        return list(
            Book.objects.filter(id=1).extra(where=["pg_sleep(%s) IS NOT NULL"], params=[seconds]).values("price")
        )

    def impatient_quote(self, seconds):
        with suppress(OperationalError), transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SET LOCAL statement_timeout = '60ms'")
            self.quote(seconds)

    def ping(self, reconnects):
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
        if reconnects:
            connection.close()


def tagged(endpoint):
    comment = f" /*action='{endpoint}',controller='shop',framework='django'*/"
    return connection.execute_wrapper(lambda execute, sql, *others: execute(sql + comment, *others))


def keep_busy(shop, client, stop):
    for request in count():
        visit = Visit(f"steady {client} {request}", client, STEADY_CLIENTS)
        with tagged(visit.endpoint):
            shop.serve(visit)
        if stop.wait(PACE_SECONDS):
            return


def send(endpoint, arguments):
    with tagged(endpoint):
        for argument in arguments:
            getattr(Extras(), endpoint)(argument)


def main():
    shop = Shop(SimpleNamespace(pooled=True, host=sys.argv[1], server_side_binding=False))
    DATABASE["OPTIONS"].update(application_name="shop", options="-c search_path=chain,public")
    stop = threading.Event()
    with ThreadPoolExecutor(STEADY_CLIENTS) as steady, ThreadPoolExecutor(4) as others:
        loads = [steady.submit(keep_busy, shop, client, stop) for client in range(STEADY_CLIENTS)]
        try:
            for line in sys.stdin:
                endpoint, clients, arguments = json.loads(line)
                if clients == 1:
                    send(endpoint, arguments)
                else:
                    list(others.map(lambda _: send(endpoint, arguments), range(clients)))
                print(json.dumps(not any(load.done() for load in loads)), flush=True)
        finally:
            stop.set()
        for load in loads:
            load.result()


if __name__ == "__main__":
    main()
