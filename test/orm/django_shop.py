"""The shop in Django. A request chooses its tenant by search_path, so all tenants send the same texts."""

from contextlib import suppress

import django
from django.conf import settings
from django.db import IntegrityError, connection, models, transaction
from django.db.models import Count, F, Sum
from psycopg import sql

from visits import now

# A model can be declared only after this. Shop adds the options for connecting.
DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "CONN_MAX_AGE": None, "OPTIONS": {}}
settings.configure(
    INSTALLED_APPS=[__name__],
    DATABASES={"default": DATABASE},
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    TIME_ZONE="UTC",
)
django.setup()


def table(name):
    return type("Meta", (), {"db_table": name})


class Customer(models.Model):
    Meta = table("customers")
    email = models.TextField(unique=True)
    name = models.TextField()
    newsletter = models.BooleanField()
    birthday = models.DateField(null=True)


class Author(models.Model):
    Meta = table("authors")
    name = models.TextField()


class Book(models.Model):
    Meta = table("books")
    author = models.ForeignKey(Author, models.PROTECT)
    title = models.TextField()
    price = models.DecimalField(max_digits=8, decimal_places=2)


class Stock(models.Model):
    Meta = table("stock")
    book = models.OneToOneField(Book, models.PROTECT, primary_key=True)
    quantity = models.IntegerField()


class Coupon(models.Model):
    Meta = table("coupons")
    code = models.TextField()
    percent = models.IntegerField()
    active = models.BooleanField()


class Order(models.Model):
    Meta = table("orders")
    customer = models.ForeignKey(Customer, models.PROTECT)
    coupon = models.ForeignKey(Coupon, models.PROTECT, null=True)
    placed = models.DateTimeField()


class OrderLine(models.Model):
    Meta = table("order_lines")
    order = models.ForeignKey(Order, models.CASCADE)
    book = models.ForeignKey(Book, models.PROTECT)
    quantity = models.IntegerField()


class Job(models.Model):
    Meta = table("jobs")
    state = models.TextField()
    payload = models.JSONField()
    run_at = models.DateTimeField(null=True)


class Shop:
    """The methods after serve() are the endpoints."""

    def __init__(self, options):
        self.pooled = options.pooled
        DATABASE["HOST"] = options.host
        DATABASE["OPTIONS"]["server_side_binding"] = options.server_side_binding
        DATABASE["OPTIONS"]["prepare_threshold"] = None if options.pooled else 2

    def serve(self, visit):
        # Outside a transaction, iterator() declares its cursor WITH HOLD, which a pool does not allow.
        if visit.endpoint == "audit" and not self.pooled:
            return self.audit(visit)
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(sql.SQL("SET LOCAL search_path = {}, 'public'").format(visit.tenant).as_string())
            return getattr(self, visit.endpoint)(visit)

    def catalog(self, visit):
        start = visit.number(1, 15)
        authors = Author.objects.order_by("id").prefetch_related("book_set")[start : start + visit.number(1, 5)]
        return [book.title for author in authors for book in author.book_set.all()]

    def search(self, visit):
        books = Book.objects.filter(title__icontains=visit.name(), price__lt=visit.price())
        count = books.count()
        return count, list(books.select_related("author").order_by("-price")[:10])

    def cart(self, visit):
        books = list(Book.objects.filter(id__in=visit.ids(1, 40)))
        return [book.author.name for book in books[:3]]

    def checkout(self, visit):
        coupon = Coupon.objects.filter(code=visit.coupon(), active=True).first()
        order = Order.objects.create(customer_id=visit.id(), coupon=coupon, placed=now())
        lines = [OrderLine(order=order, book_id=id, quantity=visit.number(1, 3)) for id in visit.ids(2, 6)]
        with transaction.atomic():
            OrderLine.objects.bulk_create(lines)
            for line in lines:
                with transaction.atomic():
                    Stock.objects.filter(book_id=line.book_id).update(quantity=F("quantity") - line.quantity)
                    transaction.set_rollback(visit.chance(0.1))
        transaction.set_rollback(visit.chance(0.1))

    def account(self, visit):
        customer = Customer.objects.get(id=visit.id())
        customer.newsletter, customer.birthday = visit.chance(), visit.birthday()
        customer.save(update_fields=["newsletter", "birthday"])
        return list(customer.order_set.annotate(lines=Count("orderline"), books=Sum("orderline__quantity")))

    def sign_up(self, visit):
        customer = Customer(email=visit.email(), name=visit.name(), newsletter=True, birthday=visit.birthday())
        with suppress(IntegrityError), transaction.atomic():
            customer.save()

    def restock(self, visit):
        rows = list(Stock.objects.select_for_update().filter(book_id__in=visit.ids(1, 30)))
        for row in rows:
            row.quantity = visit.number(-5, 50000)
        Stock.objects.bulk_update(rows, ["quantity"], batch_size=12)

    def export(self, visit):
        orders = Order.objects.filter(id__lte=visit.number(10, 150)).values_list("id", "customer__email")
        return list(orders.iterator(chunk_size=40))

    def enqueue(self, visit):
        Job.objects.bulk_create([Job(**fields) for fields in visit.jobs()], batch_size=10)

    def work(self, visit):
        jobs = list(Job.objects.select_for_update(skip_locked=True).filter(state="new").order_by("id")[:8])
        for job in jobs:
            job.state, job.run_at = ("done", None) if visit.chance(0.7) else ("new", now())
        Job.objects.bulk_update(jobs, ["state", "run_at"])

    def audit(self, visit):
        done = Job.objects.filter(state="done").values_list("id", flat=True)[: visit.number(1, 20)]
        Job.objects.filter(id__in=[0, *done.iterator(chunk_size=8)], payload__book__in=visit.ids(1, 20)).delete()
