#!/usr/bin/env bash
# Makes the fixtures of a release, which tests/compatibility then holds every later commit to.
# BIN_DIR has that commit's ptcd and ptcctl; without it they are built, which takes some minutes.
# Needs `scripts/setup.sh --dev`, and /dev/fuse.
set -euo pipefail

if (($# < 1 || $# > 2)); then
  echo "usage: scripts/make_fixtures.sh COMMIT [BIN_DIR]" >&2
  exit 2
fi
programs=${2:+$(realpath -e "$2")}
cd "$(dirname "${BASH_SOURCE[0]}")/.."
commit=$(git rev-parse --short=7 --verify "$1^{commit}")

source=$(realpath "$(mktemp -d)")
trap 'rm -rf "$source"' EXIT
git archive "$commit" | tar -x -C "$source"
[[ -n $programs ]] || programs=$(scripts/build_release.sh "$commit")
mkdir "$source/build"
ln -s "$programs" "$source/build/bin"

export PTC_BUILD_DIR=$source/build PYTHONPATH=$source/client/python
build/venv/bin/python -c 'import pathlib, sys
from tests.compatibility.releases import generate_messages
generate_messages(pathlib.Path(sys.argv[1]))' "$source"
out=tests/compatibility/fixtures/$commit
build/venv/bin/python -m tests.compatibility.make_fixtures "$source" "$out" >/dev/null
du -h "$out"/*
