#!/usr/bin/env bash
# Runs the GPU tests and a short benchmark, five minutes for each, and prints each result as it comes.
# It runs from a checkout that is not installed, and needs neither simplejpeg nor lmdb. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This needs a CUDA device.")'
status=0
timeout 300 "$python" -m pytest --gpu --verbose --tb short --numprocesses auto --maxprocesses 8 --timeout 120 || status=$?
timeout 290 "$python" tools/benchmark.py gpu --rounds 2 --steps 30 "$@" || status=$?
exit "$status"
