"""Write schemas.json: made-up requests, each with a JSON schema and no answer.

python examples/make_schemas.py
python grpo_custom.py --data schemas.json --reward json_schema --lora_rank 16 --check

Train, dev and test rows have no property's name in common, so no test schema is trained on.
"""

import json
import random
from pathlib import Path
from typing import Any

THINGS = {
    "train": "book car dog film hotel job lamp meal phone plant room shop song team train watch",
    "dev": "boat chair game horse",
    "test": "bike cake camera course island museum robot ticket",
}
# The names of properties, by type. Each split has its own.
NAMES = {
    "train": {
        "string": "name city color owner brand country author label code language style region",
        "integer": "age year count size rank width stock floor pages level",
        "number": "price weight rating length speed",
        "boolean": "active sold open new public ready",
        "array": "tags notes parts users",
    },
    "dev": {
        "string": "town seller shape topic",
        "integer": "number seats days",
        "number": "cost depth",
        "boolean": "used safe",
        "array": "words links",
    },
    "test": {
        "string": "maker street material category nickname contact",
        "integer": "quantity visits votes month position",
        "number": "height score distance",
        "boolean": "available verified popular",
        "array": "features comments keywords",
    },
}
WORDS = "Ana Hugo Priya Omar Lena Leeds Porto Osaka Lagos Oslo red blue oak steel north summer"
ROWS = {"train": 1000, "dev": 100, "test": 200}


def make_fact(rng: random.Random, name: str, kind: str) -> str:
    first, second = rng.sample(WORDS.split(), 2)
    return {
        "string": f"Its {name} is {first}.",
        "integer": f"Its {name} is {rng.randrange(1, 100)}.",
        "number": f"Its {name} is {rng.randrange(1, 100) / 10}.",
        "boolean": rng.choice([f"It is {name}.", f"It is not {name}."]),
        "array": f"Its {name} are {first} and {second}.",
    }[kind]


def make_row(rng: random.Random, split: str) -> dict[str, Any]:
    kinds = {name: kind for kind, names in NAMES[split].items() for name in names.split()}
    chosen = rng.sample(list(kinds), rng.choice([2, 3]))
    properties: dict[str, Any] = {name: {"type": kinds[name]} for name in chosen}
    for name in chosen:
        if kinds[name] == "array":
            properties[name]["items"] = {"type": "string"}
    thing = rng.choice(THINGS[split].split())
    facts = " ".join(make_fact(rng, name, kinds[name]) for name in chosen)
    return {
        "prompt": f"Record this {thing}. {facts}",
        "schema": {"type": "object", "properties": properties, "required": chosen},
    }


def main() -> None:
    rng = random.Random(0)
    splits = {split: [make_row(rng, split) for _ in range(count)] for split, count in ROWS.items()}
    with Path("schemas.json").open("x", encoding="utf-8") as file:
        json.dump(splits, file)


if __name__ == "__main__":
    main()
