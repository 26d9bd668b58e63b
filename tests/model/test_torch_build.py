"""A GPU that torch counts but cannot use, and the install that keeps a user's torch."""

import re

import pytest
import torch
from packaging.requirements import Requirement

import trierl
from tests.helpers import GRPO, QUIET, ROOT, error_of
from trierl.model.devices import choose_device

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
TOO_OLD = "The NVIDIA driver on your system is too old (found version {}). Please update it"


@pytest.fixture
def machine(monkeypatch):
    def set_up(failure=None, capability=(7, 5), kernels=CU130, version="2.13.0+cu130"):
        def init():
            if failure:
                raise RuntimeError(failure)

        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        monkeypatch.setattr(torch.version, "cuda", "13.0" if kernels == CU130 else "12.6")
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")

    return set_up


def test_an_old_driver_gets_one_message_with_the_build_that_fits(machine, capsys):
    machine(TOO_OLD.format(12040))
    message = error_of(capsys, GRPO, "--model_name gpt-nano", QUIET, "--device auto")
    assert "driver is for CUDA 12.4, and this torch is built for 13.0" in message
    assert re.search(r"pip install --force-reinstall torch==2\.13\.0 .*/cu126`", message)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("faults", "advice"),
    [
        ({"failure": TOO_OLD.format(11080)}, r"CUDA 11\.8, .*: update the driver\. --device cpu"),
        ({"failure": TOO_OLD.format(12080), "version": "2.99.0"}, r"torch==2\.14\.1 .*/cu126`"),
        ({"failure": "Error 803: unsupported display driver"}, r"Error 803.*nvidia-smi"),
        ({"capability": (7, 0)}, r"no kernels for the card: run .*/cu126`"),
        ({"capability": (12, 0), "kernels": CU126}, r"no kernels for the card: run .*/cu130`"),
        ({"capability": (3, 7)}, r"no kernels for the card\. --device cpu"),
    ],
)
def test_each_cause_has_its_own_advice(machine, faults, advice):
    machine(**faults)
    with pytest.raises(trierl.UserError, match=advice):
        choose_device("auto")


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (10, 3), (13, 0)])
def test_a_gpu_that_the_build_covers_is_chosen(machine, capability):
    machine(capability=capability)
    assert choose_device("auto") == torch.device("cuda")


def test_requirements_txt_takes_any_torch_that_the_package_does():
    first_line = (ROOT / "requirements.txt").read_text().splitlines()[0]
    assert f'"{first_line}"' in (ROOT / "pyproject.toml").read_text()
    assert all(x in Requirement(first_line).specifier for x in ("2.11.0+cu128", "2.14.1"))
