"""Other projects' programs that check our files."""

import shutil
import subprocess

import pytest

from tests.cluster.harness import ROOT


def run_checker(name, *arguments, **options):
    program = shutil.which(name, path=ROOT / "build/checkers/bin") or shutil.which(name)
    if program is None:
        pytest.skip(f"{name} could not be downloaded")
    result = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
