import math
import textwrap
from pathlib import Path

import pytest

import trierl
from tests.helpers import fixed_policy
from trierl import Sample
from trierl.core.in_memory import InMemory


def task_with(*reward, **options):
    return trierl.custom_task(__file__, reward=reward, **options)


@pytest.mark.parametrize(
    ("spec", "answer", "completion", "expected"),
    [
        ("exact", "007", " 007\n", 1),
        ("exact", "007", "7", 0),
        ("exact", "Paris", "paris", 0),
        ("exact", "é", "e\u0301", 1),
        ("number", "1000", "It costs $1,000.", 1),
        ("number", "2+2=<<2+2=4>>4\n#### 1,000", "1000.0", 1),
        ("number", "#### 72!!!", "48 and 24\n#### 72\nThat took 2 steps", 1),
        ("number", "72", "72 or 73", 0),
        ("number", "-3", "so \u22123", 1),
        ("number", "-3", "-$3", 1),
        ("number", "3", "-3", 0),
        ("number", "3", "10-3", 0),
        ("number", "0.5", "1/2", 1),
        ("number", "0.5", "about .5", 1),
        ("number", "3", "1,2,3", 0),
        ("number", "18", r"\boxed{18}", 1),
        ("number", "0", "none", 0),
        pytest.param("number", "9", "9" * 10_000, 0, id="digits"),
        ("contains", "Paris", "It is PARIS.", 1),
        ("contains", "no", "I know", 0),
        ("contains", "12", "112 or 12.5 or 1,12", 0),
        ("contains", "C++", "I like c++17", 1),
        ("contains", "東京", "首都は東京です", 1),
        ("contains", "3", "It is -3, or 3/4", 0),
        ("contains", "19", "COVID-19", 1),
        ("contains", "Paris", "<think>Paris?</think>Rome", 0),
        ("exact", "7", "<think>Six?</think>\n\n7", 1),
        ("exact", "7", "<think>Six?</think><answer> 7 </answer>", 1),
        ("exact", 2e-05, "0.00002", 1),
        ("choice", "B", "B", 1),
        ("choice", "B", "(B) Paris", 1),
        ("choice", "B", "A close call, but I pick B.", 1),
        ("choice", "B", "Not A or C. The answer is **B**", 1),
        ("choice", "B", r"\boxed{\text{B}}", 1),
        ("choice", "B", "A B C D", 0),
        ("choice", "B", "B. Paris\nC. Rome", 0),
        ("choice", "B", "B or C", 0),
        ("choice", "A", "A dog", 0),
        ("format", "", "<think>a</think>\n<answer>b</answer>", 1),
        ("format", "", "<think></think><answer>b</answer>", 0),
        ("format", "", "<think>a</think><answer>b</answer><answer>c</answer>", 0),
        ("format", "", "Hi <think>a</think><answer>b</answer>", 0),
        ("regex", "^colou?r$", "color", 1),
        ("regex", "^colou?r$", "colors", 0),
        ("regex:<a>(.*?)</a>", "x", "<a>y</a> <a>\nx</a>", 1),
        ("regex:<a>(.*?)</a>", "y", "<a>y</a> <a>x</a>", 0),
        ("regex:^<think>.*</think>", "y", "<think>\n</think>", 1),
    ],
)
def test_built_in_rewards(spec, answer, completion, expected):
    assert task_with(spec).reward({"prompt": "Q", "answer": answer}, completion) == expected


def test_a_list_is_several_answers_or_one():
    row = {"prompt": "Q", "answer": ["colour", "color"]}
    for column, expected in [("answer:any", 1), ("answer:all", 0)]:
        task = trierl.custom_task(reward=["exact"], answer_column=column)
        assert task.reward(row, "color") == expected


def write(source):
    Path("mine.py").write_text(textwrap.dedent(source))


ROWS = [{"prompt": "Q1", "answer": "a", "Level": 1}, {"prompt": "Q2", "answer": "b", "Level": 2}]
SAMPLES = [Sample((1,), (5,) * n, text) for n, text in enumerate("axbx", 1)]


def test_functions_written_for_trl_run_unchanged():
    write("""
        import asyncio

        def everything(prompts, completions, completion_ids, answer, level, trainer_state,
                       log_metric, log_extra, **kwargs):
            assert prompts == ["Q1", "Q1", "Q2", "Q2"] and completions == list("axbx")
            assert (answer, level, kwargs["Level"]) == (list("aabb"), [1, 1, 2, 2], level)
            log_metric("step", trainer_state.global_step + 7)
            log_extra("shout", [text.upper() for text in completions])
            return [None, *(len(ids) / 4 for ids in completion_ids[1:])]

        async def later(completions, **kwargs):
            await asyncio.sleep(0)
            return [None if text == "x" else 1.0 for text in completions]

        def per_row(row, completion):
            return row["Level"]
    """)
    specs = "mine.py:everything", "mine.py:later", "mine.py:per_row", "exact"
    scores = task_with(*specs, reward_weights=[4, 10, 100, 0]).assess(ROWS, SAMPLES)
    # The first sample is unscored, as the reward that judges its row has failed on it.
    assert scores.rewards.nan_to_num(-1).tolist() == [[-1, 102], [213, 204]]
    assert scores.correct.tolist() == [[False, False], [False, True]]
    assert scores.extras == {"shout": list("AXBX")}
    means = {"everything": 0.75, "later": 1, "per_row": 1.5, "exact": 0.5}
    assert scores.metrics == {"logged/step": 7, **{f"reward/{k}": v for k, v in means.items()}}

    alone = task_with("mine.py:later")
    assert math.isnan(alone.assess(ROWS, SAMPLES).rewards[0, 1])
    with pytest.raises(trierl.UserError, match=r"'Q1'.*every reward is None"):
        alone.score(ROWS, SAMPLES)


def test_any_reward_may_decline_a_sample_or_apply_to_some_rows_only():
    def first_level(row, completion):
        return None if row["Level"] == 2 else completion == "a"

    def second_level(completions, level, log_extra):
        assert level == [2, 2]
        log_extra("seen", completions)
        return [0.5, None]

    task = trierl.Task(prompt=lambda row: row["prompt"], reward=first_level)
    task.reward_set.add({"second": second_level}, applies_to=lambda row: row["Level"] == 2)
    scores = task.assess(ROWS, SAMPLES)
    assert scores.rewards.nan_to_num(-1).tolist() == [[1, 0], [0.5, -1]]
    assert scores.metrics == {"reward/reward": 0.5, "reward/second": 0.5}
    assert scores.extras == {"seen": [None, None, "b", "x"]}


def test_the_ranks_shares_join_into_the_scores_of_the_whole():
    def some(row, completion):
        return None if (row["Level"], completion) == (1, "x") else row["Level"]

    task = task_with("exact")
    task.reward_set.add({"some": some})
    shares = [task.assess([ROWS[i]], SAMPLES[2 * i : 2 * i + 2]).to_record() for i in (0, 1)]
    joined = trierl.Scores.from_records(shares)
    assert joined.metrics == pytest.approx({"reward/exact": 0.5, "reward/some": 5 / 3})


def test_a_reward_file_is_a_module_that_a_process_pool_can_use():
    write("""
        from concurrent.futures import ProcessPoolExecutor
        from dataclasses import dataclass

        @dataclass
        class Job:
            text: str

        def size(job):
            return len(job.text)

        def pooled(completions, **kwargs):
            with ProcessPoolExecutor(1) as pool:
                return list(pool.map(size, map(Job, completions)))
    """)
    assert task_with("mine.py:pooled").score(ROWS, ["a", "bb"]).tolist() == [[1], [2]]


def test_trls_own_rewards_are_named_by_module():
    pytest.importorskip("trl")
    task = task_with("trl.rewards:think_format_reward")
    assert task.score(ROWS, ["<think>a</think>b", "b"]).tolist() == [[1], [0]]


def test_a_trl_reward_gets_untrimmed_columns_and_no_special_tokens():
    Path("a.jsonl").write_text('{"prompt": "Q", "answer": "a", "code": "  pass\\n"}')
    write("def same(completions, code):\n    return [(completions, code) == ([''], ['  pass\\n'])]")
    policy = fixed_policy({257: 0.0}, vocab_size=258)
    policy.tokenizer.add_special_tokens({"sep_token": "<sep>"})
    task, samples = task_with("mine.py:same"), trierl.sample(policy, ["Q"], max_new_tokens=1)
    assert samples[0].text == "<sep>"
    assert task.score(trierl.load_splits(task, "a.jsonl").train, samples).item() == 1


@pytest.mark.parametrize(
    "kind", ["def f(row, text)", "def f(completions)", "async def f(row, text)"]
)
@pytest.mark.parametrize("fault", ["sys.exit(0)", "raise ValueError('\\x1b[2J')"])
def test_a_reward_that_exits_or_has_escapes_in_its_error_is_a_plain_error(kind, fault):
    write(f"import sys\n{kind}:\n    {fault}")
    with pytest.raises(trierl.UserError, match=r"`f` raised (SystemExit|ValueError: \\x1b)"):
        task_with("mine.py:f").assess(ROWS, SAMPLES)


def test_a_function_gets_the_answer_column_that_was_named():
    write("def same(completions, answer):\n    return [completions == answer]")
    row = {"question": "Q", "answer": "long", "final": "A"}
    assert task_with("mine.py:same", answer_column="final").score([row], ["A"]).item() == 1
    with pytest.raises(trierl.UserError, match="--answer_column"):
        task_with("mine.py:same").score([{"question": "Q", "gold": "A"}], ["A"])


def test_a_conversational_function_gets_messages():
    write("""
        def chat(prompts, completions):
            return [len(p) + (c[0]["content"] == "a") for p, c in zip(prompts, completions)]
    """)
    rows = [{"prompt": [{"role": "user", "content": "Q"}]}]
    assert task_with("mine.py:chat").score(rows, ["a"]).item() == 2
    assert task_with("mine.py:chat", system_prompt="S").score(ROWS[:1], ["a"]).item() == 3
    assert task_with("mine.py:chat", reward_input="chat").score(ROWS[:1], ["b"]).item() == 1
    with pytest.raises(trierl.UserError, match="--reward_input chat"):
        task_with("mine.py:chat").score(ROWS[:1], ["a"])


@pytest.mark.parametrize(
    ("returns", "message"),
    [
        ("[1 / (x - 2) for x in level]", "'Q2'.*`broken` raised ZeroDivisionError"),
        ("[1, 1, float('nan'), 1]", "'Q2'.*`broken` returned nan"),
        ("[1, 1, 1, 'yes']", "'Q2'.*`broken` returned 'yes'"),
        ("[1]", "`broken` returned 1 rewards for a list of 4"),
        ("None", "`broken` returned None for a list of 4"),
    ],
)
def test_a_broken_function_is_named_with_its_row(returns, message):
    write(f"def broken(level, **kwargs):\n    return {returns}")
    with pytest.raises(trierl.UserError, match=message):
        task_with("mine.py:broken").assess(ROWS, SAMPLES)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("exactly", "expected exact, number"),
        ("gone.py:f", "no such file"),
        ("mine.py:g", "no such function"),
        ("mine.py:one", "write it as f\\(row, completion\\)"),
        ("regex:(", "missing \\)"),
    ],
)
def test_a_bad_reward_flag(spec, message):
    write("def one(completion, answer): ...")
    with pytest.raises(trierl.UserError, match=f"--reward .*{message}"):
        task_with(spec)


def scores_under(texts, *rewards, weights=()):
    """Of one row's samples."""
    specs = [x if isinstance(x, str) else InMemory(x.__name__, x) for x in rewards]
    task = trierl.custom_task(reward=specs, reward_weights=weights)
    scores = task.assess([{"prompt": "Q", "answer": "7"}], texts)
    return scores.rewards.nan_to_num(-9)[0].tolist(), scores.correct[0].tolist()


def test_the_format_never_says_that_an_answer_is_right():
    def judge(row, completion):
        return None

    wrong = ["<think>Hm.</think><answer>8</answer>"]
    assert scores_under(wrong, "format") == ([1], [True])
    assert scores_under(wrong, judge, "format") == ([-9], [False])
    assert scores_under(wrong, "format", "number") == ([1], [False])


def test_a_sample_gains_nothing_from_a_reward_that_fails_on_it():
    def cost(row, completion):
        return None if "." in completion else -len(completion) / 2

    def bonus(row, completion):
        return None if "." in completion else 1

    assert scores_under(["7."], "number", bonus, weights=[1, -0.5]) == ([-9], [False])
    assert scores_under(["7", "7."], "number", cost) == ([0.5, -9], [True, False])
    assert scores_under(["7", "7."], bonus, "number") == ([2, -9], [True, False])
    assert scores_under(["7", "7."], "number", bonus) == ([2, 1], [True, True])
    assert scores_under(["7."] * 2, cost, "number") == ([1, 1], [True, True])  # not its row
