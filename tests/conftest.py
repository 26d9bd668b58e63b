import gc
import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before transformers is imported; child processes inherit it
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and tiny models gain little from more

import pytest
import torch
from filelock import FileLock

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton

from tests.helpers import QUIET, ROOT, run_script


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers have imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own empty folder, as a user who is not logged in to wandb."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "wandb-config"))
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-files"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """`built_once(name, build)` is a folder that `build(folder)` fills, once for all workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder_of(name, build):
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                folder.mkdir()
                build(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def names(built_once):
    def build(folder):
        short = [name for name in (ROOT / "data/names.txt").read_text().split() if len(name) <= 4]
        (folder / "names.txt").write_text("\n".join(short))

    return built_once("names", build) / "names.txt"


@pytest.fixture(scope="session")
def sft_run(built_once, names):
    """A model that is right some of the time, so that GRPO has something to learn from."""

    def build(folder):
        flags = (
            "--model_name gpt-nano --max_steps 1500 --batch_size 32 --learning_rate 3e-3 "
            "--warmup_steps 20 --eval_interval 10 --stop_at_accuracy 0.3"
        )
        run_script("sft_train.py", flags, QUIET, "--data", names, "--output_dir", folder / "sft")

    return built_once("names-sft", build) / "sft"


@pytest.fixture(scope="session")
def game_sft(built_once):
    """A model that solves a few hands of the 24 game some of the time."""

    def build(folder):
        hands = "1 1 4 6,1 1 3 8,1 2 3 4,2 2 2 3,6 6 6 6,4 4 8 8,3 3 3 3,5 5 5 5,3 3 9 9,5 5 7 7"
        (folder / "hands.txt").write_text(hands.replace(",", "\n"))
        flags = "--task 24game --model_name gpt-nano --max_steps 300 --learning_rate 5e-3"
        where = "--data", folder / "hands.txt", "--output_dir", folder / "sft"
        run_script("sft_train.py", flags, "--warmup_steps 10", QUIET, *where)

    return built_once("game-sft", build) / "sft"
