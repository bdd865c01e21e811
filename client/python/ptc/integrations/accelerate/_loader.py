"""What `prepare` returns for a DataLoader."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

from torch.utils import data

from ptc.integrations.accelerate._evaluation import Evaluation
from ptc.integrations.accelerate._source import Source


class Owner(Protocol):
    """Knows which loader trains, and how far it has got."""

    def read(self, loader: "Loader") -> Iterator[Any]: ...

    def length(self, loader: "Loader") -> int: ...


class Loader(data.DataLoader[Any]):
    """Has the attributes of the script's loader, and those that Accelerate adds.

    Attributes:
        number: Among the prepared loaders.
        place: Moves a batch to the device.
        iteration: The number that its sampler gets for the next epoch.
        skip_batches: How many passes of the unchanged run it leaves out.
    """

    use_stateful_dataloader = False
    end_of_dataloader = False
    # Accelerate would cut `gather_for_metrics` to this. `Share` does so in its place.
    remainder = 0

    def __init__(
        self,
        owner: Owner,
        number: int,
        original: data.DataLoader[Any],
        source: Source,
        evaluation: Evaluation,
        place: Callable[[Any], Any],
    ) -> None:
        self._owner = owner
        self.number = number
        self.original = original
        self.source = source
        self.evaluation = evaluation
        self.place = place
        self.iteration = 0
        self.skip_batches = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._owner.read(self)

    def __len__(self) -> int:
        return self._owner.length(self) - self.skip_batches

    def __getattr__(self, name: str) -> Any:
        if name == "original":  # As while it is copied.
            raise AttributeError(name)
        return getattr(self.original, name)

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch

    def without_first(self, batches: int) -> Self:
        rest = copy.copy(self)
        rest.skip_batches += batches
        return rest

    @property
    def total_batch_size(self) -> int:
        return (self.source.micro_batch or 0) * self.source.ranks

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]
