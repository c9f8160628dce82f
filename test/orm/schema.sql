-- The shop's tables. Each tenant has a schema of its own, and all share the queue of jobs.
CREATE TABLE jobs (
    id bigserial PRIMARY KEY,
    state text NOT NULL,
    payload jsonb NOT NULL,
    run_at timestamptz
);
CREATE INDEX ON jobs (state, id);

CREATE PROCEDURE create_tenant(tenant text, size int) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE SCHEMA %I', tenant);
    PERFORM set_config('search_path', quote_ident(tenant), true);

    CREATE TABLE customers (
        id bigserial PRIMARY KEY,
        email text NOT NULL UNIQUE,
        name text NOT NULL,
        newsletter bool NOT NULL,
        birthday date
    );
    CREATE TABLE authors (id bigserial PRIMARY KEY, name text NOT NULL);
    CREATE TABLE books (
        id bigserial PRIMARY KEY,
        author_id bigint NOT NULL REFERENCES authors DEFERRABLE INITIALLY DEFERRED,
        title text NOT NULL,
        price numeric(8, 2) NOT NULL
    );
    CREATE TABLE stock (book_id bigint PRIMARY KEY REFERENCES books, quantity int NOT NULL);
    CREATE TABLE coupons (id bigserial PRIMARY KEY, code text NOT NULL, percent int NOT NULL, active bool NOT NULL);
    CREATE TABLE orders (
        id bigserial PRIMARY KEY,
        customer_id bigint NOT NULL REFERENCES customers DEFERRABLE INITIALLY DEFERRED,
        coupon_id bigint REFERENCES coupons DEFERRABLE INITIALLY DEFERRED,
        placed timestamptz NOT NULL
    );
    CREATE TABLE order_lines (
        id bigserial PRIMARY KEY,
        order_id bigint NOT NULL REFERENCES orders DEFERRABLE INITIALLY DEFERRED,
        book_id bigint NOT NULL REFERENCES books DEFERRABLE INITIALLY DEFERRED,
        quantity int NOT NULL
    );
    CREATE INDEX ON books (author_id);
    CREATE INDEX coupons_code ON coupons (code);
    CREATE INDEX ON orders (customer_id);
    CREATE INDEX ON order_lines (order_id);

    INSERT INTO customers (email, name, newsletter)
        SELECT i || '@example.com', 'Customer ' || i, i % 2 = 0 FROM generate_series(1, size) i;
    INSERT INTO authors (name) SELECT 'Author ' || i FROM generate_series(1, size / 10) i;
    INSERT INTO books (author_id, title, price)
        SELECT 1 + i % (size / 10), 'Book ' || i, 5 + i % 40 FROM generate_series(1, size) i;
    INSERT INTO stock SELECT id, 1000 FROM books;
    INSERT INTO coupons (code, percent, active) SELECT 'SAVE' || i, i % 30, true FROM generate_series(1, size) i;
    INSERT INTO orders (customer_id, placed) SELECT id, now() FROM customers;
    INSERT INTO order_lines (order_id, book_id, quantity) SELECT id, id, 1 FROM orders;
END
$$;

-- The sizes are those of TENANTS in visits.py. They differ enough for one query to get different plans.
CALL public.create_tenant('corner', 200);
CALL public.create_tenant('chain', 5000);
