#!/usr/bin/env bash
# Makes a virtual environment, then runs ruff, mypy, import-linter and pytest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VENV:-.venv-check}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --constraint tools/constraints.txt --editable ".[dev]"

"$venv/bin/ruff" check .
"$venv/bin/ruff" format --check .
"$venv/bin/mypy"
"$venv/bin/lint-imports" --no-cache

# Ray, MLflow and W&B contact outside addresses, so the tests get a network with nothing but loopback. Without one,
# those marked `sealed` are skipped.
sealed=(tools/sealed.sh)
tools/sealed.sh true 2>/dev/null || sealed=(env)
"${sealed[@]}" "$venv/bin/python" -m pytest --numprocesses 2 --dist loadgroup "$@"
