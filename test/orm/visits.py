"""What visitors ask of the shop. Both versions of the shop take their random input from here."""

import random
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

# Each tenant's schema, and its number of customers, books and coupons.
TENANTS = {"corner": 200, "chain": 5000}

# The endpoints, and how often each is asked for.
MIX = {
    "catalog": 4,
    "search": 3,
    "cart": 4,
    "checkout": 4,
    "account": 2,
    "sign_up": 3,
    "restock": 2,
    "export": 2,
    "enqueue": 2,
    "work": 2,
    "audit": 2,
}


class Visit:
    """One request. Each client changes only rows of its own, so that a steady load has no lock waits."""

    def __init__(self, seed, client, clients):
        self.random = random.Random(seed)
        (self.endpoint,) = self.random.choices(list(MIX), list(MIX.values()))
        self.tenant = self.random.choice(list(TENANTS))
        self.size = TENANTS[self.tenant]
        self.own_ids = range(1 + client, self.size + 1, clients)

    def number(self, low, high):
        return self.random.randint(low, high)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def id(self):
        return self.random.choice(self.own_ids)

    def ids(self, fewest, most):
        return self.random.sample(self.own_ids, self.number(fewest, most))

    def name(self):
        return self.random.choice(["D'Arcy", "Zoë", "back\\slash", "100% -- off", "/* Book", "Book 1"])

    def email(self):
        """Some addresses are taken already."""
        return f"{self.id() if self.chance(0.4) else self.random.getrandbits(60)}@example.com"

    def birthday(self):
        return date(1980, 1, 1) + timedelta(days=self.number(0, 9000)) if self.chance() else None

    def price(self):
        return Decimal(self.number(1, 9000)) / 100

    def coupon(self):
        """Some codes do not exist."""
        return f"SAVE{self.number(1, 2 * self.size)}"

    def jobs(self):
        """
        Returns the fields of an even number of jobs. Both ORMs write another statement for a single row than for
        several, so no batch may be left with one.
        """
        return [
            {"state": "new", "payload": {"book": self.id()}, "run_at": now() if self.chance(0.3) else None}
            for _ in range(2 * self.number(1, 12))
        ]


def now():
    return datetime.now(timezone.utc)
