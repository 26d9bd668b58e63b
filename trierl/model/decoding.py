"""Decoding any number of samples in a cache of bounded size, whose slots are refilled."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from trierl.core.trie import Indices, Tokens, build_trie, cut_by_budget
from trierl.model.attention import attention_named, node_logits
from trierl.model.draws import Drawn, Request, Rule
from trierl.model.graphs import round_up
from trierl.model.memory import Memory, Reading
from trierl.model.policy import Policy
from trierl.model.stepping import FixedStepper, Room, Stepper

# In token budgets. Decoding keeps no activations, which take many times the memory of a cache.
BUDGETS_CACHED = 16
BUDGETS_READ = 4  # of prompts, in one forward pass
LOGITS_PER_STEP = 2**23  # on CUDA, four times as many
REFILL_AT, SHRINK_AT = 0.75, 0.4  # shares of the slots still running, with and without a queue
KEPT_SHARE = 1 / 16  # of a GPU's memory, for caches whose graphs are replayed by later calls


def decode_on_trie(
    policy: Policy, request: Request, rule: Rule, memory: Memory | None = None
) -> Iterator[Drawn]:
    """Each sample as it finishes."""
    samples_of = defaultdict(list)
    for index, prompt in enumerate(request.prompts):
        samples_of[prompt].append(index)
    remembered = None
    if memory:
        places = {prompt: place for place, prompt in enumerate(samples_of)}
        remembered = memory.read(policy.model, [*places]), places
    for prompts in _by_length([*samples_of], rule.max_new_tokens):
        room = _plan_room(policy, {prompt: len(samples_of[prompt]) for prompt in prompts}, rule)
        groups = [
            samples_of[prompt][start : start + room.seats]
            for prompt in prompts
            for start in range(0, len(samples_of[prompt]), room.seats)
        ]
        stepper = _stepper(policy, room, rule)
        with attention_named(policy.model, "trie"):  # once, and not for each token
            yield from _Queue(policy, stepper, request, groups, remembered).decode()
        if isinstance(stepper, FixedStepper) and policy.graphs.switch.is_on:
            _keep(policy, stepper, (room, rule, policy.bf16))


def _by_length(prompts: list[Tokens], max_new_tokens: int) -> list[list[Tokens]]:
    """Classes of prompts of like length, so that one long prompt does not pad all the others."""
    classes: list[list[Tokens]] = []
    for prompt in sorted(prompts, key=len):
        if not classes or len(prompt) > 2 * len(classes[-1][0]) + max_new_tokens + 64:
            classes.append([])
        classes[-1].append(prompt)
    return [sorted(members) for members in classes]


def _plan_room(policy: Policy, counts: dict[Tokens, int], rule: Rule) -> Room:
    """As many slots as fit in the budget, with the prompts of their samples."""
    budget, length = BUDGETS_CACHED * policy.token_budget, max(map(len, counts))
    fit = round_up if policy.fixed_shapes else lambda count, least=1: count
    length, usual = fit(length, 32), Counter(counts.values()).most_common(1)[0][0]
    logits = LOGITS_PER_STEP * (4 if policy.device.type == "cuda" else 1)
    most = min(fit(sum(counts.values())), policy.token_budget, logits // rule.vocabulary)
    for slots in range(max(1, most), 0, -1):
        seats = min(usual, slots)
        groups = sum(math.ceil(count / seats) for count in counts.values())
        # Twice the least, as a prompt stays until the last of its samples finishes.
        rows = min(fit(groups), slots, 2 * math.ceil(slots / seats))
        if slots * rule.max_new_tokens + rows * length <= budget:
            break
        if slots == seats and slots * rule.max_new_tokens + length <= max(budget, 2 * length):
            return Room(slots, 1, seats, length)  # a very long prompt is still shared
    return Room(slots, rows, seats, length)


def _stepper(policy: Policy, room: Room, rule: Rule) -> Stepper:
    if not policy.fixed_shapes:
        return Stepper(policy.model, room, rule)
    kept = policy.graphs.kept(policy.model).get("steppers", {})
    stepper = kept.pop((room, rule, policy.bf16), None)  # one that fails is then not used again
    return stepper or FixedStepper(policy.model, room, rule, policy.graphs.switch)


def _keep(policy: Policy, stepper: FixedStepper, key: tuple) -> None:
    kept = policy.graphs.kept(policy.model).setdefault("steppers", {})
    kept[key] = stepper
    limit = KEPT_SHARE * torch.cuda.get_device_properties(policy.device).total_memory
    while len(kept) > 8 or sum(x.nbytes() for x in kept.values()) > limit:
        del kept[next(iter(kept))]


class _Queue:
    """Samples wait in order, and take slots as they come free. The slots in use are the first.

    A sample's ticket is its place in the queue. A group is samples of one prompt, which is stored
    in one row, and a seat is a place in a group. Slots that hold the same tokens have the same tip.
    """

    def __init__(
        self,
        policy: Policy,
        stepper: Stepper,
        request: Request,
        groups: list[list[int]],
        remembered: tuple[Reading, dict[Tokens, int]] | None,
    ) -> None:
        self.policy, self.stepper, self.request = policy, stepper, request
        self.remembered = remembered
        self.prompts = [request.prompts[group[0]] for group in groups]
        self.prompt_lengths = np.array([*map(len, self.prompts)])
        # By ticket.
        self.index = np.concatenate(groups)
        self.group = np.repeat(np.arange(len(groups)), [*map(len, groups)])
        self.seat = np.concatenate([np.arange(len(group)) for group in groups])
        self.next = 0
        self.tickets = self.tips = np.zeros(0, dtype=np.int64)  # by slot in use
        self.seated = np.zeros(0, dtype=np.int64)  # the group in each row in use
        self.last_hidden = torch.zeros(0)  # [1, hidden] of the prompt that came last

    def decode(self) -> Iterator[Drawn]:
        while len(self.tickets) or self.next < len(self.index):
            self._admit()
            shrink_at = 0 if self.policy.fixed_shapes else SHRINK_AT
            enough = len(self.tickets) * (REFILL_AT if self.next < len(self.index) else shrink_at)
            while True:
                draws, used = self.stepper.draws, slice(len(self.tickets))
                lengths, running = (x[used].cpu().numpy() for x in (draws.lengths, draws.running))
                if running.sum() <= enough:
                    break
                self.tips = self.stepper.advance(self.tips, lengths, running)
            done = np.flatnonzero(~running)
            yield from draws.collect(done, self.index[self.tickets[done]])
            self._close_gaps(running.copy(), int(lengths.max()))

    def _admit(self) -> None:
        """Give free slots to waiting samples, and draw their first tokens."""
        stepper, room, used = self.stepper, self.stepper.room, len(self.tickets)
        tickets = np.arange(self.next, min(len(self.index), self.next + room.slots - used))
        if len(tickets):
            first = self.group[self.next]
            is_begun = int(self.seat[self.next] > 0)  # its prompt has a row already
            tickets = tickets[self.group[tickets] < first + is_begun + room.rows - len(self.seated)]
        if len(tickets):
            new = np.arange(first + is_begun, self.group[tickets[-1]] + 1)
            hidden = [self.last_hidden] * is_begun + self._read(new)
            self.last_hidden = hidden[-1][-1:]
            slots, own = slice(used, used + len(tickets)), self.group[tickets] - first
            stepper.draws.start(slots, self.request, self.index[tickets])
            stepper.draws.draw(slots, node_logits(self.policy.model, torch.cat(hidden)), own)
            # Groups with one prompt start at one tip, numbered apart from the tips in use.
            numbers: dict[Tokens, int] = {}
            tips = [
                numbers.setdefault(x, len(numbers)) for x in self.prompts[first:][: own[-1] + 1]
            ]
            self.tips = np.concatenate(
                [self.tips, self.tips.max(initial=0) + 1 + np.take(tips, own)]
            )
            self.tickets, self.next = np.concatenate([self.tickets, tickets]), tickets[-1] + 1
        groups, order = self.group[self.tickets], self.seated.argsort()
        rows = order[self.seated.searchsorted(groups, sorter=order)]
        stepper.seat(rows, self.seat[self.tickets], self.prompt_lengths[groups])

    def _read(self, groups: Indices) -> list[torch.Tensor]:
        """Run these groups' prompts, each into a new row. Returns their last hidden states."""
        prompts, hidden = [self.prompts[group] for group in groups], []
        budget = BUDGETS_READ * self.policy.token_budget
        for part in cut_by_budget(prompts, budget, share_prefixes=True):  # they stay in order
            reading = self._reading([prompts[i] for i in part])
            if self.stepper.draws.rule.max_new_tokens > 1:
                self.stepper.store(len(self.seated), reading)
            self.seated = np.concatenate([self.seated, groups[part]])
            hidden.append(reading.hidden)
        return hidden

    def _reading(self, prompts: list[Tokens]) -> Reading:
        if self.remembered:
            (cache, paths, hidden), known = self.remembered
            places = [known[prompt] for prompt in prompts]
            return Reading(cache, [paths[place] for place in places], hidden[places])
        trie = build_trie(prompts)
        hidden, kept = self.policy.run_trie(trie, keep_cache=True)
        assert kept is not None
        return Reading(kept, trie.paths, hidden[[path[-1] for path in trie.paths]])

    def _close_gaps(self, running: np.ndarray, length: int) -> None:
        """Free the slots that have finished, and the rows that no sample needs any more."""
        stepper, (order, sources, targets) = self.stepper, self._closing(running)
        self.tickets, self.tips = self.tickets[order], self.tips[order]
        if len(sources):
            stepper.completions.move(sources, targets, length)
            for table in stepper.draws.tables():
                table.index_copy_(0, targets, table.index_select(0, sources))
        stepper.draws.running[len(order) :] = False
        needed = np.concatenate([self.group[self.tickets], self.group[self.next :][:1]])
        order, sources, targets = self._closing(np.isin(self.seated, needed))
        self.seated = self.seated[order]
        if len(sources):
            stepper.prompts.move(sources, targets, int(self.prompt_lengths[self.seated].max()))

    def _closing(self, stays: np.ndarray) -> tuple[Indices, torch.Tensor, torch.Tensor]:
        """Fill the gaps with the last that stay. Returns the new order, and the moves."""
        order = np.arange(stays.sum())
        targets = np.flatnonzero(~stays[: len(order)])
        order[targets] = len(order) + np.flatnonzero(stays[len(order) :])
        moves = torch.as_tensor(np.stack([order[targets], targets]), device=self.policy.device)
        return order, moves[0], moves[1]
