"""A bare loop trains the same on any number of ranks, whatever its global batch."""

import pytest

from tests.frameworks import rig


@pytest.fixture(scope="module")
def python():
    with rig.forking_python("torch.distributed.fsdp") as command:
        yield command


@pytest.mark.parametrize(("wrapper", "global_batch"), [("fsdp", 13), ("ddp", 2)])
def test_uneven_shares_and_more_ranks_than_samples(
    cluster, python, tmp_path, wrapper, global_batch
):
    command = [*python, rig.SCRIPTS / "bare_loop.py", wrapper, str(global_batch)]
    unchanged = rig.run_unchanged(command, tmp_path / "unchanged", ranks=1)
    with rig.Job(cluster, tmp_path / "elastic") as job:
        run = job.run(command, rig.two_three_one(2, 4, 6))
        # The script destroys its process group before the last save.
        shown = job.show()
    assert (shown["state"], shown["latest_step"]) == ("finished", len(unchanged.samples()))
    assert run.sizes() == [2, 3, 3, 1]
    rig.assert_same(run, unchanged, "loss")
