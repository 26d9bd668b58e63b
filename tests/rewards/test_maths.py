"""The rewards `number` and `math`."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trierl
from trierl import Sample
from trierl.rewards.built_in import suggest_reward
from trierl.rewards.chosen_letter import final_choice
from trierl.rewards.maths import math_judge
from trierl.rewards.maths.answers import one_number
from trierl.rewards.maths.grading import reference, reference_number

pytest.importorskip("math_verify")


@pytest.fixture(scope="module")
def pay():
    tasks = {name: trierl.custom_task(reward=[name]) for name in ("math", "number")}

    def pay(name, answer, text, question="Q"):
        return tasks[name].assess([{"prompt": question, "answer": answer}], [text]).rewards.item()

    return pay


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
        ("2, 5, 8", ["It is 2, 5, 8."], ["3, 5, 8", "8", "8, 2, 5"]),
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
        (["120", "021"], "exact"),
        (["2024-01-05", "2023-11-30"], "exact"),
        (["1 2 3", "4 5 9"], "exact"),
        (["e4", "B12"], "exact"),
    ],
)
def test_the_suggested_reward(answers, name):
    assert suggest_reward(answers) == name


@pytest.mark.parametrize(
    ("question", "text", "right", "wrong"),
    [
        ("How much in 3 days?", "She makes $18 in 3 days.", "18", "3"),
        ("Q", "She makes $18 in 3 days.", "18", "3"),
        ("How long does she take to make $18?", "She makes $18 in 3 days.", "3", "18"),
        ("What do 7 pens cost?", "He pays 14 dollars for the 7 pens.", "14", "7"),
        ("He gave away 4. What is left?", "He has 9 - 2 = 7 after giving Al 4.", "7", "4"),
        ("He has 5 pens. What is left?", "First 2 * 5 = 10, so 5 are left.", "5", "10"),
        ("Al is 17. How much older is Bo?", "It is 20 years - 17 years = 3 years.", "3", "17"),
        ("It burns from 1:00 to 5:00.", "It loses 8 cm from 1:00 to 5:00.", "8", "5"),
        ("Q", "He earns $84/week * 2 = $168", "168", "2"),
        ("Q", "It weighs 4 times as much as the cat, or 4*5=20 kg.", "20", "4"),
        ("Q", "So 9 - 2 = 7 bet on horse #12.", "7", "12"),
        ("Q", "It is 2 - 5 = -3 degrees.\nA: -3", "-3", "3"),
        ("What is the minimum?", "She needs at least 9 points.", "9", "10"),
        ("Q", "The answer is 5!", "5", "120"),
        ("Q", "2 + 4 = 6!", "6", "720"),
        ("What is 2 + 4?", "What is 2 + 4? 6", "6", "4"),
        ("Q", r"One box has \boxed{6}. So the final answer is \boxed{42}.", "42", "6"),
        ("Q", "2 * 3 = \\boxed{6}\nSeven of those make more.\nThe answer is 42.", "42", "6"),
        ("Q", r"\boxed{6}" + " Go on." * 700 + r" The final answer is \boxed{42}", "42", "6"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize("name", ["math", "number"])
def test_the_answer_is_told_from_the_numbers_around_it(pay, name, question, text, right, wrong):
    assert (pay(name, right, text, question), pay(name, wrong, text, question)) == (1, 0)


@pytest.mark.parametrize(
    ("text", "paid"),
    [
        ("Tom earns $35 a week by washing 7 cars at $5 each.", 35),
        ("Tom earns $35 because he washes 7 cars.", 35),
        ("Tom earns $35 a week (7 cars * $5).", 35),
        ("Tom earns $35 (7 * $5).", 35),
        ("Tom earns $35 a week (7 cars at $5 each).", 35),
        ("He washes **7 cars** in all (4 red + 3 blue).", 7),
        ("Tom earns **$35**.\n\nWould you like to see the 4 steps?", 35),
        ("Tom earns $35. Let me know if you want 2 or 3 more examples!", 35),
        ("Tom earns $35. Note that if he never rested, it would be $45.", 35),
        ("**$35**\n\nHe washes 9 - 2 = 7 cars.\nEach brings in $5", 35),
        ("Tom earns **$35**.\n\nHere is why:\n- 7 cars are washed\n- Each pays $5", 35),
        ("**$35**\n\n9 - 2 = 7\n7 * 5 = 35", 35),
        # The earlier value is only a step.
        ("He washes **7 cars**.\nAt $5 each, he earns $35.", 35),
        ("He washes **7 cars** and earns $35.", 35),
        ("**9 cars**\nHe skips 2 and washes 7.\nHe earns $35.", 35),
        ("**Part 1**\nHe washes 7 cars.\nHe earns $35.", 35),
        ("He has 7 cars, and by washing them he earns $35.", 35),
        ("We price the 7 cars by multiplying them out, and get $35.", 35),
        ("He washes 7 cars (which pay well) and earns $35.", 35),
        ("He washes 7 cars (so he earns $35).", 35),
        ("He washes 7 cars. If he is paid for all, he would earn $35.", 35),
        ("He washes 7 cars. Note that if all pay, he earns 7 * 5 = 35.", 35),
        ("Tom earns $45 a week (actually $35).", 35),
        ("Tom washes 7 cars. Hope pays him $35.", 35),
        ("He washed 7 cars because he skipped 2 and earned $35.", 35),
        ("The pay for 7 cars found by multiplying is $35.", 35),
        ("He is paid for most of the 9 cars (35 dollars).", 35),
        ("He washes 7 cars and earns (7 * 5).", None),
        ("The 7 lines meet at (3, -4).", None),
        # A rival.
        ("**$45**\n\nHe washes 7 cars, and earns $35.", None),
        ("**$45**\n\n7 * 5 = 35", None),
        ("**$35**\n\nOr it may be $5.", None),
        ("Tom earns **$35** or $45.", None),
        ("Tom earns $35 a week (or $45).", None),
        ("Tom earns $35 or $45 by washing 7 cars.", None),
        ("Tom earns $35 or $45. Let me know if you want the 4 steps.", None),
    ],
)
def test_an_aside_is_not_the_answer(pay, text, paid):
    question = "Tom is offered 9 cars to wash at $5 each, and skips 2. What does he earn?"
    values = [x for x in (1, 2, 3, 4, 5, 7, 9, 35, 45) if pay("number", str(x), text, question)]
    assert values == ([paid] if paid else [])


def test_a_reason_can_hold_what_the_question_asks_for(pay):
    question, text = "How many cars must Tom wash to earn $35?", "He earns $35 by washing 7 cars."
    assert [pay("number", x, text, question) for x in ("7", "35")] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"\frac{\sqrt{3}}{2}", ["cos 30° = **√3/2**"], ["cos 30° = √2/2"]),
        ("4x^3-2", ["We get **g'(x) = 4x³ - 2**."], ["It is 4x² - 2."]),
        (r"(-\infty, 5]", [r"\boxed{x \le 5}"], [r"\boxed{x < 5}", r"\boxed{x \ge 5}"]),
        (
            r"4\pi",
            ["It is **4π** square feet (about 12.57).", r"It is $4\pi$ (roughly 12.56)."],
            ["It is 4π square feet (about 25.13).", r"\boxed{4\pi \approx 16}"],
        ),
        (
            "2/3",
            ["It is 2/3 (about 0.67).", r"\boxed{\frac23 \approx 0.667}", "x ≈ 0.6666667"],
            [r"\boxed{\frac23 \approx 0.75}", "It is 0.67."],
        ),
    ],
)
def test_maths_as_a_chat_writes_it(pay, answer, right, wrong):
    assert [x for x in right + wrong if pay("math", answer, x)] == right


@pytest.mark.parametrize("working", ["", "She makes $6 a day. "])
def test_a_worked_solution_is_read_like_a_reply(pay, working):
    solution = f"{working}She makes $18 in 3 days."
    assert [pay("number", solution, x, "How much in 3 days?") for x in ("18", "3")] == [1, 0]


@pytest.mark.parametrize(
    ("question", "answer", "right", "wrong"),
    [
        ("What is 6 * 7?", "42", ["6 * 7 = 42"], ["6 * 7", r"\boxed{7 \times 6}", "40 + 2"]),
        ("Share 84 among 2.", "42", ["84/2 = 42"], ["84/2", r"\boxed{\frac{84}{2}}"]),
        ("What is 2^{10}?", "1024", ["1,024"], ["2^{10}", "2**10"]),
        ("Compute 5!", "120", ["120"], [r"\boxed{5!}"]),
        ("Expand (x+1)^2.", "x^2+2x+1", ["1 + 2x + x^2"], ["(x+1)^2", "(1+x)^2", "(x+1)(x+1)"]),
        ("Factor $x^2-1$.", "(x-1)(x+1)", ["(x+1)(x-1)"], ["x^2-1", "1(x^2-1)"]),
        ("Simplify 6/8.", "3/4", [r"\frac{3}{4}", "0.75", "6/8 = 3/4"], ["6/8", "12/16"]),
        ("Write 0.5 as a fraction.", "1/2", [r"\frac12"], ["0.5"]),
        ("Solve $2x > 6$.", "x > 3", ["3 < x"], ["2x > 6"]),
        ("Al eats 1/2 of 2 pies, and Bo half the rest. Left?", "0.5", ["1/2"], ["1"]),
        ("A square has an area of 8. Its side?", r"\sqrt{8}", [r"2\sqrt{2}"], ["8"]),
        ("Sort 3, 1, 2.", "1, 2, 3", ["It is 1, 2, 3.", "(1, 2, 3)"], ["3, 1, 2", "3, 2, 1"]),
        ("Sort all of 2, 1, 1.", "1, 1, 2", [r"\boxed{1,1,2}"], ["1, 2", "1, 2, 2"]),
        ("Find the roots.", "2, 5, 8", ["8, 2, 5"], ["2, 5"]),
    ],
)
def test_the_form_that_the_question_asks_for(pay, question, answer, right, wrong):
    assert [x for x in [*right, *wrong, question] if pay("math", answer, x, question)] == right


@pytest.mark.parametrize(
    ("question", "answer", "right", "wrong"),
    [
        ("Q", "5 km", ["5", "5km", "It is 5 kilometres."], ["5 cm", r"\boxed{5} m", "5 kg"]),
        ("Q", "$50", ["50", "50 dollars", "He pays $50 a day."], ["50 cents", "50%", "\u20ac50"]),
        ("Q", r"9 \text{ cm}^2", ["It is 9 square centimeters."], ["9 cm", r"9\text{ m}^2"]),
        ("How many hours is it?", "2", ["2 hours", "It is 2."], ["It takes 2 minutes."]),
        ("Al has 2 pens. Bo has 1. Who has more?", "1", ["Bo has 1 pen."], []),
    ],
)
@pytest.mark.parametrize("name", ["math", "number"])
def test_another_unit_is_wrong(pay, name, question, answer, right, wrong):
    assert [x for x in [*right, *wrong, question] if pay(name, answer, x, question)] == right


@pytest.mark.parametrize("name", ["math", "number"])
def test_a_cut_off_sample_needs_a_marked_and_whole_answer(pay, name):
    marked = [r"So \boxed{42}", "The answer is 42. To check", "#### 42\nQ"]
    others = ["42", "6 * 7 = 42", "She has 42 eggs. Then she", "The answer is 42"]
    for reason, paid in [("length", marked), ("stop", marked + others)]:
        samples = [Sample((1,), (2,), text, stop_reason=reason) for text in marked + others]
        assert [x.text for x in samples if pay(name, "42", x)] == paid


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


def test_an_answer_tag_that_closed_before_the_cut_is_paid():
    task, row = trierl.custom_task(reward=["number"]), {"prompt": "Q", "answer": "7"}
    texts = ["<answer>7</answer> And", "<answer>7", "<think><answer>7</answer></think>7"]
    cut_off = [trierl.Sample((1,), (2,), text, stop_reason="length") for text in texts]
    assert task.score([row], cut_off).tolist() == [[1, 0, 0]]


def test_the_shortcut_for_plain_decimals_gives_what_the_whole_reader_does():
    rng = random.Random(0)
    for _ in range(1000):
        whole, decimals = ("".join(rng.choices("0123456789", k=rng.randint(1, 16))) for _ in "ab")
        answer = rng.choice(["", "-"]) + rng.choice([whole, f"{whole}.{decimals}", f"0.{decimals}"])
        assert reference_number(answer) == one_number(reference(answer).parts), answer
