#!/usr/bin/env bash
# Installs the wheel in dist/, and then a git URL, into clean environments, and trains in each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

try_install() {
  echo "Installing $2"
  uv venv --quiet --python "$(command -v python)" "$1"
  uv pip install --quiet --python "$1" "$2"
  "$1/bin/python" -I "$checkout/tests/installation/installed.py" "$checkout"
}

wheel=$(echo "$checkout"/dist/*.whl)
try_install from-wheel "$wheel"

# Of the working tree, so that what is not yet committed is tried too.
git init --quiet repository
snapshot() { git --git-dir=repository/.git --work-tree="$checkout" -c user.name=test -c user.email= "$@"; }
snapshot add --all
snapshot commit --quiet --no-gpg-sign --no-verify --message=Snapshot
try_install from-git "git+file://$scratch/repository"

for cuda in 12 13; do
  for python in 3.11 3.12; do
    echo "${wheel}[cuda$cuda]" | uv pip compile - --quiet --python from-wheel/bin/python \
      --python-version $python --python-platform x86_64-manylinux_2_28 >resolved.txt
    for package in "cupy-cuda${cuda}x" "nvidia-nccl-cu$cuda" cuda-bindings dask-cuda nccl4py; do
      grep -q "^$package==" resolved.txt || { echo "cuda$cuda brings no $package on Python $python." >&2 && exit 1; }
    done
  done
  echo "The extra cuda$cuda resolves."
done
