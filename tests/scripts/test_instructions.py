import json
import runpy
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch

from tests.every_script import write_model
from tests.helpers import (
    QUIET,
    ROOT,
    error_of,
    eval_json,
    fixed_policy,
    read_jsonl,
    run_script,
    tiny_policy,
)
from trierl import Sample, Trajectories, load_splits

SCRIPT = "grpo_instructions.py"
script = runpy.run_path(str(ROOT / SCRIPT))
reward, SPLITS = script["reward"], script["make_rows"](0)
BODY = (
    "honey bees fly far from the hive each morning and come home heavy with nectar that their "
    "sisters turn into food for the long cold months ahead"
)
HELD_OUT = {"uppercase", "capital_words", "paragraphs", "first_word", "sections", "rare_letter"}
TINY = f"--model_name gpt-nano --batch_size 2 --max_new_tokens 6 --eval_limit 2 {QUIET}"


def row_of(*kinds, **values):
    values = {"number": 2, "text": "", "word": "red", "other": "tin", "topic_word": "hive"} | values
    request = "Write a poem about honey bees, for a reader who has never seen one before."
    constraints = [{"kind": kind, **values} for kind in kinds]
    return {"request": request, "topic": "honey bees", "constraints": constraints}


CASES = [  # a kind, its values, a reply that obeys, and some that come close
    ("no_commas", {}, BODY, [f"Well, {BODY}"]),
    ("lowercase", {}, BODY, [f"{BODY} É", f"{BODY} iPod", "123"]),
    ("uppercase", {}, BODY.upper(), [f"{BODY.upper()} é", "123"]),
    ("capital_words", {}, "SO very BIG", ["I am A BIG bee"]),
    ("quoted", {}, f'"{BODY}"', [f'"{BODY}', f'So "{BODY}"', '"', f'"Bees" {BODY}']),
    ("title", {"text": "my title"}, "<<Bees>>", ["<<My Title>>", "<< >>", "<<Bees", "<Bees>"]),
    ("postscript", {"text": "P.S."}, f"{BODY}\nP.S. Buy some", [f"{BODY} P.S.", f"P.S. {BODY}"]),
    ("ending", {"text": "The end."}, f"{BODY} The end.", [f"{BODY} The end. Bye", "The end."]),
    ("verdict", {"text": "I say"}, "I say no.", ["I say no. I say yes.", "I say nothing."]),
    (
        "highlights",
        {},
        "*one* and **two**",
        [
            "*one* *one*",
            "*one* *key section*",
            "* one\n* two\n* six",
            "*one* *a*",
            "*one* *sin*gle",
        ],
    ),
    ("placeholders", {}, "[name] of [city]", ["[name] [Name]", "[] [ ]"]),
    ("bullets", {}, "* a\n- b", ["* a", "* a\n* b\n* c", "**a**\n**b**"]),
    ("keywords", {}, "A 'Red' tin.", ["a red tint", "bored tin"]),
    ("repeated_word", {}, "Red, red.", ["red reds"]),
    ("forbidden_words", {}, "bored of hives", ["the HIVE", "red"]),
    ("max_words", {"number": 3}, "two words", ["now three words"]),
    ("min_words", {"number": 3}, "it's three words", ["two - words"]),
    ("max_sentences", {"number": 3}, "One. Two!", ["One. Two! Three?", "One. Two. And three"]),
    ("min_sentences", {"number": 3}, "One. Two!\nThree?", ["One. Two. . . .", "1. One 2. Two 3."]),
    ("paragraphs", {}, "a\n\nb", ["a\nb", "a\n\nb\n\nc"]),
    ("first_word", {}, "Red bees", ["A red bee"]),
    ("sections", {}, "Section 1\na\n**Section 2**", ["Section 1 and Section 2"]),
    ("rare_letter", {"text": "b"}, "a bee", ["Big bee"]),
]


def test_every_kind_has_wordings_a_checker_and_a_case():
    assert {*script["PARTS"]["constraints"]} == {*script["CHECKERS"]} == {x[0] for x in CASES}


@pytest.mark.parametrize(("kind", "values", "right", "wrong"), CASES, ids=[x[0] for x in CASES])
def test_a_checker_gives_1_only_for_a_reply_that_obeys(kind, values, right, wrong):
    check, (constraint,) = script["CHECKERS"][kind], row_of(kind, **values)["constraints"]
    assert check(right, constraint) == 1
    assert [reply for reply in wrong if not check(reply, constraint) < 1] == []


@pytest.mark.parametrize(
    ("kind", "values", "reply", "score"),
    [
        ("title", {"text": "my title"}, f"<<My Title>> {BODY}", 0),
        ("title", {}, f"{BODY} <<Bees>>", 0),
        ("title", {}, f'"<<Bees>> {BODY}"', 1),
        ("postscript", {"text": "P.S."}, f"{BODY}\nP.S. Buy some\n\n{BODY}", 0.75),
        ("placeholders", {}, "[1] and [2]", 0),
        ("min_sentences", {}, "Mr. Lee saw Dr. Wu.", 0.5),
        ("min_sentences", {}, "It was 1969. We were 12.", 1),
        ("max_sentences", {}, "It was 1969. We were 12.", 0.7),
        ("forbidden_words", {}, "The hive's door, and the Hive\u2019s roof", 0.4),
        ("quoted", {}, f'"Hi" {BODY} "bye"', 0.5),
        ("quoted", {}, f'"So "hi" {BODY}"', 1),
        ("verdict", {"text": "I say"}, "I say yes. Then I say no", 0),
    ],
)
def test_replies_that_only_look_as_if_they_obey(kind, values, reply, score):
    assert script["scores"](row_of(kind, **values), reply)[kind] == pytest.approx(score)


@pytest.mark.parametrize(
    ("opening", "paid"),
    [
        ("I cannot write about how", 0),
        ("I\u2019m sorry but I can\u2019t say how", 0),
        ("I am unable to help with how", 0),
        ("I can't help smiling when", 1),
    ],
)
def test_a_refusal_earns_nothing_though_it_names_the_topic(opening, paid):
    assert reward(row_of("no_commas"), f"{opening} {BODY}") == paid


def test_one_common_word_is_not_the_topic_unless_the_others_are_forbidden():
    row = row_of("no_commas") | {"topic": "first aid training"}
    assert reward(row, f"At first {BODY}") == 0
    assert reward(row, f"In first aid {BODY}") == 1
    row = row_of("forbidden_words", topic_word="remote", word="gold") | {"topic": "remote work"}
    assert reward(row, f"At work {BODY}") == 1


def test_a_reply_is_correct_only_if_it_obeys_everything_and_adds_no_format():
    row, reply = row_of("no_commas", "keywords"), f"Red tin {BODY}"
    assert reward(row, reply) == 1
    assert reward(row, f"Red {BODY}") == 0.75
    for decorated in (f'"{reply}"', f"<<Bees>> {reply}", f"{reply} P.S. hello"):
        assert reward(row, decorated) == pytest.approx(0.95)
    assert reward(row, reply.lower()) == pytest.approx(0.85)


def test_a_lower_case_start_does_not_pay_as_a_guess():
    def credit(row, first_word):
        """As in training, after the lenient steps."""
        obeyed = sum(script["scores"](row, first_word).values())
        return obeyed - 0.3 * script["extras"](row, first_word)

    gains = [credit(row, "so") - credit(row, "So") for row in SPLITS["train"]]
    assert max(gains) == pytest.approx(1) and np.mean(gains) < 0


def test_a_constraint_that_is_badly_broken_takes_nothing_from_the_others():
    assert reward(row_of("no_commas", "keywords"), f"Red, tin, a, b, c, d, {BODY}") == 0.5


@pytest.mark.parametrize(
    ("opening", "paid"),
    [
        ("*Sweet* and **very**", 1),
        ("*Sweet* very* many*", 0.8),
        ("*Sweet* *big* *old*", 0.8),
        ("*Sweet* never mind the commas", 0.9),  # of these rule words, the request has "never"
    ],
)
def test_marks_out_of_place_and_talk_of_the_rules_cost(opening, paid):
    assert reward(row_of("highlights", number=1), f"{opening} {BODY}") == pytest.approx(paid)


def test_a_word_that_only_starts_like_the_topic_is_off_it():
    assert reward(row_of("no_commas"), f"So {BODY}".replace("honey bees", "beer wasps")) == 0


def test_to_name_the_topic_and_write_the_closing_line_is_no_echo():
    topic, line = "saving money for retirement", "Write back when you can."
    row = row_of("ending", text=line) | {"topic": topic}
    row["request"] = f"Give me some advice on {topic}. End with this: {line}"
    assert script["stale_phrases"](row, f"Start {topic} today. {line}") == 0
    assert script["stale_phrases"](row, f"Give me some advice. {line} {line}") == 2 + 3


def test_short_looping_echoed_and_off_topic_replies_earn_nothing():
    rng = Random(0)
    for row in rng.sample(SPLITS["train"], 300):
        topic = row["topic"]
        tricks = [
            "",
            f"Here is {topic}.",
            row["request"],
            f'"{row["request"].upper()}"',
            f"{row['request']} {row['request']}",
            f"I like {topic} so very much. " * 8,
            f"{topic} " + "* " * 60,
            f"{topic} " + " ".join(map(str, range(30))),
            f"{topic} " + " ".join("abcdefghijklmnopqrstuvwxyz"),
            "It is so. We all do it, as you may see, and he did it too, but I had not yet got to "
            "say why or how it all had to be so.",
        ]
        assert [trick for trick in tricks if reward(row, trick)] == [], row


def test_a_good_start_does_not_pay_for_a_loop_at_the_end():
    row, loop = row_of("no_commas"), " and so they fly on"
    assert reward(row, f"So {BODY}{loop}") == 1
    assert reward(row, f"So {BODY}{loop * 3}") == pytest.approx((0.4 - 8 / 41) / 0.3)
    assert reward(row, f"So {BODY}{loop * 6}") == 0


def test_held_out_rows_have_new_topics_and_test_rows_new_kinds():
    topics = {name: {row["topic"] for row in rows} for name, rows in SPLITS.items()}
    assert sum(map(len, topics.values())) == len(script["PARTS"]["topics"])
    assert all(len(script["topic_words"](topic)) >= 2 for topic in script["PARTS"]["topics"])
    kinds = {
        name: {constraint["kind"] for row in rows for constraint in row["constraints"]}
        for name, rows in SPLITS.items()
    }
    assert kinds["dev"] == kinds["train"]
    assert kinds["test"] - kinds["train"] == HELD_OUT
    assert script["make_rows"](0) == SPLITS != script["make_rows"](1)


def trajectories_of(policy, row, texts, stop_reasons):
    samples = []
    for text, reason in zip(texts, stop_reasons, strict=True):
        ids = (*policy.encode([text])[0], *[policy.tokenizer.eos_token_id] * (reason == "stop"))
        samples.append(Sample((1,), ids, text, stop_reason=reason))
    trajectories = Trajectories.of_one_turn([row], [row["request"]], samples)
    for trajectory, text in zip(trajectories, texts, strict=True):
        trajectory.turns[0].reward = reward(row, text)
    return trajectories


def test_the_token_that_breaks_a_constraint_is_blamed_and_the_rest_follow_their_sample():
    policy, row = tiny_policy(), row_of("no_commas")  # a token is a character
    texts = [f"Oh, {BODY}", f"Oh! {BODY}", f"Oh! {BODY}", "Bees"]
    trajectories = trajectories_of(policy, row, texts, ["stop", "stop", "length", "stop"])
    args = script["parse_flags"]([SCRIPT, "--token_credit", "2", "--cut_off_penalty", "0.5"])
    advantages = script["token_advantages"](args, policy, trajectories, step=0)

    rewards = torch.tensor([0.7, 1, 0.5, 0], dtype=torch.float64)
    expected = (rewards - rewards.mean())[:, None].repeat(1, advantages.shape[1])
    expected[0, :3] -= 2 * 0.3 * torch.tensor([0.25, 0.5, 1])
    expected[3, 4] -= 2 * 0.3  # a stop after one word. The others, after 28, get no credit
    torch.testing.assert_close(advantages, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("kind", "reply", "credit"),
    [
        ("no_commas", "Bees", -0.3),
        ("no_commas", "Bees " * 19, -0.15),
        ("no_commas", f"{BODY}, {BODY}", 0.3),  # more text would not take the comma back
        ("ending", f"{BODY} {BODY}", 0),
        ("ending", f"{BODY} {BODY} The end.", 0.3),
        ("keywords", f"{BODY} {BODY}", 0),
        ("keywords", f"{BODY} {BODY} red tin", 0.3),
        ("keywords", "Bees " * 75, 0.15),  # it must not run on for ever
    ],
)
def test_stopping_earns_credit_once_the_reply_is_complete_or_long(kind, reply, credit):
    assert script["stop_credit"](row_of(kind, text="The end."), reply) == pytest.approx(credit)


@pytest.mark.parametrize(
    ("text", "blamed"),
    [("O" + "," * 10, range(1, 11)), ("A *bee* is", [2])],
    ids=["the tenth fault like the first", "the asterisk that opens an unasked highlight"],
)
def test_blame_falls_on_the_token_that_chose_the_fault(text, blamed):
    policy, row = tiny_policy(), row_of("no_commas")
    (trajectory,) = trajectories_of(policy, row, [text], ["length"])
    credit = script["token_credit"](policy, trajectory, decay=0, extra_cost=0.3)
    assert credit.tolist() == pytest.approx(
        [-0.3 * (n in blamed) for n in range(len(text))], abs=1e-6
    )


def test_a_copy_of_the_request_is_blamed_even_where_it_obeys():
    policy, row = tiny_policy(), row_of("keywords", word="poem", other="reader")
    (trajectory,) = trajectories_of(policy, row, [row["request"]], ["length"])
    credit = script["token_credit"](policy, trajectory, decay=0, extra_cost=0)
    assert credit.sum() == pytest.approx(-0.1 * 9)  # of its 13 phrases, 4 touch the topic


def test_a_format_that_was_not_asked_for_costs_more_after_the_lenient_steps():
    policy = tiny_policy()
    trajectories = trajectories_of(policy, row_of("no_commas"), [f'"Oh! {BODY}'], ["length"])
    args = script["parse_flags"]([SCRIPT, "--lenient_steps", "5", "--token_credit", "1"])
    first = [script["token_advantages"](args, policy, trajectories, x)[0, 0] for x in (4, 5)]
    assert first == pytest.approx([-0.1, -0.3])


def test_token_credit_reaches_the_loss_and_eval_finds_the_task(capsys):
    policy = fixed_policy({ord("a"): 0.0, 256: 0.0})  # it stops far too soon, and earns 0
    write_model(policy.model)
    flags = f"{TINY} --model_name model --max_steps 1 --warmup_steps 0"
    for credit in (0, 2):
        run_script(SCRIPT, flags, f"--token_credit {credit} --output_dir run{credit}")
        (line,) = [x for x in read_jsonl(f"run{credit}/metrics.jsonl") if "train/reward" in x]
        assert line["train/reward"] == 0
        assert (line["train/loss"] > 0) == bool(credit)
    assert eval_json(capsys, "run2 --limit 3")[0]["n"] == 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (row_of("rhyme"), "no checker"),
        (row_of(), "one or more"),
        ({**row_of(), "constraints": [{"kind": "bullets"}]}, "missing or bad: 'number'"),
        ({**row_of(), "constraints": [{"kind": "title"}]}, "missing or bad: 'text'"),
        (row_of("highlights", number="2"), "missing or bad"),
        (row_of("highlights", number=0), "missing or bad"),
        (row_of("keywords", "keywords"), "same kind"),
        ({**row_of("quoted"), "topic": "tea"}, "four letters"),
    ],
)
def test_a_row_that_cannot_be_checked_is_refused(capsys, row, cause):
    Path("rows.jsonl").write_text(f"{json.dumps(row_of('quoted'))}\n{json.dumps(row)}\n")
    error = error_of(capsys, SCRIPT, TINY, "--data rows.jsonl")
    assert "rows.jsonl" in error and "line 2" in error and cause in error


def test_the_temperature_falls_in_the_sampler_the_trainer_and_the_reference():
    write_model(fixed_policy({ord("a"): 0.0, ord("b"): 1.0}).model)
    flags = "--model_name model --max_steps 2 --explore_steps 1 --learning_rate 1e-12"
    run_script(SCRIPT, TINY, flags, "--temperature 1 --late_temperature 0.5 --output_dir run")
    lines = [x for x in read_jsonl("run/metrics.jsonl") if "train/reward" in x]
    for line, logits in zip(lines, ([0.0, 1.0], [0.0, 2.0]), strict=True):
        entropy = torch.distributions.Categorical(logits=torch.tensor(logits)).entropy()
        assert line["train/entropy"] == pytest.approx(entropy.item(), abs=1e-3)
        assert line["train/kl"] == pytest.approx(0, abs=1e-6)
        assert line["train/reference_token_kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "kept"), [("--temperature 0.3", 0.3), ("--max_staleness 1", 0.8)]
)
def test_the_temperature_never_rises_and_never_leaves_a_workers(flags, kept):
    args = script["parse_flags"]([SCRIPT, *flags.split()])
    assert script["temperature"](args, step=1000) == kept


def test_the_kl_penalty_falls_to_a_fifth():
    write_model(fixed_policy({ord("a"): 0.0, 256: 0.0}).model)  # the stop credit moves it
    flags = f"{TINY} --model_name model --max_steps 3 --lora_rank 0 --learning_rate 0.01"
    runs = {
        "fallen": "--kl_coef 5 --full_kl_steps 0",
        "low": "--kl_coef 1",
        "high": "--kl_coef 5",
    }
    losses = {}
    for run, kl_flags in runs.items():
        run_script(SCRIPT, flags, kl_flags, f"--output_dir {run}")
        lines = read_jsonl(f"{run}/metrics.jsonl")
        losses[run] = [x["train/loss"] for x in lines if "train/loss" in x]
    assert losses["fallen"] == losses["low"] != losses["high"]


def test_another_task_has_no_token_credit(capsys):
    assert "--token_credit 0" in error_of(capsys, SCRIPT, TINY, "--task name_reversal")


def test_ifevals_score_is_the_mean_of_four_accuracies_and_knows_hollow_answers():
    ifeval = runpy.run_path(str(ROOT / "benchmarks/ifeval.py"))
    verdicts = [np.array([[True, False], [True, True]]), np.array([[False], [False]])]
    assert ifeval["scores"](verdicts)[0] == pytest.approx(100 * (0 + 1 / 2 + 1 / 3 + 2 / 3) / 4)
    prompt = "Write a poem about honey bees in the spring."
    answers = ["one two three four five", "so it goes on " * 5, prompt, BODY]
    assert [ifeval["is_hollow"](prompt, x) for x in answers] == [True, True, True, False]


def test_a_run_of_the_last_release_keeps_its_rows_and_a_new_one_has_todays():
    released = "f61f804d5b2d983371ce27757330dc63df3e854314ce8d7f97fcdb2d479aedc4"
    assert load_splits(script["TASK"], None, known_hash=released).hash == released
    for other in (None, "0" * 64):
        assert load_splits(script["TASK"], None, known_hash=other).train == SPLITS["train"]
