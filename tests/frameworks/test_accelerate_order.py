"""The passes that ptc works out for all ranks, against those of Accelerate's own loaders."""

import itertools
from types import SimpleNamespace

import pytest

SHAPES = list(itertools.product([0, 1, 2, 5, 11, 12, 13, 24, 29], [1, 2, 3], [1, 2, 6]))
YES_NO = [False, True]


@pytest.fixture(scope="module")
def order():
    from ptc.integrations.accelerate import _order

    return _order


def by_rank(passes, ranks):
    passes = list(passes)
    assert all(len(micro_batches) == ranks for micro_batches in passes)
    return [[each[rank] for each in passes if each[rank]] for rank in range(ranks)]


@pytest.mark.parametrize("seedable", YES_NO)
def test_shuffled_epochs_are_those_of_the_prepared_loaders(order, seedable):
    import torch
    from accelerate.data_loader import prepare_data_loader
    from accelerate.utils import DataLoaderConfiguration
    from torch.utils.data import DataLoader

    def loader(count, size, drop_last):
        torch.manual_seed(7)
        return DataLoader(range(count), batch_size=size, shuffle=True, drop_last=drop_last)

    for (count, ranks, size), split, even, drop_last in itertools.product(SHAPES, *[YES_NO] * 3):
        if count == 0 or (split and size % ranks):
            continue
        options = {"split_batches": split, "even_batches": even, "use_seedable_sampler": seedable}
        shape = count, size, drop_last
        expected = []
        for rank in range(ranks):
            stock = prepare_data_loader(loader(*shape), None, ranks, rank, **options)
            for epoch in range(2):
                stock.set_epoch(epoch)
                expected.append(list(stock.batch_sampler))
        ours = order.StockOrder(loader(*shape), ranks, DataLoaderConfiguration(**options))
        for epoch in range(2):
            assert by_rank(ours.passes(epoch), ranks) == expected[epoch::2], (shape, options)
        assert len(ours) == len(prepare_data_loader(loader(*shape), None, ranks, 0, **options))


@pytest.mark.parametrize("even", YES_NO)
def test_batches_of_varying_size_are_dealt_whole(order, even):
    from accelerate.data_loader import BatchSamplerShard

    for count, ranks in itertools.product(range(8), [2, 3, 5]):
        batches = [list(range(10 * i, 10 * i + 1 + i % 3)) for i in range(count)]
        expected = [list(BatchSamplerShard(batches, ranks, r, False, even)) for r in range(ranks)]
        assert by_rank(order.sharded_passes(batches, ranks, even_batches=even), ranks) == expected


def test_a_stream_is_cut_as_every_rank_would_cut_it(order):
    from accelerate.data_loader import IterableDatasetShard
    from torch.utils.data import BatchSampler

    for (count, ranks, size), split, drop_last in itertools.product(SHAPES, YES_NO, YES_NO):
        if split and size % ranks:
            continue
        shards = [
            IterableDatasetShard(range(count), size, drop_last, ranks, rank, split)
            for rank in range(ranks)
        ]
        expected = [
            list(BatchSampler(shard, size // ranks if split else size, drop_last))
            for shard in (shards if ranks > 1 else [range(count)])
        ]
        ours = order.streamed_passes(
            range(count), ranks, size, split_batches=split, drop_last=drop_last
        )
        assert by_rank(ours, ranks) == expected


def test_dispatched_batches_are_cut_as_rank_zero_would_cut_them(order):
    from accelerate.data_loader import DataLoaderDispatcher
    from torch.utils.data import BatchSampler

    for (count, ranks, size), split, drop_last in itertools.product(SHAPES, YES_NO, YES_NO):
        if count < ranks * size or (split and size % ranks):
            continue
        cuts = []

        def record_cuts(batch, part, process_index, num_processes, cuts=cuts):
            cuts.append([piece.tolist() for piece in batch.split(part.stop)[:num_processes]])
            return batch[part]

        stock = DataLoaderDispatcher(
            range(count),
            split,
            batch_size=size,
            drop_last=drop_last,
            _drop_last=drop_last,
            slice_fn=record_cuts,
        )
        stock.state = SimpleNamespace(process_index=0, num_processes=ranks, device="cpu")
        passes = len(list(stock))
        batches = BatchSampler(range(count), size, drop_last)
        ours = order.dispatched_passes(batches, ranks, split_batches=split, drop_last=drop_last)
        assert list(ours) == cuts[-passes:]
