"""The rewards `number` and `math`."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trierl
from trierl.rewards.built_in import suggest_reward
from trierl.rewards.chosen_letter import final_choice
from trierl.rewards.maths import math_judge

pytest.importorskip("math_verify")


@pytest.fixture(scope="module")
def pay():
    tasks = {name: trierl.custom_task(reward=[name]) for name in ("math", "number")}
    return lambda name, answer, text: tasks[name].reward({"prompt": "Q", "answer": answer}, text)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            r"\frac{2}{9}",
            [r"\boxed{\dfrac{2}{9}}", "It is 4/18.", r"$\frac29$"],
            ["9", "-2/9", "2"],
        ),
        ("9/4", ["2 1/4", r"2\frac{1}{4}", "2.25 cups"], ["1/4", "7 1/4"]),
        (3e-05, ["0.00003", "3.0e-5", r"3 \times 10^{-5}"], ["5", "-5", "0.00004", "0"]),
        (r"81,\!200", [r"\boxed{81{,}200}", "It costs $81,200."], ["200", "81"]),
        ("-6", ["\u20136", r"-\$6", "x = -6"], ["6", "10-6", "10 - 6"]),
        (
            "10",
            ["So 2 * 5 = 10.", "She pays $2 x 5 = $10", "**10** apples", "10cm"],
            ["2^{10}", "1/10", "(3, 10)", "x + 10"],
        ),
        (
            "5",
            [r"\boxed{5} for 3 days", r"\boxed{5\text{ cm}}"],
            [r"2\sqrt{5}", r"\pm 5", "5i", "5x"],
        ),
        ("0", ["0.0"], ["4:00", "none", r"\boxed{0"]),
        ("2", ["The answer is 2, in 3 steps"], ["#### 2. Add\nWe get 7", "The area is 9 cm^2"]),
        ("So 3+4=7\n#### 7", ["#### 7\nThat took 2 steps", "#### Step 2\nWe get 7."], ["#### 8"]),
        ("7", ["<think>8?</think>7"], ["<think>Maybe 7", "<think>7</think>No idea", "7</think>"]),
        ("1450000", ["1,450,000", "It is 1 450 000", r"\boxed{1.45 \text{ million}}"], ["1450001"]),
        (
            "5",
            ["It is **5**.", "Answer:**5**"],
            ["The answer is 5 million", "The answer is not 5."],
        ),
        ("210", ["210"], ["2**10"]),
        ("0", ["0"], ["It is 1 000"]),
    ],
)
@pytest.mark.parametrize("name", ["math", "number"])
def test_plain_numbers(pay, name, answer, right, wrong):
    assert [text for text in right if not pay(name, answer, text)] == []
    assert [text for text in wrong if pay(name, answer, text)] == []


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"3\sqrt{2}", [r"\boxed{\sqrt{18}}", r"So $x = 3\sqrt2$."], ["2", r"\sqrt{2}"]),
        ("(1, 4)", [r"\boxed{\left( 1,4 \right)}", "The point is (1, 4)."], ["(4, 1)", "4"]),
        ("2, 5, 8", ["8, 2, 5"], ["3, 5, 8", "8"]),
        ("x^2+2x+1", [r"\boxed{(x+1)^2}"], [r"\boxed{x^2+1}", "1"]),
        (r"(-\infty, 3]", [r"\boxed{(-\infty,3]}"], [r"\boxed{(-\infty,3)}"]),
        ("7:00", ["At 7:00."], ["5:00"]),
        ("101_2", [r"\boxed{101_{2}}"], [r"\boxed{101_3}", r"\boxed{110_2}"]),
        (r"\text{east}", [r"\boxed{\text{East}}", "east"], [r"\boxed{seat}"]),
        ("pi/2", [r"\boxed{\frac{\pi}{2}}", "\u03c0/2"], [r"\boxed{\pi}"]),
        ("2*pi", [r"\boxed{2\pi}", "2pi"], ["2"]),
        ("x**2+1", [r"\boxed{x^2+1}"], [r"\boxed{2x+1}"]),
        ("2**10", [r"\boxed{1024}"], ["210"]),
        ("sqrt(2)", [r"\boxed{\sqrt{2}}", "\u221a2"], ["2"]),
        (r"\frac{\pi}{2}", [r"\boxed{\pi/2}"], ["2", r"\boxed{\pi}"]),
    ],
)
def test_expressions_which_number_refuses_with_the_row(pay, answer, right, wrong):
    assert [text for text in right if not pay("math", answer, text)] == []
    assert [text for text in wrong if pay("math", answer, text)] == []
    rows = "".join(f"q{n}\t{n}\n" for n in range(300))
    Path("a.tsv").write_text(f"question\tanswer\n{rows}last\t{answer}\n")
    with pytest.raises(trierl.UserError, match=r"line 302: --reward number cannot.*--reward math"):
        trierl.load_splits(trierl.custom_task(reward=["number"]), "a.tsv")


@pytest.mark.parametrize("seed", range(10))
def test_a_number_inside_an_expression_is_never_its_value(pay, seed):
    rng = random.Random(seed)
    a, b = rng.sample(range(11, 99), 2)
    forms = [r"\frac{A}{B}", "A/B", "A^{B}", r"A\sqrt{B}", "(A, B)", "A:B", "A + Bi", r"A\pi + B"]
    for form in forms:
        text = form.replace("A", str(a)).replace("B", str(b))
        for said in (text, f"We get {text}.", f"So ${text}$ it is", rf"\boxed{{{text}}}"):
            assert not pay("number", str(a), said) and not pay("number", str(b), said), said


def test_a_runaway_expression_costs_one_time_out_in_any_thread_and_nothing_is_run(monkeypatch):
    monkeypatch.setattr(math_judge, "TIME_LIMIT", 1.0)
    judge = math_judge.MathJudge()
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(judge.are_equal, [r"\sqrt{2}"] * 4, ["9^{9^{9^9}}"] * 4))
    assert judge.time_outs == 1
    code = f"__import__('pathlib').Path('{Path.cwd()}/ran').touch()"
    assert not any(judge.are_equal("x", text) for text in (code, rf"\text{{{code}}}"))
    assert judge.are_equal("x + x", "2x") and not Path("ran").exists()


@pytest.mark.parametrize(
    ("answers", "name"),
    [
        (["A", "C"], "choice"),
        (["7", "Some working\n#### 1,200"], "number"),
        (["7", r"\sqrt{2}", "(1, 2)"], "math"),
        (["Paris", "Apollo 11"], "exact"),
    ],
)
def test_the_suggested_reward(answers, name):
    assert suggest_reward(answers) == name


def test_a_power_of_ten_in_either_notation(pay):
    assert pay("math", "1e-3", r"\boxed{10^{-3}}") and not pay("math", "1e-3", r"\boxed{10^{-2}}")


@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        ("Answer: B\nExplanation: option A is too small", "B"),
        ("The answer is B because A is in Italy.", "B"),
        ("The correct answer is B) Paris, not A) Rome.", "B"),
        ("B is the correct answer, as A is in Italy.", "B"),
        ("A) is wrong. B) is correct.", "B"),
        ("The answer is not B", None),
        ("B is incorrect.", None),
        ("The answer is A. Wait, no, it's B.", None),
        ("A is correct. B is correct.", None),
        ("Answer: A\nB\nC", None),
    ],
)
def test_a_choice_with_its_reasons(text, chosen):
    assert final_choice(text) == chosen
