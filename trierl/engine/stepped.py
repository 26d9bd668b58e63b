"""The base of the samplers that take requests one at a time, and run them step by step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trie import Indices, Tokens
from trierl.engine.requests import Request, check_prompt_ids
from trierl.engine.sampler import Sampler, SamplingParams, Uniforms

_request_ids = count()  # for the whole process, as samplers may share a server


class Step(NamedTuple):
    """What one call to `step` has done."""

    ended: dict[int, Sample]  # by the id that `submit` gave
    tokens: int = 0  # decoded for every unfinished request; 0 if some still wait for room


class SteppedSampler(ABC):
    """A `Sampler` whose requests join the running batch, and leave it when they end.

    It is ready once it is made. `sleep` frees its memory until the next `wake` or `step`, and
    `close` ends it. Only one thread may call it at a time.
    """

    name = "the sampler"  # in messages
    is_shared = False  # has it devices of its own, and samples for all ranks?

    def __init__(self, device: torch.device, context_length: int | None) -> None:
        self.device, self.context_length = device, context_length
        self._unfinished: set[int] = set()
        self._submitted: list[Request] = []  # those that no step has taken yet
        self._is_closed = False

    @property
    def unfinished(self) -> int:
        """The number of requests whose samples `step` has still to return."""
        return len(self._unfinished)

    def submit(
        self,
        prompt: Tokens,
        params: SamplingParams,
        uniforms: np.ndarray | None = None,
        *,
        choices: Indices | None = None,
    ) -> int:
        """Queue a completion of `prompt`, and return its id.

        `uniforms` has [max_new_tokens] random numbers in [0, 1); with none, decoding is greedy.
        `choices` has [k] tokens, padded with -1: the completion is then one of them.
        """
        if self._is_closed:
            raise UserError(f"{self.name} has been closed")
        check_prompt_ids([prompt], params.max_new_tokens, self.context_length)
        request = Request(next(_request_ids), tuple(prompt), params, uniforms, choices)
        self._submitted.append(request)
        self._unfinished.add(request.id)
        return request.id

    def step(self) -> Step:
        """Run the unfinished requests a little further. An error cancels them all."""
        if not self._unfinished:
            return Step({})
        try:
            step = self._step()
        except BaseException:
            self.cancel()
            raise
        self._unfinished.difference_update(step.ended)
        return step

    def generate(
        self,
        prompts: Sequence[Tokens],
        params: SamplingParams,
        uniforms_of: Uniforms | None = None,
        *,
        choices: Indices | None = None,
        progress: str | None = None,
    ) -> list[Sample]:
        """Submit the prompts, and step until they have all ended. `Sampler` has the arguments."""
        self._check_idle("generate")
        ids: list[int] = []
        samples: dict[int, Sample] = {}
        is_hidden = None if progress else True
        try:
            for index, prompt in enumerate(prompts):
                uniforms = uniforms_of(index) if uniforms_of else None
                menu = None if choices is None else choices[index]
                ids.append(self.submit(prompt, params, uniforms, choices=menu))
            with tqdm(desc=progress, total=len(ids), leave=False, disable=is_hidden) as bar:
                while self._unfinished:
                    ended = self.step().ended
                    samples |= ended
                    bar.update(len(ended))
        finally:
            self.cancel()
        return [samples[request_id] for request_id in ids]

    def load_weights(self, policy_weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Take new weights. No request may be unfinished, as a sample has one version."""
        self._check_idle("load_weights")
        self._load_weights(policy_weights, version)

    def cancel(self) -> None:
        """Drop every unfinished request."""
        self._unfinished, self._submitted = set(), []

    def sleep(self) -> None:
        """Cancel what is unfinished, and free the memory that sampling needs."""
        self.cancel()

    @abstractmethod
    def wake(self) -> None:
        """Take that memory back. `step` does so by itself."""

    def close(self) -> None:
        """Cancel what is unfinished, and free everything for good."""
        self.cancel()
        self._is_closed = True

    @abstractmethod
    def _step(self) -> Step: ...

    @abstractmethod
    def _load_weights(self, policy_weights: Iterable[tuple[str, Tensor]], version: int) -> None: ...

    def _check_idle(self, method: str) -> None:
        if self._unfinished:
            raise UserError(
                f"{method} needs an idle sampler, and {self.unfinished} requests are unfinished: "
                "step until they end, or cancel them"
            )

    def _take_submitted(self, key: Callable[[Request], Hashable]) -> list[Request]:
        """Remove the oldest submitted request, and all that have its key."""
        wanted = key(self._submitted[0])
        taken = [request for request in self._submitted if key(request) == wanted]
        self._submitted = [request for request in self._submitted if key(request) != wanted]
        return taken


class WholeBatchSampler(SteppedSampler):
    """Wraps a `Sampler` that has only `generate` and `load_weights`. A step is a whole batch."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(getattr(sampler, "device", torch.device("cpu")), None)
        self._sampler, self.is_shared = sampler, getattr(sampler, "is_shared", False)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def generate(self, *args: Any, **kwargs: Any) -> list[Sample]:
        return self._sampler.generate(*args, **kwargs)

    def sleep(self) -> None:
        super().sleep()
        self._call_if_defined("sleep")

    def wake(self) -> None:
        self._call_if_defined("wake")

    def close(self) -> None:
        super().close()
        self._call_if_defined("close")

    def _call_if_defined(self, name: str) -> None:
        if method := getattr(self._sampler, name, None):
            method()

    def _step(self) -> Step:
        batch = self._take_submitted(attrgetter("params", "draw_settings"))
        first, uniforms = batch[0], [x.uniforms for x in batch if x.uniforms is not None]
        samples = self._sampler.generate(
            [request.prompt for request in batch],
            first.params,
            uniforms.__getitem__ if uniforms else None,
            choices=None if first.choices is None else np.array([x.choices for x in batch]),
            progress=None,
        )
        return Step({request.id: sample for request, sample in zip(batch, samples, strict=True)})

    def _load_weights(self, policy_weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._sampler.load_weights(policy_weights, version)


def as_stepped(sampler: Sampler) -> SteppedSampler:
    return sampler if isinstance(sampler, SteppedSampler) else WholeBatchSampler(sampler)
