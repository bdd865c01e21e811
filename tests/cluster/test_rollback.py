"""Rescales under `ptcctl run` that do the job no good say so, and are undone where they can be."""

import os
import signal

import pytest

from ptc.v1 import scheduler_pb2 as pb
from tests.cluster.fault_points import Hold
from tests.cluster.harness import Cluster, CtlError
from tests.cluster.launchers import Launchers
from tests.cluster.model_job import SPEC, saved_job, scheduler, show
from tests.cluster.test_launcher import running

CRASH = r"the workers of rescale \d could not make a step \(on node 'n1', rank \d exited .* 9\)"


def history(cluster):
    return cluster.ctl("job", "history", "job")["operations"]


def test_a_job_whose_new_workers_cannot_train_goes_back():
    with running("dp=1", "n0:0", max_restarts=1, steer={"unfit": 2}) as run:
        run.train()
        watcher = scheduler(run.cluster).WatchJob(pb.JobRequest(job="job"), timeout=120)
        spec = run.folder / "replicated.json"
        spec.write_text("{}")
        with pytest.raises(CtlError, match=CRASH + ", so the job goes back to .* on n0:0") as error:
            run.rescale("dp=2", "n1:0-1", "--spec", spec)

        undone, back = history(run.cluster)
        story = undone["workers_failure"]
        assert f"{story}. The output of `ptcctl run` says why" in str(error.value)
        assert (back["state"], back["devices"], back["notes"]) == ("succeeded", "n0:0", [story])
        assert back["generation"] == undone["generation"] + 2, "they get their one restart"
        assert run.await_notes("loaded", back["generation"])[0]["step"] == undone["step"]
        assert any(job.recovery == story for job in watcher)
        watcher.cancel()
        run.train()

        # Only the old spec cuts tensors along tp, as the workers expect.
        run.steer("unfit", 0)
        result = run.rescale("tp=2", "n1:0-1")
        assert (result["notes"], result["workers_failure"]) == ([], None)
        run.train()

        # A placement that has trained is not given up.
        run.steer("crash", 7)
        os.kill(run.notes("loaded", result["generation"])[0]["pid"], signal.SIGKILL)
        assert run.launchers["n0"].wait(60) == 7
        assert len(history(run.cluster)) == 3


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("another job", "device n0:0 is in use by job 'other'"),
        pytest.param("cordon", "node 'n0' is cordoned", marks=pytest.mark.stress),
        pytest.param("no launcher", "no longer has a `ptcctl run`", marks=pytest.mark.stress),
    ],
)
def test_a_job_that_cannot_go_back_fails_and_says_why(obstacle, reason):
    with running("dp=1", "n0:0", steer={"unfit": 2, "linger": ""}) as run:
        run.train()
        result = run.rescale("dp=2", "n1:0-1", "--no-wait", "--wait-released")
        if obstacle == "another job":
            run.cluster.create_job("other", "dp=1", "n0:0")
        elif obstacle == "cordon":
            run.cluster.ctl("node", "cordon", "n0")
        else:
            run.launchers.kill("n0")
        request = pb.OperationRequest(id=result["operation"], until_first_step=True)
        watcher = scheduler(run.cluster).WatchOperation(request, timeout=120)
        assert not next(watcher).workers_failure
        (run.folder / "linger").unlink()

        story = list(watcher)[-1].workers_failure
        assert "cannot go back to n0:0" in story and reason in story
        assert run.launchers["n1"].wait(60) == 9
        shown = show(run.cluster)
        assert (shown["state"], shown["failure"]) == ("failed", story)
        assert shown["latest_step"] == result["step"]


@pytest.mark.stress
@pytest.mark.parametrize("faults", [1, 3])
def test_the_way_back_is_tried_three_times(faults):
    with running("dp=1", "n0:0", steer={"unfit": 2, "linger": ""}, fault_points=True) as run:
        cluster = run.cluster
        run.train()
        run.rescale("dp=2", "n1:0-1", "--no-wait", "--wait-released")
        with Hold(cluster, "rescale.move") as hold:
            (run.folder / "linger").unlink()
            for fault in range(1, faults + 1):
                coordinator = hold.wait()
                cluster.stop(coordinator, signal.SIGKILL)
                hold.release()
                if fault < faults:
                    hold.arm()
                cluster.start(coordinator)
        if faults == 1:
            run.train()
            assert [rank["node"] for rank in show(cluster)["ranks"]] == ["n0"]
        else:
            assert run.launchers["n1"].wait(60) == 9
            assert "3 rescales to there have failed" in show(cluster)["failure"]
        states = [operation["state"] for operation in history(cluster)][1:]
        assert states == (["failed", "succeeded"] if faults == 1 else ["failed"] * 3)


@pytest.mark.stress
def test_a_job_goes_back_past_a_placement_that_never_trained():
    with running("dp=1", "n0:0", steer={"unfit": 2, "linger": ""}) as run:
        run.train()
        (note,) = run.rescale("dp=2", "n1:0-1", "--deadline=15s")["notes"]
        assert "have not been seen to make a step (the deadline has passed)" in note
        run.rescale("dp=2", "n1:2-3", "--deadline=1s")
        (run.folder / "linger").unlink()
        run.train()
        assert [operation["devices"] for operation in history(run.cluster)][2:] == ["n0:0"]


@pytest.mark.parametrize("earlier_workers", [False, True])
def test_a_rescale_warns_of_workers_that_never_attached(earlier_workers):
    with Cluster(nodes=1) as cluster:
        if earlier_workers:
            saved_job(cluster, "dp=1", "n0:0")
        else:
            cluster.create_job("job", "dp=1", "n0:0", SPEC)
        with Launchers(cluster, "job", ["sleep", "600"]) as launchers:
            launchers.wait_until(lambda: "starting" in launchers.output("n0"), "the worker")
            for flags in ["--dry-run"], []:
                note = cluster.ctl("rescale", "job", "--devices=n0:1", *flags)["notes"][0]
                assert "never attached" in note and "is not kept" in note
            launchers.wait_until(lambda: launchers.output("n0").count("starting") == 2, "the next")
