#!/usr/bin/env bash
# Runs the tests that take too long for .ci/run, or need another Python or PyTorch.
# Arguments name the parts to run. The default is: slow oldest newest.
#   slow     the tests marked slow, in build/venv
#   oldest   the oldest PyTorch that ptc supports
#   newest   the newest PyTorch, Megatron Core and JAX, and torchtitan, on Python 3.12
#   2.12     any other version of PyTorch, by its number
# Each environment is made once, under build/envs. A part that fails does not stop the others.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

oldest_torch=2.10
# What runs on each other PyTorch: the client's tests, and each adapter's main ones.
quick_tests=(
  tests/client/test_python_t*.py
  tests/client/test_state_*.py
  tests/cluster/test_training.py::test_one_model_goes_through_every_kind_of_parallelism
  tests/frameworks/test_accelerate.py::test_trains_as_the_unchanged_script_on_two_three_and_one_ranks
  tests/frameworks/test_deepspeed.py::test_the_import_is_the_only_change
  tests/frameworks/test_lightning.py::test_a_classifier_goes_through_two_three_and_one_ranks_and_a_crash
  tests/frameworks/test_lightning.py::test_fsdp2_goes_through_two_three_and_one_ranks_and_a_crash
  tests/frameworks/test_megatron.py::test_the_distributed_optimizer_on_every_axis
  tests/frameworks/test_transformers.py::test_language_model_with_logs_evaluations_checkpoints_and_callbacks
  tests/frameworks/test_transformers.py::test_fsdp2
)
newest_jax_test=tests/frameworks/test_jax.py::test_training_goes_on_through_two_three_and_one_processes

fail() {
  echo "test-frameworks: $*" >&2
  exit 1
}

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

# create_python FOLDER PYTHON [TORCH]
# conda-forge has CPU builds of PyTorch, a tenth the size of the CUDA builds that pip installs.
create_python() {
  local folder=$1 python=$2 torch=${3:-} conda
  if compgen -G "$folder/*.installed" >/dev/null; then return 0; fi
  echo "test-frameworks: making $folder"
  rm -rf "$folder"
  if conda=$(find_conda); then
    local create=("$conda" create -q -y -p "$PWD/$folder" --override-channels -c conda-forge
      "python=$python" pip)
    if [[ -n $torch ]] && "${create[@]}" numpy "pytorch=$torch.*=cpu*"; then return 0; fi
    rm -rf "$folder"
    "${create[@]}" && return 0
    rm -rf "$folder"
  fi
  "python$python" -m venv "$folder" || fail "$folder needs python$python or micromamba"
}

# install_requirements FOLDER NAME REQUIREMENTS
install_requirements() {
  local python=$1/bin/python file=$1/$2.txt
  [[ -f $file.installed && $(<"$file.installed") == "$3" ]] && return 0
  echo "$3" >"$file"
  # The tests import few of these modules, and Python compiles those when it meets them.
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install -q --no-compile --no-warn-conflicts \
    -r "$file" || fail "pip could not install the packages in $file"
  echo "$PWD/client/python" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/ptc.pth"
  mv "$file" "$file.installed"
}

# The frameworks of build/venv, on another PyTorch.
requirements_with_torch() {
  echo "torch==$1.*"
  grep -hvE '^(#|(torch|mypy|ruff|types-protobuf)([=<>]|$))' scripts/requirements{,-dev}.txt
}

install() {
  local folder=build/envs/$1 torch=${1/oldest/$oldest_torch}
  case $1 in
    slow) ;;
    newest)
      create_python "$folder" 3.12
      install_requirements "$folder" torchtitan "$(<scripts/requirements-torchtitan.txt)"
      install_requirements "$folder" requirements "$(<scripts/requirements-newest.txt)"
      ;;
    *)
      create_python "$folder" 3.11 "$torch"
      install_requirements "$folder" requirements "$(requirements_with_torch "$torch")"
      ;;
  esac
}

run_tests() {
  local python=build/envs/$1/bin/python
  case $1 in
    slow) build/venv/bin/python -m pytest -m slow --ignore-glob='*torchtitan*' ;;
    newest)
      local status=0
      "$python" -m pytest "${quick_tests[@]}" "$newest_jax_test" || status=$?
      "$python" -m pytest -m slow tests/frameworks/test_torchtitan*.py && return "$status"
      ;;
    *) "$python" -m pytest "${quick_tests[@]}" ;;
  esac
}

parts=("$@")
((${#parts[@]})) || parts=(slow oldest newest)
for part in "${parts[@]}"; do
  [[ $part =~ ^(slow|oldest|newest|[0-9]+\.[0-9]+)$ ]] || {
    echo "usage: scripts/test-frameworks.sh [slow | oldest | newest | MAJOR.MINOR]..." >&2
    exit 2
  }
done

scripts/setup.sh --dev
# The environments come without bytecode, and compiling PyTorch for every process takes long.
unset PYTHONDONTWRITEBYTECODE
failed=()
for part in "${parts[@]}"; do
  echo "test-frameworks: $part"
  install "$part"
  run_tests "$part" || failed+=("$part")
done
((${#failed[@]} == 0)) || fail "tests failed in: ${failed[*]}"
echo "test-frameworks: passed: ${parts[*]}"
