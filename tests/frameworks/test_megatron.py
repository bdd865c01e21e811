"""A Megatron Core loop goes on through changes of tp, pp and dp as the unchanged one does."""

import re

import pytest

from tests.frameworks import rig
from tests.frameworks.rig import Crash, Rescale

THREE, ONE = "n0:0,n1:0-1", "n1:0"
NUMBERS = ("loss", "lr", "norm")


@pytest.fixture(scope="module")
def python():
    modules = ("ptc.integrations.megatron", "megatron.core.models.gpt.gpt_layer_specs", "pytest")
    with rig.forking_python(*modules, TORCHDYNAMO_DISABLE="1") as command:
        yield command


def both_runs(cluster, python, folder, features, mesh, events, ranks=2):
    command = [*python, rig.SCRIPTS / "megatron_train.py", *features.split()]
    unchanged = rig.run_unchanged(command, folder / "unchanged", ranks)
    run = rig.run_elastic(cluster, command, folder / "elastic", events, mesh=mesh)
    return run, unchanged


def test_the_distributed_optimizer_on_every_axis(cluster, python, tmp_path):
    events = [
        Rescale(2, THREE, "pp=3"),
        Rescale(3, rig.TWO, "tp=2"),
        # Three ranks share four micro-batches.
        Rescale(4, THREE, "dp=3"),
        Crash(6),
        Rescale(7, ONE, "dp=1"),
    ]
    run, unchanged = both_runs(cluster, python, tmp_path, "distributed", "dp=2", events)
    assert run.sizes() == [2, 3, 2, 3, 3, 1]
    rig.assert_same(run, unchanged, *NUMBERS)


def test_factories_objects_and_refusals(cluster, python, tmp_path):
    command = [*python, rig.SCRIPTS / "megatron_custom.py"]
    with rig.Job(cluster, tmp_path, mesh="tp=2") as job:
        job.run(command, [Rescale(2, ONE, "dp=1")])
        # From the last step, which is saved after the script has destroyed its groups.
        run = job.run(command)
    assert run.values("resumed") == {1: [False, False], 2: [True], 3: [True]}
    assert run.numbers("refused") == {0: 8}


def test_the_example_gives_the_same_losses_in_a_job_and_outside(cluster, python, tmp_path):
    command = [*python, rig.EXAMPLES / "megatron_train.py", "168"]
    runs = [
        rig.run_unchanged(command, tmp_path / "outside", ranks=1),
        rig.run_elastic(cluster, command, tmp_path / "inside", [], mesh="tp=2"),
    ]
    outside, inside = ([float(x) for x in re.findall(r"loss (\S+)", run.output)] for run in runs)
    assert outside[0] > outside[1] > outside[2]
    assert inside == pytest.approx(outside, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "second", "numbers"),
    [
        ("per_token frozen", "tp=2", NUMBERS),
        ("sgd", "tp=2", ("loss", "lr")),
        ("distributed overlap", "tp=2", NUMBERS),
    ],
)
def test_other_optimizers_and_schedules(cluster, python, tmp_path, features, second, numbers):
    events = [Rescale(2, THREE), Rescale(4, rig.TWO, second), Rescale(6, ONE, "dp=1")]
    run, unchanged = both_runs(cluster, python, tmp_path, features, "dp=2", events)
    assert run.sizes() == [2, 3, 2, 1]
    rig.assert_same(run, unchanged, *numbers)
    # The script destroys its groups while the last step's weights are still to be gathered.
    assert ("the last step is not saved" in run.output) == ("overlap" in features)


@pytest.mark.slow
def test_several_axes_in_another_rank_order_with_virtual_stages(cluster, python, tmp_path):
    command = [*python, rig.SCRIPTS / "megatron_train.py", "distributed", "virtual", "unbatched"]
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
    spec = tmp_path / "spec.json"
    spec.write_text('{"axis_order": ["tp", "dp", "ep", "cp", "pp"]}')
    events = [Rescale(2, "n0:0,n1:0-2", "tp=2,dp=2"), Rescale(4, "n0:0-2,n1:0-2", "pp=2,dp=3")]
    with rig.Job(cluster, tmp_path / "elastic", flags=["--spec", spec]) as job:
        run = job.run(command, [*events, Rescale(6, ONE, "dp=1")])
    assert run.sizes() == [2, 4, 6, 1]
    rig.assert_same(run, unchanged, *NUMBERS)


@pytest.mark.slow
def test_two_interleaved_stages_refuse_batched_messages(cluster, python, tmp_path):
    with rig.Job(cluster, tmp_path, mesh="pp=2") as job:
        output = job.fail([*python, rig.SCRIPTS / "megatron_train.py", "virtual"])
    assert "set batch_p2p_comm=False" in output


@pytest.mark.slow
@pytest.mark.parametrize("features", ["bf16", "fp16 distributed"])
def test_master_weights_and_the_loss_scale(cluster, python, tmp_path, features):
    events = [Rescale(2, THREE), Rescale(4, rig.TWO, "tp=2"), Rescale(5, THREE, "pp=3")]
    run, unchanged = both_runs(cluster, python, tmp_path, features, "dp=2", events)
    for step, _, _ in events:
        saved = run.numbers("sums")[step]
        assert min(saved) > 0
        assert run.numbers("restored_sums")[step] == pytest.approx(saved, rel=1e-12)
    rig.assert_same(run, unchanged, "lr", "scale")
    # Each mesh rounds the 16-bit activations in its own way, to 8 bits for bf16.
    rig.assert_same(run, unchanged, "loss", tolerance=2**-8)


@pytest.mark.slow
def test_experts_move_between_ranks_and_refuse_fillers(cluster, python, tmp_path):
    events = [Rescale(2, rig.TWO, "ep=2"), Rescale(5, ONE, "dp=1")]
    run, unchanged = both_runs(cluster, python, tmp_path, "experts distributed", "dp=2", events)
    rig.assert_same(run, unchanged, *NUMBERS)
    with rig.Job(cluster, tmp_path / "three", THREE, "dp=3") as job:
        output = job.fail([*python, rig.SCRIPTS / "megatron_train.py", "experts"])
    assert "Rescale to a dp that divides them" in output


@pytest.mark.slow
def test_imported_weights_with_stacked_layers_reach_the_master_weights(cluster, python, tmp_path):
    command = [*python, rig.SCRIPTS / "megatron_train.py", "bf16", "distributed"]
    file = cluster.data / "weights.safetensors"
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged", 1, {"WEIGHTS": str(file)})
    with rig.Job(cluster, tmp_path / "elastic", THREE, "pp=3") as job:
        cluster.ctl("import", job.name, file)
        # The script starts each stage with the same layer, so only the import makes these equal.
        rig.assert_same(job.run(command), unchanged, "loss", tolerance=2**-8)


@pytest.mark.slow
def test_a_job_writes_a_megatron_checkpoint_and_another_starts_from_it(cluster, python, tmp_path):
    command = [*python, rig.SCRIPTS / "megatron_train.py"]
    (folder := tmp_path / "checkpoint").mkdir()
    with rig.Job(cluster, tmp_path / "first") as job:
        first = job.run(command, [Rescale(2, ONE)], {"SAVE": str(folder)})
    # Every generation loads the checkpoint, and the second gets the job's snapshot over it.
    with rig.Job(cluster, tmp_path / "second", mesh="tp=2") as job:
        second = job.run(command, [Rescale(5, ONE, "dp=1")], {"LOAD": str(folder)})
    for name in NUMBERS:
        later = {step: number for step, number in first.numbers(name).items() if step > 3}
        assert second.numbers(name) == pytest.approx(later, rel=0, abs=1e-5)


@pytest.mark.slow
def test_dropout_goes_on_exactly_after_a_crash(cluster, python, tmp_path):
    run, unchanged = both_runs(cluster, python, tmp_path, "dropout", "dp=2", [Crash(5)])
    assert run.sizes() == [2, 2]
    rig.assert_same(run, unchanged, *NUMBERS, tolerance=0)


@pytest.mark.slow
def test_a_padded_vocabulary_shrinks_and_grows(cluster, python, tmp_path):
    command = [*python, rig.SCRIPTS / "megatron_train.py", "padded", "distributed"]
    events = [Rescale(2, ONE, "dp=1"), Rescale(4, THREE, "tp=3")]
    run = rig.run_elastic(cluster, command, tmp_path, events, mesh="tp=2")
    saved, restored = (
        {step: [row for own in ranks for row in own] for step, ranks in run.values(name).items()}
        for name in ("rows", "restored_rows")
    )
    assert (len(saved[2]), len(saved[4])) == (96, 80)
    assert restored[2] == saved[2][:80]
    assert restored[4] == saved[4] + [0] * 16
    assert "pad the vocabulary to one size" in run.output
