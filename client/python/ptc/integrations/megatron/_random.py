"""Megatron's tracker of random streams, as an entry of a session's state."""

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from ptc._arrays import PerRank
from ptc.torch import _trees
from ptc.torch._entries import Entry
from ptc.torch._ranks import Ranks
from ptc.torch._snapshot import Later, Snapshot
from ptc.torch._trees import Part


class Generators(Entry):
    """As with Megatron's checkpoints, another mesh leaves the streams as the script seeds them."""

    def add_to(self, part: Part, key: str, ranks: Ranks) -> None:
        states = {
            name: state.get_state() if isinstance(state, torch.Generator) else state
            for name, state in get_cuda_rng_tracker().get_states().items()
        }
        part.add(key, PerRank((list(ranks.job.mesh.items()), states)))

    def request(self, snapshot: Snapshot, key: str, ranks: Ranks) -> Later:
        saved = _trees.request(snapshot, key, PerRank((None, {})))

        def finish() -> None:
            mesh, states = saved().value
            if states and mesh == list(ranks.job.mesh.items()):
                tracker = get_cuda_rng_tracker()
                present = tracker.get_states()
                for name, state in states.items():
                    own = present.get(name)
                    present[name] = (
                        own.set_state(state) if isinstance(own, torch.Generator) else state
                    )
                tracker.set_states(present)

        return finish
