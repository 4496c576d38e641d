# Each target makes its own virtual environment under $(VENVS), and needs only Python and make.

PYTHON ?= python3
VENVS ?= .venvs
# Further requirements, as in PINS="jax==0.11.2".
PINS ?=
# Further arguments for the demo or for pytest, as in ARGS="-k mask".
ARGS ?=
# The path of uv, to install with it instead of pip.
UV ?=
# The tool of compute-sanitizer: memcheck, racecheck, initcheck or synccheck.
TOOL ?= memcheck

# With an NVIDIA GPU, the extra for the CUDA version that its driver supports.
driver := $(shell nvidia-smi -L >/dev/null 2>&1 && nvidia-smi 2>/dev/null)
cuda := $(if $(driver),$(if $(findstring CUDA Version: 12,$(driver)),cuda12,cuda))
comma := ,
with_cuda = $(1)$(if $(cuda),$(comma)$(cuda))

# An older wheel is taken over newer source, so that no compiler is needed.
pip = $(@D)/bin/python -m pip install --quiet --disable-pip-version-check --prefer-binary
install = $(if $(UV),$(UV) pip install --quiet --python $(@D),$(pip))
pytest = $(<D)/bin/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

# What `gate` takes. Its random layers are too small for some tilings, and have one set of weights.
gated = test_gate.py or loops or peers or each_schedule_equals_scan or large_cells or many_sets

.PHONY: help demo test test-peers gate test-gpu sanitize test-architectures replay docs lint clean

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1: /p' Makefile

demo: $(VENVS)/demo/ready ## train a BiLSTM with CTC to pronounce English words
	$(<D)/bin/python examples/g2p.py $(ARGS)

test: $(VENVS)/test/ready ## run the tests on the CPU
	$(pytest) $(ARGS)

test-peers: $(VENVS)/peers/ready ## compare with PyTorch, Keras and onnxruntime
	$(pytest) tests/peers $(ARGS)

gate: $(VENVS)/gate/ready ## check random layers and steps on a GPU, after any change to a kernel
	$(pytest) --gpu tests/kernels tests/loops tests/peers/test_fuse.py -k "$(gated)" $(ARGS)

test-gpu: $(VENVS)/test/ready ## run the tests on a GPU, and fail without one
	$(pytest) --gpu $(ARGS)
	XLA_FLAGS= $(pytest) --gpu -m default_flags $(ARGS) || test $$? = 5  # 5: ARGS chose none of them

# XLA's usual pool of memory would hide a write past an array's end. Libraries probe the driver with
# calls that may fail, and those are not errors.
sanitize: $(VENVS)/test/ready ## run the schedules' tests on a GPU under compute-sanitizer
	XLA_PYTHON_CLIENT_ALLOCATOR=platform \
	compute-sanitizer --tool $(TOOL) --error-exitcode 1 --report-api-errors no --launch-timeout 120 \
	$(<D)/bin/python -m pytest --gpu tests/kernels/test_schedules.py $(ARGS)

test-architectures: $(VENVS)/architectures/ready ## compile the kernels for every GPU, with no GPU
	$(pytest) tests/architectures $(ARGS)

replay: $(VENVS)/architectures/ready ## compare the kernels of two commits, with no GPU
	$(<D)/bin/python tests/architectures/replay.py $(ARGS)

docs: $(VENVS)/docs/ready ## build the documentation into site/
	PATH="$(abspath $(<D))/bin:$$PATH" zensical build --strict --clean

lint: $(VENVS)/lint/ready ## check style and types
	$(<D)/bin/ruff check
	$(<D)/bin/ruff format --check
	$(<D)/bin/mypy

clean: ## remove the environments and the built site
	rm -rf $(addprefix $(VENVS)/,demo test gate peers architectures docs lint) site

$(VENVS)/demo/ready: extras = $(call with_cuda,examples)
$(VENVS)/test/ready: extras = $(call with_cuda,test)
$(VENVS)/gate/ready: extras = $(call with_cuda,gate)
$(VENVS)/architectures/ready: extras = architectures
$(VENVS)/docs/ready: extras = docs
$(VENVS)/lint/ready: extras = lint
$(VENVS)/peers/ready: extras = peers
# PyTorch comes through pip even beside uv, so that pip's settings can choose a CPU build.
# Only the weights in the silero-vad wheel are read, so its dependencies are left out.
$(VENVS)/peers/ready: first = $(pip) --no-compile --no-deps torch==2.13.0 silero-vad==6.3

$(VENVS)/%/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jrnn needs Python 3.11 or newer. Name one with PYTHON=...")'
	$(PYTHON) -m venv --clear $(@D)
	$(first)
	$(install) --editable ".[$(extras)]" $(PINS)
	@touch $@
