"""The 24 game with a reward of 1 or 0, which MaxRL needs. docs/tasks.md has the commands."""

from dataclasses import replace

import trierl
from trierl import Row, arithmetic


def reward(row: Row, completion: str) -> float:
    return float(arithmetic.reaches(row["numbers"], 24, completion))


TASK = replace(trierl.load_task("24game"), reward=reward)
