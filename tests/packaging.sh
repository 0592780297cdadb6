#!/usr/bin/env bash
# A wheel, an sdist and a git URL of HEAD must each give a fastdp that works outside the checkout.
set -euo pipefail
repo=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone -q "$repo" clone
"$repo/.venv/bin/python" -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf clone

for source in dist/*.whl dist/*.tar.gz "git+file://$repo"; do
  "$repo/.venv/bin/python" -m venv --clear venv
  venv/bin/pip install --quiet "$source"
  venv/bin/fastdp demo >demo.log
  venv/bin/kubectl-fastdp --version >/dev/null
  ls venv/lib/*/site-packages/fastdp/py.typed >/dev/null
  echo "works: $source"
done
