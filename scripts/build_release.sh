#!/usr/bin/env bash
# Builds ptcd and ptcctl of an earlier commit, unless that has been done, and prints their folder.
# The first time takes some minutes. Needs `scripts/setup.sh`, and that commit in git's history.
set -euo pipefail

if (($# != 1)); then
  echo "usage: scripts/build_release.sh COMMIT" >&2
  exit 2
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! commit=$(git rev-parse --quiet --short=7 --verify "$1^{commit}"); then
  echo "this checkout lacks commit $1; if it is shallow, run 'git fetch --unshallow'" >&2
  exit 1
fi
programs=$PWD/build/releases/$commit

if [[ ! -d $programs ]]; then
  mkdir -p build/releases
  # Beside the result, so that it appears whole, by a rename.
  source=$(realpath "$(mktemp -d -p build/releases)")
  trap 'rm -rf "$source"' EXIT
  git archive "$commit" | tar -x -C "$source"
  # With the flags of the build here, so that ccache has whatever has not changed since.
  werror=$(sed -n 's/^PTC_WERROR:BOOL=//p' build/CMakeCache.txt)
  cmake -S "$source" -B "$source/build" -G Ninja --log-level=WARNING -DPTC_WERROR="$werror" >&2
  cmake --build "$source/build" --parallel "$(nproc)" --target ptcd ptcctl >&2
  mv -T "$source/build/bin" "$programs"
fi
echo "$programs"
