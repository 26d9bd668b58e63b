"""The frozen model that comments on each observation before the policy acts, and its SFT task."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trierl.config import ModelConfig
from trierl.core.errors import UserError
from trierl.core.run_folder import read_origin
from trierl.core.seeds import generator
from trierl.data.files import Row
from trierl.model.building import build_policy
from trierl.model.completions import Request
from trierl.model.policy import Policy
from trierl.model.sampling import check_prompts, complete, sampling_params
from trierl.rollouts.games.expert import expert_move, start_games
from trierl.rollouts.games.transcript import reflection_prompt
from trierl.tasks.splits import load_splits
from trierl.tasks.task import Task

REFLECTION_TOKENS = 64  # for a model that has recorded no limit of its own
CACHE_SIZE = 2**16  # observations
EPISODES_PER_START = 4


class Reflector:
    """It is frozen and greedy, so each distinct observation is run once."""

    def __init__(self, policy: Policy, source: str, max_new_tokens: int) -> None:
        self._policy, self.source, self._limit = policy, source, max_new_tokens
        self._known: dict[str, str] = {}

    def __call__(self, observations: Sequence[str]) -> list[str]:
        if len(self._known) > CACHE_SIZE:
            self._known.clear()
        new = [text for text in dict.fromkeys(observations) if text not in self._known]
        if new:
            prompts = list(map(reflection_prompt, new))
            ids = self._policy.encode(prompts)
            check_prompts(self._policy, prompts, ids, self._limit)
            params = sampling_params(self._policy, self._limit)
            samples = complete(self._policy, [Request(context, params) for context in ids])
            for text, sample in zip(new, samples, strict=True):
                self._known[text] = " ".join(sample.text.split())
        return [self._known[text] for text in observations]


def load_reflector(config: ModelConfig, task: Task, path: str) -> Reflector:
    try:
        origin, policy = read_origin(path), build_policy(config, task, path, frozen=True)
    except UserError as error:
        raise UserError(f"--reflect_model_path: {error}") from error
    if origin.task_options == {"role": "policy"}:
        raise UserError(
            f"--reflect_model_path {path} is a policy: train one with --role reflection"
        )
    path = str(Path(path).expanduser().resolve()) if Path(path).expanduser().exists() else path
    return Reflector(policy.frozen_copy(), path, origin.max_new_tokens or REFLECTION_TOKENS)


def reflection_task(task: Task) -> Task:
    """A task of one turn, from the observations in the expert's episodes to its reflections."""
    env = task.environment

    def generate(split_seed: int) -> dict[str, list[Row]]:
        starts, seen = load_splits(task, None, split_seed, quiet=True), set()
        splits: dict[str, list[Row]] = {"train": [], "dev": [], "test": []}
        for name, rows in splits.items():  # train first: it keeps what the others also reach
            rng = generator(split_seed, f"{name} reflections")
            with start_games(env, getattr(starts, name) * EPISODES_PER_START, rng) as games:
                for game in games:
                    while not game.is_over:
                        if (text := game.info.get("reflection")) and game.observation not in seen:
                            seen.add(game.observation)
                            rows.append({"observation": game.observation, "reflection": str(text)})
                        game.step(expert_move(game, rng).taken)
        if not seen:
            raise UserError(f"the environment of {task.name} gives no info['reflection'] to learn")
        return splits

    return replace(
        task,
        env=None,
        fields=("observation", "reflection"),
        generate=generate,
        parse=None,
        question=lambda row: row["observation"],
        prompt=lambda row: reflection_prompt(row["observation"]),
        solution=lambda row: row["reflection"],
        reward=lambda row, completion: completion.strip() == row["reflection"].strip(),
        correct_reward=1.0,
        options={"role": "reflection"},
    )
