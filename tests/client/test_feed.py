"""The data under the adapters goes on exactly where it stopped, or is refused."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import ptc
from ptc.integrations._batching import Batching
from ptc.integrations._feed import Feed
from ptc.torch import _random, _values

# Two ranks with batches of 2, without accumulation.
BATCHING = Batching.of(2, 2, 1, None)


class Noisy:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, torch.rand(()).item(), np.random.rand(), random.random()


class Counting(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(worker.id, 22, worker.num_workers) if worker else range(22))


class Shuffling(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(22), 22))


class Resumable(IterableDataset):
    """Never repeats, and counts what it reads."""

    def __init__(self):
        self.next = self.reads = 0

    def __iter__(self):
        while True:
            self.next, self.reads = self.next + 1, self.reads + 1
            if self.next % 23 == 0:
                return
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**9), 22))


class Exhaustible(IterableDataset):
    def __init__(self):
        self.numbers = iter(range(22))

    def __iter__(self):
        return self.numbers


def hugging_face(shuffled):
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(22)}).to_iterable_dataset(2)
    return stream.shuffle(seed=1, buffer_size=5) if shuffled else stream


def feed_of(dataset, place=(0, 1), others=(), seed=0, **options):
    ranks = types.SimpleNamespace(rank=place[0], all_gather=lambda value: [value, *others])
    loader = DataLoader(dataset, 2, collate_fn=list, **options)
    return Feed(loader, ranks, BATCHING, limit=2, seed=seed, place=place, exact=True)


def two_epochs(feed, cursor=None):
    epoch, skip = (cursor["epoch"], cursor["steps"]) if cursor else (0, 0)
    if cursor and cursor["ended"]:
        epoch, skip = epoch + 1, 0
    passes = list(feed.streamed(epoch, skip=skip, cursor=cursor))
    return passes + (list(feed.streamed(1)) if epoch == 0 else [])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Counting, {}),
        (Counting, {"num_workers": 2}),
        (Shuffling, {}),
        (Resumable, {}),
        (lambda: hugging_face(False), {}),
        (lambda: hugging_face(True), {}),
    ],
)
def test_a_stream_goes_on_within_an_epoch_and_at_its_end(make, options):
    whole = two_epochs(feed_of(make(), **options))
    assert [len(one.batch) for one in whole] == ([2] * 11) * 2 or options
    assert sum(one.ends_epoch for one in whole) == 2
    for done in 4, len(whole) // 2, len(whole) // 2 + 2:
        cursor = _values.decode(_values.encode("cursor", whole[done - 1].cursor))
        rest = two_epochs(feed_of(make(), **options), cursor)
        assert [one.batch for one in rest] == [one.batch for one in whole[done:]]


def test_a_stream_with_a_state_is_not_read_again():
    cursor = list(feed_of(Resumable()).streamed(0))[7].cursor
    dataset = Resumable()
    rest = list(feed_of(dataset).streamed(0, skip=4, cursor=cursor))
    assert (rest[0].batch, dataset.reads) == ([17, 18], 7)


@pytest.mark.parametrize("dataset", [Unrepeatable, Exhaustible])
def test_a_stream_that_cannot_resume_is_refused_before_its_first_step(dataset):
    with pytest.raises(ptc.Error, match=f"{dataset.__name__} gave other samples.*state_dict"):
        next(feed_of(dataset()).streamed(0))


def test_data_that_differs_by_rank_or_from_the_saved_is_refused():
    with pytest.raises(ptc.Error, match="differs from rank to rank"):
        next(feed_of(Counting(), others=["another digest"]).streamed(0))
    cursor = next(feed_of(range(8)).indexed([[0, 1], [2, 3], [4, 5], [6, 7]], 0)).cursor
    with pytest.raises(ptc.Error, match="not what it was when the job saved"):
        next(feed_of(range(8)).indexed([[4, 5], [6, 7], [0, 1], [2, 3]], 0, skip=1, cursor=cursor))


def test_a_samples_draws_follow_from_the_seed_and_its_position():
    batches = [[at, at + 1] for at in range(0, 22, 2)]

    def draws(ranks, skip=0, **options):
        feeds = (feed_of(Noisy(), (rank, ranks), **options) for rank in range(ranks))
        passes = itertools.chain(*(feed.indexed(batches, 0, skip=skip) for feed in feeds))
        return sorted(sample for one in passes if one.weight for sample in one.batch)

    with _random.preserved() as before:
        whole = draws(1)
        assert not _random.drawn_since(before)
    assert len({number for sample in whole for number in sample[1:]}) == 3 * 22
    assert draws(3) == whole
    assert draws(2, skip=2, num_workers=2) == whole[8:]
    assert not set(draws(1, seed=1)) & set(whole)
