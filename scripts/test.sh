#!/usr/bin/env bash
# Sets up if needed, then runs every test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh --dev
# Verbose, so that a test that skips shows its reason.
ctest --test-dir build --verbose --no-tests=error
build/venv/bin/python -m pytest "$@"
