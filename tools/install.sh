#!/usr/bin/env bash
# Makes the virtual environment that tools/check.sh uses, or brings it up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VENV:-.venv-check}
# The pip that comes with Python 3.11 takes half as long again to install these packages.
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv --upgrade-deps "$venv"
install=("$venv/bin/python" -m pip install --quiet --no-compile --constraint tools/constraints.txt)

# The tests of runs in a bucket need an S3 server. Without one they are skipped.
if ! command -v minio >/dev/null && [ ! -x "$venv/minio/bin/minio" ] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$(realpath "$venv")/minio" --channel conda-forge minio-server &
    minio=$!
fi
# pip unpacks on one core. So a second one takes the largest packages that torch does not need.
if [ ! -x "$venv/bin/torchrun" ]; then
    "${install[@]}" --no-deps pyspark ray pyarrow opencv-python-headless wandb transformers mypy ruff &
    large=$!
    "${install[@]}" --no-warn-conflicts torch torchvision
    wait "$large"
fi
"${install[@]}" --editable ".[dev]"
[ -z "${minio:-}" ] || wait "$minio"
