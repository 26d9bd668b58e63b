"""Write a release's archive of stored runs: python make.py ITS_CHECKOUT ARCHIVE.zip"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import torch

# It has the starting models, and the task with a tool.
EARLIER = Path(__file__).with_name("87cfa63.zip").resolve()
COMMON = (
    "--model_name start --max_steps 4 --batch_size 4 --learning_rate 0.01 --max_new_tokens 6 "
    "--save_interval 2 --eval_interval 2 --eval_limit 2 --device cpu --report_to none"
)
GROUPS = "--num_samples_per_prompt 4 --test_limit 2"
REVIEWS = "--data bundled:data/review_openings.txt"
RUNS = {
    "sft_train": "sft_train.py",
    "grpo_custom": f"grpo_custom.py {GROUPS} {REVIEWS} --reward regex:[a-m] --kl_coef 0.1 "
    "--lora_rank 2",
    "ppo_target_word": f"ppo_target_word.py {REVIEWS} --target_word it --target_regex [a-m] "
    "--ppo_epochs 2 --kl_control adaptive --kl_horizon 10",
    "ppo_taxi": "ppo_taxi.py --batch_size 16 --curriculum steps --stage_steps 2 4",
    "grpo_tools": f"grpo_tools.py {GROUPS} --model_name tools_start --task task.py "
    "--max_staleness 1",
    "mixture": f"grpo_custom.py {GROUPS} --task mixture.py --max_staleness 1 --top_p 0.9",
    "agent": f"grpo_tools.py {GROUPS} --data questions.jsonl --agent agent.py:agent "
    "--max_staleness 1",
}
MIXTURE = """\
import trierl

def source(letter, scale):
    return trierl.Task(
        rows=[{"word": f"{letter}{n}"} for n in range(30)],
        prompt=lambda row: f"Say {row['word']}: ",
        reward=lambda row, text: scale * (1 + sum(text.encode()) % 3),
    )

TASK = trierl.mixture({"a": source("a", 1), "b": source("b", 2)}, weights={"a": 3, "b": 1})
"""
AGENT = """\
async def agent(client, row):
    messages = []
    for text in (row["question"], "Again."):
        messages.append({"role": "user", "content": text})
        reply = await client.chat.completions.create(model="policy", messages=messages)
        answer = reply.choices[0].message.content or ""
        messages.append({"role": "assistant", "content": answer})
    return 1 + sum(answer.encode()) % 3
"""


def write_inputs():
    with ZipFile(EARLIER) as earlier:
        wanted = ("start/", "tools_start/", "task.py")
        earlier.extractall(members=[x for x in earlier.namelist() if x.startswith(wanted)])
    Path("mixture.py").write_text(MIXTURE)
    Path("agent.py").write_text(AGENT)
    rows = [json.dumps({"question": f"Q{n}?"}) + "\n" for n in range(40)]
    Path("questions.jsonl").write_text("".join(rows))


def run(checkout, script, *words):
    command = [sys.executable, checkout / script, *words]
    environment = {**os.environ, "PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout


def make_paths_relative():
    here = f"{Path.cwd()}/"
    for path in [*Path().rglob("*.json"), *Path().rglob("*.jsonl")]:
        path.write_text(path.read_text().replace(here, ""))
    for path in Path().rglob("state.pt"):
        state = torch.load(path, weights_only=True)
        rollouts = state["saved"].get("rollouts")
        if rollouts and here in rollouts["settings"]:
            rollouts["settings"] = rollouts["settings"].replace(here, "")
            torch.save(state, path)


def main(checkout, archive):
    write_inputs()
    scores = {}
    for name, command in RUNS.items():
        script, *own = command.split()
        run(checkout, script, *COMMON.split(), *own, "--output_dir", name)
        flags = ["--limit", "8", "--num_samples", "0", "--json", "--device", "cpu"]
        scored = json.loads(run(checkout, "eval.py", f"{name}/final", *flags))
        scores[name] = {"task": scored["task"], "reward": scored["reward"]}
        shutil.rmtree(f"{name}/checkpoint-4")
    Path("scores.json").write_text(json.dumps(scores))
    make_paths_relative()
    with ZipFile(archive, "x", ZIP_DEFLATED) as stored:
        for path in sorted(Path().rglob("[!.]*")):
            if path.is_file():
                stored.write(path)


if __name__ == "__main__":
    checkout, archive = (Path(word).resolve() for word in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(checkout, archive)
