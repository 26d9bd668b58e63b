"""The cache of decoding, and attention that reads it where it lies.

A running sample has a slot for its completion's keys and values. Those of a prompt are in one row,
which has a seat for each of its samples. A query is scored against both, under one softmax.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trierl.model.attention import Layer, Layout

HIDDEN = -1e30  # finite, so that an idle slot that sees nothing writes no NaN


class Shelf:
    """Preallocated keys and values: for each layer, a pair of [rows, heads, length, D]."""

    def __init__(self, rows: int, length: int) -> None:
        self.rows, self.length = rows, length
        self.layers: list[tuple[Tensor, ...]] = []

    def allocate(self, like: list[tuple[Tensor, ...]]) -> None:
        """`like` has a pair of [any, heads, D] for each layer."""
        self.layers = self.layers or [
            tuple(x.new_zeros(self.rows, x.shape[1], self.length, x.shape[2]) for x in pair)
            for pair in like
        ]

    def tensors(self) -> list[Tensor]:
        return [states for pair in self.layers for states in pair]

    def move(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for states in self.tensors():
            used = states[:, :, :length]
            used.index_copy_(0, targets, used.index_select(0, sources))


class Seating(NamedTuple):
    """The slots and prompt rows that a step reads."""

    sitters: Tensor  # [rows, seats] the slot in each seat; any slot for an empty one
    rows: Tensor  # [slots] each one's prompt
    seats: Tensor  # [slots]
    prompt_lengths: Tensor  # [slots]
    longest_prompt: int


class SlotLayout(Layout):
    """One new token in each slot, at the place in its completion that `places` gives.

    With `tips`, slots that hold the same tokens run as one node: it has the node of each slot,
    and a slot for each node.
    """

    def __init__(
        self,
        prompts: Shelf,
        completions: Shelf,
        seating: Seating,
        places: Tensor,  # [slots], all below `length`
        length: int,
        tips: tuple[Tensor, Tensor] | None,
    ) -> None:
        super().__init__(places.device)
        self.prompts, self.completions, self.seating = prompts, completions, seating
        self.places, self.length, self.tips = places, length, tips
        self._shared: dict[tuple[int | None, int], tuple[Tensor, ...]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.tips:
            query, key, value = (x.index_select(0, self.tips[0]) for x in (query, key, value))
        (slots, heads, size), rows = key.shape, len(self.seating.sitters)  # heads of the keys
        width = self.seating.longest_prompt
        mask, cells, to_seats, to_slots = self._indices(layer.window, heads)
        for states, new in zip(self.completions.layers[layer.number], (key, value), strict=True):
            states.flatten(0, 2).index_copy_(0, cells, new.flatten(0, 1))

        # Views, each [slots or rows * key heads, length, D].
        own = [
            x[:slots, :, : self.length].flatten(0, 1) for x in self.completions.layers[layer.number]
        ]
        shared = [x[:rows, :, :width].flatten(0, 1) for x in self.prompts.layers[layer.number]]
        query = query.reshape(slots * heads, -1, size)  # query heads that share a key head are rows

        def by_prompt(per_slot: Tensor) -> Tensor:
            return per_slot.index_select(0, to_seats).view(rows * heads, -1, per_slot.shape[2])

        def by_slot(per_prompt: Tensor) -> Tensor:
            return per_prompt.view(-1, query.shape[1], per_prompt.shape[2]).index_select(
                0, to_slots
            )

        parts = by_slot(_scores(by_prompt(query), shared[0])), _scores(query, own[0])
        scores = torch.cat(parts, dim=2)
        if layer.softcap:
            scores = layer.capped(scores * layer.scale) + mask
        else:
            scores = torch.add(mask, scores, alpha=layer.scale)
        weights = scores.softmax(-1).to(value.dtype)
        output = by_slot(by_prompt(weights[:, :, :width]).bmm(shared[1]))
        output = (output + weights[:, :, width:].bmm(own[1])).view(slots, -1, value.shape[2])
        return output.index_select(0, self.tips[1]) if self.tips else output

    def _indices(self, window: int | None, heads: int) -> tuple[Tensor, ...]:
        """The mask, the cells to write, and the ways between slots and seats, for every head."""
        if (window, heads) not in self._shared:
            sitters, rows, seats, prompt_lengths, width = self.seating
            places, prompt_lengths = self.places[:, None], prompt_lengths[:, None]
            in_prompt, in_own, head, slot = (
                torch.arange(count, device=self.device)
                for count in (width, self.length, heads, len(places))
            )
            visible = torch.cat([in_prompt < prompt_lengths, in_own <= places], dim=1)
            if window is not None:
                distances = prompt_lengths + places - in_prompt, places - in_own
                visible &= torch.cat(distances, dim=1) < window
            mask = torch.where(visible, 0.0, HIDDEN)[:, None].expand(-1, heads, -1)
            self._shared[window, heads] = (
                mask.reshape(-1, 1, width + self.length),
                ((slot[:, None] * heads + head) * self.completions.length + places).flatten(),
                (sitters[:, None, :] * heads + head[:, None]).flatten(),
                ((rows[:, None] * heads + head) * sitters.shape[1] + seats[:, None]).flatten(),
            )
        return self._shared[window, heads]


def _scores(query: Tensor, key: Tensor) -> Tensor:
    """In fp32, as fused attention has them: some models' scores are too large for bf16."""
    if query.dtype == torch.float32:
        return query.bmm(key.mT)
    with torch.autocast(query.device.type, enabled=False):
        if query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0):
            return torch.bmm(query, key.mT, out_dtype=torch.float32)
        return query.float().bmm(key.mT.float())
