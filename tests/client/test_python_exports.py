"""What `Training` saves of a model is exported as the model's own library expects it."""

import json
import warnings

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import fully_shard

import ptc
from ptc._arrays import Opaque
from ptc.torch import Training
from tests.cluster.harness import CtlError
from tests.cluster.stages_script import Tiny, gpt2

TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9]])


class Exporter:
    def __init__(self, jobs):
        self.cluster, self.job = jobs.cluster, jobs.create()
        self.folder = self.cluster.data / self.job

    def save(self, model, wrap=lambda model, training: model):
        """Changes what is trained, as training would, and saves a step."""
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) / 10)
        self.logits = model(TOKENS).logits if hasattr(model, "config") else None
        with Training(device="cpu") as training:
            training.restore({"model": wrap(model, training)})
            training.end_step()

    def export(self, *flags, prefix="model."):
        return self.cluster.ctl("export", self.job, self.folder, "--prefix", prefix, *flags)

    def names(self, file="model.safetensors"):
        return load_file(self.folder / file).keys()

    def check(self, model):
        assert torch.equal(model.eval()(TOKENS).logits, self.logits)


@pytest.fixture
def exporter(jobs, monkeypatch):
    exporter = Exporter(jobs)
    monkeypatch.setenv("PTC_JOB", exporter.job)
    monkeypatch.setenv("PTC_ENDPOINT", jobs.cluster.endpoint())
    monkeypatch.setenv("RANK", "0")
    torch.manual_seed(0)
    return exporter


def from_pretrained(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def test_a_tied_weight_is_written_once_unless_every_name_is_asked_for(exporter):
    model = Tiny()
    model.layers["1"].bias.data = model.layers["0"].bias.data.clone()  # Equal, but not tied.
    exporter.save(model.requires_grad_(False))
    result = exporter.export()
    assert exporter.names() == model.state_dict().keys() - {"head.weight"}
    assert result["size_bytes"] == sum(parameter.nbytes for parameter in model.parameters())
    assert "without 'head.weight'; --verbatim" in result["notes"][0]
    with safe_open(result["path"], "pt") as file:
        assert file.metadata()["head.weight"] == "embed.weight"
    load_model(fresh := Tiny(), result["path"], strict=True)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)

    exporter.export("--verbatim", "--overwrite")
    Tiny().load_state_dict(load_file(result["path"]), strict=True)
    exporter.export("--overwrite", prefix="model.head.")
    assert exporter.names() == {"weight"}

    with warnings.catch_warnings(), Training(device="cpu") as training:
        warnings.simplefilter("error", RuntimeWarning)
        assert training.restore({"model": Tiny()})


def test_transformers_gets_its_config_and_every_name_that_it_does_not_tie(exporter):
    model = gpt2()
    model.transformer.h[1].ln_1 = model.transformer.h[0].ln_1
    exporter.save(model, lambda model, _: nn.ModuleDict({"net": torch.compile(model)}))
    assert "--prefix model.net." in exporter.export()["notes"][0]

    result = exporter.export("--overwrite", prefix="model.net.")
    assert exporter.names() == model.state_dict().keys() - {"lm_head.weight"}
    assert result["files"] == [result["path"], str(exporter.folder / "config.json")]
    exporter.check(from_pretrained(exporter.folder))

    (exporter.folder / "config.json").write_text("mine")
    notes = exporter.export("--overwrite", prefix="model.net.")["notes"]
    assert "config.json is left as it was" in notes[-1]
    assert (exporter.folder / "config.json").read_text() == "mine"


def sharded(model, training):
    apply_activation_checkpointing(model, check_fn=lambda m: type(m).__name__ == "GPT2MLP")
    return fully_shard(model, mesh=training.mesh["dp"])


@pytest.mark.parametrize(
    ("options", "wrap"),
    [
        ({}, lambda model, _: model),
        ({"use_dora": True}, lambda model, _: nn.parallel.DistributedDataParallel(model)),
        ({"modules_to_save": ["ln_f"], "bias": "all"}, sharded),
        ({"target_modules": ["wpe", "lm_head"], "task_type": "CAUSAL_LM"}, sharded),
    ],
)
def test_peft_finds_its_adapter_and_transformers_the_base(exporter, tmp_path, options, wrap):
    import peft

    gpt2().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["c_attn", "c_fc"], **options})
    model = peft.get_peft_model(from_pretrained(tmp_path / "base"), config).eval()
    model.save_pretrained(tmp_path / "stock", save_embedding_layers=False)
    exporter.save(model, wrap)
    exporter.export()

    file = "adapter_model.safetensors"
    assert exporter.names(file) == load_file(tmp_path / "stock" / file).keys()
    assert exporter.names() == load_file(tmp_path / "base/model.safetensors").keys()
    base = from_pretrained(tmp_path / "base")
    exporter.check(peft.PeftModel.from_pretrained(base, exporter.folder))
    automatic = peft.AutoPeftModelForCausalLM if config.task_type else peft.AutoPeftModel
    exporter.check(automatic.from_pretrained(exporter.folder))
    # The folder is enough.
    (tmp_path / "base/model.safetensors").unlink()
    if not config.use_dora:  # transformers gets that wrong from peft's own files too.
        exporter.check(from_pretrained(exporter.folder))


def test_each_adapter_has_its_folder_also_inside_a_model_of_transformers(exporter, tmp_path):
    import peft

    (model := gpt2()).save_pretrained(tmp_path)
    model.add_adapter(peft.IA3Config(target_modules=["c_attn"], feedforward_modules=[]), "other")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"]), "second one")
    exporter.save(model.eval())
    exporter.export()
    assert all("ia3" in name for name in exporter.names("other/adapter_model.safetensors"))
    folder = exporter.folder / "second one"
    exporter.check(peft.PeftModel.from_pretrained(from_pretrained(tmp_path), folder))


def test_an_adapter_that_peft_computes_keeps_its_names_with_a_note(exporter):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    exporter.save(peft.get_peft_model(gpt2(), config))
    assert "use save_pretrained" in exporter.export()["notes"][0]
    assert "prompt_encoder.default.embedding.weight" in exporter.names()


def save_with_record(exporter, step, record, **arrays):
    data = np.frombuffer(json.dumps({"version": 1, **record}).encode(), np.uint8)
    with ptc.attach() as job:
        job.save(step, {"ptc.export.0": Opaque(data), **arrays})
        job.wait(step)


def test_a_recorded_tie_never_loses_bytes(exporter):
    large = np.arange(1_500_000, dtype=np.int32)
    drifted = np.append(large[:-1], np.int32(0))
    ties = {"same": "a", "chained": "same", "drifted": "a", "x": "y", "y": "x", "gone": "a"}
    arrays = dict.fromkeys(["a", "same", "chained"], large) | dict.fromkeys("xy", large[:2])
    save_with_record(exporter, 1, {"ties": ties}, drifted=drifted, **arrays)
    exporter.export(prefix="")
    assert exporter.names() == {"a", "drifted", "x", "y"}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"version": 2}, "version 2, which needs a newer ptcd"),
        ({"ties": ["w"]}, "ties"),
        ({"models": {"": {"texts": {"../up": ""}}}}, "must be named FILE or FOLDER/FILE"),
        ({"models": {"": {"weights": {"/etc": {"w": "w"}}}}}, "must be named FILE or FOLDER/FILE"),
        ({"models": {"": {"texts": dict.fromkeys(map(str, range(257)), "")}}}, "at most 256 files"),
    ],
)
def test_a_bad_record_is_named_and_can_be_passed_over(exporter, record, message):
    save_with_record(exporter, 1, record, w=np.ones(2))
    with pytest.raises(CtlError, match=f"--verbatim.*{message}"):
        exporter.export(prefix="")
    assert not exporter.folder.exists()
    assert exporter.export("--verbatim", prefix="")["tensors"] == 1
