"""Images from tools and agents, on tiny vision models."""

import base64
import io
import json
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import torch

import trierl
from tests.chat.templates import TOOL_TEMPLATES
from tests.helpers import packed_logprobs
from tests.rollouts.agent_helpers import ask, outcome_of
from tests.rollouts.test_game_episodes import Maze, task_of
from tests.rollouts.test_tool_episodes import call, policy_with, results, task_with, tool
from tests.vision_models import picture, save_vision_model, stock_processor
from trierl import Sample, Tools, UserError
from trierl.chat.tool_templates import supply_tool_templates
from trierl.core.image_store import add_image
from trierl.core.images import MARK, digest_of, mark_of
from trierl.engine.vision import Vision
from trierl.rollouts.tools.episode import ToolEpisode
from trierl.rollouts.tools.results import cut_result

A, B = picture(0), picture(1, (40, 16))
LOOK = call("act")


@pytest.fixture
def seeing(built_once):
    def load(family="qwen3_vl"):
        folder = built_once(f"sees-{family}", lambda folder: save_vision_model(family, folder))
        policy = trierl.load_policy(str(folder), device="cpu")
        supply_tool_templates(policy.renderer, "model")
        return policy

    return load


@pytest.fixture
def play(monkeypatch, seeing):
    """The first turns are scripted, and the last is the model's own."""
    take_turn = ToolEpisode._take_turn

    def run(tools, *turns, policy=None, row=None, size=1):
        policy = policy or seeing()

        def scripted(episode, sample):
            for text in turns[len(episode.trajectory.turns) :][:1]:
                ids = policy.tokenizer(text, add_special_tokens=False)["input_ids"]
                sample = Sample(sample.prompt_ids, (*ids, policy.stop_ids[0]), text)
            take_turn(episode, sample)

        monkeypatch.setattr(ToolEpisode, "_take_turn", scripted)
        rows, how = [row or {"q": "Q"}], {"max_new_tokens": 5, "samples_per_prompt": size}
        episodes = trierl.roll_out(policy, task_with(tools), rows, **how)
        return episodes if size > 1 else episodes[0]

    return run


def giving(value):
    return [tool(lambda text: value)]


def seen_in(sample):
    """The marks of the images in its context, each once."""
    return [mark_of(digest_of(x)) for x in dict.fromkeys(sample.prompt_ids) if x < 0]


def image_part(image):
    return {"type": "image", "image": image}


def text_part(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_a_turn_after_pictures_is_trained_as_it_was_sampled(play, seeing, family, monkeypatch):
    policy, towers, run_tower = seeing(family), [], Vision._run_tower
    monkeypatch.setattr(Vision, "_run_tower", lambda *x: towers.append(x[1]) or run_tower(*x))
    tools = [tool(lambda text: [text_part("Here:"), image_part(B)] if text else A)]
    episodes = play(tools, LOOK, call("act", text="more"), policy=policy, size=3)
    assert results(episodes[0]) == [add_image(A), f"Here:{add_image(B)}"]
    samples = [episode.turns[-1].sample for episode in episodes]
    assert seen_in(samples[0]) == [add_image(A), add_image(B)]
    sampled = torch.tensor(np.concatenate([sample.logprobs for sample in samples])).float()
    torch.testing.assert_close(packed_logprobs(policy, samples), sampled, atol=1e-4, rtol=0)
    assert [towers.count(MARK.fullmatch(add_image(x))[1]) for x in (A, B)] == [1, 1]


def test_the_stock_model_gives_those_log_probs_for_trls_messages(play, seeing):
    policy, content = seeing(), [text_part("Here:"), image_part(A)]
    tools = Tools(giving(content))
    episode = play(tools, LOOK, policy=policy)
    first, last = (turn.sample for turn in episode.turns)
    assert last.prompt_ids[: len(first.input_ids)] == first.input_ids

    messages = [{"role": "user", "content": "Q"}, episode.messages[0]]
    messages.append({"role": "tool", "content": content})
    processor = stock_processor(policy.model.name_or_path)
    how = {"tools": tools.schemas, "add_generation_prompt": True, "tokenize": False}
    text = policy.tokenizer.apply_chat_template(messages, **how)
    inputs = processor(text=[text], images=[[A]], return_tensors="pt")
    logprobs = policy.model(**inputs).logits[0, -1].log_softmax(-1)
    assert logprobs[last.completion_ids[0]].item() == pytest.approx(last.logprobs[0], abs=1e-4)


async def awaited(text: str = "") -> str:
    """Act.

    Args:
        text: Anything.
    """
    return A


def forked(text):
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(picture, 0).result()


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize("workers", [0, 4])
def test_every_form_and_kind_of_tool(play, workers):
    forms = [[A], (A,), image_part(A), [image_part(png(A))]]
    for function in [awaited, tool(forked), *(giving(form)[0] for form in forms)]:
        episode = play(Tools([function], tool_workers=workers), call(function.__name__))
        assert results(episode) == seen_in(episode.last_turn.sample) == [add_image(A)]


def test_reset_gets_the_rows_picture_and_may_return_one(play):
    class Cropper:
        def reset(self, image, **row):
            return ["A part:", image.crop((0, 0, 16, 16))]

        def act(self) -> str:
            """Act."""

    episode = play(Tools(environment=Cropper), row={"q": "Q", "image": add_image(A)})
    assert episode.prompt == f"QA part:{add_image(A.crop((0, 0, 16, 16)))}"
    assert seen_in(episode.last_turn.sample) == [episode.prompt.removeprefix("QA part:")]


def test_a_demonstration_has_the_contexts_that_play_gives(play, seeing):
    later = [*trierl.tool_turn("act", {}, A), {"role": "assistant", "content": "12"}]
    task, policy = task_with(giving(A), demonstration=lambda row: later), seeing()
    written = trierl.demonstrate(policy, task, [{"q": "Q"}], None, 100)
    episode = play(giving(A), *(sample.text for sample in written), policy=policy)
    assert [x.input_ids for x in written] == [x.sample.input_ids for x in episode.turns]
    assert seen_in(written[-1]) == [add_image(A)]


def test_a_cut_keeps_every_image_whole():
    rng, marks = np.random.default_rng(0), [add_image(A), add_image(B)]
    for _ in range(300):
        text = "".join(rng.choice([*marks, "x", "yz"], rng.integers(1, 8)))
        most, plain = int(rng.integers(1, 6)), MARK.sub("", text)
        cut = cut_result(text, most)
        assert MARK.findall(cut) == MARK.findall(text)
        note = f"\n[cut off after {most} of {len(plain)} characters]" * (len(plain) > most)
        assert MARK.sub("", cut) == plain[:most] + note


def test_an_images_tokens_count_in_the_episodes_limit(play):
    room = len(play(giving(A), LOOK).last_turn.sample.prompt_ids) + 5
    assert len(play(Tools(giving(A), max_episode_tokens=room), LOOK).turns) == 2
    episode = play(Tools(giving(picture(0, (48, 40))), max_episode_tokens=room), LOOK)
    assert (len(episode.turns), episode.stop_reason) == (1, "max_episode_tokens")


def test_no_text_becomes_an_image(play):
    mark = add_image(A)
    A.save("a.png")

    def fails(text):
        raise ValueError(mark)

    halves = [text_part(mark[:9]), text_part(mark[9:])]
    for tools, turn in [
        *((giving(value), LOOK) for value in (mark, [mark], halves, "a.png", Path("a.png"))),
        ([tool(fails)], LOOK),
        ([tool(lambda text: text)], f"{mark}{call('act', text=mark)}"),
        (giving(""), call("act", text=mark).replace("<image", "\\u003cimage")),
        (giving(""), call("act", **{mark: 1})),
        (giving(""), call(mark)),
        (giving(""), f"<tool_call>{mark}"),
    ]:
        episode = play(tools, turn)
        assert len(episode.turns) == 2 and not seen_in(episode.last_turn.sample), turn
    beside = play(giving([mark, B]), LOOK)
    assert seen_in(beside.last_turn.sample) == [add_image(B)]


def test_a_tools_fault_ends_the_run_and_a_bad_crop_is_the_models(play):
    A.save("a.png")
    with pytest.raises(UserError, match=r"tool act returned 'a.png' as an image, and no path"):
        play(giving([image_part("a.png")]), LOOK)
    with pytest.raises(UserError, match="tool act returned an image inside a dict"):
        play(giving({"crop": A}), LOOK)
    with pytest.raises(UserError, match=r"tool act returned an image: .* no vision tower"):
        play(giving(A), LOOK, policy=policy_with(TOOL_TEMPLATES["hermes"]))
    for crop in (A.crop((0, 0, 0, 5)), picture(0, (500, 1))):
        episode = play(giving(crop), LOOK)
        assert episode.call_outcomes == ["exception"] and "pixels" in results(episode)[0]
        assert len(episode.turns) == 2


def test_an_observation_with_an_image_is_refused(seeing):
    class Shown(Maze):
        def reset(self, seed=None):
            return add_image(A), super().reset(seed=seed)[1]

    with pytest.raises(UserError, match="`reset` gave an observation with an image's mark"):
        trierl.roll_out(seeing(), task_of(Shown), [{"seed": 0}], max_new_tokens=2)


def test_a_teacher_must_give_an_image_the_students_tokens(play, seeing):
    student = seeing()
    samples = [play(giving([A, A]), LOOK, policy=student).last_turn.sample]
    assert trierl.measure_rollout(samples, seeing()).kl.abs().max() < 1e-4
    coarse = trierl.load_policy(student.model.name_or_path, device="cpu", max_image_tokens=6)
    with pytest.raises(UserError, match="gives an image other tokens"):
        trierl.measure_rollout(samples, coarse)
    with pytest.raises(UserError, match=r"teacher is given an image: .* no vision tower"):
        trierl.measure_rollout(samples, policy_with(TOOL_TEMPLATES["hermes"]))


# Agents


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def showing(url, role="user"):
    part = {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    return [{"role": role, "content": [part, text_part("What?")]}]


def test_an_agents_pictures_keep_their_prefix_and_are_trained_as_sampled(seeing):
    policy = seeing()
    # So that a reply is text that comes back as it was sampled.
    letters = policy.tokenizer.convert_tokens_to_ids(list("abcd"))
    bias = torch.full([len(policy.tokenizer)], -50.0)
    bias[[*letters, policy.stop_ids[0]]] = 0
    head = policy.model.lm_head
    head.bias = torch.nn.Parameter(bias)

    def work(client):
        messages = showing(data_url(png(A)))
        first = ask(client, messages, extra_body={"return_token_ids": True})
        messages += [{"role": "assistant", "content": first.choices[0].message.content}]
        ask(client, messages + showing(data_url(png(B))))
        return first

    reply, episode = outcome_of(work, policy)
    first, second = samples = [turn.sample for turn in episode.turns]
    assert second.prompt_ids[: len(first.input_ids)] == first.input_ids
    assert seen_in(second) == [add_image(A), add_image(B)]
    sampled = torch.tensor(np.concatenate([sample.logprobs for sample in samples])).float()
    torch.testing.assert_close(packed_logprobs(policy, samples), sampled, atol=1e-4, rtol=0)

    asked = [{"role": "user", "content": [image_part(A), text_part("What?")]}]
    how = {"add_generation_prompt": True, "tokenize": True}
    (stock,) = stock_processor(policy.model.name_or_path).apply_chat_template(asked, **how)
    assert reply.prompt_token_ids == list(stock) and reply.usage.prompt_tokens == len(stock)
    assert "base64" not in json.dumps(episode.to_record())


def refusals(policy, *conversations, **limits):
    openai = pytest.importorskip("openai")

    def work(client):
        found = []
        for messages in conversations:
            with pytest.raises(openai.APIStatusError) as caught:
                ask(client, messages)
            found.append(f"{caught.value.status_code} {caught.value.body['message']}")
        return found

    return outcome_of(work, policy, **limits)[0]


def test_the_endpoint_opens_nothing_and_says_why_it_refuses(seeing, monkeypatch):
    A.save("a.png")
    path = Path("a.png").resolve()
    places = ["a.png", str(path), path.as_uri(), "https://images.invalid/a.png", add_image(A)]
    asked = [showing(place, role) for place in places for role in ("user", "tool")]
    asked.append([{"role": "user", "content": [image_part("a.png")]}])
    for refusal in refusals(seeing(), *asked):
        assert re.match("400 .* no address or path is opened", refusal)

    monkeypatch.setattr("trierl.rollouts.agents.server.MOST_BYTES_WITH_IMAGES", 9000)
    monkeypatch.setattr("trierl.core.pixels.MOST_PIXELS", 5000)
    expected = {
        "400 .* cannot be read": showing(data_url(png(B)[:60])),
        "400 .* may have from 1 to 5,000": showing(data_url(png(picture(5, (99, 99))))),
        "400 .* refuses .* of 500 x 1": showing(data_url(png(picture(0, (500, 1))))),
        "400 .* assistant's messages cannot": showing(data_url(png(A)), "assistant"),
        "400 the maximum context length": showing(data_url(png(picture(0, (48, 40))))),
        "413 .* 9,000 bytes": showing(data_url(bytes(9000))),
    }
    found = refusals(seeing(), *expected.values(), max_episode_tokens=50)
    for pattern, refusal in zip(expected, found, strict=True):
        assert re.match(pattern, refusal), refusal
    (blind,) = refusals(None, showing(data_url(png(A))))
    assert re.match("400 .* no vision tower", blind)


def test_no_text_of_an_agents_becomes_an_image(seeing):
    mark = add_image(A)
    made = {"id": "1", "function": {"name": mark, "arguments": json.dumps({mark: mark})}}
    messages = [
        {"role": "system", "content": mark},
        {"role": "user", "content": [text_part(mark[:9]), text_part(mark[9:])]},
        {"role": "assistant", "content": mark, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "1", "content": [{"found": mark}]},
    ]
    tools = [{"type": "function", "function": {"name": "act", "description": mark}}]
    _, episode = outcome_of(lambda client: ask(client, messages, tools=tools), seeing())
    assert len(episode.turns) == 1 and not seen_in(episode.last_turn.sample)


def test_an_agent_gets_its_rows_picture_and_a_mixture_carries_it(seeing):
    def agent(client, row):
        ask(client, showing(data_url(png(row["image"]))))
        return 1

    plain = trierl.Task(prompt=lambda row: f"{row['image']}Why?", reward=lambda row, text: 0)
    task = trierl.mixture({"agent": trierl.agent_task(agent), "plain": plain})
    rows = [{"source": "agent", "row": {"image": add_image(A)}}]
    rows.append({"source": "plain", "row": {"image": add_image(B)}})
    episodes = trierl.roll_out(seeing(), task, rows, max_new_tokens=3)
    assert list(map(seen_in, episodes.samples)) == [[add_image(A)], [add_image(B)]]
