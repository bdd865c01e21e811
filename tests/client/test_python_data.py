"""`Dataset` reads what the mount shows, and `Sampler` gives the same order without it."""

import contextlib
import itertools
import pickle
import random
import signal
import threading

import numpy as np
import pytest
import torch

import ptc
from ptc.torch import Dataset, Sampler
from tests.cluster.harness import Cluster
from tests.cluster.openmp import remove_openmp_files

NAMES = (f"job{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=1, mount=True) as cluster:
        yield cluster


@contextlib.contextmanager
def job_with_numbers(cluster, samples, flags, mesh="dp=1", devices="n0:0"):
    """A job whose dataset "d" has a line for each sample, with its number."""
    name = next(NAMES)
    path = cluster.data / f"{name}.txt"
    path.write_text("".join(f"{number}\n" for number in range(samples)))
    cluster.create_job(name, mesh, devices)
    try:
        cluster.ctl("dataset", "add", name, "d", path, *flags)
        yield name
    finally:
        cluster.ctl("job", "delete", name)


@contextlib.contextmanager
def ranks_of(cluster, name, count):
    with contextlib.ExitStack() as stack:
        attached = (ptc.attach(name, rank=r, endpoint=cluster.endpoint()) for r in range(count))
        yield [stack.enter_context(job) for job in attached]


def save(ranks, step):
    for job in ranks:
        job.save(step, {"w": np.zeros(1)})
    ranks[0].wait(step)


@contextlib.contextmanager
def forked(dataset):
    batches = iter(dataset.loader(num_workers=2, prefetch_factor=3, collate_fn=list))
    workers = list(batches._workers)
    try:
        yield batches
    finally:
        batches._shutdown_workers()
        for worker in workers:
            remove_openmp_files(worker.pid)


def flags_of(options):
    for name, value in options.items():
        if name == "global_batch_at":
            yield from (f"--global-batch-at={step}:{batch}" for step, batch in value.items())
        else:
            yield "--no-shuffle" if name == "shuffle" else f"--{name.replace('_', '-')}={value}"


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (1, {"global_batch": 3, "epochs": 20}),
        (100, {"global_batch": 7, "epochs": 3, "seed": 2**64 - 1}),
        (65, {"global_batch": 8, "epochs": 2, "shuffle": False}),
        (1003, {"global_batch": 31, "epochs": 2, "seed": 5, "shuffle_block": 10}),
        (50, {"global_batch": 4, "epochs": 2, "shuffle_block": 64}),
        (500, {"global_batch": 4, "first_step": 1, "global_batch_at": {2: 5, 9: 17, 999: 3}}),
        (70_001, {"global_batch": 3001, "epochs": 13, "seed": 1}),  # Many parts.
    ],
)
def test_the_sampler_and_the_dataset_follow_the_mount(cluster, samples, options):
    with job_with_numbers(cluster, samples, flags_of(options), "dp=3", "n0:0-2") as name:
        with ranks_of(cluster, name, 3) as ranks:
            save(ranks, 3)
        with ranks_of(cluster, name, 3) as ranks:
            for job in ranks:
                parts = sorted(job.data_dir("d").glob("*.ids"))
                mounted = [int(word) for part in parts for word in part.read_text().split()]
                batches = list(Sampler(job, samples, **options))
                assert mounted and list(itertools.chain(*batches)) == mounted
                assert list(Dataset(job, "d", int).loader(collate_fn=list)) == batches


def test_a_sampler_needs_no_mount(jobs):
    with job_with_numbers(jobs.cluster, 10, ["--global-batch=4", "--no-shuffle"]) as name:
        job = jobs.attach(name, 0)
        assert list(Sampler(job, "d")) == [[0, 1, 2, 3], [4, 5, 6, 7]]
        with pytest.raises(ptc.Error, match="no mount"):
            Dataset(job, "d")
        job.close()


def test_prefetched_samples_are_not_counted_as_consumed(cluster):
    seen = []
    with job_with_numbers(cluster, 16, ["--global-batch=4"], "dp=2", "n0:0-1") as name:
        for last_step in 2, 4:
            with ranks_of(cluster, name, 2) as ranks:
                for job in ranks:
                    with forked(Dataset(job, "d", int)) as batches:
                        seen += [*next(batches), *next(batches)]
                save(ranks, last_step)
    assert sorted(seen) == list(range(16))


def test_samples_can_be_read_in_any_order_and_from_a_pickled_copy(cluster):
    flags = ["--global-batch=10", "--no-shuffle"]
    with job_with_numbers(cluster, 40_000, flags) as name, ranks_of(cluster, name, 1) as (job,):
        dataset = pickle.loads(pickle.dumps(Dataset(job, "d")))
        assert len(dataset) == 40_000
        assert dataset.__getitems__([39_999, 5, 6, 5]) == [b"39999\n", b"5\n", b"6\n", b"5\n"]
        with pytest.raises(IndexError):
            dataset[40_000]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_forked_workers_carry_on_after_the_daemon_restarts(cluster, how):
    with (
        job_with_numbers(cluster, 200, ["--global-batch=4"]) as name,
        ranks_of(cluster, name, 1) as (job,),
        forked(Dataset(job, "d", int)) as batches,
    ):
        expected = list(Sampler(job, 200, global_batch=4))
        seen = [next(batches), next(batches)]
        cluster.stop("n0", how)
        # By then the workers have been asked for batches that they cannot read.
        restart = threading.Timer(0.5, cluster.start, ["n0"])
        restart.start()
        seen += batches
        restart.join()
        assert seen == expected


def test_a_read_gives_up_if_the_daemon_stays_away(cluster):
    with (
        job_with_numbers(cluster, 8, ["--global-batch=4"]) as name,
        ranks_of(cluster, name, 1) as (job,),
    ):
        dataset = Dataset(job, "d", timeout=0.2)
        cluster.stop("n0")
        try:
            with pytest.raises(TimeoutError, match="ptcd was not back"):
                dataset[0]
        finally:
            cluster.start("n0")


def test_bad_arguments_are_named(cluster):
    with (
        job_with_numbers(cluster, 8, ["--global-batch=4"], "dp=2", "n0:0-1") as name,
        ranks_of(cluster, name, 1) as (job,),
    ):
        for message, make in [
            ("nothing", lambda: Dataset(job, "nothing")),
            ("drop seed", lambda: Sampler(job, "d", seed=1)),
            ("global batch must be", lambda: Sampler(job, 8)),
            ("samples must be", lambda: Sampler(job, 0, global_batch=2)),
            ("too small for 2 data ranks", lambda: list(Sampler(job, 8, global_batch=1))),
            ("begins at step 4", lambda: list(Sampler(job, 8, global_batch=2, first_step=4))),
            ("only a Training", lambda: Sampler(name, "d")),
        ]:
            with pytest.raises(ptc.Error, match=message):
                make()


@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_transform_draws_follows_from_the_seed_and_the_position(cluster, workers):
    def noisy(line):
        return int(line), torch.rand(()).item(), np.random.rand(), random.random()

    def draws(seed, ranks, step):
        flags = ["--global-batch=4", "--no-shuffle", f"--seed={seed}"]
        with job_with_numbers(cluster, 12, flags, f"dp={ranks}", f"n0:0-{ranks - 1}") as name:
            with ranks_of(cluster, name, ranks) as jobs:
                save(jobs, step)
            with ranks_of(cluster, name, ranks) as jobs:
                datasets = (Dataset(job, "d", noisy) for job in jobs)
                loaders = [d.loader(num_workers=workers, collate_fn=list) for d in datasets]
                return sorted(sample for loader in loaders for batch in loader for sample in batch)

    whole = draws(1, 2, 0)
    assert len({number for sample in whole for number in sample[1:]}) == 3 * 12
    assert draws(1, 3, 1) == whole[4:]
    assert not set(draws(2, 2, 0)) & set(whole)


def test_micro_batches_of_the_mount_borrow_a_sample_where_a_share_is_empty(cluster):
    flags = ["--global-batch=2", "--global-batch-at=2:7", "--global-batch-at=4:1"]
    with (
        job_with_numbers(cluster, 20, flags, "dp=3", "n0:0-2") as name,
        ranks_of(cluster, name, 3) as ranks,
    ):
        order = ptc.SampleOrder.of(ranks[0], "d")
        for rank, job in enumerate(ranks):
            expected = [ptc.micro_batches(order.batch(step), 2, rank, 3) for step in order.steps]
            dataset = Dataset(job, "d", int)
            assert list(dataset.loader(micro_batch=2, collate_fn=list)) == expected
            with pytest.raises(ptc.Error, match="Pass micro_batch="):
                dataset.loader()


def test_accelerate_does_not_share_a_ranks_batches_out_again(jobs):
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    sampler = Sampler(jobs.attach(jobs.create("dp=2", "n0:0-1"), 0), 16, global_batch=4)
    loader = sampler.loader(range(16))
    assert Accelerator(cpu=True).prepare(loader) is loader
    assert loader.dataset == range(16)
    own = torch.utils.data.DataLoader(range(16), batch_sampler=sampler)
    with pytest.raises(ptc.Error, match="would share them out again"):
        list(prepare_data_loader(own, num_processes=2, process_index=0))
