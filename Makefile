PYTHON ?= python3
BIN := .venv/bin
ALL_EXTRAS := dev,atari,bandit,box2d,dm-control,envpool,games,llm,minigrid,mlflow,mujoco,multiagent,offline,onnx,plot,ray,slow-tests,tables,tensorboard,tune,video,wandb

.PHONY: train test test-all test-shuffled lint docs bench bench-compare gpu learning learning-auto learning-goals

train: .venv/.has-canter
	$(BIN)/canter train ppo CartPole-v1

test: .venv/.has-dev
	$(BIN)/pytest -n 2 -m "not slow"

test-all: .venv/.has-all
	$(BIN)/pytest -n 2

test-shuffled: .venv/.has-dev
	$(BIN)/pytest -n 2 -m "not slow" --random-order

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.has-docs
	$(BIN)/mkdocs build --strict

# `make bench GROUP=estimators` times one group. TURNS sets the seeds of each whole training.
bench: .venv/.has-bench
	$(BIN)/python -m benchmarks $(GROUP) $(if $(TURNS),--turns $(TURNS))

# `make bench-compare BASE=main` times the working tree against a revision. GROUP=all adds the slow rows.
BASE ?= HEAD
bench-compare: .venv/.has-compare
	@$(BIN)/python -m benchmarks.compare "$(BASE)" $(GROUP) $(if $(REPORT),--report "$(REPORT)")

# On a machine with a GPU: the tests that need one, then PPO and SAC beside Stable-Baselines3 and TorchRL.
gpu: .venv/.has-gpu
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no GPU.')"
	$(BIN)/pytest -n 4 -k "cuda or gpu"; tests=$$?; $(BIN)/python -m benchmarks.gpu && exit $$tests

# `make learning ROW="presets dqn Acrobot-v1"` runs one row.
learning: .venv/.has-all
	$(BIN)/python -m benchmarks.learning $(ROW)

# stride's ablation, and auto's time to a score beside Stable-Baselines3.
learning-auto: .venv/.has-bench
	$(BIN)/python -m benchmarks.learning.ablation
	$(BIN)/python -m benchmarks.learning.time_to_score

# Goal envs with and without hindsight.
learning-goals: .venv/.has-all
	$(BIN)/python -m benchmarks.learning.hindsight

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-dev: EXTRAS := [dev]
.venv/.has-docs: EXTRAS := [docs]
.venv/.has-compare: EXTRAS := [atari,dm-control,compare]
.venv/.has-gpu: EXTRAS := [dev,gpu-bench]
.venv/.has-all: EXTRAS := [$(ALL_EXTRAS)]
.venv/.has-bench: EXTRAS := [$(ALL_EXTRAS),bench]
.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".$(EXTRAS)"
	touch $@
