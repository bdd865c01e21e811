#!/usr/bin/env bash
# Runs the tests of faults and upgrades that are too slow for scripts/test.sh: those marked `stress`.
# Arguments go to pytest. Needs root, for network namespaces.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh --dev
build/venv/bin/python -m pytest -m stress "$@"
