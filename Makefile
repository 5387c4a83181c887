PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VENV ?= .venv
# One of PyTorch's own builds, such as cpu or cu128. PyPI's, which has CUDA on Linux, is the default.
TORCH ?=
# The release that test-torch runs on, such as 2.9.0. The default is the one that a plain pip install gets.
TORCH_VERSION ?=
# A GPU machine with no network: its Python's version, and its processor.
OFFLINE_PYTHON ?= 3.12
OFFLINE_ARCH ?= x86_64
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
OFFLINE_TEST_TOOLS := pytest-asyncio pytest-timeout pettingzoo h5py
# Tests start hundreds of processes, and with this set each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-outside test-cluster test-agents test-verl test-install test-torch test-vllm lint bench constraints
.PHONY: test-tutorial wheelhouse offline offline-selftest offline-test

demo: $(VENV)/.runtime
	$(BIN)/sapwood train src/sapwood/examples/calculator

docs: $(VENV)-docs/.installed
	$(VENV)-docs/bin/zensical build --strict

test: $(VENV)/.installed
	$(PYTEST)
	$(BIN)/pytest --second-device

test-outside: $(VENV)/.outside
	$(PYTEST) -m outside
	$(PYTEST) -m outside --second-device

test-cluster: $(VENV)/.installed
	$(BIN)/pytest -m cluster tests/cluster

test-vllm: $(VENV)/.installed
	$(BIN)/pytest -m vllm tests/backends/servers tests/training/distillation

test-tutorial: $(VENV)/.installed
	$(BIN)/pytest -m tutorial tests/docs

test-agents: $(VENV)/.installed $(VENV)-agents/.installed
	AGENTS_PYTHON=$(abspath $(VENV))-agents/bin/python $(BIN)/pytest -m agents tests/examples/test_terminal.py

test-verl: $(VENV)-verl/.installed
	$(VENV)-verl/bin/pytest -m verl tests/backends/test_verl.py

test-install: $(VENV)/.installed
	$(BIN)/pytest -m install

# The code that depends most on torch's release: private operators, attention, autograd, FSDP and the optimizers.
TORCH_TESTS := tests/test_torch_compat.py tests/engine/attention tests/engine/learner/test_learner.py \
	tests/engine/cpu tests/engine/model/test_experts.py tests/engine/test_memory.py \
	tests/engine/distributed/test_parallel.py tests/classic/test_networks.py

test-torch: $(VENV)-torch$(TORCH_VERSION)/.installed
	$(<D)/bin/python -c 'import torch; print("torch", torch.__version__)'
	$(<D)/bin/python -m pytest $(TORCH_TESTS)

# For a GPU machine that has torch and transformers but no network. Make the wheelhouse here, copy it there with
# this folder, and there run `make offline`. It leaves out numpy and sympy, which come with those two.
wheelhouse:
	rm -rf wheelhouse && mkdir wheelhouse
	$(PYTHON) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		| grep -vE '^(torch|transformers)\b' > wheelhouse/requirements.txt
	$(PYTHON) -m pip download --quiet --dest wheelhouse --only-binary :all: --python-version $(OFFLINE_PYTHON) \
		$(foreach tag,2014 _2_17 _2_24 _2_27 _2_28 _2_31 _2_34,--platform manylinux$(tag)_$(OFFLINE_ARCH)) \
		--constraint constraints.txt --requirement wheelhouse/requirements.txt $(OFFLINE_TEST_TOOLS) hatchling editables
	rm wheelhouse/numpy-* wheelhouse/sympy-*
	@du -sh wheelhouse

offline: $(VENV)-offline/.installed
	$(MAKE) --keep-going offline-selftest offline-test

offline-selftest: $(VENV)-offline/.installed
	$(<D)/bin/python -m sapwood selftest $(ARGS)

offline-test: $(VENV)-offline/.installed
	$(<D)/bin/python -m pytest -m gpu $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/versus_trl.py

# Records what is installed as the tested set, without the build tag that ties torch to one kind of machine.
# Triton is left out, since each build of torch pins its own.
constraints:
	$(BIN)/pip freeze --exclude-editable --exclude triton | sed 's/+.*//' > constraints.txt

# Sapwood and its required dependencies, which is all that the demo needs.
$(VENV)/.runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Sapwood needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)
ifdef TORCH
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps torch --index-url https://download.pytorch.org/whl/$(TORCH)
endif
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed: $(VENV)/.runtime
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' --editable agent
	@touch $@

# Another torch, in front of all the other packages of the main environment.
$(VENV)-torch$(TORCH_VERSION)/.installed: | $(VENV)/.installed
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch$(if $(TORCH_VERSION),==$(TORCH_VERSION)) \
		$(if $(TORCH),--index-url https://download.pytorch.org/whl/$(TORCH))
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	@touch $@

# What the machine lacks, in front of its own packages, which stay as they are.
$(VENV)-offline/.installed: pyproject.toml
	@test -d wheelhouse || { echo 'There is no wheelhouse. Run `make wheelhouse` where there is a network, and copy it here.'; false; }
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(PYTHON) -c 'import site; print(*(f"import site; site.addsitedir({path!r})" for path in site.getsitepackages()), sep="\n")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/machine.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile --no-index --find-links wheelhouse --editable . $(OFFLINE_TEST_TOOLS)
	@touch $@

# The reference is read from the source as text, so the site builds without Sapwood's dependencies.
$(VENV)-docs/.installed:
	$(PYTHON) -m venv $(VENV)-docs
	$(VENV)-docs/bin/pip install --quiet zensical==0.1.6 mkdocstrings-python==2.0.12 ruff
	@touch $@

# OpenHands needs Python 3.12, and mini-swe-agent another LiteLLM than Eval Protocol does.
$(VENV)-agents/.installed: src/sapwood/examples/terminal/requirements.txt
	$(NEWER_PYTHON) -m venv $(VENV)-agents
	$(VENV)-agents/bin/pip install --quiet --no-compile --editable agent --requirement $< \
		mini-swe-agent==2.4.6 openhands-sdk==1.58.2
	@touch $@

# verl needs an older transformers than the tested one, and leaves out some of what it imports.
$(VENV)-verl/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)-verl
	$(VENV)-verl/bin/pip install --quiet --no-compile --editable . $$(grep -E '^(torch|pytest.*)==' constraints.txt) \
		verl==0.9.1 TransferQueue==0.1.11 cachetools fastapi
	@touch $@

$(VENV)/.outside: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,outside]'
	@touch $@
