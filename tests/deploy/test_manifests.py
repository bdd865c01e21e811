"""The Helm chart and the alert rules, as their own tools see them."""

import re
import subprocess

from tests.cluster.harness import PTCD, ROOT
from tests.deploy.checkers import run_checker

CHART = ROOT / "deploy/helm/ptcd"


def test_the_chart_is_well_formed_and_passes_only_flags_that_exist():
    assert "0 chart(s) failed" in run_checker("helm", "lint", CHART, "--set=example.enabled=true")
    rendered = run_checker("helm", "template", "ptcd", CHART, "--set=example.enabled=true")
    assert re.findall(r"^kind: (\w+)", rendered, re.M) == ["DaemonSet", "Job", "Job"]
    flags = re.findall(r'^ +- "?(--[\w-]+)=', rendered, re.M)
    usage = subprocess.check_output([PTCD, "--help"], text=True)
    assert len(flags) > 10 and all(f"{flag} " in usage for flag in flags)


def test_alerts_fire_for_unprotected_state_and_a_stuck_rescale_only():
    assert "SUCCESS" in run_checker(
        "promtool", "test", "rules", ROOT / "tests/deploy/alerts_test.yml"
    )
