"""Every kind of state goes through rescales and a crash. tests/client has the kinds on one rank."""

import pytest
import safetensors.torch

from tests.cluster.harness import ROOT, Cluster, CtlError, wait_until
from tests.frameworks import rig
from tests.frameworks.rig import Crash, Rescale

FOLDER = ROOT / "tests/cluster"
STEPS = 9
KINDS = [
    "zero",
    "lazy_average",
    "lazy_table",
    "masters",
    "aligned_8_bits",
    "float8_weights",
    "two_shards_each",
]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def python():
    with rig.forking_python("torchao.optim", "torchao.float8.fsdp_utils") as command:
        yield command


@pytest.fixture(scope="module")
def runs(cluster, python, tmp_path_factory):
    """Through 2, 3, 1 and 2 ranks with a crash, its export, and on one rank without a stop."""
    command = [*python, FOLDER / "state_kinds.py", str(STEPS)]
    events = [Rescale(3, "n0:0,n1:0-1"), Crash(5), Rescale(6, "n1:0"), Rescale(7, rig.TWO)]
    with rig.Job(cluster, tmp_path_factory.mktemp("rescaled")) as job:
        rescaled = job.run(command, events)
        cluster.ctl("export", job.name, cluster.data / "export", "--prefix=by_rank.inner.")
    exported = safetensors.torch.load_file(cluster.data / "export/model.safetensors")
    folder = tmp_path_factory.mktemp("unbroken")
    return rescaled, rig.run_elastic(cluster, command, folder, [], "n0:0", "dp=1"), exported


def changes(run, name):
    """For each start after the first: what the ranks held before it, and what they loaded."""
    records = [record for record in run.records if "loaded" in record["values"]]
    for generation, step in sorted({(r["generation"], r["step"]) for r in records}):
        held = [r for r in run.records if "held" in r["values"] and r["step"] == step]
        last = max(r["generation"] for r in held if r["generation"] < generation)
        yield (
            [r["values"]["held"][name] for r in held if r["generation"] == last],
            [r["values"]["loaded"][name] for r in records if r["generation"] == generation],
        )


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_as_if_it_had_never_stopped(runs, kind):
    rescaled, unbroken, _ = runs
    assert rescaled.sizes() == [2, 3, 3, 1, 2]
    assert len(unbroken.numbers(kind)) == STEPS
    rig.assert_same(rescaled, unbroken, kind, samples=None)


def test_nothing_is_left_behind(runs):
    assert "no rank loads" not in runs[0].output


def test_a_restart_gives_each_rank_its_own_buffers_and_another_mesh_those_of_rank_0(runs):
    seen = list(changes(runs[0], "by_rank"))
    assert [(len(held), len(loaded)) for held, loaded in seen] == [(2, 3), (3, 3), (3, 1), (1, 2)]
    for held, loaded in seen:
        assert len(held) == 1 or held[0]["buffers"] != held[1]["buffers"]
        if len(held) == len(loaded):
            assert loaded == held
        else:
            assert [own["buffers"] for own in loaded] == [held[0]["buffers"]] * len(loaded)
            # Generators that the script seeds alike go on together, and the others stay apart.
            assert {own["draws"][0] for own in loaded} == {held[0]["draws"][0]}
            assert loaded[0]["draws"] == held[0]["draws"]
            assert len({own["draws"][1] for own in loaded}) == len(loaded)


def test_an_export_has_the_buffers_of_rank_0(runs):
    rescaled, _, exported = runs
    buffers = rescaled.values("held")[STEPS][0]["by_rank"]["buffers"]
    names = ["seen", "1.running_mean", "1.running_var", "1.num_batches_tracked"]
    assert [exported[name].tolist() for name in names] == buffers[:4]


def test_moments_are_packed_anew_where_shards_are_uneven(runs):
    packed = {1: [True], 2: [True, True], 3: [False, False, True]}
    for held, loaded in changes(runs[0], "uneven"):
        assert [own["packed"] for own in loaded] == packed[len(loaded)]
        if len(held) == len(loaded):
            assert loaded == held
        totals = [sum(own["sum"] for own in ranks) for ranks in (held, loaded)]
        assert totals[1] == pytest.approx(totals[0], rel=0.01)


def test_state_that_is_kept_by_position_follows_its_layers_across_stages(cluster, python, tmp_path):
    command = [*python, FOLDER / "state_stages.py", "7"]
    events = [
        Rescale(1, rig.TWO, "pp=2"),
        Rescale(3, "n0:0-1,n1:0-1", "pp=2,dp=2"),
        Rescale(4, "n0:0-1,n1:0-1", "pp=4"),
        Rescale(5, "n1:0", "pp=1"),
    ]
    rescaled = rig.run_elastic(cluster, command, tmp_path / "rescaled", events, "n0:0", "dp=1")
    unbroken = rig.run_elastic(cluster, command, tmp_path / "unbroken", [], "n0:0", "dp=1")
    assert rescaled.sizes() == [1, 2, 4, 4, 1]
    assert "no rank loads" not in rescaled.output
    for schedule in "cosine", "lambda", "cyclic", "nested", "interleaved":
        joined = {
            step: {layer: seen for own in ranks for layer, seen in own.items()}
            for step, ranks in rescaled.values(schedule).items()
        }
        assert joined == unbroken.numbers(schedule), schedule


@pytest.mark.parametrize("differing", ["buffer", "parameter", "moment"])
def test_only_buffers_may_differ_by_rank(cluster, python, tmp_path, differing):
    with rig.Job(cluster, tmp_path) as job:
        job.run([*python, FOLDER / "state_replicas.py", differing])
        export = "export", job.name, cluster.data / differing
        if differing == "buffer":
            cluster.ctl(*export)
            assert cluster.ctl("rescale", job.name, "--devices=n0:0,n1:0-1", "--dry-run")["exact"]
            wait_until(lambda: job.show()["protected_step"] == 1, "copies of the snapshot")
        else:
            name = {"parameter": "model.weight", "moment": "optimizer.state.model.weight.sum"}
            with pytest.raises(CtlError, match=f"'{name[differing]}'"):
                cluster.ctl(*export)


def test_a_list_that_cannot_follow_its_layers_is_named(cluster, python, tmp_path):
    script = tmp_path / "scales.py"
    script.write_text(
        "import ptc.torch\n"
        "with ptc.torch.Training(device='cpu') as training:\n"
        "    training.restore({'own': {'scales': [1.0] * (4 // training.job.mesh['pp'])}})\n"
        "    training.end_step()\n"
    )
    with rig.Job(cluster, tmp_path, "n0:0", "dp=1") as job:
        job.run([*python, script])
        cluster.ctl("rescale", job.name, "--mesh=pp=2", f"--devices={rig.TWO}")
        assert "'own.scales' has 2 items on this pipeline stage, but 4" in job.fail(
            [*python, script]
        )
