"""What a run, its scores and its report say of how it was trained, and at which step."""

import json
import re
from pathlib import Path

import trierl
from tests.helpers import ROOT, read_jsonl, run_script
from trierl.cli.launcher import launch

SMALL = {"batch_size": 2, "max_new_tokens": 3, "report_to": "none", "device": "cpu"}
SECRET = "sk-" + "a1" * 12


def write_rows():
    lines = [json.dumps({"prompt": f"Q{n}", "answer": str(n % 7)}) for n in range(120)]
    Path("rows.jsonl").write_text("\n".join(lines))


def table_after(heading, page):
    table = page.partition(heading)[2].partition("</table>")[0]
    return [re.findall(r"<t[hd]>(.*?)</t", line, re.S) for line in table.split("<tr>")[1:]]


def test_a_report_has_settings_steps_and_the_same_prompts(capsys):
    write_rows()
    sft = {"script": "sft_train", "task": "custom", "model_name": "gpt-nano", "data": "rows.jsonl"}
    trierl.train(**SMALL, **sft, max_steps=40, system_prompt=SECRET, output_dir="sft")
    rl = {**SMALL, "sft_model_path": "sft", "reward": "exact", "eval_interval": 1, "max_steps": 2}
    trierl.train(**rl, output_dir="a")
    trierl.train(**rl, output_dir="b", algorithm="rloo", adam_beta2=0.9, test_limit=500)
    result = json.loads(Path("b/result.json").read_text())
    best_step = json.loads(Path("b/best/trierl.json").read_text())["step"]
    assert (result["before"]["step"], result["after"]["step"]) == (0, best_step)
    assert re.search(rf"before +0 +12 .*\nafter +{best_step} +12 ", capsys.readouterr().out)

    run_script("eval.py", "sft a b --num_samples 0 --device cpu --report page.html")
    printed = capsys.readouterr().out
    assert "sft (step 40): " in printed and re.search(r"checkpoint +step +n.*\nsft +40 ", printed)
    page = Path("page.html").read_text()
    assert ["model_name", *["gpt-nano"] * 3] in table_after("Model and settings", page)
    assert ["data", *["rows.jsonl"] * 3] in table_after("Model and settings", page)
    assert table_after("Where the RL runs differ", page) == [
        ["setting", "a", "b"],
        ["algorithm", "grpo", "rloo"],
        ["adam_beta2", "0.999", "0.9"],
    ]
    assert ["system_prompt", *["[secret]"] * 3] in table_after("Every flag", page)
    of_rl, of_sft = page.partition("curves of RL")[2].split("curves of SFT")
    last_ticks = [max(map(int, re.findall(r'class="x">(\d+)<', x))) for x in (of_rl, of_sft)]
    assert last_ticks == [2, 40]

    answers = read_jsonl("b/dev_samples.jsonl")
    assert [line["step"] for line in answers] == [0] * 4 + [1] * 4 + [2] * 4
    prompts = [line["prompt"] for line in answers]
    assert prompts == prompts[:4] * 3 and len(set(prompts)) == 4
    same = page.partition("The same dev prompts")[2].partition("<h2>")[0]
    assert re.findall(r"<p>step (\d):", same) == ["0", "2"] * 4
    launch(["inspect", "b"])
    assert len(re.findall(r"step 0: .*│ step 2: ", capsys.readouterr().out)) == 4


def test_the_first_lines_say_what_was_inherited(capsys):
    def line_of(**flags):
        trierl.train(**flags)
        (line,) = re.findall("^training: (.*)", capsys.readouterr().err, re.M)
        return line

    write_rows()
    short = {**SMALL, "max_steps": 1, "test_limit": 0, "eval_interval": 0}
    own = {"reward": ["exact", "format"], "reward_weights": [1, 0.5], "data": "rows.jsonl"}
    assert line_of(**short, **own, model_name="gpt-nano", output_dir="a") == (
        "grpo, reward exact + 0.5 x format, learning rate 1e-05, batch 2 prompts x 8 samples"
    )
    assert line_of(**short, sft_model_path="a", lora_rank=2, output_dir="b") == (
        "grpo, reward exact + 0.5 x format, learning rate 0.0003, batch 2 prompts x 8 samples, "
        "LoRA rank 2 (inherited from a: reward, reward weights, data)"
    )
    assert "x 8 samples chosen by signal" in line_of(
        **short, sft_model_path="a", choose_by_signal=True, check=True
    )
    assert "inherited" not in line_of(**short, **own, sft_model_path="a", check=True)
    assert line_of(resume=True, output_dir="a", max_steps=2, learning_rate=0.002).endswith(
        "rate 0.002, batch 2 prompts x 8 samples (inherited from the resumed run: algorithm, "
        "reward, batch size)"
    )


def test_a_question_with_no_known_answer_is_neither_right_nor_wrong():
    asked = {"task": "custom", "max_new_tokens": 2, "device": "cpu"}
    assert trierl.evaluate("gpt-nano", **asked, ask="Q")["correct"] is None
    with_answer = json.dumps({"prompt": "Q", "answer": "a long answer"})
    assert trierl.evaluate("gpt-nano", **asked, ask=with_answer)["correct"] is False


def test_a_script_with_its_own_loss_is_not_announced_as_grpo(capsys):
    manual = (ROOT / "docs/algorithms.md").read_text()
    Path("soft_gate.py").write_text(re.search(r"```python soft_gate.py\n(.*?)```", manual, re.S)[1])
    write_rows()
    flags = {"model_name": "gpt-nano", "data": "rows.jsonl", "check": True}
    trierl.train(script="soft_gate.py", **SMALL, **flags)
    assert "training: soft_gate, reward number" in capsys.readouterr().err
