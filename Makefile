PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The tools that these targets start must find this environment's kernel first.
export PATH := $(BIN):$(PATH)
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: demo lab test test-fast test-all recordings test-gpu gpu-wheels test-versions test-torch test-c lint pictures bench

demo: $(VENV)/.has-demo
	$(BIN)/python scripts/demo.py

lab: $(VENV)/.has-lab
	$(BIN)/jupyter lab notebooks/tour.ipynb

# Each test has its folder's name as a marker. For other tests: make test TESTS="safety or browser"
TESTS ?= unit or replay or mechanism
test: $(VENV)/.has-dev
	$(PYTEST) -m "$(TESTS)" $(ARGS)

test-fast: $(VENV)/.has-dev
	$(PYTEST) -m "unit or replay" $(ARGS)

# Every test, and then those that can run on the other Pythons and on the older releases of torch.
test-all: $(VENV)/.has-dev lint test-c
	$(PYTEST)
	$(PYTHON) scripts/versions.py --all
	$(PYTHON) scripts/torch_versions.py

# Runs the cases again, to make the recordings that tests/replay replays.
recordings: $(VENV)/.has-dev
	$(BIN)/python tests/replay/record.py $(ARGS)

# With the Python at hand, which needs torch, numpy, psutil and pytest. Nothing is installed into it.
# DEVICE is cuda, xpu, mps or cpu; by default, whichever GPU there is. For a machine with no registry, bring .whl.
DEVICE ?= gpu
test-gpu: gpu-wheels
	-$(PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH="$$(printf '%s:' $(CURDIR)/.whl/*-none-any.whl)$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" \
	    LEAKMAGIC_TEST_DEVICE=$(DEVICE) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	    $(PYTHON) -m pytest --noconftest tests/live/test_gpu.py $(ARGS)

gpu-wheels:
	@$(PYTHON) -c 'import graphviz, objgraph' 2>/dev/null || ls .whl/graphviz-*.whl .whl/objgraph-*.whl >/dev/null 2>&1 || \
	    $(PYTHON) -m pip download --quiet --retries 0 --no-deps --only-binary :all: --dest .whl graphviz objgraph || \
	    { echo "Run 'make gpu-wheels' where pip has a registry, and bring the folder .whl here." >&2; exit 1; }

# Older releases of torch, or some of them: make test-torch ARGS="2.1.2"
test-torch:
	$(PYTHON) scripts/torch_versions.py $(ARGS)

# The C walk, built with warnings as errors and run under the address and undefined-behaviour sanitizers.
test-c: $(VENV)/.has-dev
	rm -rf build/sanitized && mkdir -p build/sanitized && cp -R leakmagic build/sanitized
	$(CC) -std=c99 -O2 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all -shared -fPIC \
	    -I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
	    leakmagic/heap/_walk.c -o build/sanitized/leakmagic/heap/_walk.abi3.so
	cd build/sanitized && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 \
	    PYTHONMALLOC=malloc $(BIN)/python -m pytest -q --capture=sys ../../tests/unit/heap/test_walk.py

# The version-sensitive tests on the oldest and the newest Python, or on another Python and IPython:
# make test-versions ARGS="3.12 8"
test-versions:
	$(PYTHON) scripts/versions.py $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-dev
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/rewind.py

pictures: $(VENV)/.has-dev
	$(BIN)/python scripts/pictures.py

# torch goes first, by exact version, so that no other package picks a release for it.
$(VENV)/.has-torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml setup.py leakmagic/heap/_walk.c $(VENV)/.has-torch
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
