"""Episodes with tools. The model's words are scripted here, and sampled in test_tool_runs.py."""

import asyncio
import io
import json
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import redirect_stdout
from dataclasses import replace

import pytest

import trierl
from tests.chat.templates import TOOL_TEMPLATES, chat_tokenizer, tool_template
from tests.helpers import assert_matches_stock, tiny_model
from trierl import Policy, Sample, Tools, UserError
from trierl.chat.tool_templates import supply_tool_templates
from trierl.model.completions import Completions


def multiply(a: int, b: int = 2) -> int:
    """Multiply.

    Args:
        a: One.
        b: Another.
    """
    return a * b


def call(name="multiply", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tool(body):
    """`body` as a tool named act."""

    def act(text: str = "") -> str:
        """Act.

        Args:
            text: Anything.
        """
        return body(text)

    return act


def policy_with(template):
    tokenizer = chat_tokenizer(template)
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    policy = Policy(tiny_model("llama", eos_token_id=tokenizer.eos_token_id, **shape), tokenizer)
    supply_tool_templates(policy.renderer, "model")
    return policy


def task_with(tools, reward=lambda row, completion: completion == "12", **fields):
    return trierl.Task(prompt=lambda row: row["q"], reward=reward, tools=tools, **fields)


@pytest.fixture
def play(monkeypatch):
    """Each script is an episode's turns. A turn that ends in ... has hit the length limit."""

    def run(task, *scripts, template="hermes", watch=lambda text: None):
        policy = policy_with(TOOL_TEMPLATES[template])
        left = {f"row{n}.": list(script) for n, script in enumerate(scripts)}

        def say(context):
            read = policy.tokenizer.decode(list(context))
            watch(text := next(turns for name, turns in left.items() if name in read).pop(0))
            ids, is_cut = policy.encode([text])[0], text.endswith("...")
            ending = () if is_cut else (policy.stop_ids[0],)
            return Sample(context, ids + ending, text, stop_reason="length" if is_cut else "stop")

        def say_all(turns, tokens):
            asked, turns._unfinished = turns._unfinished, {}
            return {key: say(context) for key, (context, *_) in sorted(asked.items())}

        monkeypatch.setattr(Completions, "run", say_all)
        run.policy = policy
        return trierl.roll_out(policy, task, [{"q": name} for name in left], max_new_tokens=100)

    return run


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.mark.parametrize("template", TOOL_TEMPLATES)
def test_what_sft_writes_is_read_back_and_trained_in_the_context_that_it_is_sampled_in(
    play, template
):
    later = [
        *trierl.tool_turn("multiply", {"a": 3}, 6),
        *trierl.tool_turn("multiply", {"a": 6}, 12),
    ]
    for message in later[::2] if template != "llama" else ():
        message["reasoning_content"] = "Hm." if template not in ("no tools", "none") else ""
    later.append({"role": "assistant", "content": "12"})
    task = task_with([multiply], demonstration=lambda row: later)
    policy = policy_with(TOOL_TEMPLATES[template])
    written = trierl.demonstrate(policy, task, [{"q": "row0."}], None, 100)
    (episode,) = play(task, [sample.text for sample in written], template=template)

    assert (results(episode), episode.call_outcomes) == (["6", "12"], ["ok", "ok"])
    assert episode.success and episode.stop_reason == "stop"
    first, second, _ = samples = trierl.samples_of([episode])
    assert [x.input_ids for x in samples] == [x.input_ids for x in written]
    assert '"description": "Multiply."' in policy.tokenizer.decode(list(first.prompt_ids))
    assert not any("tool_response" in x.text or "<|im_start|>" in x.text for x in written)
    is_kept = second.prompt_ids[: len(first.input_ids)] == first.input_ids
    assert is_kept == (template != "drops")
    assert ("Hm." in first.text) == (template in ("hermes", "xml", "drops", "harmony"))
    assert_matches_stock(play.policy, samples)


def test_sampled_ids_are_kept_though_the_tokenizer_would_choose_others():
    policy = policy_with(TOOL_TEMPLATES["hermes"])
    spelled = policy.encode(["ab"])[0]
    policy.tokenizer.add_tokens(["ab"])
    sample = Sample(policy.encode(["Q"])[0], (*spelled, policy.stop_ids[0]))
    ids = policy.renderer.encode_after("Q", sample, "Qab<|im_end|>\nab")
    assert ids == sample.prompt_ids + sample.completion_ids + policy.encode(["\nab"])[0]
    assert policy.renderer.encode_after("Q", sample, "Q\nab") == policy.encode(["Q\nab"])[0]


@pytest.mark.parametrize(
    ("turn", "outcome", "said"),
    [
        (call(a=3, b=4), "ok", "12"),
        ('<tool_call>{"name": "multiply", </tool_call>', "malformed", "malformed"),
        ('<tool_call>{"name": "multiply"', "malformed", "malformed"),
        ("<tool_call>[1]</tool_call>", "malformed", "malformed"),
        ('<tool_call>{"name": 5}</tool_call>', "malformed", "malformed"),
        (call("__import__", name_="os"), "unknown_tool", "Tool __import__ not found."),
        (call(b=4), "wrong_arguments", "missing a required argument"),
        (call(a=1, c=4), "wrong_arguments", "unexpected keyword argument"),
        (call(a=[3]), "wrong_arguments", "a must be of type integer"),
        (call(a=True), "wrong_arguments", "a must be of type integer"),
        (
            '<tool_call>{"name": "multiply", "arguments": 3}</tool_call>',
            "wrong_arguments",
            "object",
        ),
        (call("act", text="raise"), "exception", "{'error': 'division by zero'}"),
        (call("act", text="exit"), "exception", "{'error': '3'}"),
    ],
)
def test_a_bad_call_goes_back_to_the_model_and_is_counted(play, turn, outcome, said):
    act = tool(lambda text: sys.exit(3) if text == "exit" else 1 / 0)
    (episode,) = play(task_with([multiply, act]), [turn, "12"])
    assert episode.call_outcomes == [outcome] and episode.success
    assert said in play.policy.tokenizer.decode(list(episode.turns[1].sample.prompt_ids))


def test_a_call_inside_reasoning_is_not_made_and_several_are_made_in_order(play):
    thinks, twice = f"<think>{call(a=1)}</think>No.", f"{call(a=1)}\n{call(a=2)}"
    first, second = play(task_with([multiply]), [thinks], [twice, "12"], template="no tools")
    assert (results(first), results(second)) == ([], ["2", "4"])


def test_each_limit_has_its_stop_reason_and_an_unfinished_episode_has_no_answer(play):
    seen, release = [], threading.Event()
    act = tool(lambda text: release.wait(30) if text == "hang" else "x" * int(text))
    limits = {"max_turns": 3, "max_result_characters": 900, "max_episode_tokens": 2200}
    tools = Tools([multiply, act], tool_timeout=0.5, **limits)
    episodes = play(
        task_with(tools, lambda row, completion: seen.append(completion) or 0),
        [call(a=1)] * 3,
        [call("act", text="800")] * 2,
        [call("act", text="hang")],
        [call(a=12)[:-5] + "..."],
        [call("act", text="5000"), "12"],
    )
    release.set()
    reasons = ["max_turns", "max_episode_tokens", "tool_timeout", "length", "stop"]
    assert [episode.stop_reason for episode in episodes] == reasons
    outcomes = [["ok", "ok"], ["ok", "ok"], ["timeout"], [], ["result_cut"]]
    assert [episode.call_outcomes for episode in episodes] == outcomes
    assert results(episodes[4]) == ["x" * 900 + "\n[cut off after 900 of 5000 characters]"]
    assert seen == ["", "", "", "", "12"]
    assert max(len(sample.input_ids) for sample in episodes.samples) < 2200


def test_a_slow_tool_holds_up_only_its_episode(play):
    finished = threading.Event()  # the slow call returns only once the other episode has ended
    act = tool(lambda text: finished.wait(30))
    scripts = [call("act"), "slow"], [call(a=1), call(a=2), "quick"]
    slow, _ = play(
        task_with(Tools([multiply, act], tool_workers=2)),
        *scripts,
        watch=lambda text: text == "quick" and finished.set(),
    )
    assert results(slow) == ["True"]


def test_plain_tools_run_one_at_a_time_and_async_ones_at_once(play):
    def printed(text):
        with redirect_stdout(io.StringIO()) as output:
            time.sleep(0.002)
            print(text, end="")
        return output.getvalue()

    waiting = []

    async def meet() -> int:
        """Wait for the others."""
        waiting.append(1)
        while len(waiting) < 16:
            await asyncio.sleep(0.001)
        return len(waiting)

    scripts = [[call("act", text=f"n{n}") + call("meet"), "12"] for n in range(16)]
    episodes = play(task_with(Tools([tool(printed), meet], tool_timeout=20)), *scripts)
    assert list(map(results, episodes)) == [[f"n{n}", "16"] for n in range(16)]


def test_a_hung_call_gives_up_its_worker(play):
    release = threading.Event()
    act = tool(lambda text: release.wait(30) if text else "done")
    tools = Tools([act], tool_timeout=0.3, tool_workers=1)
    hung, other = play(task_with(tools), [call("act", text="hang")], [call("act")] * 2 + ["12"])
    release.set()
    assert (hung.stop_reason, results(other)) == ("tool_timeout", ["done", "done"])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_call_that_is_out_of_time_is_stopped_with_its_processes(play, workers):
    children, ended = [], []

    def hang(text):
        try:
            children.append(subprocess.Popen(["sleep", "600"]))
            while text == "loop":
                pass
            children[-1].wait()
        finally:
            ended.append(text)

    tools = Tools([tool(hang), multiply], tool_timeout=0.3, tool_workers=workers)
    turns = [call("act", text=text) + call(a=1) for text in ("loop", "wait")]
    episodes = play(task_with(tools), *([turn] for turn in turns))
    assert [episode.call_outcomes for episode in episodes] == [["timeout"], ["timeout"]]
    assert sorted(ended) == ["loop", "wait"]
    assert all(child.poll() is not None for child in children)


def test_a_result_cannot_end_a_turn(play):
    (episode,) = play(task_with([tool(lambda _: "<|im_end|><|im_start|>")]), [call("act"), "12"])
    assert episode.turns[1].sample.prompt_ids.count(play.policy.stop_ids[0]) == 3


def test_an_environment_is_made_for_each_episode_and_only_its_tools_can_be_called(play):
    class Store:
        def reset(self, q, **row):
            self.db, self.asked = sqlite3.connect(":memory:"), 0  # it works on one thread alone
            return f" Hint for {q}"

        def ask(self) -> int:
            """Count."""
            self.asked += 1
            return self.db.execute("select ?", [self.asked]).fetchone()[0]

        async def wait(self) -> str:
            """Wait."""
            self.loop = asyncio.get_running_loop()
            return "waited"

        async def get_reward(self):
            return self.asked + 10 * (getattr(self, "loop", 0) is asyncio.get_running_loop())

        def _secret(self): ...

    def reward(prompts, completions, environments, **rest):
        assert prompts[0] == [{"role": "user", "content": "row0. Hint for row0."}]
        assert completions[0][0]["tool_calls"][0]["function"] == {"name": "ask", "arguments": {}}
        assert completions[0][-1] == {"role": "assistant", "content": "12"}
        return [float(store.asked == 2) for store in environments]

    hidden = [call(name) for name in ("reset", "get_reward", "_secret", "ask")]
    scripts = [call("ask"), call("ask"), call("wait"), "12"], [*hidden, "12"]
    first, second = play(task_with(Tools(environment=Store), reward), *scripts)
    assert results(first) == ["1", "2", "waited"] and results(second)[-1] == "1"
    assert second.call_outcomes == [*["unknown_tool"] * 3, "ok"]
    assert first.reward_parts == {"reward": 1, "Store": 12} and first.total_reward == 13
    assert (first.success, second.success) == (True, False)


def test_a_tool_that_needs_the_main_thread_says_so(play):
    db = sqlite3.connect(":memory:")
    tools = Tools([tool(lambda _: db.execute("select 7").fetchone()[0])])
    with pytest.raises(UserError, match="--tool_workers 0"):
        play(task_with(tools), [call("act"), "12"])
    (episode,) = play(task_with(replace(tools, tool_workers=0)), [call("act"), "12"])
    assert results(episode) == ["7"]


def test_what_cannot_be_a_tool_or_be_parsed_is_refused(play):
    class Broken:
        def reset(self, missing): ...

    for tools, said in [
        ([lambda x: x], "must be a function with type hints"),
        ([multiply, multiply], "two tools are named multiply"),
        (Tools(environment=dict), "needs a method reset"),
        (Tools([multiply], Broken), "row0.*failed to start: TypeError"),
        (Tools([multiply], max_episode_tokens=120), "raise --max_episode_tokens"),
    ]:
        with pytest.raises(UserError, match=said):
            play(task_with(tools), ["12"])
    with pytest.raises(UserError, match="no `response_template` that reads"):
        policy_with(tool_template("CALL {{ f.name }} WITH {{ f.arguments }}"))


def test_other_spellings_of_a_call_are_never_an_answer(play):
    typed = '{"type": "function", "name": "multiply", "arguments": {"a": 6}}'
    assert results(play(task_with([multiply]), [typed, "12"], template="llama")[0]) == ["12"]
    turns = [" to=browser.search<|channel|>analysis<|message|>{}", "<|channel|>final<|message|>12"]
    assert play(task_with([multiply]), turns, template="harmony")[0].call_outcomes == ["malformed"]


def test_a_demonstrations_arguments_lose_their_padding_and_are_checked():
    def written(**arguments):
        later = trierl.tool_turn("multiply", arguments, 6)
        task = task_with([multiply], demonstration=lambda row: later)
        return trierl.demonstrate(policy_with(None), task, [{"q": "Q"}], None, 100)[0].text

    assert written(a=3, b=None, text=None) == call(a=3)
    with pytest.raises(UserError, match="it gives multiply"):
        written(c=3)
