"""Plays an episode of a verifiers environment, and returns the environment's own reward."""

import os
import uuid

import verifiers.v1 as vf
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

# The runtime must be named, as the default is a hosted one.
CONFIG = {"taskset": {"id": "doubling"}, "agent": {"runtime": {"type": "subprocess"}}}


async def agent(client, row):
    env = load_environment(resolve_env_config(CONFIG))
    variable = f"KEY_{uuid.uuid4().hex}"  # verifiers reads a key from the process's environment
    os.environ[variable] = client.api_key
    endpoint = vf.EvalClientConfig(base_url=str(client.base_url), api_key_var=variable)
    try:
        async with env.serving():
            task = env.taskset.load()[row["id"]]
            episode = await env.run_episode(task, vf.ModelContext("policy", endpoint))
    finally:
        del os.environ[variable]
    (trace,) = episode.traces
    if not episode.ok:
        raise RuntimeError(episode.errors or trace.errors)
    return trace.reward
