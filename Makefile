PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := build/lowest
LOWEST_TESTS ?= $(addprefix tests/,columns formats plan sources steps scheduler loading \
  writing/test_shards.py teachers/test_forms.py teachers/test_cache.py teachers/test_endpoint.py \
  teachers/test_vllm.py)

.PHONY: demo quick test lint lowest bench protos

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

quick: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quick -r fE

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Tests the lowest versions that pyproject.toml allows, but for torch, which constraints.txt pins.
# Current releases of datasets and moto refuse those versions, so their tests are left out.
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip compile --quiet pyproject.toml --extra demo --extra huggingface \
	  --python $(LOWEST)/bin/python --resolution lowest-direct --only-binary :all: \
	  --excludes constraints.txt --output-file $(LOWEST)/versions.txt
	$(LOWEST)/bin/pip install --quiet --constraint constraints.txt \
	  --requirement $(LOWEST)/versions.txt --editable ".[torch]" \
	  fsspec pandas polars psutil pytest pytest-timeout torch-geometric webdataset
	$(LOWEST)/bin/python -m pytest --ignore tests/formats/test_protos.py \
	  --ignore-glob '*hugging_face*' --ignore tests/sources/test_items_in_bulk.py \
	  --ignore tests/sources/test_arrow_files.py --ignore tests/loading/test_stored_state.py \
	  --deselect tests/sources/test_tokens.py::test_an_object_store_is_read_by_range $(LOWEST_TESTS)

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/publish.py

# Use protoc 3.21, as Debian 12 has it: code from later ones refuses older protobuf runtimes.
protos:
	protoc -Iraydata_feed/formats=protos --python_out=. --pyi_out=. \
	  $(patsubst protos/%,raydata_feed/formats/%,$(wildcard protos/*.proto))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra of pyproject.toml that has been installed.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
