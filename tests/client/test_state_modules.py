"""Modules in wrappers, and modules whose items a fresh one lacks or has in another shape."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import ptc
from tests.client import restarts
from tests.client.restarts import assert_resumes, inputs, start

job = restarts.job
pytestmark = pytest.mark.usefixtures("job")


def training_of(make):
    def script():
        model = make()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        def step(number):
            loss = model(inputs(number)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return {"model": model, "optimizer": optimizer}, step

    return script


class ExtraState(nn.Linear):
    """Its extra state is `pack(seen)`, and `seen` grows."""

    def __init__(self, pack, unpack):
        super().__init__(3, 1)
        self.seen, self.pack, self.unpack = [], pack, unpack

    def forward(self, batch):
        self.seen.append(batch.mean().item())
        return super().forward(batch) + sum(self.seen)

    def get_extra_state(self):
        return self.pack(self.seen)

    def set_extra_state(self, state):
        self.seen = self.unpack(state)


class Buffers(nn.Linear):
    """Its buffers grow, appear, go and change their dtype."""

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("lazy", None)
        self.register_buffer("early", torch.ones(1))
        self.register_buffer("mean", torch.tensor(0))

    def forward(self, batch):
        self.growing = torch.cat([self.growing, batch[0, :1]])
        self.mean = self.mean + 0.25
        if len(self.growing) == 2:
            self.lazy, self.early = batch[1, :2].clone(), None
            self.register_buffer("added", batch[2].clone())
        held = sum(buffer.sum() for buffer in self.buffers())
        return super().forward(batch) + held


class Counted(Buffers):
    """Beside those buffers, its extra state is a new tensor of a fixed shape."""

    count = 0

    def forward(self, batch):
        self.count += 1
        return super().forward(batch) + self.count

    def get_extra_state(self):
        return torch.tensor([self.count])

    def set_extra_state(self, state):
        self.count = int(state)


class Growing(nn.Module):
    """Gains a frozen layer in each step, and its load makes as many as there were."""

    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(3, 2), nn.Sequential()

    def forward(self, batch):
        self.layers.append(nn.Linear(2, 2).requires_grad_(False))
        return self.layers(self.first(batch))

    def load_state_dict(self, state):
        while f"layers.{len(self.layers)}.bias" in state:
            with torch.random.fork_rng():
                self.layers.append(nn.Linear(2, 2).requires_grad_(False))
        super().load_state_dict(state)


def observed():
    """Its observer's buffers are empty until it has run."""
    observer = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver
    fake = torch.ao.quantization.FakeQuantize(observer, qscheme=torch.per_channel_affine, ch_axis=1)
    return nn.Sequential(nn.Linear(3, 2), fake)


MODULES = {
    "ddp without buffers": lambda: DistributedDataParallel(nn.Linear(3, 1)),
    "extra tensor": lambda: ExtraState(lambda s: torch.tensor(s).double(), torch.Tensor.tolist),
    "extra tree": lambda: ExtraState(
        lambda seen: {at: torch.tensor(x).double() for at, x in enumerate(seen)} or None,
        lambda state: [x.item() for x in state.values()],
    ),
    "buffers": Buffers,
    "buffers and extra state": Counted,
    "buffers in wrappers": lambda: torch.compile(
        nn.Sequential(DistributedDataParallel(nn.Sequential(Buffers()))), disable=True
    ),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.LazyLinear(1)),
    "growing": Growing,
    "observed": observed,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_resumes(name):
    assert_resumes(training_of(MODULES[name]))


def test_wrappers_may_change_between_restarts():
    wrappers = iter([DistributedDataParallel, checkpoint_wrapper, torch.compile, lambda m: m])
    batch = inputs(0)
    for step in range(4):
        with start() as training:
            inner = Buffers()
            training.restore({"model": next(wrappers)(inner)})
            inner(batch)
            training.end_step()
        assert len(inner.growing) == step + 1
    assert (inner.early, inner.added.tolist()) == (None, batch[2].tolist())


def test_a_lazy_layer_that_never_ran_stays_lazy():
    for _ in range(2):
        with start() as training:
            model = nn.LazyLinear(2)
            training.restore({"model": model, "optimizer": torch.optim.SGD(model.parameters())})
            training.end_step()
    assert model.has_uninitialized_params()


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantized_module_comes_back():
    outputs = []
    for seed in 0, 1:
        torch.manual_seed(seed)
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 2)))
        with start() as training:
            training.restore({"teacher": model})
            training.end_step()
        outputs.append(model(inputs(0)).tolist())
    assert outputs[0] == outputs[1]


def test_a_buffer_that_the_script_has_resized_is_named():
    with start() as training:
        training.restore({"model": nn.BatchNorm1d(2, affine=False)})
        training.end_step()
    with start() as training, pytest.raises(ptc.Error, match="size mismatch for running_mean"):
        training.restore({"model": nn.BatchNorm1d(3, affine=False)})


class Tagged(torch.Tensor):
    """A subclass with storage of its own."""


class Scaled(torch.Tensor):
    """A wrapper subclass without `__tensor_flatten__`: integers, and a number that scales them."""

    @staticmethod
    def __new__(cls, integers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten.detach.default:
            return cls(arguments[0].integers, arguments[0].scale)
        raise NotImplementedError(operator)


@pytest.mark.parametrize("lacking", [False, True])
def test_subclasses_of_tensor_come_back(lacking):
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Float8

    def tensors(number):
        tagged = torch.full((2,), number / 2).as_subclass(Tagged)
        tagged.tag = "label"
        float8 = Float8(torch.full((2,), number / 4), None, torch.float8_e4m3fn)
        return {
            "tagged": tagged,
            "float8": float8,
            "scaled": Scaled(torch.tensor([number]), number),
        }

    state = restarts.save_and_restore(tensors(3), lambda: {} if lacking else tensors(1))
    assert {name: type(tensor) for name, tensor in state.items()} == {
        name: type(tensor) for name, tensor in tensors(3).items()
    }
    assert (state["tagged"].tolist(), state["tagged"].tag) == ([1.5, 1.5], "label")
    assert state["float8"]._tensor.tolist() == [0.75, 0.75]
    assert (state["scaled"].integers.tolist(), state["scaled"].scale) == ([3], 3)


def test_a_float8_parameter_is_saved_as_the_plain_tensor_that_it_wraps(jobs, job):
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Float8

    def make():
        model = nn.Linear(3, 2)
        model.weight = nn.Parameter(Float8(model.weight.detach(), None, torch.float8_e4m3fn))
        return model

    assert_resumes(training_of(make))
    assert jobs.attach(job).load()[1]["model.weight"].shape == (2, 3)


def test_a_weight_of_8_bits_comes_back():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    outputs = []
    for seed in 0, 1:
        torch.manual_seed(seed)
        quantize_(model := nn.Sequential(nn.Linear(3, 2)), Int8WeightOnlyConfig())
        with start() as training:
            training.restore({"model": model})
            training.end_step()
        outputs.append(model(inputs(0)).tolist())
    assert outputs[0] == outputs[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_model_of_transformers_resumes_under_ddp(kind):
    import transformers

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 9, "hidden_size": 8, "num_attention_heads": 2}
            sizes |= {"num_hidden_layers": 1, "decoder_start_token_id": 0}
            config = transformers.AutoConfig.for_model(kind, **sizes)
            auto = "AutoModelForCausalLM" if kind == "gpt2" else "AutoModelForSeq2SeqLM"
            self.model = getattr(transformers, auto).from_config(config)

        def forward(self, batch):
            tokens = (batch * 4 + 4).long()
            return self.model(tokens, labels=tokens).loss

    assert_resumes(training_of(lambda: DistributedDataParallel(Loss())))
