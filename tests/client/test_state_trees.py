"""Trees whose shapes, keys or structure a fresh state lacks."""

import collections
import copy
import dataclasses
import functools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import ptc
from tests.client import restarts
from tests.client.restarts import assert_resumes, inputs, save_and_restore, start

job = restarts.job
pytestmark = pytest.mark.usefixtures("job")


def trained_model():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def train(step):
        model(inputs(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, train


def averaged(shadow, model):
    """Makes the shadow if it is empty, and updates it in place."""
    for name, weight in model.named_parameters():
        shadow.setdefault(name, weight.detach().clone()).lerp_(weight.detach(), 0.1)
    return [tensor.tolist() for tensor in shadow.values()]


class Attributes:
    """Its state is its attributes."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("before", [{"shadow": {}}, {"shadow": None}, {}], ids=str)
@pytest.mark.parametrize("inside", ["object", "state"])
def test_an_average_that_is_made_at_step_2(before, inside):
    def script():
        model, optimizer, train = trained_model()
        state = {"model": model, "optimizer": optimizer}
        if inside == "object":
            state["ema"] = Attributes(count=torch.zeros(()))
        holder = vars(state["ema"]) if inside == "object" else state
        holder.update(copy.deepcopy(before))

        def step(number):
            train(number)
            if number >= 2:
                holder["shadow"] = holder.get("shadow") or {}
                return averaged(holder["shadow"], model)

        return state, step

    assert_resumes(script)


def test_containers_and_tensors_that_the_script_holds_are_filled_in_place():
    def script():
        model, optimizer, train = trained_model()
        shadow, recent, losses = {}, collections.deque(maxlen=2), []
        history = torch.zeros(0)

        def step(number):
            train(number)
            losses.append(number)
            recent.append(model[0].bias.detach().clone())
            history.resize_(number + 1)[number] = model[2].bias.item()
            shadows = averaged(shadow, model) if number >= 2 else None
            return shadows, [t.tolist() for t in recent], history.tolist(), list(losses)

        extra = {"shadow": shadow, "recent": recent, "history": history, "losses": losses}
        return {"model": model, "optimizer": optimizer, **extra}, step

    assert_resumes(script)


def test_a_fresh_stand_in_that_shares_memory_is_not_written():
    def script():
        model, optimizer, train = trained_model()
        state = {"model": model, "optimizer": optimizer, "best": model.state_dict()}
        state["sums"] = [torch.zeros(1)] * 2

        def step(number):
            if number == 1:
                state["best"] = copy.deepcopy(model.state_dict())
            train(number)
            state["sums"] = [state["sums"][0] + 1, state["sums"][1] + 2]
            seen = (state["best"]["0.weight"], model[0].weight, *state["sums"])
            return [tensor.tolist() for tensor in seen]

        return state, step

    assert_resumes(script)


def test_a_stand_in_may_share_the_memory_of_a_model_inside_an_object():
    class Keeper:
        def __init__(self):
            self.model = nn.Linear(1, 1)
            self.best = self.model.state_dict()

        def state_dict(self):
            return {"best": self.best, "model": self.model.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])
            self.best = state["best"]

    saved = Keeper()
    saved.best = nn.Linear(1, 1).state_dict()
    keeper = save_and_restore({"keeper": saved}, lambda: {"keeper": Keeper()})["keeper"]
    assert keeper.state_dict() == saved.state_dict()


def test_a_detached_view_of_a_parameter_does_not_become_the_parameter():
    for _ in range(2):
        with start() as training:
            model = nn.Linear(1, 1)
            state = {"model": model, "named": None, "pickled": None}
            if not training.restore(state):
                state["named"] = model.state_dict()
                state["pickled"] = functools.partial(torch.add, model.weight.data)
            training.end_step()
    for view in state["named"]["weight"], state["pickled"].args[0]:
        assert (view.requires_grad, view.data_ptr()) == (False, model.weight.data_ptr())


@pytest.mark.parametrize("keys", [("model", "best"), ("best", "model")], ids=str)
def test_a_module_that_stood_in_for_its_later_copy_is_refused(keys):
    with pytest.raises(ptc.Error, match=r"was the same parameter.*copy"), start() as training:
        training.restore(state := dict.fromkeys(keys, nn.Linear(1, 1)))
        training.end_step(save=True)
        state["best"] = copy.deepcopy(state["model"])
        training.end_step(save=True)


def test_objects_with_a_state_dict_may_be_nested():
    def script():
        model, optimizer, train = trained_model()
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, g) for g in (0.9, 0.5)]
        counter = Attributes(count=0)
        noise = torch.Generator().manual_seed(3)
        heads = [nn.Linear(1, 1), nn.Linear(1, 1)]
        state = {"net": {"model": model, "tools": (optimizer, {"all": schedulers})}, "heads": heads}
        state |= {"outer": Attributes(inner=counter, model=model), "noise": noise}

        def step(number):
            train(number)
            for scheduler in schedulers:
                scheduler.step()
            counter.count += 1
            heads[1].bias.data += torch.rand(1, generator=noise)
            rates = schedulers[1].get_last_lr()
            return model[0].weight.tolist(), rates, counter.count, [h.bias.item() for h in heads]

        return state, step

    assert_resumes(script)


@pytest.mark.parametrize("made_ahead", [False, True])
def test_an_object_that_is_added_later_keeps_its_links_to_the_model(made_ahead):
    starts = iter(range(9))

    def script():
        model, optimizer, train = trained_model()
        state = {"model": model, "optimizer": optimizer, "watch": None}
        if made_ahead and next(starts) in (2, 3):
            state["swa"] = AveragedModel(model)

        def step(number):
            train(number)
            if number == 2:
                state["swa"] = AveragedModel(model)
                state["watch"] = Attributes(bias=model[2].bias, model=model)
            if number >= 2:
                state["swa"].update_parameters(state["watch"].model)
                return state["swa"].module[0].weight.tolist(), state["watch"].bias.item()

        return state, step

    assert_resumes(script)


@dataclasses.dataclass(frozen=True)
class Record:
    mean: torch.Tensor
    note: str


Point = collections.namedtuple("Point", "x y")


def test_containers_keep_their_class_their_order_and_their_keys():
    keys = ["z", 1, "1", (2, "a"), None, 0.5, "a.b", frozenset([1]), b"x", "a\nb", "a"]
    saved = {
        "tensors": {key: torch.tensor(at) for at, key in enumerate(keys)},
        "values": {"outer": dict.fromkeys(keys), "counts": collections.Counter("bca")},
        "default": collections.defaultdict(list, b=[torch.ones(1)]),
        "record": Record(torch.ones(2), "text"),
        "more": [Point(torch.ones(1), 2), types.SimpleNamespace(big=np.arange(99999))],
    }
    state = save_and_restore(saved, lambda: dict.fromkeys(saved))
    assert [(key, t.item()) for key, t in state["tensors"].items()] == [
        (key, at) for at, key in enumerate(keys)
    ]
    assert repr(state["values"]) == repr(saved["values"])
    for key in "default", "record", "more":
        assert repr(state[key]) == repr(saved[key])


def test_what_was_one_object_is_one_again():
    numbers, tensor, loop, tree = [1], torch.ones(2), [], {"weight": torch.ones(1)}
    loop.append(loop)
    tree["children"] = [{"parent": tree}]
    saved = {"a": numbers, "b": numbers, "pair": [numbers := [2], numbers], "loop": loop}
    saved |= {"tensors": [tensor, {"again": tensor}], "tree": tree}
    state = save_and_restore(saved, lambda: dict.fromkeys(saved))
    assert state["a"] is state["b"] and state["a"] == [1]
    assert state["pair"][0] is state["pair"][1] and state["pair"][0] == [2]
    assert state["loop"][0] is state["loop"]
    assert state["tensors"][0] is state["tensors"][1]["again"]
    assert state["tree"]["children"][0]["parent"] is state["tree"]
    assert state["tree"]["weight"].tolist() == [1]


def test_a_dict_may_have_parameters_as_keys():
    def script():
        model, optimizer, train = trained_model()
        sums = collections.defaultdict(lambda: 0)

        def step(number):
            train(number)
            for weight in model.parameters():
                sums[weight] = sums[weight] + weight.detach()
            return [total.tolist() for total in sums.values()]

        return {"model": model, "optimizer": optimizer, "sums": sums}, step

    assert_resumes(script)


@pytest.mark.filterwarnings("ignore:.*(Sparse|quantize|ComplexHalf|nested)")
@pytest.mark.parametrize("fresh", [lambda _: None, torch.clone], ids=["lacking", "alike"])
def test_every_layout_and_dtype_comes_back(fresh):
    def tensors(dense):
        return {
            "coo": dense.to_sparse(),
            "csr": dense.to_sparse_csr(),
            "by_tensor": torch.quantize_per_tensor(dense, 0.3, 2, torch.quint8),
            "by_channel": torch.quantize_per_channel(
                dense, torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0, 1, 2]), 0, torch.qint8
            ),
            "complex128": (dense.double() / 3 + 1j).conj(),
            "complex32": (dense + 1j).to(torch.complex32),
            "float4": dense.byte().view(torch.float4_e2m1fn_x2),
            "parameter": nn.Parameter(dense.bfloat16()),
            "nested": torch.nested.nested_tensor([dense[0], dense[1, :2]]),
        }

    def plain(tensor):
        if tensor.is_nested:
            return tensor.to_padded_tensor(0)
        if tensor.dtype == torch.float4_e2m1fn_x2:
            return tensor.view(torch.uint8)
        return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()

    saved = tensors(torch.eye(3) * 5)
    others = tensors(torch.ones(3, 3))
    state = save_and_restore(
        {"all": saved}, lambda: {"all": {k: fresh(t.detach()) for k, t in others.items()}}
    )
    for name, tensor in saved.items():
        restored = state["all"][name]
        assert (restored.layout, restored.dtype) == (tensor.layout, tensor.dtype), name
        assert plain(restored).tolist() == plain(tensor).tolist(), name


def test_a_counter_that_became_a_fraction_is_not_rounded():
    state = save_and_restore({"mean": torch.tensor(0.5)}, lambda: {"mean": torch.tensor(0)})
    assert state["mean"].item() == 0.5


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"w": torch.zeros(3), "all": {"a": torch.zeros(1)}}, r"'w' has shape \[3\], but .* \[2\]"),
        ({"w": torch.zeros(2), "all": {"b": torch.zeros(1)}}, "has no 'all.b'"),
    ],
)
def test_a_script_that_has_changed_is_told(changed, message):
    with start() as training:
        training.restore({"w": torch.zeros(2), "all": {"a": torch.zeros(1)}})
        training.end_step()
    with start() as training, pytest.raises(ptc.Error, match=message):
        training.restore(changed)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: {"f": lambda: 1}, "cannot save 'later'.*Leave that out"),
        (lambda model: torch.optim.SGD(model.parameters()), "'later' has a.*before the restore"),
        (lambda _: Attributes(f=lambda: 1), "'later' has a.*cannot be pickled.*before the restore"),
        (lambda model: model.append(nn.Linear(1, 1)) and 0, "'model.3.weight' was not in its"),
        (lambda model: model.pop(2) and 0, "'model.2.* has left its module"),
        (
            lambda model: model.add_module("2", nn.Linear(4, 2)),
            r"'model.2.weight' had shape \[1, 4",
        ),
    ],
)
def test_what_a_restart_could_not_take_back_is_refused_at_its_first_save(make, message):
    with pytest.raises(ptc.Error, match=message), start() as training:
        training.restore(state := {"model": trained_model()[0]})
        state["later"] = make(state["model"])
        training.end_step()


def test_a_dict_that_is_also_the_state_of_an_object_comes_back_as_the_dict():
    class Holder(Attributes):
        def state_dict(self):
            return vars(self)

    def fresh():
        return {"holder": Holder(count=torch.zeros(1)), "alias": None}

    holder = Holder(count=torch.ones(1))
    state = save_and_restore({"holder": holder, "alias": vars(holder)}, fresh)
    assert state["alias"] == vars(state["holder"]) == {"count": 1}


def test_what_the_script_has_dropped_stays_away():
    for _ in range(3):
        with start() as training:
            state = {key: nn.Linear(1, 1) for key in ("removed", "cleared")}
            state |= {"count": 1, "inner": {"teacher": nn.Linear(1, 1), "n": torch.ones(1)}}
            if not training.restore(state):
                del state["removed"], state["count"], state["inner"]["teacher"]
                state["cleared"] = None
            training.end_step()
        assert state == {"cleared": None, "inner": {"n": 1}}


def test_a_model_that_is_converted_after_the_last_step_is_saved_with_a_warning(jobs, job):
    with pytest.warns(RuntimeWarning, match="can still be exported"), start() as training:
        training.restore({"model": (model := trained_model()[0])})
        training.end_step()
        training.end_step()
        model.append(nn.Linear(1, 1))
    assert jobs.attach(job).load()[1]["model.3.weight"].item() == model[3].weight.item()


def test_the_usual_wrapper_for_pytorchs_checkpoints_resumes():
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    class App:
        def __init__(self, *parts):
            self.parts = parts

        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(*self.parts), strict=True))

        def load_state_dict(self, state):
            model, optim = state["model"], state["optim"]
            set_state_dict(*self.parts, model_state_dict=model, optim_state_dict=optim)

    def script():
        model, optimizer, train = trained_model()
        state = {"app": App(model, optimizer)}
        state["app"].state_dict()  # It takes a step of its own, the first time.
        return state, lambda number: train(number) or model[0].weight.tolist()

    assert_resumes(script)


def test_a_load_may_reset_its_own_tensors_before_it_reads_the_saved_ones(job):
    class Total:
        def __init__(self):
            self.sum = torch.zeros(2)

        def state_dict(self):
            return {"sum": self.sum}

        def load_state_dict(self, state):
            self.sum.zero_()
            self.sum += state["sum"]

    def script():
        total = Total()
        return {"total": total}, lambda step: total.sum.add_(step + 1).tolist()

    assert_resumes(script)
