"""Write shop/, three made-up SQLite databases with one schema, and shop.jsonl, questions on them.

python examples/make_shop.py
python grpo_custom.py --task examples/text_to_sql.py --data shop.jsonl --check
"""

import json
import random
import sqlite3
from contextlib import closing
from itertools import product
from pathlib import Path

CITIES = ("Leeds", "Porto", "Lyon", "Osaka", "Austin", "Perth")
ITEMS = ("lamp", "kettle", "chair", "mirror", "clock", "tent")
PRICES = range(10, 100, 10)  # few, so that some order has each, and `>` differs from `>=`
SCHEMA = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, city TEXT);
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer_id INTEGER, item TEXT, price INTEGER);
"""
JOINED = "orders JOIN customers ON customers.id = customer_id"
QUESTIONS = {
    "How many orders of a '{item}' cost over {price}?": (
        "SELECT COUNT(*) FROM orders WHERE item = '{item}' AND price > {price}"
    ),
    "List the ids of the orders of a '{item}' that cost exactly {price}.": (
        "SELECT id FROM orders WHERE item = '{item}' AND price = {price}"
    ),
    "What did customers in '{city}' spend in all on the item '{item}'?": (
        f"SELECT SUM(price) FROM {JOINED} WHERE city = '{{city}}' AND item = '{{item}}'"
    ),
    "How many orders from '{city}' cost at most {price}?": (
        f"SELECT COUNT(*) FROM {JOINED} WHERE city = '{{city}}' AND price <= {{price}}"
    ),
}


def write_database(path: Path, rng: random.Random) -> None:
    customers = [(n, rng.choice(CITIES)) for n in range(60)]
    orders = [(n, rng.randrange(60), rng.choice(ITEMS), rng.choice(PRICES)) for n in range(400)]
    with closing(sqlite3.connect(path)) as database:
        database.executescript(SCHEMA)
        database.executemany("INSERT INTO customers VALUES (?, ?)", customers)
        database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", orders)
        database.commit()


def main() -> None:
    Path("shop").mkdir()
    for seed in range(3):
        write_database(Path(f"shop/{seed}.sqlite"), random.Random(seed))
    queries = {}
    for question, city, item, price in product(QUESTIONS, CITIES, ITEMS, PRICES[1:-1]):
        facts = {"city": city, "item": item, "price": price}
        queries[question.format(**facts)] = QUESTIONS[question].format(**facts)
    with Path("shop.jsonl").open("x", encoding="utf-8") as file:
        for question, query in queries.items():
            print(json.dumps({"question": question, "query": query, "database": "shop"}), file=file)


if __name__ == "__main__":
    main()
