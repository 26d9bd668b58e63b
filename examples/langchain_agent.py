"""A LangChain agent that looks someone up, and answers from their record. Only the answer is paid.

    pip install langchain-openai
    python grpo_tools.py --task examples/langchain_agent.py --config examples/langchain_agent.yaml

Every row has a new directory, so an answer can be right only by way of the right look-up.
"""

import re
from random import Random
from typing import Any

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI

import trierl
from trierl import Row

NAMES = ["Ann", "Ben", "Dan", "Eve", "Joe", "Kim", "Leo", "Max", "Sam", "Sue", "Tim", "Tom"]
VALUES = {
    "city": ["Paris", "Rome", "London", "Berlin", "Tokyo", "Boston", "Madrid", "Sydney"],
    "job": ["cook", "nurse", "pilot", "farmer", "doctor", "teacher", "lawyer", "singer"],
    "pet": ["cat", "dog", "fish", "horse", "rabbit", "bird", "mouse", "snake"],
}
QUESTIONS = {
    "city": "Where does {} live?",
    "job": "What is {}'s job?",
    "pet": "What pet does {} have?",
}
RECORD = "{name} lives in {city}. {name} is a {job}. {name} has a {pet}."
SEARCH = ChatPromptTemplate(
    [
        ("system", "Name the person to look up."),
        ("user", "I am Amy. How old is Liz?"),
        ("assistant", "Liz"),
        ("user", "{question}"),
    ]
)
ANSWER = ChatPromptTemplate([("system", "Answer briefly."), ("user", "{record}\n{question}")])


def make_row(rng: Random) -> Row:
    name, asker = rng.sample(NAMES, 2)
    field = rng.choice(list(VALUES))
    columns = {key: rng.sample(values, 2) for key, values in VALUES.items()}
    directory = {x: {key: columns[key][i] for key in VALUES} for i, x in enumerate([name, asker])}
    parts = [f"I am {asker}.", QUESTIONS[field].format(name)]
    question = " ".join(rng.sample(parts, 2))
    return {"question": question, "directory": directory, "answer": directory[name][field]}


def look_up(directory: dict[str, Row], query: str) -> str:
    """The record of the first person that the query names."""
    for name in (word for word in re.findall(r"\w+", query) if word in directory):
        return RECORD.format(name=name, **directory[name])
    return "No record."


async def agent(client: Any, row: Row) -> str:
    model = ChatOpenAI(model="policy", base_url=str(client.base_url), api_key=client.api_key)
    query = await (SEARCH | model | StrOutputParser()).ainvoke(row)
    record = look_up(row["directory"], query)
    return await (ANSWER | model | StrOutputParser()).ainvoke({**row, "record": record})


def reward(row: Row, answer: str) -> bool:
    """The right value and no other, so a copy of the record or a list of guesses earns nothing."""
    words = set(re.findall(r"\w+", answer.lower()))
    named = {value for values in VALUES.values() for value in values if value.lower() in words}
    return named == {row["answer"]}


TASK = trierl.agent_task(
    agent,
    rows=lambda seed: [make_row(Random(f"{seed}:{number}")) for number in range(4000)],
    reward=reward,
    solution=lambda row: row["answer"],
    max_turns=2,
    max_new_tokens=8,
)
