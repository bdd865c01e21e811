"""The batches that ptc works out for all ranks, against those of DeepSpeed's own loaders."""

import itertools

import pytest


@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_are_those_of_the_stock_loaders(drop_last):
    from torch.utils.data import BatchSampler, DistributedSampler

    from ptc.integrations._batching import Batching
    from ptc.integrations.deepspeed._order import original_batches

    shapes = itertools.product([1, 2, 11, 12, 13], [1, 2, 3], [1, 2, 5], [False, True])
    for count, ranks, size, even in shapes:
        samplers = [
            DistributedSampler(range(count), ranks, rank, seed=5, drop_last=even)
            for rank in range(ranks)
        ]
        for sampler in samplers:
            sampler.set_epoch(2)
        passes = zip(*(BatchSampler(each, size, drop_last) for each in samplers), strict=True)
        found = original_batches(samplers[0], Batching.of(ranks, size, 2, None), drop_last)
        assert list(found) == [batch for batches in passes for batch in batches]


@pytest.mark.parametrize(("carried", "sizes"), [(0, [6, 4]), (2, [4, 6]), (4, [2, 6, 2])])
def test_an_epoch_first_completes_the_step_that_the_last_one_began(carried, sizes):
    from ptc.integrations.deepspeed._order import Accumulation

    batching = Accumulation(ranks=2, micro_batch=1, global_batch=6, carried=lambda: carried)
    steps = list(batching.steps([sample] for sample in range(10)))
    assert [len(step) for step in steps] == sizes
    assert batching.epoch_passes(10, 10, 4, 1) == sum(
        len(batching.share(s, 0, 4, 1)) for s in steps
    )
