"""The real GPT-2 goes in, through two meshes, and out, and is still the same model."""

import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from transformers import GPT2LMHeadModel

from tests.cluster.harness import Cluster
from tests.cluster.model_job import Ranks

MODEL = "openai-community/gpt2"
PREFIX = "transformer."
TOKENS = torch.tensor([[464, 3139, 286, 4881, 318, 50256, 0]])


def download():
    try:
        return snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:  # The hub's client has no one type for an unreachable hub.
        pytest.skip(f"cannot download {MODEL}: {error}")


def logits(folder):
    model, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def load_and_save(cluster, step, check):
    """After this, the snapshot consists only of what the ranks held."""
    with Ranks(cluster) as ranks:
        for job in ranks:
            _, state = job.load()
            check(job.rank, {name.removeprefix(PREFIX): array for name, array in state.items()})
            job.save(step, state)
        ranks[0].wait(step)


def test_gpt2_has_identical_logits_after_tp_and_pp():
    original = download()
    weights = load_file(f"{original}/model.safetensors")

    def heads(layer, column, tp):
        q, k, v = np.split(weights[f"h.{layer}.attn.c_attn.weight"], 3, axis=1)
        return np.hstack([np.split(each, tp, axis=1)[column] for each in (q, k, v)])

    def check_tp4(rank, state):
        np.testing.assert_array_equal(state["h.11.attn.c_attn.weight"], heads(11, rank, 4))
        assert len(state["wte.weight"]) == (12565 if rank < 3 else 12562)

    def check_pp3_tp2(rank, state):
        stage, column = divmod(rank, 2)
        layers = {int(name.split(".")[1]) for name in state if name.startswith("h.")}
        assert layers == set(range(4 * stage, 4 * stage + 4))
        assert ("wte.weight" in state) == (stage != 1)
        fused = state[f"h.{4 * stage}.attn.c_attn.weight"]
        np.testing.assert_array_equal(fused, heads(4 * stage, column, 2))

    # The hub's cache holds links from a model's folder to its blobs, two levels up.
    with Cluster(nodes=3, flags=[f"--data-root={original}/../..", "--memory=3GiB"]) as cluster:
        layout = ["--mesh", "tp=4", "--devices", "n0:0-1,n1:0-1", "--copies", 1]
        cluster.ctl("job", "create", "job", "--spec", "builtin:gpt2,dtype=F32", *layout)
        assert cluster.ctl("import", "job", original, "--prefix", PREFIX)["notes"] == []
        load_and_save(cluster, 1, check_tp4)
        cluster.ctl("rescale", "job", "--mesh", "pp=3,tp=2", "--devices", "n0:0-1,n1:0-1,n2:0-1")
        load_and_save(cluster, 2, check_pp3_tp2)
        assert cluster.ctl("export", "job", cluster.data, "--prefix", PREFIX)["step"] == 2

        exported = load_file(cluster.data / "model.safetensors")
        assert exported.keys() == weights.keys()
        assert all(np.array_equal(exported.pop(name), weights[name]) for name in weights)
        shutil.copy(f"{original}/config.json", cluster.data)
        assert torch.equal(logits(cluster.data), logits(original))
