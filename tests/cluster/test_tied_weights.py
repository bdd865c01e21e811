"""A file has a tied weight once, and pipeline stages each find it under their own name."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file, save_model

import ptc.torch
from tests.cluster import stages_script
from tests.cluster.harness import Cluster
from tests.cluster.launchers import Launchers
from tests.frameworks.rig import forking_python

TWO_RANKS, ONE_RANK = ("pp=2", "n0:0,n1:0"), ("pp=1", "n0:0")
SPEC = {"tied": [{"name": "head.weight", "to": "embed.weight"}]}


@pytest.fixture(scope="module")
def python():
    with forking_python() as command:
        yield command


@pytest.fixture
def cluster():
    with Cluster(nodes=2) as cluster:
        yield cluster


@pytest.fixture
def model():
    torch.manual_seed(7)
    return stages_script.Tiny()


def write_without(cluster, model, *names):
    tensors = {name: each.clone() for name, each in model.state_dict().items() if name not in names}
    save_file(tensors, cluster.data / "model.safetensors")


def start(cluster, python, kind, layout=TWO_RANKS, spec=None, prefix=""):
    cluster.create_job("job", *layout, spec)
    cluster.ctl("import", "job", cluster.data / "model.safetensors", "--prefix", prefix)
    return Launchers(cluster, "job", [*python, stages_script.__file__, kind, cluster.dir])


def check_loaded(cluster, launchers, model):
    """Returns the workers' output."""
    with launchers:
        launchers.wait_for_end()
    parts = [torch.load(path) for path in cluster.dir.glob("rank-*.pt")]
    held = {name: tensor for part in parts for name, tensor in part.items()}
    torch.testing.assert_close(held, dict(model.state_dict()), rtol=0, atol=0)
    return launchers.output("n0") + launchers.output("n1")


def export(cluster, folder, *flags):
    result = cluster.ctl("export", "job", cluster.data / folder, "--prefix=model.", *flags)
    return load_file(result["path"])


@pytest.mark.parametrize("layout", [TWO_RANKS, ONE_RANK])
def test_the_file_says_which_names_are_tied(cluster, python, model, layout):
    save_model(model, cluster.data / "model.safetensors")
    output = check_loaded(cluster, start(cluster, python, "own-seed", layout), model)
    assert "Warning" not in output
    # Nothing in this job says so any more, and a loader of its export may need both.
    assert export(cluster, "out").keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    ("missing", "prefix", "layout"),
    [("head", "", TWO_RANKS), ("embed", "model.", TWO_RANKS), ("head", "model.", ONE_RANK)],
)
def test_the_spec_says_which_names_are_tied(cluster, python, model, missing, prefix, layout):
    write_without(cluster, model, f"{missing}.weight")
    check_loaded(cluster, start(cluster, python, "own-seed", layout, SPEC, prefix), model)
    assert model.state_dict().keys() - export(cluster, "out").keys() == {"head.weight"}


@pytest.mark.parametrize(("missing", "layout"), [("head", TWO_RANKS), ("embed", ONE_RANK)])
def test_weights_that_start_out_equal_are_taken_to_be_tied(cluster, python, model, missing, layout):
    write_without(cluster, model, f"{missing}.weight")
    output = check_loaded(cluster, start(cluster, python, "same-seed", layout), model)
    assert f"lack '{missing}.weight'" in output


@pytest.mark.parametrize(
    ("kind", "missing", "message"),
    [
        ("own-seed", "head.weight", '"tied": [{"name": "head.weight", "to": "embed.weight"}]'),
        ("same-seed", "layers.1.weight", "has no 'layers.1.weight'"),
    ],
)
def test_a_weight_that_nothing_ties_is_refused(cluster, python, model, kind, missing, message):
    write_without(cluster, model, missing)
    with start(cluster, python, kind) as launchers:
        assert launchers["n1"].wait(120) != 0
        assert message in launchers.output("n1")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("missing", ["head.weight", "embed.weight"])
def test_dcp_load_follows_the_spec(cluster, model, missing):
    write_without(cluster, model, missing)
    cluster.create_job("job", *ONE_RANK, SPEC)
    cluster.ctl("import", "job", cluster.data)
    state = {name: torch.zeros(11, 4) for name in ("head.weight", "embed.weight")}
    with ptc.attach("job", rank=0, endpoint=cluster.endpoint()) as job:
        dcp.load(state, storage_reader=ptc.torch.Reader(job))
    assert all(torch.equal(tensor, model.embed.weight) for tensor in state.values())


def test_a_model_of_transformers_goes_through_stages_and_comes_out_as_it_went_in(cluster, python):
    from transformers import AutoModelForCausalLM

    model = stages_script.gpt2()
    model.save_pretrained(cluster.data)
    original = load_file(cluster.data / "model.safetensors")
    assert "lm_head.weight" not in original
    assert "RuntimeWarning" not in check_loaded(cluster, start(cluster, python, "gpt2"), model)

    torch.testing.assert_close(export(cluster, "out"), original, rtol=0, atol=0)
    opened, report = AutoModelForCausalLM.from_pretrained(
        cluster.data / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert opened.lm_head.weight is opened.transformer.wte.weight
    assert export(cluster, "all", "--verbatim").keys() == model.state_dict().keys()

    # The export says what it has left out, for stages that know nothing of transformers.
    shutil.copy(cluster.data / "out/model.safetensors", cluster.data)
    cluster.create_job("next", "dp=1", "n0:1")
    cluster.ctl("import", "next", cluster.data / "model.safetensors")
    names = {tensor["name"] for tensor in cluster.ctl("job", "tensors", "next")["tensors"]}
    assert names == model.state_dict().keys()
