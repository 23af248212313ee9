# Each target calls `roicache <the same name>`. `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

COMMANDS := demo fetch extract info verify train-detector train-mattnet eval-refcoco ablate-mattnet \
	train-sta eval-sta ablate-sta score-relations score-refcoco compare sweep ground relate search report \
	export import remove gc
.PHONY: help setup test lint bench $(COMMANDS)

# Values reach the command as plain text, whatever quotes or dollar signs they hold. ARGS is split by the shell.
TEXTS := DATASET DATA CACHE RUN FILE IMAGE TEXT
unexport $(TEXTS)
given = $(if $(filter command,$(origin $1)),$(value $1))
quoted = '$(subst ','\'',$(call given,$1))'
flag = $(if $(call given,$1),$2 $(call quoted,$1))
FLAGS = $(strip $(call flag,FILE) $(call flag,IMAGE)) $(call flag,TEXT) $(call flag,DATASET,--dataset) \
	$(call flag,DATA,--data) $(call flag,CACHE,--cache) $(call flag,RUN,--run)

help:
	@echo 'make TARGET [DATASET=a,b] [DATA=folder] [CACHE=folder|s3://...] [RUN=folder] [ARGS="--more flags"]'
	@echo
	@echo '  demo                            The whole pipeline on generated scenes'
	@echo '  fetch, extract                  Download a dataset; fill its cache'
	@echo '  info, verify                    Describe a cache; check it (ARGS=--repair mends it)'
	@echo '  export, import FILE=...         Features to and from TSV, NPZ, HDF5 and LMDB dumps'
	@echo '  remove, gc                      Drop a set or a tap; give the disk back'
	@echo '  train-detector                  Train an R-CNN that has seen no evaluation image'
	@echo '  train-mattnet, eval-refcoco     Referring expressions'
	@echo '  train-sta, eval-sta             Relationships'
	@echo "  ablate-mattnet, ablate-sta      The papers' ablation tables, over several seeds"
	@echo '  score-refcoco, score-relations  Score predictions made elsewhere (FILE=...)'
	@echo '  compare, sweep                  Is one run better? Try a grid of settings'
	@echo '  ground IMAGE=... TEXT=...       Find what a sentence means in a photo'
	@echo '  relate IMAGE=...                The relationships in a photo'
	@echo '  search TEXT=... DATA=...        The regions of your photos that fit a sentence'
	@echo '  report                          One HTML page about a run or a cache'
	@echo '  setup, test, lint, bench        The environment, checks and benchmarks'
	@echo
	@echo 'make TARGET ARGS=--help shows all of its settings.'

$(COMMANDS): $(READY)
	@$(BIN)/roicache $@ $(FLAGS) $(ARGS)

setup: $(READY)

# mmcv pulls in the OpenCV build that needs libGL, which servers often lack.
$(READY): pyproject.toml
	@echo 'Installing roicache and its dependencies into $(VENV). The first time, this takes a few minutes.' >&2
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --editable '.[dev]' >&2
	@$(BIN)/python -c 'import cv2' 2>/dev/null || { $(BIN)/python -m pip uninstall --quiet --yes opencv-python && \
		$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-python-headless; } >&2
	@touch $@

# In two processes, whose idle OpenMP threads must not spin on each other's cores.
test: $(READY)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# mypy and import-linter need the folders under their installed names.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p build/lint/roicache
	@for folder in runtime cache_schema extract models pipelines; do ln -sfn ../../../$$folder build/lint/roicache/$$folder; done
	@ln -sfn ../../../api/__init__.py build/lint/roicache/__init__.py
	$(BIN)/mypy -p roicache
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

bench: $(READY)
	@$(BIN)/python -m benchmarks $(call flag,DATA,--data) $(ARGS)
