"""The external samplers, which run in a process of their own, and the choice among them.

The rest of the package calls these functions, and names no such sampler.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from trierl.config import ModelConfig, SamplingConfig
from trierl.model import vllm
from trierl.model.policy import Policy

# By the value of --sampler. Each module has what the functions below ask of it.
BACKENDS: dict[str, ModuleType] = {"vllm": vllm}


def _backend(config: ModelConfig) -> Any:
    return BACKENDS.get(config.part(SamplingConfig).sampler)


def external_sampler_name(config: ModelConfig) -> str:
    """As messages write it. It is empty for the built-in sampler."""
    return backend.NAME if (backend := _backend(config)) else ""


def uses_external_sampler(config: ModelConfig) -> bool:
    return _backend(config) is not None


def image_refusal(config: ModelConfig) -> str:
    """Why the sampler cannot be given images. It is empty if it can."""
    backend = _backend(config)
    return backend.NO_IMAGES if backend else ""


def check_sampler(config: ModelConfig) -> None:
    """Refuse settings that the sampler cannot serve, before anything is loaded."""
    for backend in BACKENDS.values():  # one that is not chosen refuses its own flags
        backend.check(config)


def attach_sampler(config: ModelConfig, policy: Policy, tokens: int = 0) -> None:
    """Start any external sampler, and give it to the policy. A sample may have `tokens`."""
    if backend := _backend(config):
        backend.attach(config, policy, tokens)


def sampler_address(config: ModelConfig, policy: Policy) -> dict[str, Any] | None:
    """What `connect_sampler` needs in another process, as JSON. None for the built-in sampler."""
    backend = _backend(config)
    return backend.address_of(policy) if backend and policy.external_sampler else None


def connect_sampler(
    config: ModelConfig, policy: Policy, device: torch.device, address: dict[str, Any]
) -> None:
    """Give the policy the external sampler that another process has started."""
    _backend(config).connect(policy, device, **address)


@contextmanager
def closing_samplers() -> Iterator[None]:
    """End every external sampler that is started in here."""
    with ExitStack() as stack:
        for backend in BACKENDS.values():
            stack.enter_context(backend.closing())
        yield
