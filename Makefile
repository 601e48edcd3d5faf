# `make run` and `make test` set up .venv on first use. PYTHON picks the interpreter (3.10 to 3.12).
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# A host with CANN or CUDA keeps the torch stack that it has. Beside torch_npu, torch does not import until CANN is sourced.
STACK := $(shell $(PYTHON) -c "import importlib.util as u; \
	print('npu' if u.find_spec('torch_npu') else 'cuda' if __import__('torch').cuda.is_available() else '')" 2>/dev/null)
ifeq ($(STACK),npu)
PACKAGES := -e .
else ifeq ($(STACK),cuda)
PACKAGES := -e '.[cuda]'
else
PACKAGES := torch==2.13.0 -e '.[ascend]'
# For Triton's compiler, and its interpreter, which fails on NumPy 2.4. A CUDA build of torch brings its own Triton.
TEST_TRITON := $(BIN)/pip show -q triton 2>/dev/null || $(BIN)/pip install -q triton==3.6.0 'numpy<2.4'
endif

.PHONY: run test faults lint

run: $(VENV)/.run
	$(BIN)/swiglu check

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8

# Not in CI: it runs pytest once for each fault.
faults: $(VENV)/.test
	$(BIN)/python tests/plant_faults.py

# mypy cannot follow an editable install's mapping of folders, so it reads a regular one.
lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install -q --no-deps --target build/typed .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p swiglu_kit

$(VENV)/.run: pyproject.toml
	$(PYTHON) -m venv $(VENV)
ifneq ($(STACK),)
	$(PYTHON) -c "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\n')" \
		> "$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")/host-stack.pth"
endif
	$(BIN)/pip install -q $(PACKAGES)
	touch $@

$(VENV)/.test: $(VENV)/.run
	$(BIN)/pip install -q -e '.[dev]'
	$(TEST_TRITON)
	touch $@
