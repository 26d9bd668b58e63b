"""Records in formats 1 and 2, in the cases that the stored runs do not have."""

import json
from itertools import product
from pathlib import Path

import pytest
import torch

from trierl.core.errors import UserError
from trierl.core.migrations import FORMAT_VERSION, MIGRATIONS, migrate
from trierl.core.run_folder import read_origin, read_record

COLUMNS = {"prompt_column": "", "answer_column": "", "prompt_template": ""}


def write(name, record):
    Path(name).write_text(json.dumps(record))
    return Path(name)


def origin_of(record):
    write("config.json", {})
    write("trierl.json", record)
    return read_origin(".")


def test_each_kind_has_its_steps_in_order_and_none_beyond_today():
    for steps in MIGRATIONS.values():
        assert list(steps) == sorted(steps) and max(steps) <= FORMAT_VERSION


def test_a_model_in_format_1_gets_the_settings_that_it_was_trained_with():
    origin = origin_of({"format_version": 1, "dev_accuracy": 0.25, "task_options": COLUMNS})
    assert origin.dev_scores == {"accuracy": 0.25}
    assert origin.adds_bos is False
    assert origin.task_options == {**COLUMNS, "reader_version": 1}


@pytest.mark.parametrize("options", [{**COLUMNS, "reader_version": 2}, {"role": "policy"}])
def test_what_a_model_did_record_is_kept(options):
    scores = {"accuracy": 0.5, "reward": 2.0}
    own = {"dev_accuracy": 0.5, "dev_scores": scores, "adds_bos": True, "task_options": options}
    origin = origin_of({"format_version": 2, **own})
    assert (origin.dev_scores, origin.adds_bos, origin.task_options) == (scores, True, options)


@pytest.mark.parametrize(("version", "reader"), [(1, 1), (2, 1), (FORMAT_VERSION, None)])
def test_a_raw_state_dicts_origin_has_the_format_of_the_file_that_holds_it(version, reader):
    Path("model.pt").touch()
    origins = {"model.pt": {"task_options": COLUMNS}}
    write("latest_checkpoint_info.json", {"format_version": version, "origins": origins})
    assert read_origin("model.pt").task_options.get("reader_version") == reader


@pytest.mark.parametrize(
    ("device", "capability", "precision"),
    [
        ("auto", None, "fp32"),
        ("auto", (8, 0), "bf16"),
        ("cuda:0", (9, 0), "bf16"),
        ("cuda", (7, 5), "fp32"),
        ("cpu", (9, 0), "fp32"),
    ],
)
def test_a_recorded_auto_is_the_precision_that_it_meant(device, capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    stored = {"format_version": 2, "flags": {"precision": "auto", "device": device}}
    assert read_record(write("run.json", stored))["flags"]["precision"] == precision


@pytest.mark.parametrize(
    ("top_p", "tool_limits", "sources"),
    list(product([1.0, 0.9], [None, {"max_turns": 3}], [[], [{"a": 6}, None], [None, {"a": 2}]])),
)
def test_each_form_of_a_collectors_settings_gets_its_names(top_p, tool_limits, sources):
    values = [7, 4, 2, 6, 0.5, None]
    values += [top_p] if top_p < 1 else []
    values += [tool_limits] if tool_limits else []
    collector = {"settings": json.dumps([values + sources, {}]), "in_flight": {}}
    migrate("state", {"saved": {"any name": collector}})
    source_limits, source_weights = sources or (None, None)
    assert json.loads(collector["settings"]) == {
        "seed": 7,
        "batch_size": 4,
        "num_samples_per_prompt": 2,
        "max_new_tokens": 6,
        "temperature": 0.5,
        "top_k": 0,
        "top_p": top_p,
        "tool_limits": tool_limits,
        "source_limits": source_limits,
        "source_weights": source_weights,
        "task_options": {},
    }


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("run.json", {"flags": [1]}),
        ("run.json", {"flags": {"precision": "auto", "device": 3}}),
        ("trierl.json", {"task_options": "text"}),
        ("latest_checkpoint_info.json", {"origins": {"model.pt": 1}}),
    ],
)
def test_a_record_that_cannot_be_migrated_is_called_damaged(name, record):
    with pytest.raises(UserError, match=f"{name}: damaged"):
        read_record(write(name, {"format_version": 1, **record}))
