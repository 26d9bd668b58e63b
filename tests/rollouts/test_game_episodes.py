"""Playing an environment: what the model reads, what is trained, and what is reported."""

from random import Random

import numpy as np
import pytest
import torch

import trierl
from tests.helpers import (
    EXACT,
    fixed_policy,
    packed_logprobs,
    stock_logprobs,
    tiny_policy,
    watch_widths,
)
from trierl import Curriculum, Trajectory


class Maze:
    """Episodes of any length, with long and short observations, menus and free text."""

    def reset(self, *, seed):
        self.rng = Random(seed)
        return "Find the way out. " + "?" * (seed % 3), self.info()

    def step(self, action):
        text = self.rng.choice(["Dark.", "A long, damp hall.", action])
        return text, len(action), self.rng.random() < 0.25, False, self.info()

    def info(self):
        actions = ["up", "down", "left"][: self.rng.randrange(4)] or None
        return {"actions": actions, "expert": "up", "detours": actions and actions[1:]}


def task_of(make, **options):
    return trierl.environment_task(__file__, make, **{"max_turns": 4, **options})


ROWS = [{"seed": seed // 2} for seed in range(10)]


def play(policy, task=None, rows=ROWS, **options):
    return trierl.roll_out(policy, task or task_of(Maze), rows, **{"max_new_tokens": 3, **options})


def stock_turn(model, sample):
    if sample.candidates is None:
        return stock_logprobs(model, sample)
    valid = [token for token in sample.candidates[0].tolist() if token >= 0]
    logits = model(input_ids=torch.tensor([sample.prompt_ids])).logits[0, -1, valid]
    return logits.log_softmax(0)[valid.index(sample.completion_ids[0])][None]


@pytest.mark.parametrize("kind", EXACT)
def test_remembered_history_gives_the_stock_log_probs_and_gradients(kind):
    policy = tiny_policy(kind)
    turns = trierl.samples_of(play(policy))
    assert {turn.candidates is None for turn in turns} == {True, False}
    expected = torch.cat([stock_turn(policy.model, turn) for turn in turns])
    sampled = torch.tensor([x for turn in turns for x in turn.logprobs])
    trained = packed_logprobs(policy, turns)
    for found in (sampled, trained):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    weights, mix = list(policy.model.parameters()), torch.randn(len(expected)) / len(expected)
    gradients = [torch.autograd.grad(x @ mix, weights) for x in (trained, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "options", [{"packing": "none"}, {"token_budget": 20}, {"token_budget": 4}]
)
def test_packing_and_the_budget_change_no_episode(options):
    played = [play(tiny_policy(**x)) for x in ({}, options)]
    ids = [[(s.prompt_ids, s.completion_ids) for s in trierl.samples_of(x)] for x in played]
    assert ids[0] == ids[1]


def test_shared_history_runs_once_in_sampling_and_in_training():
    class Menus(Maze):
        def info(self):
            return {"actions": ["a", "b"]}

    policy = tiny_policy(token_budget=9999)
    ran = watch_widths(policy)
    turns = trierl.samples_of(play(policy, task_of(Menus)))
    prefixes = {x.prompt_ids[:n] for x in turns for n in range(1, len(x.prompt_ids) + 1)}
    (batch,) = policy.pack(turns)
    assert sum(ran) == len(batch.trie) == len(prefixes)
    assert len(batch.targets) == len(turns)  # one label each, and no observation


def test_sampled_tokens_are_not_tokenised_again():
    class Echo:
        def reset(self):
            return "Say", {}

        def step(self, action):
            return "More", 0, False, False, {}

    h = tiny_policy().encode(["h"])[0][0]
    policy = fixed_policy({h: 0.0}, vocab_size=258)
    policy.tokenizer.add_tokens(["hh"])
    (episode,) = play(policy, task_of(Echo), ROWS[:1], max_new_tokens=2)
    first, second = (turn.sample for turn in episode.turns[:2])
    assert policy.encode([first.text]) == [(257,)]
    assert second.prompt_ids == (*first.prompt_ids, h, h, *policy.encode(["\nMore\nAction:\n"])[0])


def test_a_menu_stays_until_it_is_changed_and_free_text_ends_with_its_line():
    class Terse:
        def reset(self, **given):
            self.infos = [{}, {"actions": None}, {}, {}]
            return f"Seed {given['seed']}", {"actions": ["go"]}

        def step(self, action):
            return "On", 0, False, False, self.infos.pop(0)

    policy = fixed_policy({tiny_policy().encode(["\n"])[0][0]: 0.0})
    (episode,) = play(policy, task_of(Terse), [{"seed": 7}])
    assert episode.turns[0].prompt.startswith("Seed 7")
    assert [turn.sample.text for turn in episode.turns] == ["1", "1", "\n", "\n"]
    assert episode.turns[2].sample.stop_reason == "stop"


def test_one_environment_cannot_serve_several_episodes():
    maze = Maze()
    with pytest.raises(trierl.UserError, match="needs a class"):
        task_of(maze)
    with pytest.raises(trierl.UserError, match="needs a new environment"):
        play(tiny_policy(), task_of(lambda: maze))


def test_labels_are_drawn_among_the_valid_ones_alone():
    class Two:
        def reset(self):
            return "Pick", {"actions": ["left", "right"]}

        def step(self, action):
            return "", action == "left", True, False, {}

    one, two, three = tiny_policy().encode(["123"])[0]
    policy = fixed_policy({one: 1.0, two: 0.0, three: 9.0}, temperature=0.5)
    episodes = play(policy, task_of(Two), ROWS * 100)
    logprobs = {x.actions: x.turns[0].sample.logprobs[0] for x in episodes}
    assert logprobs == pytest.approx({"left": -0.126928, "right": -2.126928}, abs=1e-5)
    assert np.mean([x.success for x in episodes]) == pytest.approx(0.881, abs=0.035)


@pytest.mark.parametrize(
    ("flags", "turns", "truncated"),
    [
        ((True, False), 1, False),
        ((False, True), 1, True),
        ((True, True), 1, False),
        ((0, 0), 4, True),
    ],
)
def test_truncation_and_termination_are_told_apart(flags, turns, truncated):
    class Ending(Maze):
        def step(self, action):
            return "Later", 0, *flags, {"actions": None}

    policy = tiny_policy()
    (episode,) = play(policy, task_of(Ending), ROWS[:1])
    assert (len(episode.turns), episode.truncated) == (turns, truncated)
    if truncated:
        assert policy.tokenizer.decode(episode.next_turn.prompt_ids).endswith("Later\nAction:\n")


def test_a_long_history_keeps_its_first_and_latest_turns():
    class Long(Maze):
        turn = 0

        def step(self, action):
            self.turn += 1
            return f"turn {self.turn} " + "." * 150, 0, False, False, {"actions": ["on"]}

    policy = tiny_policy()
    (episode,) = play(policy, task_of(Long, max_turns=7), ROWS[:1])
    text = policy.tokenizer.decode(episode.turns[-1].sample.prompt_ids)
    assert text.startswith("Find the way") and "turn 5" in text and "turn 4" not in text


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: ("x", 0, False, {}), "where Gymnasium returns"),
        (lambda: (3, 0, False, False, {}), "the observation 3, not text"),
        (lambda: ("x", float("nan"), False, False, {}), "the reward nan"),
        (lambda: ("x", 0, False, False, None), "the info None"),
        (lambda: ("x", 0, False, False, {"actions": []}), "offers no action"),
        (lambda: ("x", 0, False, False, {"actions": [1]}), "not a list of texts"),
        (lambda: ("x", 0, False, False, {"actions": ["a"] * 62}), "over 61 actions"),
        (lambda: ("x" * 600, 0, False, False, {}), "the model's context"),
    ],
)
def test_a_faulty_environment_is_reported_with_its_episode(step, cause):
    class Faulty:
        def reset(self, seed):
            self.seed = seed
            return "Go", {"actions": ["north"]}

        def step(self, action):
            return step() if self.seed == 3 else ("", 0, True, False, {})

    with pytest.raises(trierl.UserError) as caught:
        play(tiny_policy(), task_of(Faulty))
    assert "from {'seed': 3}, after the actions ['north'], the environment's `step`" in str(
        caught.value
    )
    assert cause in str(caught.value)


def test_demonstrations_teach_the_best_move_and_go_on_from_detours():
    policy, task = tiny_policy(), task_of(Maze)
    samples = trierl.demonstrate(policy, task, ROWS * 9, np.random.default_rng(0), 3)
    assert {policy.tokenizer.decode(x.completion_ids) for x in samples} == {"1", "up<|endoftext|>"}
    assert any("Choice:\n2\n" in policy.tokenizer.decode(x.prompt_ids) for x in samples)


def test_a_curriculum_by_success_needs_a_hundred_recent_episodes():
    curriculum = Curriculum(3, thresholds=[0.5, 0.9])
    stages = []
    for step, successes in enumerate([50, 50, 40, 45, 45, 0], 1):
        curriculum.advance(step, [Trajectory({}, success=n < successes) for n in range(50)])
        stages.append(curriculum.stage)
    assert stages == [0, 1, 1, 1, 2, 2]
    assert Curriculum(3).stage == 2
