#!/usr/bin/env bash
# Runs the linters on all code. Needs `scripts/setup.sh --dev`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

files '*.cc' '*.h' | xargs -0 clang-format-22 --dry-run --Werror
files '*.cc' '*.h' | xargs -0 build/venv/bin/python scripts/check_layers.py
files '*.sh' '*.sbatch' .ci/run deploy/debian | xargs -0 shellcheck
build/venv/bin/ruff format --check --quiet
build/venv/bin/ruff check --quiet
build/venv/bin/python -m mypy
files '*.cc' | xargs -0 -n 1 -P "$(nproc)" clang-tidy-22 -p build --quiet
echo "lint: clean"
