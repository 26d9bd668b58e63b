"""One decoding step for all the slots: of the shape that they need, or of a fixed one."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from trierl.core.trie import Indices
from trierl.model import graphs
from trierl.model.attention import node_logits, run_nodes
from trierl.model.draws import Draws, Rule
from trierl.model.memory import Reading
from trierl.model.slots import Seating, Shelf, SlotLayout


class Room(NamedTuple):
    """The size of a decoder's cache."""

    slots: int
    rows: int  # prompts
    seats: int  # samples of each
    prompt_length: int


class Stepper:
    """It runs only the slots in use, and those that hold the same tokens as one node.

    That needs each token on the host, which costs nothing on a CPU.
    """

    def __init__(self, model: PreTrainedModel, room: Room, rule: Rule) -> None:
        self.model, self.room, self.device = model, room, model.device
        self.draws = Draws(rule, room.slots, self.device)
        self.prompts = Shelf(room.rows, room.prompt_length)
        self.completions = Shelf(room.slots, rule.max_new_tokens)

    def store(self, first_row: int, reading: Reading) -> None:
        """Copy prompts' keys and values into the rows from `first_row` on."""
        cache, paths, _ = reading
        self.prompts.allocate(like=cache.layers)
        self.completions.allocate(like=cache.layers)
        nodes = pad_sequence([*map(torch.from_numpy, paths)], batch_first=True).to(self.device)
        sources = (states for pair in cache.layers for states in pair)
        for shelved, states in zip(self.prompts.tensors(), sources, strict=True):
            rows = states.index_select(0, nodes.flatten()).unflatten(0, nodes.shape).transpose(1, 2)
            shelved[first_row : first_row + len(rows), :, : rows.shape[2]] = rows

    def seat(self, rows: Indices, seats: Indices, prompt_lengths: Indices) -> None:
        """For each slot in use, its prompt's row, its seat there, and that prompt's length."""
        sitters = np.zeros((rows.max() + 1, self.room.seats), dtype=np.int64)
        sitters[rows, seats] = np.arange(len(rows))
        arrays = sitters, rows, seats, prompt_lengths
        self._use(Seating._make([*map(torch.from_numpy, arrays), int(prompt_lengths.max())]))

    def _use(self, seating: Seating) -> None:
        self.seating = seating

    @torch.inference_mode()
    def advance(self, tips: Indices, lengths: Indices, running: Indices) -> Indices:
        """Draw at least one more token. Slots with equal `tips` hold the same tokens so far."""
        live = np.flatnonzero(running)
        last = self.draws.tokens.numpy()[live, lengths[live] - 1]
        edges = tips[live] * self.draws.rule.vocabulary + last
        _, firsts, own = np.unique(edges, return_index=True, return_inverse=True)
        tips = np.zeros_like(tips)
        tips[live] = own
        is_shared = len(firsts) < len(tips) or (own != live).any()
        self._step(int(lengths[live].max()), (tips, live[firsts]) if is_shared else None)
        return tips

    def _step(self, length: int, tips: tuple[Indices, Indices] | None = None) -> Tensor:
        """Run each slot's last token and draw its next. None has more than `length` so far."""
        slots = slice(len(self.seating.rows))
        places = (self.draws.lengths[slots] - 1).clamp(min=0)
        tokens = self.draws.tokens[slots].gather(1, places[:, None])[:, 0]
        positions, nodes = self.seating.prompt_lengths + places, None
        if tips:
            nodes = torch.from_numpy(tips[0]), torch.from_numpy(tips[1])
            tokens, positions = tokens[nodes[1]], positions[nodes[1]]
        layout = SlotLayout(self.prompts, self.completions, self.seating, places, length, nodes)
        hidden = run_nodes(self.model, tokens, positions, layout)
        self.draws.draw(slots, node_logits(self.model, hidden), tips[0] if tips else None)
        return hidden


class FixedStepper(Stepper):
    """It runs every slot, so a step needs nothing from the host, and can be a CUDA graph."""

    def __init__(
        self, model: PreTrainedModel, room: Room, rule: Rule, switch: graphs.Switch
    ) -> None:
        super().__init__(model, room, rule)
        self.completions.length = -(-rule.max_new_tokens // 8) * 8  # matrix kernels want eights
        shapes = (room.rows, room.seats), *[(room.slots,)] * 3
        tables = (torch.zeros(shape, dtype=torch.long, device=self.device) for shape in shapes)
        self.seating = Seating._make([*tables, room.prompt_length])
        self._switch = switch
        self._graphs: dict[int, Any] = {}  # by the length of completion that they read
        self._pool = torch.cuda.graph_pool_handle() if switch.is_on else None

    def _use(self, seating: Seating) -> None:
        for table, new in zip(self.seating[:4], seating[:4], strict=True):
            table.zero_()[: len(new)] = new

    def advance(self, tips: Indices, lengths: Indices, running: Indices) -> Indices:
        live, limit = lengths[running], self.draws.rule.max_new_tokens
        steps = min(max(4, int(live.min()) // 8), limit - int(live.min()), 32)
        reach = max(64, 1 << int(live.max() + steps - 2).bit_length())
        length = min(reach, self.completions.length)
        for _ in range(steps):
            if self._switch.is_on and length not in self._graphs:
                self._record(length)
            if length in self._graphs:
                self._graphs[length].replay()
            else:
                self._step(length)
        return tips

    def _record(self, length: int) -> None:
        """Each trial draws a token, which is taken back. It writes the same keys each time."""
        step, tables = partial(self._step, length), self.draws.tables()
        before = [table.clone() for table in tables]
        with self._switch.trying():
            eager = [graphs.rehearse(step, self.device), self.draws.tokens.clone()]
            torch._foreach_copy_(tables, before)
            graph, hidden = graphs.record(step, self.device, self._pool)
            graph.replay()
            graphs.check_replay([hidden, self.draws.tokens], eager)
            self._graphs[length] = graph
        torch._foreach_copy_(tables, before)

    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.prompts.tensors() + self.completions.tensors())
