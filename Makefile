# The front door. Every target sets up what it needs; README.md lists the variables.

PYTHON_FOR_VENV ?= python3
VENV := .venv
GPUBAKE := $(VENV)/bin/gpubake
PYTEST := $(VENV)/bin/pytest --numprocesses=2 --dist=worksteal

# $(call flag,--name,VARIABLE) passes a make variable to gpubake as one word, whatever it holds.
# Only the command line counts: CI images often have an ARCH or PYTHON of their own in the environment.
flag = $(if $(and $(findstring command,$(origin $2)),$(value $2)),$1 '$(subst ','\'',$(value $2))')

STACK_FLAG = $(call flag,--stack,STACK)
PLATFORM_FLAGS = $(call flag,--arch,ARCH) $(call flag,--cuda,CUDA) $(call flag,--python,PYTHON) $(call flag,--base,BASE)
TARGET_FLAGS = $(PLATFORM_FLAGS) $(call flag,--release,RELEASE) $(call flag,--gpu,GPU) $(call flag,--with,WITH) \
	$(call flag,--without-rule,WITHOUT_RULE) $(call flag,--source,SOURCE)

.PHONY: image lock render release reproduce doctor clean test test-all lint bench

image: $(VENV)/.run
	@$(GPUBAKE) image $(STACK_FLAG) $(TARGET_FLAGS) $(ARGS)

lock render: $(VENV)/.run
	@$(GPUBAKE) $@ $(STACK_FLAG) $(if $(strip $(TARGET_FLAGS)),$(TARGET_FLAGS),--all) $(ARGS)

release: $(VENV)/.run
	@$(GPUBAKE) release $(STACK_FLAG) $(call flag,--repository,REPOSITORY) $(TARGET_FLAGS) $(ARGS)

reproduce: $(VENV)/.run
	@$(GPUBAKE) reproduce $(call flag,,FROM) $(STACK_FLAG) $(PLATFORM_FLAGS) $(call flag,--source,SOURCE) $(ARGS)

doctor clean: $(VENV)/.run
	@$(GPUBAKE) $@ $(if $(filter doctor,$@),$(STACK_FLAG)) $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict builder

bench: $(VENV)/.dev
	@$(VENV)/bin/python -m compileall -q builder  # As an installed copy has it.
	@$(VENV)/bin/python -m benchmarks $(ROWS) $(ARGS)

$(VENV)/bin/pip:
	@$(PYTHON_FOR_VENV) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing gpubake into $(VENV)" >&2
	@$(VENV)/bin/pip install --quiet --editable . >&2
	@touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing gpubake and its test tools into $(VENV)" >&2
	@$(VENV)/bin/pip install --quiet --editable '.[dev]' >&2
	@touch $@ $(VENV)/.run
