#!/usr/bin/env bash
# wheel.sh: builds a wheel of the working tree, and installs it as an operator would: in a virtual
# environment of its own, outside the checkout. The cluster's tests run `kubectl fastdp` from there.
set -euo pipefail
cd "$(dirname "$0")/../../.."
venv=${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/fastdp-lab}/laptop
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git ls-files -co --exclude-standard csrc src setup.py pyproject.toml README.md | xargs cp --parents -t "$work"
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" wheel --quiet --no-deps --wheel-dir "$work/dist" "$work"
"$venv/bin/pip" uninstall --quiet --yes fastdp 2>/dev/null
"$venv/bin/pip" install --quiet "$work"/dist/*.whl
