"""GSM8K as a task file. It needs `pip install datasets`, or --data with a file of its rows."""

import trierl

SYSTEM = {"role": "system", "content": "Reason step by step, and end with '#### <number>'."}

TASK = trierl.Task(
    rows="hf:openai/gsm8k:main",
    fields=("question", "answer"),
    prompt=lambda row: [SYSTEM, {"role": "user", "content": row["question"]}],
    solution=lambda row: row["answer"],
    reward=lambda row, text: trierl.final_number(text) == trierl.final_number(row["answer"]),
    max_new_tokens=256,
)
