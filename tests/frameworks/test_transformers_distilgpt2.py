"""The real distilgpt2 learns real text through two rescales, and its export opens."""

import pytest

from tests.cluster.harness import ROOT
from tests.frameworks import rig

TEXT = ROOT.parent / "shared/samples/shakespeare.txt"


@pytest.mark.slow
def test_fine_tuning_and_export(cluster, tmp_path):
    if not TEXT.exists():
        pytest.skip(f"{TEXT} is missing")
    import huggingface_hub
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        files = ["*.json", "merges.txt", "model.safetensors"]
        pretrained = huggingface_hub.snapshot_download(
            "distilbert/distilgpt2", allow_patterns=files, ignore_patterns="*/*"
        )
    except Exception as error:
        pytest.skip(f"cannot download distilgpt2: {error}")

    events = [rig.Rescale(2, "n0:0,n1:0-1"), rig.Rescale(4, "n1:0")]
    modules = "ptc.integrations.transformers", "transformers.models.gpt2.modeling_gpt2"
    with rig.forking_python(*modules) as python, rig.Job(cluster, tmp_path / "job") as job:
        command = [*python, rig.SCRIPTS / "transformers_distilgpt2.py", pretrained, TEXT]
        unchanged = rig.run_unchanged(command, tmp_path / "unchanged")
        run = job.run(command, events)
        cluster.ctl("export", job.name, cluster.data / "tuned", "--prefix", "model.")
    assert run.sizes() == [2, 3, 1]
    rig.assert_same(run, unchanged, "loss", "learning_rate", "train_loss")

    tuned, report = AutoModelForCausalLM.from_pretrained(
        cluster.data / "tuned", output_loading_info=True
    )
    assert not any(report.values()), report
    saved = AutoModelForCausalLM.from_pretrained(run.folder / "output")
    torch.testing.assert_close(tuned.state_dict(), saved.state_dict(), rtol=0, atol=0)
    tokens = AutoTokenizer.from_pretrained(pretrained)(TEXT.read_text()[:400], return_tensors="pt")
    before, after = (
        model(**tokens, labels=tokens["input_ids"]).loss.item()
        for model in (AutoModelForCausalLM.from_pretrained(pretrained), tuned)
    )
    assert after < before - 0.3
