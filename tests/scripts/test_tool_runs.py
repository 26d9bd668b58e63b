"""grpo_tools.py, from SFT to the report, on a tiny model that really calls its tools."""

import json
import runpy
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trierl
from tests.chat.templates import JSON_CALL, tool_template
from tests.helpers import (
    QUIET,
    ROOT,
    assert_same_run,
    error_of,
    eval_json,
    read_jsonl,
    run_script,
    stock_logprobs,
    weights_of,
)
from tests.run.test_ranks import run_on_two_ranks
from trierl.core.run_folder import local_facts

TOOLS, EXAMPLE = "grpo_tools.py", ROOT / "examples/counter_tools.py"
CODE = f"--tools {EXAMPLE}:multiply --environment {EXAMPLE}:Counter"
ASK = [{"role": "user", "content": "Count."}]
ROWS = [{"prompt": ASK, "target": 1 + n % 3, "id": n} for n in range(40)]


def demonstration(n):
    """Of one call or two, which are right by chance alone."""
    steps, target = [1 + n % 2, 1][: 1 + n // 2 % 2], 1 + n % 3
    asked = {"role": "user", "content": f"Count. Bring the counter to {target}."}
    calls = [
        message
        for place, step in enumerate(steps, 1)
        for message in trierl.tool_turn("add", {"step": step}, sum(steps[:place]))
    ]
    return {"messages": [asked, *calls, {"role": "assistant", "content": "ok"}], "id": n}


def write_jsonl(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The flags of a short run from an SFT checkpoint."""
    folder = tmp_path_factory.mktemp("tools")
    write_jsonl(folder / "demos.jsonl", map(demonstration, range(60)))
    write_jsonl(folder / "rows.jsonl", ROWS)
    how = "--model_name gpt-nano --max_steps 120 --learning_rate 5e-3 --batch_size 8"
    where = f"--data {folder}/demos.jsonl --output_dir {folder}/sft --eval_interval 0"
    run_script("sft_train.py", "--task custom --max_turns 4", CODE, how, where, QUIET)
    size = "--max_steps 2 --batch_size 3 --num_samples_per_prompt 4 --max_new_tokens 12"
    rest = "--eval_limit 2 --test_limit 0 --learning_rate 1e-3"
    return f"--sft_model_path {folder}/sft --data {folder}/rows.jsonl {size} {rest} {QUIET}"


def first_gradient(*words):
    """The first step's episodes, and its gradient before clipping."""
    seen, collect, step = [], trierl.Collector.collect, trierl.Optimizer.step

    def collected(*args):
        seen.append(collect(*args))
        return seen[-1]

    def stepped(optimizer, lr):
        seen.append([x.grad.clone() for x in optimizer.policy.model.parameters()])
        return step(optimizer, lr)

    with (
        patch.object(trierl.Collector, "collect", collected),
        patch.object(trierl.Optimizer, "step", stepped),
    ):
        run_script(TOOLS, *words, "--max_steps 1 --resample_rounds 0 --overlong_share 0")
    return seen


@pytest.mark.parametrize("algorithm", [*trierl.algorithms.ALGORITHMS, "grpo, rewritten"])
def test_the_gradient_is_that_of_each_turn_alone_in_the_stock_model(start, algorithm):
    algorithm, _, rewrites = algorithm.partition(",")
    sft, more = Path(start.split()[1]) / "final", ""
    if rewrites:  # its first message changes with each turn
        own = AutoTokenizer.from_pretrained(sft).chat_template
        mark = "{{- ' ' if messages | length > 3 else '' -}}"
        Path("own.jinja").write_text(mark + own)
        more = "--chat_template own.jinja"
    episodes, gradient = first_gradient(start, "--algorithm", algorithm, more)
    turns = [[turn.sample for turn in episode.turns] for episode in episodes]
    is_kept = [x[-1].prompt_ids[: len(x[0].input_ids)] == x[0].input_ids for x in turns]
    assert all(is_kept) != bool(rewrites) and max(map(len, turns)) >= 3

    model = AutoModelForCausalLM.from_pretrained(sft)
    sums = torch.stack([sum(stock_logprobs(model, x).sum() for x in own) for own in turns])
    lengths = torch.tensor([sum(len(x.completion_ids) for x in own) for own in turns])
    rewards = episodes.rewards
    centred = rewards - rewards.mean(1, keepdim=True)
    normal = (centred / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    tokens = rewards.flatten().repeat_interleave(lengths)
    weights = {
        "grpo": normal / lengths / 12,
        "gspo": normal / lengths / 12,
        "dapo": normal / lengths.sum(),
        "cispo": normal / lengths.sum(),
        "maxrl": (centred / rewards.mean(1, keepdim=True)).nan_to_num().flatten() / lengths / 12,
        "dr_grpo": centred.flatten() / (12 * 12 * 4),
        "rloo": centred.flatten() * 4 / 3 / 12,
        "reinforce_pp": (rewards.flatten() - tokens.mean()) / tokens.std(False) / lengths.sum(),
    }[algorithm]
    expected = torch.autograd.grad(-(weights * sums).sum(), list(model.parameters()))
    assert max(x.abs().max() for x in expected) > 1e-3
    torch.testing.assert_close(gradient, list(expected), atol=2e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--algorithm dapo --kl_coef 0.1", "--lora_rank 2", "--max_staleness 1"]
)
def test_a_resume_is_exact(start, flags):
    flags += " --max_steps 3 --save_interval 1 --keep_checkpoints 3 --eval_interval 3"
    run_script(TOOLS, start, flags, "--output_dir straight")
    shutil.copytree("straight", "run")
    for name in ("final", "best", "checkpoint-3", "checkpoint-2"):
        shutil.rmtree(f"run/{name}")
    run_script(TOOLS, "--resume --output_dir run")
    assert_same_run(Path("straight"), Path("run"))
    steps = read_jsonl("run/metrics.jsonl")
    assert all(x["train/tool_calls"] > 0.5 and "reward/Counter" in x for x in steps)
    assert any(x["train/grad_norm"] > 0 for x in steps)
    assert steps[-1]["train/staleness"] == ("staleness" in flags)


@pytest.mark.slow
def test_two_ranks_and_python_make_the_same_update(start, monkeypatch):
    monkeypatch.setattr("trierl.rollouts.driver.BATCH_WAIT", 30)  # however busy the machine
    run_script(TOOLS, start, "--output_dir alone")
    run_on_two_ranks({"shared": (TOOLS, f"{start} --output_dir shared")})
    assert read_jsonl("alone/samples.jsonl") == read_jsonl("shared/samples.jsonl")
    for ours, theirs in zip(
        *(read_jsonl(f"{x}/metrics.jsonl") for x in ("alone", "shared")), strict=True
    ):
        for name in ("train/grad_norm", "train/tool_calls", "reward/Counter"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3)

    words, code = start.split(), runpy.run_path(str(EXAMPLE))
    flags = {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}
    flags |= {"data": ROWS, "tools": [code["multiply"]], "environment": code["Counter"]}
    trierl.train(**flags, output_dir="python")
    torch.testing.assert_close(
        weights_of("python/final"), weights_of("alone/final"), atol=0, rtol=0
    )
    with pytest.raises(trierl.UserError, match="give it as environment="):
        trierl.evaluate("python", data=ROWS)
    with pytest.raises(trierl.UserError, match=":NAME, or pass --max_staleness 0"):
        trierl.train(**flags, max_staleness=1)


def test_logs_eval_and_the_report_show_whole_conversations(start, capsys):
    run_script(TOOLS, start, f"--reward {EXAMPLE}:brevity --max_turns 3 --output_dir run")
    logged = read_jsonl("run/samples.jsonl")[0]
    assert logged["messages"][0]["tool_calls"][0]["function"]["name"] == "add"
    assert logged["call_outcomes"][0] == "ok" and {*logged["parts"]} == {"brevity", "Counter"}

    (score,) = eval_json(capsys, "run --split all --num_samples 2 --items items.jsonl")
    items = read_jsonl("items.jsonl")
    assert score["tool_calls"] == sum(len(x["call_outcomes"]) for x in items) / 40 >= 1
    assert score["tool_error_rate"] == 0 and len(items[-1]["sampled"]) == 2
    # The rows have three targets, and those of one are the test rows.
    assert eval_json(capsys, "run --max_turns 1")[0]["stop_reasons"] == {"max_turns": 13}
    run_script("eval.py", "run --report page.html --device cpu")
    assert "call errors" in capsys.readouterr().out
    assert "call: add {&#34;step&#34;" in Path("page.html").read_text()
    run_script("eval.py", "run --device cpu --ask", Path('{"prompt":"Count.","target":2}'))
    said = capsys.readouterr().out
    assert "Bring the counter to 2" in said and 'call: add {"step": ' in said and "tool: " in said

    served = AutoTokenizer.from_pretrained("run/final")
    text = '<tool_call>\n{"name": "add", "arguments": {"step": 2}}\n</tool_call>'
    (call,) = served.parse_response(text + served.eos_token, prefix="Q")["tool_calls"]
    assert text in served.apply_chat_template(
        [*ASK, {"role": "assistant", "tool_calls": [call]}], tokenize=False
    )


def test_check_shows_the_tools_and_plays_one_episode(start, capsys):
    Path("own.py").write_text(
        EXAMPLE.read_text().replace(
            "self.target, self.count =", "print('made'); self.target, self.count ="
        )
    )
    run_script(TOOLS, start, "--environment own.py:Counter --check --output_dir run")
    out, err = capsys.readouterr()
    assert out.count("made") == 1
    assert "Multiply two whole numbers." in err and 'call: add {"step"' in err
    assert not Path("run/run.json").exists()


@pytest.mark.slow
def test_mistakes_are_refused_before_training(start, capsys):
    sft = start.split()[1]
    Path("demos.jsonl").write_text(json.dumps(demonstration(0)).replace('"add"', '"sub"'))
    Path("own.jinja").write_text(tool_template(JSON_CALL.replace("tool_call>", "call>")))
    for script, words, said in [
        (TOOLS, f"{start} --tools {EXAMPLE}:nothing", "no such function"),
        (TOOLS, f"{start} --tools {EXAMPLE}:brevity", "docstring with each argument"),
        (TOOLS, f"{start} --chat_template none", "need a chat template"),
        (TOOLS, f"{start} --chat_template own.jinja", "response_template"),
        (TOOLS, "--task name_reversal", "there is no tool"),
        ("grpo_custom.py", "--task tools", "grpo_tools.py"),
        ("sft_train.py", f"--task custom --model_name {sft} --data demos.jsonl", "calls 'sub'"),
    ]:
        assert said in error_of(capsys, script, words, QUIET)
    shutil.copytree(f"{sft}/final", "download")
    record = json.loads(Path("download/trierl.json").read_text()) | local_facts(Path(sft, "final"))
    record["task_options"]["tools"] = ["os:system"]
    Path("download/trierl.json").write_text(json.dumps(record))
    assert "pass it as --tools" in error_of(capsys, "eval.py", "download")


@pytest.mark.slow
def test_the_example_runs_unchanged_in_trl(start):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    code, sft, paid = runpy.run_path(str(EXAMPLE)), f"{start.split()[1]}/final", []
    tokenizer = AutoTokenizer.from_pretrained(sft, pad_token="<|endoftext|>")

    def watched(completions, environments, **columns):
        paid.extend(completions)
        return code["brevity"](completions, environments)

    settings = {"max_steps": 1, "max_completion_length": 60, "use_cpu": True, "bf16": False}
    trl.GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(sft),
        processing_class=tokenizer,
        reward_funcs=watched,
        tools=[code["multiply"]],
        environment_factory=code["Counter"],
        train_dataset=Dataset.from_list(ROWS),
        args=trl.GRPOConfig("trl", report_to="none", save_strategy="no", **settings),
    ).train()
    assert any(message["role"] == "tool" for messages in paid for message in messages)


def test_the_bundled_tasks_demonstrations_are_what_its_tools_give():
    task = trierl.load_task("tools")
    splits = trierl.load_splits(task)
    assert len({json.dumps(row["staff"]) for row in splits.all}) == len(splits.all)
    for row in splits.test[:200]:
        staff, messages = task.toolbox.environment(), task.demonstration(row)
        staff.reset(**row)
        for asked, told in zip(messages[:-1:2], messages[1::2], strict=True):
            function = asked["tool_calls"][0]["function"]
            assert str(getattr(staff, function["name"])(**function["arguments"])) == told["content"]
        assert len(messages) in (7, 9) and task.reward(row, messages[-2]["content"])


def test_sft_says_when_it_trains_no_call(capsys):
    write_jsonl("demos.jsonl", [{**demonstration(n), "q": f"Q{n}", "a": "ok"} for n in range(9)])
    flags = "--task custom --model_name gpt-nano --data demos.jsonl --check"
    with pytest.raises(SystemExit):
        run_script("sft_train.py", flags, f"{CODE} --prompt_column q --answer_column a", QUIET)
    assert "no demonstration calls a tool" in capsys.readouterr().err


def test_sft_trains_every_turn_of_a_chat(monkeypatch):
    texts, pack = [], trierl.Policy.pack
    monkeypatch.setattr(
        trierl.Policy, "pack", lambda p, s: texts.append([x.text for x in s]) or pack(p, s)
    )
    turns = [*ASK, {"role": "assistant", "content": "1"}, *ASK]
    write_jsonl("chat.jsonl", [{"messages": [*turns, {"role": "assistant", "content": "2"}]}])
    flags = "--task custom --model_name gpt-nano --data chat.jsonl --max_steps 1 --output_dir"
    run_script("sft_train.py", flags, "last --reader_version 2", QUIET)
    run_script("sft_train.py", flags, "all", QUIET)
    assert texts == [["2"], ["1", "2"]]
