"""Global batches are cut for any number of ranks, with equal passes and the right weights."""

import collections
import itertools
import subprocess
import sys

import pytest

import ptc
from ptc.integrations._batching import Batching


def weights_by_sample(shares, limit):
    """Each sample's part in the step's loss, once the ranks' gradients have been averaged."""
    assert len(set(map(len, shares))) == 1
    weights = collections.defaultdict(list)
    for samples, weight in itertools.chain(*shares):
        assert 1 <= len(samples) <= limit
        for sample in samples if weight else ():
            weights[sample].append(weight / len(samples) / len(shares))
    return {sample: weight for sample, (weight,) in weights.items()}


def test_every_sample_counts_once_and_equally():
    for size, limit, ranks in itertools.product(range(1, 20), range(1, 6), range(1, 8)):
        shares = [ptc.micro_batches(range(size), limit, rank, ranks) for rank in range(ranks)]
        assert weights_by_sample(shares, limit) == pytest.approx(
            dict.fromkeys(range(size), 1 / size)
        )
        assert (len(shares[0]) - 1) * limit * ranks < size


def test_original_batches_keep_their_weights_on_any_ranks():
    for first, size, accumulation, ranks, limit, samples in itertools.product(
        (1, 2, 3), (1, 3, 4), (1, 2), range(1, 8), (2, 4), (1, 5, 23, 24)
    ):
        batching = Batching.of(first, size, accumulation, None)
        batches = [range(samples)[at : at + size] for at in range(0, samples, size)]
        steps, passes = list(batching.steps(batches)), []
        for step in steps:
            shares = [batching.share(step, rank, ranks, limit) for rank in range(ranks)]
            expected = {sample: 1 / len(batch) / len(step) for batch in step for sample in batch}
            assert weights_by_sample(shares, limit) == pytest.approx(expected)
            if len(step) % ranks == 0 and limit >= size:
                assert [[m.samples for m in own] for own in shares] == [
                    step[rank::ranks] for rank in range(ranks)
                ]
            passes.append(len(shares[0]))
            if limit >= size:
                dealt = [batching.share(step, r, ranks, limit, whole=True) for r in range(ranks)]
                assert weights_by_sample(dealt, limit) == pytest.approx(expected)
                assert all(m.samples in step for m in itertools.chain(*dealt))
        assert sum(passes) == batching.epoch_passes(len(batches), samples, ranks, limit)
        assert set(passes[:-1]) <= {batching.passes(ranks, limit)} and passes[-1] <= passes[0]


def test_a_global_batch_that_no_unchanged_run_has_takes_the_next_samples():
    batching = Batching.of(2, 2, 1, global_batch=7)
    steps = list(batching.steps([range(at, at + 2) for at in range(0, 16, 2)]))
    assert (batching.ranks, steps) == (1, [[[*range(7)]], [[*range(7, 14)]], [[14, 15]]])
    shares = [batching.share(steps[0], rank, 3, 2) for rank in range(3)]
    assert weights_by_sample(shares, 2) == pytest.approx(dict.fromkeys(range(7), 1 / 7))
    assert batching.epoch_passes(8, 16, 3, 2) == 2 + 2 + 1


def test_bad_arguments_are_named():
    for message, call in [
        ("at least one sample", lambda: ptc.micro_batches([], 1, 0, 1)),
        ("micro_batch must", lambda: ptc.micro_batches([1], 0, 0, 1)),
        ("data_rank must", lambda: ptc.micro_batches([1], 1, 2, 2)),
        ("step must be a whole number from 0 to 1", lambda: ptc.SampleOrder(8, 4).batch(2)),
        ("global_batch must", lambda: Batching.of(1, 1, 1, 2.5)),
    ]:
        with pytest.raises(ptc.Error, match=message):
            call()


def test_the_order_needs_neither_pytorch_nor_an_adapter():
    script = """
import sys, ptc
order = ptc.SampleOrder(10, 5, seed=3)
assert sorted(order.batch(0) + order.batch(1)) == list(range(10))
assert sum((order.share(1, rank, 7) for rank in range(7)), []) == order.batch(1)
assert not {"torch", "ptc.integrations"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
