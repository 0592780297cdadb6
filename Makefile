PYTHON ?= python3
BIN := .venv/bin
# Tests spend much of their time waiting for the daemon, so two can share a core.
JOBS ?= $(shell expr 2 \* $$(nproc))
CSRC := $(wildcard csrc/*.c csrc/*.h)
C_TESTS := tests/host tests/daemon/test_hotplug.py tests/health/test_pushed.py
SANITIZE := -g -fsanitize=address,undefined -fno-sanitize-recover=all
PROTOC := $(BIN)/python -m grpc_tools.protoc -Isrc $(wildcard src/fastdp/api/*.proto)

.PHONY: demo test jitter lint sanitize fuzz packaging bench soak image wheel e2e protos lock clean

demo: .venv/installed
	@$(BIN)/fastdp demo

test: .venv/installed
	$(BIN)/python -m compileall -q src # or, under PYTHONDONTWRITEBYTECODE, each daemon would
	$(BIN)/pytest -p no:benchmark -n $(JOBS) --maxprocesses 8 --dist worksteal $(ARGS)

# The test that is left out restarts the kubelet a thousand times, which would take too long.
jitter: .venv/installed
	mkdir -p build && $(CC) -O2 -Wall -Wextra -Werror -shared -fPIC tests/jitter.c -o build/jitter.so
	LD_PRELOAD=$(CURDIR)/build/jitter.so $(BIN)/pytest -p no:benchmark -n 8 --dist worksteal \
	  --timeout 480 -k 'not flat_resources' $(ARGS)

bench: .venv/installed build/go/judge build/go/baseline
	$(BIN)/python -m compileall -q src # as in the image
	PEER=$(abspath $(PEER)) NVIDIA_PEER=$(abspath $(NVIDIA_PEER)) \
	  $(BIN)/pytest benchmarks -q --show-capture=no \
	  --benchmark-columns=min,median,max,rounds $(ARGS)

soak: .venv/installed
	$(BIN)/pytest tests/soak.py -q --show-capture=no $(ARGS)

lint: .venv/lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tests/boundaries.py
	$(BIN)/hadolint Dockerfile
	rm -rf build/protos && mkdir -p build/protos
	$(PROTOC) --python_out=build/protos --pyi_out=build/protos
	for made in build/protos/fastdp/api/*; do cmp $$made src/fastdp/api/$${made##*/} || exit; done

# The C code with warnings as errors, and the tests that reach it, under ASan and UBSan.
# It builds from a copy, or a later `pip install .` would reuse the instrumented objects.
sanitize: .venv/installed
	rm -rf build/sanitize && mkdir -p build/sanitize/source
	cp -r csrc src setup.py pyproject.toml README.md build/sanitize/source
	CFLAGS="$(SANITIZE) -Werror" LDFLAGS="$(SANITIZE)" \
	  $(BIN)/pip install --quiet --no-deps --target build/sanitize build/sanitize/source
	ldd build/sanitize/fastdp/_devscan*.so | grep libasan
	PYTHONPATH=$(CURDIR)/build/sanitize LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) \
	  ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q $(C_TESTS)

# The parsers under libFuzzer, ASan and UBSan. ARGS replaces the default of a minute.
fuzz:
	mkdir -p build/fuzz/corpus
	clang $(SANITIZE) -fsanitize=fuzzer -O1 -Wall -Wextra -Werror -Icsrc \
	  tests/fuzz/parse.c csrc/parse.c -o build/fuzz/parse
	cd build/fuzz && ./parse -dict=../../tests/fuzz/parse.dict -max_len=2048 -len_control=0 \
	  -verbosity=0 -print_final_stats=1 $(or $(ARGS),-max_total_time=60 corpus)

packaging: .venv/installed
	tests/packaging.sh

image:
	tests/e2e/lab/image.sh build/image.tar

wheel:
	tests/e2e/lab/wheel.sh

e2e: .venv/installed
	tests/e2e/run $(ARGS)

protos: .venv/lint
	$(PROTOC) --python_out=src --pyi_out=src

# What the image installs. Versions stay as they are unless ARGS has --upgrade.
lock: | $(BIN)/python
	$(BIN)/pip install --quiet uv
	echo 'setuptools>=70.1' | $(BIN)/uv pip compile --quiet pyproject.toml - --universal \
	  --python-version 3.11 --generate-hashes --custom-compile-command 'make lock' \
	  --output-file requirements.lock $(ARGS)

clean:
	rm -rf .venv build dist src/*.egg-info src/fastdp/*.so

# The benchmarks' Go programs. They build offline from Debian's packages, which .ci/run lists.
build/go/%: benchmarks/%/main.go build/go/src/fastdp/api
	CGO_ENABLED=0 GO111MODULE=off GOPATH=$(CURDIR)/build/go:/usr/share/gocode go build -o $@ $<

build/go/src/fastdp/api: src/fastdp/api/deviceplugin.proto
	mkdir -p $@
	protoc -I$(<D) $(foreach to,go go-grpc,--$(to)_out=M$(<F)=fastdp/api:build/go/src) $(<F)
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py csrc/build.py $(CSRC) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test]'
	@touch $@

.venv/lint: pyproject.toml | .venv/installed
	$(BIN)/pip install --quiet --editable '.[lint]'
	@touch $@
