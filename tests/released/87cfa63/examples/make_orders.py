"""Write orders.csv: made-up messages to a shop, each with a question and its short answer.

python examples/make_orders.py
python grpo_custom.py --data orders.csv --reward examples/orders_reward.py:short_answer --check
"""

import csv
import random
from pathlib import Path

NAMES = "Ana Ben Chloe Dev Elif Femi Grace Hugo Iris Jon Kenji Lena Mateo Nora Omar Priya Sam Tara"
CITIES = "Leeds Porto Lyon Osaka Austin Perth Lagos Quito Oslo Turin Pune Cork Denver Hanoi Bern"
ITEMS = "lamp kettle chair backpack blender mirror jacket clock printer helmet tent guitar"
MESSAGES = (
    "Hi, this is {name} from {city}. The {item} in order {order} arrived broken.",
    "Order {order} is late. Please send the {item} to {city} soon. Thanks, {name}",
    "{name} here. I paid {price} dollars for a {item}, order {order}, going to {city}.",
    "My {item} cost {price} dollars and never reached {city}. {name}, order {order}",
)
QUESTIONS = {
    "name": "Who wrote this?",
    "city": "Which city is named?",
    "item": "What was bought?",
    "order": "What is the order number?",
}


def main() -> None:
    rng = random.Random(0)
    with Path("orders.csv").open("x", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["question", "answer"])
        for _ in range(2000):
            facts = {
                "name": rng.choice(NAMES.split()),
                "city": rng.choice(CITIES.split()),
                "item": rng.choice(ITEMS.split()),
                "order": f"{rng.randrange(1000):03}",
                "price": str(rng.randrange(10, 100)),
            }
            message, asked = rng.choice(MESSAGES).format(**facts), rng.choice(list(QUESTIONS))
            writer.writerow([f'"{message}"\n{QUESTIONS[asked]} Answer in one word.', facts[asked]])


if __name__ == "__main__":
    main()
