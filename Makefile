PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := --model_name gpt-nano --data data/names.txt --warmup_steps 20 --report_to none --overwrite

.PHONY: install demo test lint

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements.txt -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python sft_train.py $(DEMO) --output_dir checkpoints/demo/sft \
		--max_steps 2000 --batch_size 32 --learning_rate 3e-3 --eval_interval 10 --stop_at_accuracy 0.3
	$(BIN)/python grpo_name_reversal.py $(DEMO) --output_dir checkpoints/demo/grpo \
		--sft_model_path checkpoints/demo/sft --max_steps 1000 --ppo_epochs 1 --learning_rate 5e-4
	$(BIN)/python eval.py checkpoints/demo/sft checkpoints/demo/grpo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
