"""The torchtitan adapter's arithmetic, and its loader on ranks that are only numbers."""

import importlib.util
import itertools
from types import SimpleNamespace

import pytest

import ptc

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("torchtitan"), reason="run scripts/test-frameworks.sh newest"
    ),
]


class Counter:
    """A loader whose micro-batches hold the number of their stream and their place in it."""

    max_num_documents = None

    def __init__(self, *, dp_rank, **_):
        self.stream, self.place = dp_rank, 0

    def __iter__(self):
        import torch
        from torchtitan.components.data import TokenizedTrainingMicrobatch

        while True:
            self.place += 1
            tokens = torch.tensor([self.stream, self.place])
            yield TokenizedTrainingMicrobatch(
                input=tokens,
                labels=tokens,
                positions=torch.arange(2),
                padding_mask=torch.zeros(2, dtype=torch.bool),
                loss_token_counts=torch.tensor(2),
                routing_token_counts=torch.tensor([2]),
            )

    def state_dict(self):
        return {"places": {self.stream: self.place}}


def make_loader(build, streams, per_stream, rank, ranks, group=1):
    from ptc.integrations.torchtitan._batch import GlobalBatch
    from ptc.integrations.torchtitan._loader import DataLoader

    batch = GlobalBatch(streams, per_stream, tokens=2, group=1, context_parallel=1)
    return DataLoader(build, batch, group, dp_world_size=ranks, dp_rank=rank, max_context_length=2)


def test_any_ranks_share_a_steps_micro_batches_and_end_it_with_every_stream():
    for case in itertools.product([1, 2, 3, 4], [1, 2, 5], [1, 2, 3, 4, 7], [1, 3]):
        streams, each, ranks, group = case
        loaders = [make_loader(Counter, streams, each, rank, ranks, group) for rank in range(ranks)]
        iterators = [iter(loader) for loader in loaders]
        for step in 1, 2:
            count = loaders[0].passes * group
            batches = [b for own in iterators for b in itertools.islice(own, count)]
            places = range((step - 1) * each + 1, step * each + 1)
            real = [tuple(b.input.tolist()) for b in batches if not b.padding_mask.all()]
            assert real == list(itertools.product(range(streams), places)), case
            assert sum(b.loss_token_counts for b in batches) == 2 * streams * each, case
            for loader in loaders:
                assert loader.state_dict()["places"] == dict.fromkeys(loader.streams, places[-1])


def test_micro_batches_without_padding_need_ranks_that_divide_them():
    class Images(Counter):
        def __iter__(self):
            return itertools.repeat(SimpleNamespace())

    assert next(iter(make_loader(Images, 2, 3, rank=0, ranks=3))) == SimpleNamespace()
    with pytest.raises(ptc.Error, match="4 data ranks do not divide the 6 micro-batches"):
        next(iter(make_loader(Images, 2, 3, rank=0, ranks=4)))


@pytest.mark.parametrize(
    ("script", "mesh", "expected"),
    [
        ((1, -1), {"dp": 3, "tp": 2}, (1, 3)),
        ((1, 8), {"dp": 3}, (1, 3)),
        ((2, 1), {"dp": 3}, (3, 1)),
        ((2, 8), {"dp": 24}, (3, 8)),
        ((2, 8), {"dp": 12}, (3, 4)),
        ((2, -1), {"dp": 6, "pp": 2}, (2, 3)),
    ],
)
def test_data_ranks_keep_the_scripts_kind_of_parallelism(script, mesh, expected):
    from torchtitan.config.parallelism import ParallelismConfig

    from ptc.integrations.torchtitan._parallelism import for_mesh

    fields = ("data_parallel_replicate_degree", "data_parallel_shard_degree")
    config = for_mesh(ParallelismConfig(**dict(zip(fields, script, strict=True))), mesh)
    assert tuple(getattr(config, field) for field in fields) == expected


def test_experts_cannot_be_spread_if_the_model_was_not_built_for_it():
    from torchtitan.config.parallelism import ParallelismConfig

    from ptc.integrations.torchtitan._parallelism import for_mesh

    config = for_mesh(ParallelismConfig(expert_parallel_degree=2), {"dp": 2, "ep": 4})
    assert (config.expert_parallel_degree, config.data_parallel_shard_degree) == (4, 8)
    with pytest.raises(ptc.Error, match="without expert parallelism"):
        for_mesh(ParallelismConfig(), {"ep": 2})


def test_a_step_is_a_whole_number_of_micro_batches():
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig

    from ptc.integrations.torchtitan._batch import GlobalBatch

    def batch(tokens, ranks):
        training = TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=8, num_tokens_per_train_step=tokens
        )
        config = SimpleNamespace(training=training, parallelism=ParallelismConfig())
        found = GlobalBatch.of(config, ranks)
        return found.streams, found.per_stream

    assert [batch(-1, 3), batch(48, 3), batch(48, 4)] == [(3, 1), (3, 2), (2, 3)]
    with pytest.raises(ptc.Error, match="multiple of the 8 tokens"):
        batch(20, 1)


def test_outside_a_job_a_config_stays_as_it_is():
    from torchtitan.trainer import Trainer

    from ptc.integrations.torchtitan import elastic

    config = Trainer.Config(model=None)
    assert elastic(config) is config
    with pytest.raises(ptc.Error, match="config of a torchtitan Trainer"):
        elastic(config.training)


def test_a_missing_hook_is_named_with_the_supported_version(monkeypatch):
    from torchtitan.trainer import Trainer

    from ptc.integrations import torchtitan as adapter

    monkeypatch.setenv("PTC_JOB", "never-attached")
    monkeypatch.delattr(Trainer, "should_continue_training")
    with pytest.raises(ptc.Error, match=r"should_continue_training.*supports torchtitan 0\.4"):
        adapter.Trainer(Trainer.Config(model=None))
