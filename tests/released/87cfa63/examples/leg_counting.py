"""A task from the reasoning-gym package (`pip install reasoning-gym`). Any of its names works."""

import reasoning_gym

import trierl

NAME = "leg_counting"
score = reasoning_gym.get_score_answer_fn(NAME)

TASK = trierl.Task(
    fields=("question", "answer"),
    rows=lambda seed: list(reasoning_gym.create_dataset(NAME, size=2000, seed=seed)),
    prompt=lambda row: [{"role": "user", "content": row["question"] + "Give only the answer."}],
    solution=lambda row: row["answer"],
    reward=lambda row, completion: score(completion.strip(), row),
    max_new_tokens=16,
)
