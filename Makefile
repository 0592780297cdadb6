PYTHON ?= python3
BIN := .venv/bin
CSRC := $(wildcard csrc/*.c csrc/*.h)
PROTOC := $(BIN)/python -m grpc_tools.protoc -Isrc $(wildcard src/fastdp/api/*.proto)

.PHONY: demo test lint bench e2e protos clean

demo: .venv/installed
	@$(BIN)/fastdp demo

test: .venv/installed
	$(BIN)/pytest $(ARGS)

bench: .venv/installed
	$(BIN)/pytest benchmarks -q $(ARGS)

lint: .venv/lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	rm -rf build/protos && mkdir -p build/protos
	$(PROTOC) --python_out=build/protos --pyi_out=build/protos
	for made in build/protos/fastdp/api/*; do cmp $$made src/fastdp/api/$${made##*/} || exit; done

e2e: .venv/installed
	tests/e2e/run $(ARGS)

protos: .venv/lint
	$(PROTOC) --python_out=src --pyi_out=src

clean:
	rm -rf .venv build dist src/*.egg-info src/fastdp/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py csrc/build.py $(CSRC) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@

.venv/lint: pyproject.toml | .venv/installed
	$(BIN)/pip install --quiet --editable '.[lint]'
	@touch $@
