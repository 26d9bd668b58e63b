"""A task from the reasoning-gym package (`pip install reasoning-gym`).

Another of its tasks works by changing NAME, unless its scorer runs the model's text.
"""

import reasoning_gym

import trierl

NAME = "leg_counting"
# In reasoning-gym 0.1.25, these give the answer to `eval` or to sympy's `parse_expr`, which calls
# `eval`. "composite" may hold any of them. Read the scorer of a task that is newer than that.
RUN_THE_ANSWER = (
    *("binary_matrix", "countdown", "intermediate_integration", "n_queens", "puzzle24"),
    *("polynomial_multiplication", "simple_integration", "spiral_matrix", "string_insertion"),
    "composite",
)
if NAME in RUN_THE_ANSWER:
    raise trierl.UserError(
        f"reasoning-gym's scorer for {NAME} would run the model's text as Python on this machine: "
        "choose another task, or write a reward that parses the answer"
    )
score = reasoning_gym.get_score_answer_fn(NAME)

TASK = trierl.Task(
    fields=("question", "answer"),
    rows=lambda seed: list(reasoning_gym.create_dataset(NAME, size=2000, seed=seed)),
    prompt=lambda row: [{"role": "user", "content": row["question"] + "Give only the answer."}],
    solution=lambda row: row["answer"],
    reward=lambda row, completion: score(completion.strip(), row),
    max_new_tokens=16,
)
