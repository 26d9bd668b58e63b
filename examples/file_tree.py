"""An environment with free-text actions: find the file that answers a question.

    python sft_train.py --task examples/file_tree.py --output_dir checkpoints/files_sft
    python ppo_taxi.py --environment examples/file_tree.py --sft_model_path checkpoints/files_sft \\
        --batch_size 32 --max_steps 300 --output_dir checkpoints/files
    python eval.py checkpoints/files_sft checkpoints/files

The tree is a dict in memory, and no command reaches a shell. The question, such as "Which file
tells about last year's owl?", comes once, so the model has to use the episode's history.
"""

from random import Random
from typing import Any

import trierl

TOPICS = {
    "animals": ["owl", "fox", "eel", "bee", "yak", "cat"],
    "plants": ["oak", "ivy", "fern", "moss", "rose", "pine"],
    "tools": ["saw", "axe", "drill", "rake", "hoe", "clamp"],
}
SHELVES = {"new": "today's", "old": "last year's"}
HELP = "Commands: cd FOLDER, cd .. and open FILE. Which file tells about"


class FileTree:
    def reset(self, *, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        rng = Random(seed)
        self.tree = {
            folder: {
                shelf: {f"{topic}.txt": None for topic in rng.sample(topics, 3)}
                for shelf in SHELVES
            }
            for folder, topics in TOPICS.items()
        }
        folder, shelf = rng.choice(list(TOPICS)), rng.choice(list(SHELVES))
        file = rng.choice(list(self.tree[folder][shelf]))
        self.goal = [folder, shelf, file]
        self.path: list[str] = []
        question = f"{HELP} {SHELVES[shelf]} {file.removesuffix('.txt')}?"
        return f"{question}\n{self.listing()}", self.hints()

    def step(self, command: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        verb, _, name = command.partition(" ")
        is_folder = isinstance(self.here().get(name), dict)
        if verb == "open" and name in self.here() and not is_folder:
            is_right = [*self.path, name] == self.goal
            return f"Opened {name}.", float(is_right), True, False, {"is_success": is_right}
        if verb != "cd" or not (is_folder or (name == ".." and self.path)):
            return "That did nothing.", -0.05, False, False, self.hints()
        self.path = self.path[:-1] if name == ".." else [*self.path, name]
        return self.listing(), -0.01, False, False, self.hints()

    def here(self) -> dict[str, Any]:
        folder: Any = self.tree
        for name in self.path:
            folder = folder[name]
        return folder

    def listing(self) -> str:
        return f"Here: {' '.join(self.here())}"

    def hints(self) -> dict[str, Any]:
        """For SFT: the next step on the way to the file, and the folders that lead away."""
        if self.path != self.goal[: len(self.path)]:
            return {"is_success": False, "expert": "cd .."}
        name = self.goal[len(self.path)]
        if self.here()[name] is None:
            return {"is_success": False, "expert": f"open {name}"}
        detours = [f"cd {other}" for other in self.here() if other != name]
        return {"is_success": False, "expert": f"cd {name}", "detours": detours}


NAMES = [
    *TOPICS,
    *SHELVES,
    *SHELVES.values(),
    "..",
    *(topic for topics in TOPICS.values() for topic in topics),
]
TASK = trierl.environment_task(
    __file__,
    FileTree,
    max_turns=8,
    shorten=trierl.keep_first_and_latest,  # if the history outgrows the context
    max_new_tokens=8,
    vocabulary=[
        HELP,
        "Here:",
        "That did nothing.",
        "cd",
        "open",
        ".txt",
        *(f" {x}" for x in NAMES),
    ],
    sft_defaults={
        "model_name": "gpt-micro",
        "max_steps": 800,
        "stop_at_accuracy": 0.3,  # which leaves RL something to learn
        "eval_interval": 20,
        "learning_rate": 1e-3,
        "warmup_steps": 10,
        "token_budget": 4096,
    },
)
