"""Images on the trie and in the sampler, against one row at a time through the stock model."""

from collections import Counter

import pytest
import torch

import trierl
from tests.pretend_gpu import A100, pretend_gpu
from tests.vision_models import FAMILIES, picture, save_vision_model, stock_processor
from trierl.chat.messages import Chat
from trierl.core.image_store import add_image
from trierl.core.images import MARK
from trierl.engine.cpu_linear import has_bf16
from trierl.engine.kv_cache import KVCache
from trierl.engine.scheduler import Scheduler
from trierl.engine.vision import Vision
from trierl.model.lora import add_lora

A, B, WIDE = picture(0), picture(1), picture(2, (56, 16))
ROWS = [
    [A, "What?"],
    [B, "What?"],  # only its picture differs
    [A, "Why not?"],
    ["Is", WIDE, "like", A, "?"],
    [B, B, "Twins?"],
    ["No picture?"],
]
PARAMS = trierl.SamplingParams(max_new_tokens=5, stop_token_ids=())
each_family = pytest.mark.parametrize("family", FAMILIES)
some_families = pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])


@pytest.fixture
def folder(family, built_once):
    return str(built_once(f"sees-{family}", lambda folder: save_vision_model(family, folder)))


def prompts_of(policy, rows=ROWS):
    contents = ("".join(x if isinstance(x, str) else add_image(x) for x in row) for row in rows)
    return policy.encode([Chat([{"role": "user", "content": text}]) for text in contents])


def stock_prompt(processor, row):
    parts = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in row
    ]
    how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    if all(isinstance(x, str) for x in row):  # text goes by the tokenizer, which adds no BOS
        how["processor_kwargs"] = {"add_special_tokens": False}
    messages = [{"role": "user", "content": parts}]
    return processor.apply_chat_template(messages, **how, return_tensors="pt")


def stock_logprobs(model, processor, row, completion):
    """The completion goes through the stock KV cache, where a placeholder token is text."""
    inputs = stock_prompt(processor, row).to(model.device)
    vars(model.base_model)["rope_deltas"] = None  # Qwen would keep the last row's
    first = model(**inputs, use_cache=True)
    rest = torch.tensor([completion[:-1]], device=model.device)
    later = model(input_ids=rest, cache=first.cache)
    logits = torch.cat([first.logits[0, -1:], later.logits[0]])
    return logits.float().log_softmax(-1)[range(len(completion)), completion]


def whole_row_logprobs(model, processor, row, completion):
    inputs = dict(stock_prompt(processor, row).to(model.device))
    rest = torch.tensor([completion[:-1]], device=model.device)
    endings = {"input_ids": rest, "attention_mask": torch.ones_like(rest)}
    endings |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], torch.zeros_like(rest))
    for name in inputs.keys() & endings.keys():
        inputs[name] = torch.cat([inputs[name], endings[name]], 1)
    logits = model(**inputs, use_cache=False).logits[0, -len(completion) :]
    return logits.float().log_softmax(-1)[range(len(completion)), completion]


def gradients(model, loss):
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


def our_logprobs(policy, samples):
    batches = policy.pack(samples)
    logprobs = torch.cat([policy.logprobs(batch) for batch in batches])
    order = torch.cat([batch.sample_index for batch in batches]).argsort(stable=True)
    return logprobs[order], batches


def draw(policy, prompts, **how):
    def uniforms(index):
        return trierl.generator(0, "test", index).random(PARAMS.max_new_tokens)

    return policy.for_sampling().sampler(**how).generate(prompts, PARAMS, uniforms)


def with_adapter(policy):
    add_lora(policy.model, 2, 4, [], 0)
    for name, weight in policy.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.02)
    return policy


def assert_trains_as_stock(policy, folder, rows=ROWS, tolerance=2e-4):
    cases = [(row, ending) for row in rows for ending in [(70, 71, 72), (70, 73)]]
    prompts = prompts_of(policy, [row for row, _ in cases])
    samples = [trierl.Sample(x, ending) for x, (_, ending) in zip(prompts, cases, strict=True)]
    ours, batches = our_logprobs(policy, samples)
    processor = stock_processor(folder)
    stock = torch.cat([whole_row_logprobs(policy.model, processor, *case) for case in cases])
    torch.testing.assert_close(ours, stock, atol=tolerance, rtol=0)
    assert (stock[:3] - stock[5:8]).abs().max() > 20 * tolerance  # the picture matters
    weights = torch.randn(len(stock)).to(stock.device)
    got, expected = (gradients(policy.model, x @ weights) for x in (ours, stock))
    assert (got - expected).norm() < 5 * tolerance * expected.norm()
    return batches


def assert_sampled_as_stock(policy, folder, samples, rows, tolerance=2e-4):
    processor = stock_processor(folder)
    for row, sample in zip(rows, samples, strict=True):
        with torch.no_grad():
            stock = stock_logprobs(policy.model, processor, row, sample.completion_ids)
        assert list(sample.logprobs) == pytest.approx(stock.tolist(), abs=tolerance)


@each_family
@pytest.mark.parametrize("how", ["trie", "lora", "none"])
def test_logprobs_and_gradients_are_the_stock_ones(folder, how):
    policy = trierl.load_policy(folder, packing="none" if how == "none" else "trie")
    batches = assert_trains_as_stock(with_adapter(policy) if how == "lora" else policy, folder)
    assert all((batch.trie is None) == (how == "none") for batch in batches)


@some_families
def test_small_batches_and_checkpointing_change_nothing(folder):
    policy = trierl.load_policy(folder, token_budget=48)
    policy.gradient_checkpointing = True
    assert len(assert_trains_as_stock(policy, folder)) > 3


@each_family
@pytest.mark.parametrize("packing", ["trie", "none"])
def test_samples_have_the_stock_logprobs(folder, packing):
    policy = trierl.load_policy(folder, packing=packing)
    for rows in (ROWS * 2, ROWS[-1:]):  # Qwen's model remembers the positions of its last images
        assert_sampled_as_stock(policy, folder, draw(policy, prompts_of(policy, rows)), rows)


@some_families
def test_pre_emption_changes_no_sample(folder, monkeypatch):
    policy = trierl.load_policy(folder)
    prompts = prompts_of(policy, ROWS * 8)
    expected = draw(policy, prompts)
    resumed, admit = [], Scheduler._admit

    def watched(scheduler):
        found = admit(scheduler)
        resumed.extend(request for request in found[0] if request.tokens)
        return found

    monkeypatch.setattr(Scheduler, "_admit", watched)
    monkeypatch.setattr(Scheduler, "_usual_length", 0)  # so that it admits too many
    sampler = policy.sampler()
    monkeypatch.setattr(policy, "sampler", lambda: sampler)
    sampler._limits = sampler._limits._replace(cache_tokens=1)
    samples = draw(policy, prompts)
    assert any(min(request.prompt) < 0 for request in resumed)
    assert [x.completion_ids for x in samples] == [x.completion_ids for x in expected]
    assert_sampled_as_stock(policy, folder, samples[:6], ROWS)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4_bidirectional"])
def test_an_image_may_be_partly_in_the_kv_cache(folder):
    policy, cache = trierl.load_policy(folder), KVCache()
    (prompt,) = prompts_of(policy, ROWS[3:4])
    (expected,) = draw(policy, [prompt], kv_cache=cache)
    inside = [place for place, token in enumerate(prompt) if token < 0][3]
    match = cache.blocks.match_prefix
    assert len(match(prompt)) > inside
    cache.blocks.match_prefix = lambda tokens: match(tokens)[:inside]  # as after an eviction
    (sample,) = draw(policy, [prompt], kv_cache=cache)
    assert sample.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@each_family
@pytest.mark.parametrize("packing", ["trie", "none"])
def test_a_sampled_placeholder_is_text(folder, packing):
    policy = trierl.load_policy(folder, packing=packing)
    ending = (70, policy.image_processor.placeholder_id, 71, 72)
    prompts = prompts_of(policy)
    with torch.no_grad():
        ours, _ = our_logprobs(policy, [trierl.Sample(prompt, ending) for prompt in prompts])
        processor = stock_processor(folder)
        stock = torch.cat([stock_logprobs(policy.model, processor, row, ending) for row in ROWS])
    torch.testing.assert_close(ours, stock, atol=2e-4, rtol=0)

    later_turns = draw(policy, [prompt + ending for prompt in prompts])
    with torch.no_grad():
        trained, _ = our_logprobs(policy, later_turns)
    assert trained.tolist() == pytest.approx([x for y in later_turns for x in y.logprobs], abs=2e-4)


@pytest.mark.parametrize("family", ["smolvlm"])
def test_the_tower_runs_once_for_each_picture_and_its_cache_is_bounded(folder, monkeypatch):
    runs, run_tower = Counter(), Vision._run_tower

    def counted(vision, digest):
        runs[digest] += 1
        return run_tower(vision, digest)

    monkeypatch.setattr(Vision, "_run_tower", counted)
    policy = with_adapter(trierl.load_policy(folder))
    samples = draw(policy.frozen_copy(), prompts_of(policy, ROWS * 4))
    expected, _ = our_logprobs(policy, samples)
    our_logprobs(policy.frozen_copy(), samples)
    assert runs == {MARK.fullmatch(add_image(x))[1]: 1 for x in (A, B, WIDE)}

    vision = policy.vision
    vision.cache_bytes = max(x.states.nbytes for x in vision._cache.values())
    draw(policy, prompts_of(policy, [[picture(9), "New?"]]))
    assert len(vision._cache) == 1
    assert our_logprobs(policy, samples)[0].equal(expected)


@pytest.mark.parametrize(
    ("family", "lacks", "instead"),
    [
        ("gemma3", "two_way", lambda vision, trie: None),
        ("qwen2_5_vl", "rotary_positions", lambda vision, trie: trie.positions),
        ("llava", "encoder_outputs", lambda vision, trie, new: {"image": "unknown"}),
    ],
)
def test_a_model_that_fails_the_check_runs_padded(folder, lacks, instead, monkeypatch, capsys):
    monkeypatch.setattr(Vision, lacks, instead)
    policy = trierl.load_policy(folder)
    assert_sampled_as_stock(policy, folder, draw(policy, prompts_of(policy)), ROWS)
    assert all(batch.trie is None for batch in assert_trains_as_stock(policy, folder))
    assert capsys.readouterr().err.count("with images,") == 1
    assert policy.pack([trierl.Sample((70, 71), (72,))])[0].trie  # text keeps the trie


@pytest.mark.parametrize("family", ["smolvlm"])
def test_a_prompt_that_is_cut_inside_an_image_is_refused(folder):
    policy = trierl.load_policy(folder)
    (prompt,) = prompts_of(policy, ROWS[:1])
    with pytest.raises(trierl.UserError, match="in the middle of an image"):
        draw(policy, [prompt[: prompt.index(min(prompt)) + 2]])


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3"])
def test_on_a_pretend_gpu(folder):
    on_cpu = trierl.load_policy(folder)
    with pretend_gpu(A100) as gpu:
        policy = trierl.load_policy(folder, device="cuda", precision="fp32")
        samples = draw(policy, prompts_of(policy))
        logprobs, batches = our_logprobs(policy, samples)
        got = gradients(policy.model, logprobs.sum()).cpu()
        logprobs = logprobs.detach().cpu()
    assert gpu.operations["replay"] and all(batch.trie for batch in batches)
    assert_sampled_as_stock(on_cpu, folder, samples, ROWS, tolerance=0.03)  # in TF32
    expected, _ = our_logprobs(on_cpu, samples)
    torch.testing.assert_close(logprobs, expected, atol=0.03, rtol=0)
    wanted = gradients(on_cpu.model, expected.sum())
    assert (got - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_family
def test_on_a_gpu(folder, capsys):
    on_cpu = trierl.load_policy(folder, device="cpu")
    policy = trierl.load_policy(folder, device="cuda", precision="fp32")
    samples = draw(policy, prompts_of(policy))
    logprobs, batches = our_logprobs(policy, samples)
    assert all(batch.trie for batch in batches) and "going on with" not in capsys.readouterr().err
    assert_sampled_as_stock(on_cpu, folder, samples, ROWS, tolerance=0.05)  # in TF32
    expected, _ = our_logprobs(on_cpu, samples)
    torch.testing.assert_close(logprobs.cpu(), expected, atol=0.05, rtol=0)
    got, wanted = gradients(policy.model, logprobs.sum()), gradients(on_cpu.model, expected.sum())
    assert (got.cpu() - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.skipif(not has_bf16(), reason="needs bf16 in hardware")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_tuned_tower_is_as_near_to_fp32_as_the_stock_one(folder, monkeypatch):
    monkeypatch.setattr("trierl.engine.cpu_tower.SCORES_AT_ONCE", 512)  # so these are cut in parts
    digest = MARK.fullmatch(add_image(A))[1]

    def states(precision):
        policy = trierl.load_policy(folder, precision=precision)
        with policy.computing():
            return policy.vision.encode(digest).states.float()

    exact, tuned = states("fp32"), states("bf16")
    monkeypatch.setattr("trierl.engine.vision.has_bf16", lambda: False)
    stock = states("bf16")
    assert not tuned.equal(stock)
    assert (tuned - exact).norm() < min(1.5 * (stock - exact).norm(), 0.03 * exact.norm())
