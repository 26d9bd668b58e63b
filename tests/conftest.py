import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before transformers is imported; child processes inherit it

import pytest
import torch
from helpers import QUIET, ROOT, run_script


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own empty folder, as a user who is not logged in to wandb."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb-config"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def names(tmp_path_factory):
    short = [name for name in (ROOT / "data/names.txt").read_text().split() if len(name) <= 4]
    path = tmp_path_factory.mktemp("data") / "names.txt"
    path.write_text("\n".join(short))
    return path


@pytest.fixture(scope="session")
def sft_run(tmp_path_factory, names):
    """A model that is right some of the time, so that GRPO has something to learn from."""
    folder = tmp_path_factory.mktemp("runs") / "sft"
    flags = (
        "--model_name gpt-nano --max_steps 1500 --batch_size 32 --learning_rate 3e-3 "
        "--warmup_steps 20 --eval_interval 10 --stop_at_accuracy 0.3"
    )
    run_script("sft_train.py", flags, QUIET, "--data", names, "--output_dir", folder)
    return folder
