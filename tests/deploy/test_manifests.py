"""The Helm chart and the alert rules, as their own tools see them."""

import json
import re
import subprocess

import pytest
import yaml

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


def test_each_documented_condition_fires_an_alert_with_its_remedy(tmp_path):
    docs = (ROOT / "docs/conditions.md").read_text()
    rows = re.findall(r"^\| `([a-z-]+)` \| (critical|warning) \| (.+) \| (.+) \|$", docs, re.M)
    rules = ROOT / "deploy/alerts.yml"
    alerted = re.findall(r'(ptcd_\w*condition)\{condition="([a-z-]+)"', rules.read_text())
    assert len(rows) > 10 and sorted(name for _, name in alerted) == sorted(row[0] for row in rows)

    metrics = {name: metric for metric, name in alerted}
    series, expectations = [], []
    for name, severity, summary, remedy in rows:
        subject = "training_job" if metrics[name] == "ptcd_job_condition" else "instance"
        for who, value in (name, 1), ("healthy", 0):
            labels = f'{subject}="{who}",condition="{name}",severity="{severity}"'
            series.append({"series": f"{metrics[name]}{{{labels}}}", "values": f"{value}+0x10"})
        alert = {
            "exp_labels": {"severity": severity, subject: name},
            "exp_annotations": {"summary": f"{name}: {summary}", "remedy": remedy},
        }
        title = "Ptcd" + name.title().replace("-", "")
        expectations.append({"alertname": title, "eval_time": "6m", "exp_alerts": [alert]})
    # A full catalog clears this gauge too, and must not pass for an unreachable one.
    gauge = 'ptcd_catalog_reachable{instance="catalog-refuses-writes"}'
    series.append({"series": gauge, "values": "0+0x10"})
    test = {"interval": "1m", "input_series": series, "alert_rule_test": expectations}
    path = tmp_path / "test.yml"
    path.write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    assert "SUCCESS" in run_checker("promtool", "test", "rules", path)


def daemon_pod(*settings):
    rendered = run_checker("helm", "template", "ptcd", CHART, *(f"--set={s}" for s in settings))
    return yaml.safe_load(rendered)["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("setting", "memory"),
    [
        ("memory=64GiB", "64Gi"),
        ("memory=200gb", "200G"),
        ("memory=8000kB", "8000k"),
        ("resources.requests.cpu=2", "64Gi"),
        ("resources.requests.memory=1Gi", "1Gi"),
    ],
)
def test_the_daemons_pod_requests_its_arenas_and_is_evicted_last(setting, memory):
    pod = daemon_pod(setting)
    assert pod["containers"][0]["resources"]["requests"]["memory"] == memory
    assert pod["priorityClassName"] == "system-node-critical"


def test_the_chart_can_listen_on_ipv6():
    arguments = daemon_pod("ipv6=true")["containers"][0]["args"]
    assert {"--listen=[::]:7420", "--metrics-listen=[::]:7421"} <= set(arguments)
