#!/usr/bin/env bash
# Builds the daemon and the C++ tests with a sanitizer, in build/asan or build/tsan, and runs those
# and the tests that drive real daemons hardest. Needs `scripts/setup.sh --dev`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

case "${1:-}" in
  asan)
    # Debian's gRPC has no type information for some of its classes.
    flags="-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all"
    tests=.
    ;;
  tsan)
    flags="-fsanitize=thread -Wno-tsan"
    tests='store|fetch|agreement|catalog|datasets|indexer|mount|job'
    export TSAN_OPTIONS="suppressions=$PWD/tests/tsan.supp halt_on_error=1 ${TSAN_OPTIONS:-}"
    ;;
  *) echo "usage: scripts/sanitize.sh asan|tsan" >&2; exit 2 ;;
esac

build=$PWD/build/$1
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DPTC_BUILD_TESTS=ON -DPTC_GPU=OFF \
  -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS="-O0 -g1 -DNDEBUG $flags" >/dev/null
cmake --build "$build" --parallel "$(nproc)"
ctest --test-dir "$build" --output-on-failure --no-tests=error -R "$tests"
PTC_BUILD_DIR=$build build/venv/bin/python -m pytest \
  tests/cluster/test_{copies,launcher,rescale,snapshots}.py
