"""Multi-turn PPO, or plain policy gradient, on a taxi that must fetch its passenger and not crash.

    python sft_train.py --task taxi --output_dir checkpoints/taxi_sft
    python ppo_taxi.py --sft_model_path checkpoints/taxi_sft --output_dir checkpoints/taxi
    python eval.py checkpoints/taxi_sft checkpoints/taxi
    python ppo_taxi.py --environment examples/file_tree.py --sft_model_path ...

Each turn is a sample: the model reads the state and a numbered menu, and answers with one label.
Unlike in Reflect-RL (Zhou et al. 2024), every start can be solved in time, the first move is as
dangerous as the rest, and replayed episodes are weighted by their ratio. See docs/tasks.md.
"""

from dataclasses import dataclass
from functools import cache
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

import trierl
from trierl import Critic, Row, Sample, TrainingRun, Trajectory, algorithms, config, ppo
from trierl.config import flag

MAP = ["|R: | : :G|", "| : | : : |", "| : : : : |", "| | : | : |", "|Y| : |B: |"]
STOPS = {"R": (0, 0), "G": (0, 4), "Y": (4, 0), "B": (4, 3)}
MOVES = {"south": (1, 0), "north": (-1, 0), "east": (0, 1), "west": (0, -1)}
ACTIONS = [*MOVES, "pickup", "dropoff"]
HORIZON = 18  # the longest of the shortest trips
WRONG = "That move was wrong. "
RULES = "\n".join(
    ["Take the passenger to the destination. Do not drive into a wall (|).", *MAP, ""]
)


class State(NamedTuple):
    row: int
    column: int
    passenger: str  # a stop, or "aboard"
    destination: str


STARTS = [
    State(row, column, *trip)
    for row, column, trip in product(range(5), range(5), permutations(STOPS, 2))
]


def move(state: State, action: str) -> State | None:
    """Gymnasium's Taxi. None where its taxi would stand still, and this one crashes."""
    here = next((name for name, place in STOPS.items() if place == (state.row, state.column)), None)
    if action == "pickup":
        return state._replace(passenger="aboard") if state.passenger == here else None
    if action == "dropoff":
        return state._replace(passenger=here) if here and state.passenger == "aboard" else None
    down, right = MOVES[action]
    beside = MAP[state.row][2 * state.column + 1 + right]  # cells alternate with "|" or ":"
    if beside == "|" or not 0 <= state.row + down < 5:
        return None
    return state._replace(row=state.row + down, column=state.column + right)


@cache
def turns_needed(state: State | None, within: int = HORIZON) -> int:
    """The length of the shortest way to deliver, or over `within` if there is none."""
    if state and state.passenger == state.destination:
        return 0
    if state is None or within == 0:
        return HORIZON + 1
    return 1 + min(turns_needed(move(state, action), within - 1) for action in ACTIONS)


@cache
def observe(state: State, last_move: str, was_wrong: bool) -> tuple[str, dict[str, Any]]:
    """The observation and Gymnasium's `info`, whose last three entries are for SFT alone."""
    row, column, passenger, destination = state
    needed = {action: turns_needed(move(state, action)) for action in ACTIONS}
    best = [action for action in ACTIONS if needed[action] == min(needed.values())]
    walls = [action for action in MOVES if move(state, action) is None]
    goal = f"Head for {destination if passenger == 'aboard' else passenger}."
    info = {
        "is_success": False,
        "actions": ACTIONS,
        "expert": best,
        "detours": [action for action in MOVES if action not in best + walls],
        "reflection": (WRONG if was_wrong else "")
        + goal
        + "".join(f" Wall {side}." for side in walls),
    }
    places = f"Destination: {destination}. Passenger: {passenger}. Row {row}, column {column}."
    return f"{RULES}{places} Last move: {last_move}.", info


class Taxi:
    """-1 a turn, 20 for the first pickup and for delivery, and -10 for a crash, which ends it."""

    def reset(self, *, options: Row, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self.stage = options.get("stage", "trip")
        self.was_aboard = self.stage == "dropoff"
        passenger = "aboard" if self.was_aboard else options["passenger"]
        self.state = State(options["row"], options["column"], passenger, options["destination"])
        return observe(self.state, "none", False)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        before, after = self.state, move(self.state, action)
        if after is None:
            return "Crashed.", -10, True, False, {"is_success": False}
        is_first_pickup = after.passenger == "aboard" and not self.was_aboard
        self.state = after
        self.was_aboard = self.was_aboard or is_first_pickup
        if after.passenger == after.destination or (is_first_pickup and self.stage == "pickup"):
            return "Done.", 20, True, False, {"is_success": True}
        observation, info = observe(after, action, turns_needed(after) >= turns_needed(before))
        return observation, 20 if is_first_pickup else -1, False, False, info


def parse(row: Row) -> Row:
    start = State(int(row["row"]), int(row["column"]), row["passenger"], row["destination"])
    if start not in STARTS:
        raise ValueError(f"expected a row and column from 0 to 4, and two of the stops {[*STOPS]}")
    return start._asdict()


def generate(split_seed: int) -> dict[str, list[Row]]:
    starts = [x._asdict() for x in sorted(STARTS, key=lambda x: trierl.shuffle_key(split_seed, x))]
    return {"train": starts[120:], "dev": starts[60:120], "test": starts[:60]}


TASK = trierl.environment_task(
    __file__,
    Taxi,
    stages=("pickup", "dropoff", "trip"),
    history=False,  # the state says everything
    max_turns=HORIZON,
    reward_scale=1 / 20,
    fields=State._fields,
    parse=parse,
    rows=generate,
    vocabulary=[  # a preset reads each of these as one token
        *(RULES, trierl.action_menu(ACTIONS), WRONG),
        *(x.format(stop) for stop in STOPS for x in ("Destination: {}.", "Head for {}.")),
        *(f" Passenger: {place}." for place in [*STOPS, "aboard"]),
        *(x.format(n) for n in range(5) for x in (" Row {},", " column {}.")),
        *(x.format(a) for a in [*ACTIONS, "none"] for x in (" Last move: {}.", " Wall {}.")),
    ],
    sft_defaults={
        "model_name": "gpt-micro",
        "max_steps": 90,
        "learning_rate": 1e-3,
        "warmup_steps": 10,
        "token_budget": 4096,
    },
)


@dataclass(frozen=True)
class Config(config.EnvironmentConfig, config.CriticConfig, config.ClipConfig):
    trainer: str = flag("ppo", "pg is plain policy gradient", ["pg", "ppo"], alias="algorithm")
    gamma: float = flag(1.0, "discount per turn", config.fraction)
    bootstrap: bool = flag(False, "after a time limit, add the critic's value of the rest")
    entropy_coef: float = flag(0.01, "weight of the entropy bonus", config.non_negative)
    replay_size: int = flag(0, "successful episodes to replay; 0 is none", config.at_least(0))
    model_name: str | None = "gpt-micro"
    batch_size: int = 128
    max_steps: int | None = 200
    learning_rate: float = 1.5e-4
    ppo_epochs: int = 3
    clip_low: float = 0.1
    clip_high: float = 0.1
    value_coef: float = 0.5
    token_budget: int | None = 4096
    save_interval: int = 25
    eval_interval: int = 25
    wandb_project: str = "taxi-ppo"
    lora_learning_rate = 3e-4


def defaults_of(task: str | None) -> dict[str, Any]:
    """The taxi's own settings. Any other environment is trained on its plain return."""
    if task and trierl.load_task(task).name not in ("taxi", TASK.name):
        return {}
    # Wandering for ever costs 1 / (1 - gamma). If that exceeds a crash's 10, crashing pays better.
    return {"gamma": 0.9, "bootstrap": True, "replay_size": 50}


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv, task_defaults=defaults_of)


def returns_and_advantages(
    args: Config, run: TrainingRun, critic: Critic, episodes: list[Trajectory]
) -> tuple[Tensor, Tensor]:
    """Each turn's discounted return, and how far that is above the critic's value. Both [turns]."""
    rewards, mask = trierl.reward_table(episodes)  # [episodes, turns]
    rewards = rewards * run.task.environment.reward_scale
    if args.bootstrap:  # the task would have gone on, and the critic stands in for the rest
        cut_off = {i: episode.next_turn for i, episode in enumerate(episodes) if episode.next_turn}
        for i, value in zip(cut_off, critic.first_values([*cut_off.values()]), strict=True):
            rewards[i, len(episodes[i].turns) - 1] += args.gamma * value
    # With no values and a lambda of 1, GAE is the discounted sum.
    _, returns = ppo.gae(rewards, torch.zeros_like(rewards), mask, args.gamma, lam=1.0)
    values = critic.first_values(trierl.samples_of(episodes))
    return returns[mask], returns[mask] - values


def update(
    args: Config,
    run: TrainingRun,
    critic: Critic,
    turns: list[Sample],
    advantages: Tensor,
    returns: Tensor | None = None,
    proximal: trierl.ProximalPolicy | None = None,  # for turns that a lagging worker has played
) -> None:
    """One optimizer step. Replay gives no `returns`, as successes alone would bias the critic."""
    is_replay = returns is None
    for batch in run.policy.pack(turns):  # micro-batches, whose gradients add up
        output = run.policy.outputs(batch, entropy=True)
        if proximal:
            batch = proximal.decouple(batch, output.logprobs)  # corrects for stale samples
        # An action may have several tokens. Its loss is counted once, at the first.
        is_first = batch.token_index == 0
        logprob = batch.sample_sum(output.logprobs)  # of the whole action, under the policy now,
        old = batch.sample_sum(batch.old_logprobs)  # as this step began,
        played = batch.sample_sum(batch.behaviour_logprobs)  # and when it was played
        # The whole action's weight, where `batch.behaviour_weight` is each token's.
        weight = algorithms.behaviour_weight(old, played, args.max_behaviour_weight)
        advantage = batch.per_token(advantages) * weight
        log_ratio = logprob - old
        loss, is_clipped = ppo.policy_loss(log_ratio, advantage, args.clip_low, args.clip_high)
        if args.trainer == "pg" and not is_replay:
            loss = -advantage * logprob
            is_clipped = torch.zeros_like(logprob)
        if returns is not None and critic.mode != "off":
            error = 0.5 * (critic(batch, output.hidden) - batch.per_token(returns)) ** 2
            loss = loss + args.value_coef * error
            run.log(value_loss=error[is_first])
        if is_replay:
            run.log(replay_ratio=log_ratio.exp()[is_first])
        else:
            # A mean over the action's tokens, as a sum would pay for long gibberish.
            loss = loss - args.entropy_coef * batch.sample_sum(output.entropy) / batch.sample_length
            run.log_update(loss[is_first], log_ratio[is_first], is_clipped[is_first])
        (loss[is_first].sum() / len(turns)).backward()
    run.log(grad_norm=run.optimizer.step(run.learning_rate))


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.choose_task(args, TASK)
    curriculum = trierl.make_curriculum(args, task)
    args, splits, policy = trierl.setup(args, task, multi_turn=True)
    collector = trierl.Collector(args, task, policy)  # plays with a frozen old policy
    critic = Critic(policy, args.critic, args.value_head)
    replay = trierl.Replay(maxlen=args.replay_size)
    optimizer = trierl.Optimizer.from_config(args, policy, critic)
    saved = {"critic": critic, "curriculum": curriculum, "replay": replay, "rollouts": collector}

    with collector, TrainingRun(args, task, splits, optimizer, saved, full_batches=True) as run:
        while not run.is_finished:
            stages = curriculum.mix(args.batch_size * args.num_samples_per_prompt)
            episodes = collector.collect(run, stages)
            run.log_trajectories(episodes)
            run.log(stage=episodes[0].stage)

            with run.timer("update"):
                returns, raw = returns_and_advantages(args, run, critic, episodes)
                spread, mean = torch.std_mean(raw, correction=0)
                advantages = (raw - mean) / (spread + 1e-4)
                turns = episodes.samples
                proximal = trierl.ProximalPolicy(policy, turns, args.max_behaviour_weight)
                for _ in range(args.ppo_epochs if args.trainer == "ppo" else 1):
                    update(args, run, critic, turns, advantages, returns, proximal)

            with run.timer("replay"):
                replay.extend(x for x in episodes if x.success and x.stage == curriculum.stage)
                if replay:
                    # Self-imitation: a turn is trained if it beats this step's mean. Its ratio
                    # is to the policy that played it, and is clipped under either trainer.
                    _, raw = returns_and_advantages(args, run, critic, list(replay))
                    advantages = ((raw - mean) / (spread + 1e-4)).clamp(0, 5)
                    update(args, run, critic, trierl.samples_of(replay), advantages)

            if curriculum.advance(run.step + 1, episodes):
                replay.clear()  # they were successes at another task
            run.end_step()


if __name__ == "__main__":
    trierl.run_script(main)
