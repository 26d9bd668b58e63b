"""An environment with free-text actions: find the file that answers a question.

    python sft_train.py --task examples/file_tree.py --output_dir checkpoints/files_sft
    python ppo_taxi.py --env examples/file_tree.py --sft_model_path checkpoints/files_sft \\
        --batch_size 32 --max_steps 150 --learning_rate 3e-4 --output_dir checkpoints/files
    python eval.py checkpoints/files_sft checkpoints/files

The tree is a dict in memory, and no command reaches a shell. The question comes once, and the file
is in either of its folder's two sub-folders, so the model has to use the episode's history.
"""

from random import Random
from typing import Any

import trierl

TOPICS = {
    "animals": ["owl", "fox", "eel", "bee", "yak", "cat"],
    "plants": ["oak", "ivy", "fern", "moss", "rose", "pine"],
    "tools": ["saw", "axe", "drill", "rake", "hoe", "clamp"],
}
SHELVES = ("new", "old")
HELP = "Commands: cd FOLDER, cd .. and open FILE. Which file tells about the"


class FileTree:
    def reset(self, *, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        rng = Random(seed)
        self.tree: dict[str, Any] = {}
        for folder, topics in TOPICS.items():
            files = [f"{topic}.txt" for topic in rng.sample(topics, 4)]
            self.tree[folder] = {"new": dict.fromkeys(files[:2]), "old": dict.fromkeys(files[2:])}
        self.folder = rng.choice(list(TOPICS))
        self.wanted = rng.choice(list(self.tree[self.folder][rng.choice(SHELVES)]))
        self.path: list[str] = []
        self.searched: set[str] = set()
        return f"{HELP} {self.wanted.removesuffix('.txt')}?\n{self.listing()}", self.hints()

    def step(self, command: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        verb, _, name = command.partition(" ")
        is_folder = isinstance(self.here().get(name), dict)
        if verb == "open" and name in self.here() and not is_folder:
            is_right = name == self.wanted
            return f"Opened {name}.", float(is_right), True, False, {"is_success": is_right}
        if verb != "cd" or not (is_folder or (name == ".." and self.path)):
            return "That did nothing.", -0.05, False, False, self.hints()
        self.path = self.path[:-1] if name == ".." else [*self.path, name]
        self.searched.add("/".join(self.path))
        return self.listing(), -0.01, False, False, self.hints()

    def here(self) -> dict[str, Any]:
        folder = self.tree
        for name in self.path:
            folder = folder[name]
        return folder

    def listing(self) -> str:
        return f"Here: {' '.join(self.here())}"

    def hints(self) -> dict[str, Any]:
        """For SFT. The expert knows each topic's folder, and not what it has not yet listed."""
        if self.wanted in self.here():
            best = [f"open {self.wanted}"]
        elif not self.path:
            best = [f"cd {self.folder}"]
        elif self.path == [self.folder]:
            unseen = [x for x in SHELVES if f"{self.folder}/{x}" not in self.searched]
            holding = [x for x in SHELVES if self.wanted in self.here()[x]]
            best = [f"cd {shelf}" for shelf in (holding if holding[0] not in unseen else unseen)]
        else:
            best = ["cd .."]
        return {"is_success": False, "expert": best}


NAMES = [*TOPICS, *SHELVES, "..", *(topic for topics in TOPICS.values() for topic in topics)]
TASK = trierl.environment_task(
    __file__,
    FileTree,
    max_turns=8,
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
        "model_name": "gpt-nano",
        "max_steps": 800,
        "learning_rate": 2e-3,
        "warmup_steps": 10,
        "token_budget": 4096,
    },
)
