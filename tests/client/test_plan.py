"""ptcctl plan and ptcctl spec, which need no daemon."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.cluster.harness import PTCCTL, ROOT

SHARED = ROOT.parent / "shared"
CASES_FILE = SHARED / "cases" / "plans.json"
NO_CASES = pytest.param(None, marks=pytest.mark.skip(reason=f"{CASES_FILE} is absent"), id="all")
CASES = (
    [pytest.param(case, id=case["name"]) for case in json.loads(CASES_FILE.read_text())]
    if CASES_FILE.exists()
    else [NO_CASES]
)

GIB = 1 << 30
SPEC = {
    "rules": [{"match": "w", "split": [{"axis": "tp", "dim": 0}]}],
    "tensors": [{"name": "w", "dtype": "U8", "shape": [4, GIB]}],
}
ORIGIN = "--from-mesh tp=2 --from-devices a:0,b:0"


def ptcctl(command):
    return subprocess.run([PTCCTL, *command.split()], capture_output=True, text=True, timeout=120)


def result_of(command):
    result = ptcctl(f"{command} --json")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.fixture
def write(tmp_path):
    def write(spec, name="spec.json"):
        path = tmp_path / name
        path.write_bytes(spec if isinstance(spec, bytes) else json.dumps(spec).encode())
        return path

    return write


@pytest.mark.parametrize("case", CASES)
def test_matches_exhaustive_search_to_the_byte(case, write):
    tool = [sys.executable, SHARED / "tools" / "model_spec.py", case["model"]]
    spec = write(subprocess.check_output(tool + ["--fsdp"] * case["fsdp"]))
    command = (
        f"plan --spec {spec} --from-mesh {case['from_mesh']} --from-devices {case['from_devices']} "
        f"--mesh {case['mesh']} --devices {case['devices']}"
    )
    if case["lost"]:
        command += f" --lost {','.join(case['lost'])}"
    for placement in ("best", "fixed"):
        plan = result_of(f"{command} --placement {placement}")
        assert plan["network_bytes"] == case[f"{placement}_network_bytes"]
        assert plan["state_bytes"] == case["state_bytes"]
        assert plan["full_reload_bytes"] == case["full_reload_bytes"]
        for key in ("send_bytes", "receive_bytes"):
            assert sum(node[key] for node in plan["nodes"]) == plan["network_bytes"]


def test_prints_bytes_links_and_ranks_for_a_person(write):
    flags = "--mesh tp=4 --devices c:0-1,a:0-1 --link-speed 2GiB/s,c=1GiB/s"
    assert ptcctl(f"plan --spec {write(SPEC)} {ORIGIN} {flags}").stdout.splitlines() == [
        "State:          4.0 GiB",
        "A full reload:  4.0 GiB",
        "Between nodes:  2.0 GiB",
        "Placement:      optimal",
        "Kept in place:  2.0 GiB",
        "Time:           2 s predicted, 2 s at the least",
        "New mesh:       tp=4",
        "",
        "NODE  SENDS    RECEIVES",
        "b     2.0 GiB  0 B",
        "c     0 B      2.0 GiB",
        "a     0 B      0 B",
        "",
        "BUSIEST LINKS  BYTES",
        "b -> c         2.0 GiB",
        "",
        "RANKS  DEVICES",
        "0-1    a:0-1",
        "2-3    c:0-1",
    ]


def test_says_when_the_placement_is_not_proven_optimal(write):
    devices = ",".join(f"n{node}:0" for node in range(11))
    command = f"plan --spec {write(SPEC)} {ORIGIN} --mesh tp=13 --devices {devices},a:0-1"
    assert "not proven optimal" in ptcctl(command).stdout
    assert result_of(command)["optimal"] is False


def test_without_a_mesh_takes_the_specs_or_changes_dp(write):
    command = f"plan --spec {write(SPEC | {'meshes': {'3': 'tp=3'}})} {ORIGIN}"
    assert result_of(f"{command} --devices a:0-2")["mesh"] == "tp=3"
    plan = result_of(f"{command} --devices a:0-3")
    assert plan == plan | {
        "mesh": "dp=2,tp=2",
        "kept_bytes": 2 * GIB,
        "predicted_seconds": None,
        "busiest_links": [{"source": "b", "receiver": "a", "bytes": 2 * GIB}],
    }


def test_plans_from_one_set_of_rules_to_another(write):
    columns = write({"rules": [{"match": "w", "split": [{"axis": "tp", "dim": 1}]}]}, "new.json")
    plan = result_of(f"plan --from-spec {write(SPEC)} --spec {columns} {ORIGIN} --devices a:0,b:0")
    assert plan["network_bytes"] == 2 * GIB


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_a_spec_saved_on_windows(write, encoding):
    text = json.dumps(SPEC, indent=1).replace("\n", "\r\n").replace("U8", "float32")
    plan = result_of(f"plan --spec {write(text.encode(encoding))} {ORIGIN} --devices a:0-1")
    assert plan["state_bytes"] == 16 * GIB


def test_warns_of_a_rule_that_matches_nothing(write):
    spec = write(SPEC | {"rules": [{"match": "typo"}]})
    result = ptcctl(f"plan --spec {spec} {ORIGIN} --devices a:0-1 --json")
    assert json.loads(result.stdout)["network_bytes"] == 0
    assert result.stderr == f"ptcctl: warning: spec {spec}: rules[0] ('typo') matches no tensor\n"


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral,layers=2", "megatron-gpt"])
def test_a_printed_builtin_spec_plans_as_the_builtin_does(write, name):
    change = f"{ORIGIN} --mesh pp=2,ep=2,tp=2 --devices a:0-3,b:0-3"
    plan = result_of(f"plan --spec builtin:{name} {change}")
    assert 0 < plan["network_bytes"] < plan["full_reload_bytes"]
    printed = write(ptcctl(f"spec builtin:{name}").stdout.encode())
    assert result_of(f"plan --spec {printed} {change}") == plan


@pytest.mark.parametrize(
    ("spec", "flags", "message"),
    [
        (SPEC, "--devices a:0-1 --lost b", "no surviving copy of 'w' [2:4, 0:1073741824]"),
        (SPEC, "--devices a:0-1 --lost z", "the lost node 'z' had none"),
        (SPEC, "--devices a:0-2", "nearest counts that work are 2 and 4"),
        (SPEC, "--devices a:0-2 --mesh tp=4", "mesh tp=4 needs 4 devices, but 3 are listed"),
        (SPEC, "--devices a:0-1 --link-speed 25", "write a speed as 25GB/s"),
        (SPEC, "--devices a:0-1 --link-speed a=1GB/s", "one speed for all nodes"),
        (SPEC, "--devices a:0-1 --link-speed 1GB/s,z=1GB/s", "no device is on node 'z'"),
        ({"rules": []}, "--devices a:0-1", "the spec lists no tensors"),
        ({"rule": []}, "--devices a:0-1", "spec.json: unknown key 'rule'"),
        (b"\x89PNG\xff\n", "--devices a:0-1", "not valid JSON: line 1"),
    ],
)
def test_bad_input_gets_one_message(write, spec, flags, message):
    result = ptcctl(f"plan --spec {write(spec)} {ORIGIN} {flags}")
    assert (result.returncode != 0, result.stdout) == (True, "")
    [line] = result.stderr.splitlines()
    assert message in line


def test_a_plan_draws_itself_as_one_page(write, tmp_path):
    page = tmp_path / "plan.html"
    result_of(f"plan --spec {write(SPEC)} {ORIGIN} --mesh tp=1 --devices c:0 --html {page}")
    text = page.read_text()
    drawing = ElementTree.fromstring(text[text.index("<svg") : text.index("</svg>") + 6])
    assert [path.findtext("title") for path in drawing.iter("path")] == [
        "a to c: 2.0 GiB",
        "b to c: 2.0 GiB",
    ]
    boxes = [[line.text for line in box.iter("text")] for box in drawing.iter("g")]
    assert boxes[0] == ["a", "rank 0", "sends 2.0 GiB"]
    assert boxes[-1] == ["c", "rank 0", "gets 4.0 GiB"]
    assert not any(word in text for word in ("<script", "src=", "href=", "url("))

    refused = ptcctl(f"plan --spec {write(SPEC)} {ORIGIN} --devices c:0-1 --html {tmp_path}/no/x")
    assert refused.returncode == 1 and "No such file" in refused.stderr


def test_a_huge_spec_of_empty_tensors_is_refused_within_2_gib(write):
    path = write(b'{"tensors": [' + b"{}," * (20 << 20) + b"{}]}")
    command = ["prlimit", f"--as={2 * GIB}", PTCCTL, "plan", "--spec", path, *ORIGIN.split()]
    result = subprocess.run([*command, "--devices=c:0-1"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "tensors: has more than 1048576 items" in result.stderr
