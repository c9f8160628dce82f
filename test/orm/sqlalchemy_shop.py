"""The shop in SQLAlchemy. A request chooses its tenant by schema_translate_map, so the schema is in each text."""

from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal

from sqlalchemy import DateTime, ForeignKey, create_engine, delete, func, insert, select, update
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, joinedload, mapped_column, relationship, selectinload

from visits import now


class Base(DeclarativeBase):
    type_annotation_map = {datetime: DateTime(timezone=True), dict: JSONB}


class Customer(Base):
    __tablename__ = "customers"
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str]
    name: Mapped[str]
    newsletter: Mapped[bool]
    birthday: Mapped[date | None]


class Author(Base):
    __tablename__ = "authors"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    books: Mapped[list["Book"]] = relationship(back_populates="author")


class Book(Base):
    __tablename__ = "books"
    id: Mapped[int] = mapped_column(primary_key=True)
    author_id: Mapped[int] = mapped_column(ForeignKey("authors.id"))
    title: Mapped[str]
    price: Mapped[Decimal]
    author: Mapped[Author] = relationship(back_populates="books")


class Stock(Base):
    __tablename__ = "stock"
    book_id: Mapped[int] = mapped_column(ForeignKey("books.id"), primary_key=True)
    quantity: Mapped[int]


class Coupon(Base):
    __tablename__ = "coupons"
    id: Mapped[int] = mapped_column(primary_key=True)
    code: Mapped[str]
    percent: Mapped[int]
    active: Mapped[bool]


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer_id: Mapped[int] = mapped_column(ForeignKey("customers.id"))
    coupon_id: Mapped[int | None] = mapped_column(ForeignKey("coupons.id"))
    placed: Mapped[datetime]


class OrderLine(Base):
    __tablename__ = "order_lines"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))
    book_id: Mapped[int] = mapped_column(ForeignKey("books.id"))
    quantity: Mapped[int]


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = {"schema": "public"}
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str]
    payload: Mapped[dict]
    run_at: Mapped[datetime | None]


class Shop:
    """The methods after serve() are the endpoints."""

    def __init__(self, options):
        self.engine = create_engine(
            "postgresql+psycopg:///postgres",
            connect_args={"host": options.host, "prepare_threshold": None if options.pooled else 2},
            pool_size=options.clients,
            insertmanyvalues_page_size=10,
        )
        self.engine.connect().close()  # the first connection asks the server about itself

    def serve(self, visit):
        with Session(self.engine.execution_options(schema_translate_map={None: visit.tenant})) as session:
            response = getattr(self, visit.endpoint)(session, visit)
            session.commit()
            return response

    def catalog(self, session, visit):
        page = select(Author).order_by(Author.id).offset(visit.number(1, 15)).limit(visit.number(1, 5))
        authors = session.scalars(page.options(selectinload(Author.books))).all()
        return [book.title for author in authors for book in author.books]

    def search(self, session, visit):
        books = select(Book).where(Book.title.icontains(visit.name()), Book.price < visit.price())
        count = session.scalar(books.with_only_columns(func.count(Book.id)))
        return count, session.scalars(books.options(joinedload(Book.author)).order_by(Book.price).limit(10)).all()

    def cart(self, session, visit):
        books = session.scalars(select(Book).where(Book.id.in_(visit.ids(1, 40)))).all()
        return [book.author.name for book in books[:3]]

    def checkout(self, session, visit):
        coupon_id = session.scalar(select(Coupon.id).where(Coupon.code == visit.coupon(), Coupon.active))
        order = Order(customer_id=visit.id(), coupon_id=coupon_id, placed=now())
        session.add(order)
        session.flush()
        lines = [OrderLine(order_id=order.id, book_id=id, quantity=visit.number(1, 3)) for id in visit.ids(2, 6)]
        with session.begin_nested():
            session.add_all(lines)
            session.flush()
            for book_id, quantity in [(line.book_id, line.quantity) for line in lines]:
                with session.begin_nested() as savepoint:
                    session.execute(update(Stock).filter_by(book_id=book_id).values(quantity=Stock.quantity - quantity))
                    if visit.chance(0.1):
                        savepoint.rollback()
        if visit.chance(0.1):
            session.rollback()

    def account(self, session, visit):
        customer = session.get(Customer, visit.id())
        changes = {"newsletter": visit.chance(), "birthday": visit.birthday()}
        session.execute(update(Customer).filter_by(id=customer.id).values(changes))
        totals = select(Order.id, func.sum(OrderLine.quantity)).join(OrderLine).group_by(Order.id)
        return session.execute(totals.where(Order.customer_id == customer.id)).all()

    def sign_up(self, session, visit):
        with suppress(IntegrityError), session.begin_nested():
            session.add(Customer(email=visit.email(), name=visit.name(), newsletter=True, birthday=visit.birthday()))
            session.flush()

    def restock(self, session, visit):
        ids = session.scalars(select(Stock.book_id).where(Stock.book_id.in_(visit.ids(1, 30))).with_for_update())
        session.execute(update(Stock), [{"book_id": id, "quantity": visit.number(-5, 50000)} for id in ids])

    def export(self, session, visit):
        orders = select(Order.id, Customer.email).join(Customer).where(Order.id <= visit.number(10, 150))
        return list(session.execute(orders.execution_options(yield_per=40)))

    def enqueue(self, session, visit):
        return session.scalars(insert(Job.__table__).returning(Job.id), visit.jobs()).all()

    def work(self, session, visit):
        due = select(Job.id).filter_by(state="new").order_by(Job.id).limit(8).with_for_update(skip_locked=True)
        if ids := session.scalars(due).all():
            session.execute(update(Job).where(Job.id.in_(ids)).values(state="done", run_at=now()))

    def audit(self, session, visit):
        done = select(Job.id).filter_by(state="done").limit(visit.number(1, 20))
        ids = [0, *session.scalars(done.execution_options(yield_per=8))]
        session.execute(delete(Job).where(Job.id.in_(ids), Job.payload["book"].as_integer().in_(visit.ids(1, 20))))
