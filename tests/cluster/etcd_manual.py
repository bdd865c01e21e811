"""Runs the commands of docs/etcd.md as they are written."""

import os
import re
import subprocess
from pathlib import Path

from tests.cluster.harness import ROOT


def run_documented(heading: str, folder: Path, **variables: object) -> None:
    """Runs the first shell block under that heading of docs/etcd.md."""
    section = (ROOT / "docs/etcd.md").read_text().split(f"# {heading}\n")[1]
    script = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    subprocess.run(["bash", "-euc", script], cwd=folder, env=environment, check=True, timeout=120)
