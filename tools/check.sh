#!/usr/bin/env bash
# Makes a virtual environment, then runs ruff, mypy, import-linter and pytest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VENV:-.venv-check}
tools/install.sh
# Python compiles just the modules that are imported, and keeps them for the hundreds of processes that the tests start.
unset PYTHONDONTWRITEBYTECODE

"$venv/bin/ruff" check .
"$venv/bin/ruff" format --check .
"$venv/bin/lint-imports" --no-cache
"$venv/bin/mypy" &  # it takes one core for a minute, so the first tests start beside it
mypy=$!

# One test compares with timm's weights, and will find them only in the cache.
if [ -n "${TOWERFLOW_IMAGENET_SAMPLE:-}" ]; then
    "$venv/bin/python" -c 'from huggingface_hub import hf_hub_download as get; get("timm/resnet18.a1_in1k", "model.safetensors")' ||
        echo "timm's weights could not be downloaded, so their test will be skipped."
fi

PATH=$PATH:$(realpath "$venv")/minio/bin

# Ray, MLflow and W&B contact outside addresses, so the tests get a network with nothing but loopback. Without one,
# those marked `sealed` are skipped.
sealed=(tools/sealed.sh)
tools/sealed.sh true 2>/dev/null || sealed=(env)
# Three processes keep two cores busy, as many tests wait for a timeout or for another process.
pytest=("${sealed[@]}" "$venv/bin/python" -m pytest --numprocesses 3 --dist loadgroup)
# A simulated GPU cannot be taken out of a process again, so those tests have a run of their own. The arguments may
# leave either run with no test, which pytest reports as 5.
gpu=0 others=0
"${pytest[@]}" --gpu "$@" || gpu=$?
wait "$mypy"
"${pytest[@]}" --deselect tests/gpu/ "$@" || others=$?
[[ "$gpu $others" =~ ^(0\ [05]|5\ 0)$ ]]
