"""Times the steps of the torchtitan example. Usage: torchtitan_steps.py stock|ptc STEPS

Outside a job `elastic` changes nothing, so the mode follows from how the script is started. It
needs build/envs/newest of scripts/test-frameworks.sh.
"""

import os
import sys
import tempfile
from pathlib import Path

from tests.bench.adapters import clock
from tests.frameworks import probe


def main(mode, steps):
    assert (mode == "ptc") == ("PTC_JOB" in os.environ)
    sys.path.append(str(Path(__file__).parents[3] / "client/examples/frameworks"))
    import torch
    import torchtitan_train as example

    with tempfile.TemporaryDirectory() as assets:
        example.write_assets(Path(assets))
        config = example.recipe(Path(assets), int(steps), str(probe.folder()))
        config.training.num_tokens_per_train_step = -1
        config.training.num_tokens_per_microbatch_per_dp_rank = 2 * clock.SCALE * example.TOKENS
        config.metrics = type(config.metrics)()
        trainer = config.build()
        engine, optim_step = trainer.engine, trainer.engine.optim_step

        def timed():
            clock.tick(engine.num_completed_steps + 1)
            return optim_step()

        engine.optim_step = timed
        trainer.train()
        trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
