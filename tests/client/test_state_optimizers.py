"""Optimizers in wrappers, over tensors outside any module, and with state of any structure."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import ptc
from tests.client import restarts
from tests.client.restarts import assert_resumes, inputs, start

job = restarts.job
pytestmark = pytest.mark.usefixtures("job")


def training_of(make, width=3, dtype=torch.float32):
    def script():
        model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)).to(dtype)
        optimizer = make(list(model.parameters()))
        scheduler = None
        if isinstance(optimizer, tuple):
            optimizer, scheduler = optimizer

        def step(number):
            def closure():
                model.zero_grad()
                loss = (model(inputs(number, width).to(dtype)) - 1).abs().square().mean()
                loss.backward()
                return loss

            loss = closure()
            optimizer.step(closure)
            if scheduler:
                scheduler.step()
            return loss.item()

        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, step

    return script


class Lookahead:
    """Not an `Optimizer`. Its slow weights are made in the first step."""

    def __init__(self, base):
        self.base, self.slow, self.count = base, [], 0
        self.param_groups = base.param_groups

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        self.slow = self.slow or [weight.clone() for weight in weights]
        self.param_groups[0]["lr"] *= 0.9
        self.base.step()
        self.count += 1
        for slow, weight in zip(self.slow, weights, strict=True) if self.count % 2 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))

    def state_dict(self):
        return {"base": self.base.state_dict(), "slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        self.base.load_state_dict(state["base"])
        self.slow, self.count = state["slow"], state["count"]


class LookaheadOptimizer(Lookahead, torch.optim.Optimizer):
    """It never calls `Optimizer.__init__`."""


class FlatLookahead(LookaheadOptimizer):
    """Adds its own keys to the base's `state_dict`."""

    def state_dict(self):
        return self.base.state_dict() | {"slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        self.slow, self.count = state.pop("slow"), state.pop("count")
        self.base.load_state_dict(state)


class Sharpness(torch.optim.Optimizer):
    """Like SAM: it shares its groups with a base, whose state its `state_dict` leaves out."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self, closure):
        self.param_groups[0]["lr"] *= 0.9
        self.base.step()


class Odd(torch.optim.Optimizer):
    """Keeps what PyTorch's `load_state_dict` would garble, and a count outside any parameter's."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure):
        self.state["count"] = self.state.get("count", torch.zeros(1)) + 1
        first, *rest = self.param_groups[0]["params"]
        self.state[first] = self.state.get(first, 0) + first.grad
        first -= self.state[first] / 100
        for weight in rest:
            own = self.state[weight]
            own.setdefault("recent", collections.deque(maxlen=2)).append(weight.grad.clone())
            own.setdefault(7, {"order": weight.grad.view(-1).argsort()})
            own["word"], own["sum"] = own.get("word", "") + "a", own.get("sum", np.ones(1)) + 1
            change = sum(own["recent"]).view(-1)[own[7]["order"]].view_as(weight)
            weight -= change * len(own["word"]) / own["sum"][0] / self.state["count"] / 10


def prepared(weights):
    from accelerate import Accelerator

    optimizer = torch.optim.AdamW(weights, 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    return Accelerator(cpu=True).prepare(optimizer, scheduler)


def of_lightning(weights):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    class Strategy:
        def optimizer_step(self, optimizer, closure):
            optimizer.step()

    wrapper = LightningOptimizer(torch.optim.AdamW(weights, 0.1))
    wrapper._strategy = Strategy()
    return wrapper


OPTIMIZERS = {
    "lookahead": lambda weights: Lookahead(torch.optim.Adam(weights, 0.1)),
    "lookahead optimizer": lambda weights: LookaheadOptimizer(torch.optim.Adam(weights, 0.1)),
    "flat lookahead": lambda weights: FlatLookahead(torch.optim.Adam(weights, 0.1)),
    "sharpness": Sharpness,
    "odd": Odd,
    "l-bfgs": lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=3, history_size=4),
    "accelerate": prepared,
    "lightning": pytest.param(of_lightning, marks=pytest.mark.slow),
}


@pytest.fixture
def no_accelerator_left():
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_resumes(make, request):
    if make is prepared:
        request.getfixturevalue("no_accelerator_left")
    assert_resumes(training_of(make))


def test_complex_moments_resume():
    assert_resumes(training_of(torch.optim.Adam, dtype=torch.complex128))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_moments_of_few_bits_resume(name, monkeypatch):
    import torchao.optim

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_resumes(training_of(getattr(torchao.optim, name), width=64))


def test_sparse_momentum_resumes():
    def script():
        model = nn.Embedding(5, 2, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(number):
            model(torch.tensor([number % 5, 1])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return model.weight.tolist()

        return {"model": model, "optimizer": optimizer}, step

    assert_resumes(script)


def with_masters(kept_as):
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)).bfloat16()
    masters = {name: weight.detach().float() for name, weight in model.named_parameters()}
    optimizer = torch.optim.Adam(masters.values(), 0.01)

    @torch.no_grad()
    def step(number):
        with torch.enable_grad():
            model(inputs(number).bfloat16()).square().mean().backward()
        for weight, master in zip(model.parameters(), masters.values(), strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        for weight, master in zip(model.parameters(), masters.values(), strict=True):
            weight.copy_(master)
        return [master.tolist() for master in masters.values()]

    kept = {"list": list(masters.values()), "dict": masters, "nowhere": None}[kept_as]
    return {"model": model, "optimizer": optimizer, "masters": kept}, step


@pytest.mark.parametrize("kept_as", ["list", "dict", "nowhere"])
def test_master_weights_resume(kept_as):
    assert_resumes(lambda: with_masters(kept_as))


def test_master_weights_follow_imported_weights():
    state, _ = with_masters("list")
    with ptc.attach() as importer:
        weights = state["model"].state_dict()
        importer.save(0, {name: np.full(w.shape, 2, np.float32) for name, w in weights.items()})
        importer.wait(0)
    with start() as training:
        training.restore(state)
    assert [set(master.view(-1).tolist()) for master in state["masters"]] == [{2}] * 4


def test_a_tensor_that_only_the_optimizer_holds_resumes():
    def script():
        model, temperature = nn.Linear(3, 1), nn.Parameter(torch.tensor(1.0))
        optimizer = torch.optim.Adam([*model.parameters(), temperature], 0.1)

        def step(number):
            (model(inputs(number)) / temperature).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return temperature.item()

        return {"model": model, "optimizer": optimizer}, step

    assert_resumes(script)


def test_an_optimizer_from_before_the_sharding_is_refused():
    with pytest.raises(ptc.Error, match="after the model has been sharded"), start() as training:
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        torch.distributed.fsdp.fully_shard(model, mesh=training.mesh["dp"])
        training.restore({"model": model, "optimizer": optimizer})
        training.end_step()


def test_a_group_that_is_unfrozen_and_added_later_comes_back():
    def script():
        model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))
        optimizer = torch.optim.Adam(model[1].parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def step(number):
            if number == 2:
                layer = model[0].requires_grad_()
                optimizer.add_param_group({"params": layer.parameters(), "lr": 0.05})
            model(inputs(number)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            return model[0].weight.tolist(), scheduler.get_last_lr()

        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, step

    assert_resumes(script)


def test_optimizers_in_a_list_each_keep_the_tensors_that_only_they_hold():
    def script():
        weights = [torch.ones(size, requires_grad=True) for size in (1, 2)]
        optimizers = [torch.optim.Adam([weight], 0.1) for weight in weights]

        def step(_):
            for weight, optimizer in zip(weights, optimizers, strict=True):
                weight.square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            return [weight.tolist() for weight in weights]

        return {"optimizers": optimizers}, step

    assert_resumes(script)
