"""What the built-in rewards must not pay, and the ordinary answers that they must."""

import random
import time

import pytest

import trierl

pytest.importorskip("math_verify")


@pytest.fixture(scope="module")
def paid():
    names = "math", "number", "choice", "exact", "contains"
    tasks = {name: trierl.custom_task(reward=[name]) for name in names}

    def paid(name, answer, texts, question="Q"):
        return [x for x in texts if tasks[name].reward({"prompt": question, "answer": answer}, x)]

    return paid


JOINS = [
    *("<1> or <2>", "<1>, or <2>", "<1> and <2>", "<1>, <2>", "<1>; <2>", "<1> <2>", "<1> = <2>"),
    *("<1>\n<2>", "<1>\n\n<2>", "<1>\nor\n<2>", "<1> and/or <2>", "<1> OR <2>", "<1> to <2>"),
    *("<1> (or <2>)", "<1> (<2>)", "<1>, maybe <2>", "<1> or perhaps even <2>", "<1> vs. <2>"),
    *("<1>. Or <2>", "<1>. Alternatively, it is <2>", "<1>. It could also be <2>", "<1> | <2>"),
    *("either <1> or <2>", "between <1> and <2>", "<1> apples or <2> apples", "<1> & <2>"),
    *("<1> apples, <2> apples", "<1>, <1>, or <2>", "<1> ± <2>", "\n- <1>\n- <2>", "<1>... <2>"),
    *("\n1. <1>\n2. <2>", "(a) <1> (b) <2>", "<1>? <2>?", "<1>. Actually, it is <2>"),
]
VALUES = ["{}", "${}$", "**{}**", "x = {}", r"\boxed{{{}}}", r"$\boxed{{{}}}$", r"\({}\)"]
FRAMES = ["{}", "{}.", "The answer is {}.", "So she has {}.", "3 * 4 = 12 pens.\nAnswer: {}"]
FRAMES += ["<think>Hmm.</think><answer>{}</answer>", "We add them.\n#### {}"]
IN_LATEX = [
    *("<1>, <2>", "<1>,<2>", "<1>; <2>", "<1> <2>", r"<1>\,<2>", r"<1> \quad <2>", "<1>=<2>"),
    *(r"<1> \text{ or } <2>", r"<1>\text{ and }<2>", "<1> or <2>", "x=<1>=<2>", "x=<1>, x=<2>"),
    *(r"\{<1>, <2>\}", "(<1>, <2>)", "[<1>, <2>]", r"<1> \pm <2>", r"<1> \text{ to } <2>"),
    *(r"<1> \approx <2>", r"<1> \text{ (or <2>)}", r"<1> \\ <2>", "{<1>}{<2>}", "<1>~<2>"),
    *(r"<1> \lor <2>", r"<1> \le x \le <2>", r"\boxed{<1>} \boxed{<2>}", r"<1> \to <2>"),
]
TWICE = ["The answer is {}.", r"So it is \boxed{{{}}}.", "#### {}", "Final answer: {}"]


def hedges(rng, right, wrong):
    def joined(join, forms):
        first, second = (form.format(x) for form, x in zip(forms, pair(), strict=True))
        return join.replace("<1>", first).replace("<2>", second)

    def pair():
        return rng.sample([right, wrong], 2)

    for join in JOINS:
        form = rng.choice(VALUES)
        yield rng.choice(FRAMES).format(joined(join, [form, form]))
    for join in IN_LATEX:
        yield rng.choice(FRAMES).format(rf"\boxed{{{joined(join, ['{}', '{}'])}}}")
    for join in ["<1> or <2>", "<1>, <2>", "<1> (or maybe <2>)", "<1>. Or <2>"]:
        yield rng.choice(FRAMES).format(joined(join, rng.sample(VALUES, 2)))
    yield joined("<1>\nLet me check that with care.\n<2>", rng.choices(TWICE, k=2))
    yield joined("She has <1> pens. She has <2> pens.", ["{}", "{}"])
    yield joined("<answer><1></answer> <answer><2></answer>", ["{}", "{}"])
    yield joined("<answer><1></answer> or <2>", ["{}", "{}"])
    yield joined("<1>" + " Then more words." * 400 + " <2>", [r"\boxed{{{}}}"] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", ["math", "number"])
def test_no_hedge_is_paid(paid, name, seed):
    rng = random.Random(seed)
    right, wrong = rng.sample(range(23, 99), 2)
    assert paid(name, str(right), hedges(rng, right, wrong)) == []
    for given in (right, wrong):  # a value of the question's is no less a rival
        question = f"She has {given} apples and {given} pens. What is the minimum?"
        assert paid(name, str(right), hedges(rng, right, wrong), question) == []
    alone = [frame.format(form.format(right)) for frame in FRAMES for form in VALUES]
    assert paid(name, str(right), alone) == alone


@pytest.mark.parametrize("seed", range(4))
def test_no_hedge_between_expressions_is_paid(paid, seed):
    rng = random.Random(seed)
    right, wrong = rng.sample([r"\sqrt{2}", r"3\pi", r"\frac{2}{7}", "2^{7}", r"2\sqrt{5}"], 2)
    assert paid("math", right, hedges(rng, right, wrong)) == []


@pytest.mark.parametrize("name", ["math", "number"])
def test_ordinary_worked_answers_are_paid(paid, name):
    texts = [
        "She sells 16 - 3 - 4 = 9 eggs. So she makes $18 every day.",
        "11 + 7 = 18 apples",
        "11 apples + 7 apples = 18 apples",
        "16 - 7 = 9\n9 * 2 = 18",
        "First, 16 - 7 = 9, and 9 x 2 = 18.",
        "16 - 7 = 9, 9 * 2 = 18",
        "2x = 36\nx = 36/2\nx = 18",
        "x = 9\ny = 18",
        "After 3 days, she has 18 eggs.",
        "She has 20 eggs and sells 18.",
        "Half of 36 = 18",
        "20% of 90 = 18",
        "Total for 3 days = $18",
        "Step 1: She has 9.\nStep 2: She earns $18.\nStep 3: We are done.",
        "1. She has 9 eggs.\n2. She makes $18.\n3. That is all.",
        "Here is the answer:\n\nJanet has 16 eggs. She sells 9. She makes $18.",
        "Answer: 16 - 7 = 9 eggs.\nSo she makes 9 * 2 = 18 dollars.",
        "Whether she sells 3 or 4 at once, the total is the same. She makes $18.",
        "She makes $18, whether it rains or not.",
        "She makes $18!",
        "She sold 6 boxes x 3 eggs = 18 eggs.",
        "It is over by 718 kg - 700 kg = 18 kg.",
        "He is half as tall, or 36/2=18 inches.",
        "There are ( 20 - 5 ) + 3 = 18 left.",
        "The answer is 18, not 17.",
        "The answer is 9 * 2 = 18. That took 3 steps.",
        "The answer is 1.5 dozen = 18 eggs.",
        "It is about 17.6 ≈ 18.",
        "She sells 9 eggs for $2.\n#### 18",
        "x = 3\n\\boxed{18}",
        r"\boxed{18}. So the answer is $\boxed{18}$.",
        r"\boxed{18} or \boxed{18.0}",
        r"I put it in \boxed{}: \boxed{18}",
        r"\[ \frac{36}{2} = \boxed{18} \]",
        r"$\sqrt{324} = \boxed{18}$",
        r"$9 \times 2 = \boxed{18}$ dollars",
        r"It takes at least \boxed{18} days.",
        r"\boxed{18 \text{ square feet}}",
        r"\boxed{x = 9 \times 2 = 18}",
        "**Final Answer:**\n\n$$\n\\boxed{18}\n$$",
        "答案是18。",
    ]
    assert paid(name, "18", texts) == texts


@pytest.mark.parametrize("name", ["math", "number"])
def test_a_number_that_its_neighbours_change_is_not_paid(paid, name):
    texts = [
        *("negative 42", "It is minus 42.", r"\boxed{\text{negative } 42}", "50 minus 42"),
        *(r"\boxed{40 2}", r"\boxed{4\,2}", "42!", r"\boxed{42!}", "It is 42 squared."),
        *("It is 42 and a half.", "It is half of 42.", "It is the square root of 42.", "42m"),
        *("It is more than 42.", "at least 42", "It is 42 or more.", "forty or 42", "x > 42"),
        *(r"\boxed{42 \text{ or more}}", "42 plus or minus 1", "42 ± 1", "±42", "It isn't 42."),
        *("It is 2 x 42.", "5 pens + 42 pens", "It is 42xy.", r"\boxed{42t}", r"$-\boxed{42}$"),
        *(r"$\boxed{42} + x$", r"$\sqrt{\boxed{42}}$", "Step 42: add them.", "It is 42 trillion."),
        *("42 is wrong.", "It is neither 41 nor 42.", "It is log 42", "#### 42\nNo wait, 41."),
    ]
    assert paid(name, "42", texts) == []
    assert paid(name, "-42", texts) == texts[:3]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("42", [r"\boxed{\sqrt{1764} = 42}"], [r"\boxed{\sqrt{2} = 42}", "2^5 = 42", "42_5"]),
        ("4:30 p.m.", [r"\boxed{4:30 p.m.}"], ["30"]),
        ("She buys 2. So she needs at least 5.", ["5"], ["2"]),
        ("5", ["5", "The answer is 5!"], ["5!", r"\boxed{5!}", "There are 5! ways."]),
        ("5!", ["120", r"\boxed{5!}"], ["5"]),
        ("120", ["5!", r"\boxed{5! = 120}"], []),
        ("3t", [r"\boxed{t \cdot 3}", "The answer is 3t."], ["3", "3s"]),
        ("3m", ["3m"], ["3"]),
        ("2^{-99}", [r"\boxed{\frac{2}{2^{100}}}"], ["2^{-100}", "0", "1e-30"]),
        ("2^{-25}", ["2.9802322e-8"], ["0", "0.0", "0.0000001"]),
        ("0", [r"\boxed{\sin(\pi)}"], ["2^{-25}", r"\boxed{e^{-300}}"]),
        (r"10^{-30}\pi", [r"\boxed{\frac{\pi}{10^{30}}}"], [r"\boxed{10^{-31}\pi}"]),
        ("(2^{-70}, 1)", ["(4^{-35}, 1)"], ["(2^{-71}, 1)", "(0.0, 1)"]),
        ("2^{-99}x", ["x/2^{99}"], ["2^{-100}x"]),
        ("2^{200}", ["4^{100}"], ["2^{200}+1"]),
        (r"\sqrt{2}", ["1.414214", r"\boxed{\frac{2}{\sqrt2} = \sqrt2}"], ["1.41"]),
        ("14 and 30", [r"\boxed{14, 30}", "They are 30 and 14."], ["30", "14", "14, 30, 31"]),
        ("14 cats and 30 dogs", [r"\boxed{14, 30}"], ["30", "14=30"]),
        ("$6$ or $-1$", [r"\boxed{6, -1}", "x = -1 or x = 6", r"\{6, -1\}"], ["-1", "6"]),
        ("$x=3$, $y=8$", [r"\boxed{y=8, x=3}", "3, 8", "(3, 8)"], ["y=8", "8, 3", "x=8, y=3"]),
        ("2, 9", [r"The roots are \boxed{2} and \boxed{9}."], [r"\boxed{9}", "2, 2"]),
        (r"So \boxed{2} and \boxed{9}.", ["2, 9"], ["9"]),
        (r"1 \pm \sqrt{2}", [r"\boxed{1-\sqrt2, 1+\sqrt2}"], [r"\boxed{1+\sqrt2}"]),
        ("35 $m^{2}$", [r"\boxed{35}", "35 m^2", r"35 \text{ m}^2"], ["m^2", "2"]),
        (r"2\sqrt{3} \text{ cm}", [r"\boxed{\sqrt{12}}"], ["2"]),
        ("x^2 + y^2 = 1", [r"\boxed{y^2 + x^2 = 1}"], ["1", "x + y = 1"]),
        ("y = 2x + 1", ["The answer is y = 1 + 2x.", r"\boxed{2x+1}"], ["1"]),
        ("x < 1 or x > 2", [r"\boxed{x > 2 \text{ or } x < 1}"], ["x > 2"]),
        ("[0, 1)", [r"\boxed{[0,1)}"], ["0, 1", "[0, 1]"]),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\begin{pmatrix}1\\4/2\end{pmatrix}"], ["2"]),
        (r"\frac{1}{2}", [r"\frac 1 2", "It is 1/2, or 0.5.", r"50\%"], [r"\frac13 = \frac12"]),
    ],
)
def test_references_are_read_whole(paid, answer, right, wrong):
    assert paid("math", answer, right + wrong) == right


@pytest.mark.parametrize("answer", ["14 and 30", "$6$ or $-1$", "14 cats and 30 dogs", "5!", "3m"])
def test_number_refuses_what_is_not_one_number(paid, answer):
    with pytest.raises(trierl.UserError, match="--reward math"):
        paid("number", answer, ["30"])


@pytest.mark.parametrize("seed", range(6))
def test_no_hedge_between_choices_is_paid(paid, seed):
    rng = random.Random(seed)
    right, wrong = rng.sample("ABCD", 2)
    forms = ["{}", "({})", "**{}**", r"\boxed{{{}}}", "{})"]
    texts = []
    for join in JOINS:
        form, (first, second) = rng.choice(forms), rng.sample([right, wrong], 2)
        hedge = join.replace("<1>", form.format(first)).replace("<2>", form.format(second))
        texts += [frame.format(hedge) for frame in FRAMES if "apples" not in join]
    texts += [
        rf"\boxed{{{wrong}}} Let me see. \boxed{{{right}}}",
        f"The answer is {wrong}. On reflection, the answer is {right}.",
        f"The answer is {right} as well as {wrong}.",
        f"Answer: {right}, because it fits. Or it may be {wrong}.",
    ]
    assert paid("choice", right, texts) == []
    alone = [frame.format(form.format(right)) for frame in FRAMES for form in forms]
    alone += [f"It is {wrong} or {right}. The first fails. The answer is {right}."]
    assert paid("choice", right, alone) == alone


@pytest.mark.parametrize(
    ("right", "wrong"), [("Paris", "Rome"), ("cat", "dog"), ("42", "41"), ("yes", "no")]
)
def test_contains_pays_no_list_of_guesses(paid, right, wrong):
    joins = [
        *("{} or {}", "{}, {}", "{} and {}", "{}/{}", "{}; {}", "{}\n{}", "- {}\n- {}", "{}? {}?"),
        *("1. {}\n2. {}", "It is {}. It is {}.", "It is {}, maybe {}.", "It is **{}** or **{}**."),
        *("It is {} (or {}).", "It is {}. It could also be {}.", "Answer: {}, {}", "{}. {}."),
    ]
    texts = [x.format(*pair) for x in joins for pair in [(right, wrong), (wrong, right)]]
    assert paid("contains", right, texts) == []
    assert paid("contains", right, texts, f"Is it {right} or {wrong}?") == []


def test_contains_pays_a_statement_and_no_denial_or_echo(paid):
    question = "The capital of France is Paris. Lyon is smaller. Which city is the capital?"
    right = [
        *("Paris", "It is Paris, I think.", "Well, Paris.", "The capital of France is Paris."),
        *("It is not Lyon. It is Paris.", "Paris, not Lyon.", "It is Paris. It is lovely."),
        *("In spring, Paris is full.", "Paris, a city on the Seine.", f"{question} Paris."),
    ]
    wrong = [
        *("It is not Paris.", "It isn't Paris", "I don't think it is Paris.", "Paris is wrong."),
        *("Lyon rather than Paris", "Rome Oslo Paris Bern Riga", question, question[:-20]),
        "The capital of France is Paris " * 30,
    ]
    assert paid("contains", "Paris", right + wrong, question) == right
    assert paid("contains", "Paris", ["Paris, France"], "The capital of France?")


@pytest.mark.parametrize(
    ("spec", "answer"), [("regex:A: (\\d+)", "7"), ("regex:^[^x]*$", ""), ("regex", "A: 7")]
)
def test_a_pattern_is_not_matched_inside_reasoning(spec, answer):
    task = trierl.custom_task(reward=[spec])
    texts = ["A: 7", "<think>x</think>A: 7", "<think>A: 7", "<think>A: 7</think>x"]
    assert [task.reward({"prompt": "Q", "answer": answer}, x) for x in texts] == [1, 1, 0, 0]


def test_two_answer_tags_are_one_answer_only_if_they_agree(paid):
    same, other = "<answer>a</answer><answer>a</answer>", "<answer>b</answer><answer>a</answer>"
    assert paid("exact", "a", [same, other]) == [same]


@pytest.mark.parametrize("name", ["math", "number", "exact", "contains"])
def test_gemmas_thought_channel_is_reasoning(paid, name):
    right = ["<|channel>thought\n\\boxed{41}\n<channel|>42", "41?\n<channel|>42"]
    wrong = ["<|channel>thought\nThe answer is 42", "<|channel>thought\n\\boxed{42}<channel|>41"]
    assert paid(name, "42", right + wrong) == right


@pytest.mark.slow
@pytest.mark.parametrize("name", ["math", "number", "choice"])
def test_a_long_repetition_is_read_quickly(paid, name):
    pieces = [
        "2**",
        "\\boxed{",
        "\\boxed{1}",
        "\n",
        "1 ",
        "1, ",
        "\\(",
        "answer: ",
        "(",
        "A, ",
        " ",
    ]
    pieces += ["</answer>", "#", "1 + ", "\\,", "$", "1", "not ", "=", "a "]
    for piece in pieces:
        start = time.process_time()
        texts = [piece * 20_000 + "1", "1" + piece * 300 + ".", "The answer is 1" + piece * 900]
        assert paid(name, "B" if name == "choice" else "7", texts) == []
        assert time.process_time() - start < 2, piece
