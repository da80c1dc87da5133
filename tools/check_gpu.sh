#!/usr/bin/env bash
# Runs the GPU tests and a short benchmark, five minutes for each. It needs the extras `dev` and `peers`.
# Arguments go to benchmark_gpu.py.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This needs a CUDA device.")'
status=0
timeout 300 "$python" -m pytest tests/gpu --quiet --numprocesses auto --maxprocesses 8 --timeout 120 || status=$?
timeout 290 "$python" tools/benchmark_gpu.py --rounds 2 --steps 30 "$@" || status=$?
exit "$status"
