"""What the adapter saves beside the script's objects."""

import dataclasses
from typing import Any

from ptc.integrations._feed import Cursor
from ptc.integrations.accelerate._source import Start

KEY = "accelerate"
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the job's first step fixes.

    Attributes:
        loader: Which of the prepared loaders trains.
        batch_size: That loader's.
        global_batch: As the script passed it.
        seed: For what datasets draw at random.
    """

    ranks: int
    loader: int
    batch_size: int | None
    accumulation: int
    global_batch: int | None
    seed: int


@dataclasses.dataclass
class Position:
    """A place between two steps. An *epoch* is a read of the training loader that trains.

    Attributes:
        epoch: The number of epochs before.
        steps: How many steps of this one are done, or skipped at the script's wish.
        iteration: The number that the loader gives its sampler for this epoch.
        start: None until the epoch's order is drawn.
        cursor: That of the last step.
        padding: That of the loader's `Source`.
        idle: For an epoch, how many reads that did not train came just before it.
        finished: The script ended here.
        whole: The loss has been seen to depend on how batches are cut.
    """

    epoch: int = 0
    steps: int = 0
    iteration: int = 0
    start: Start | None = None
    cursor: Cursor | None = None
    padding: list[Any] = dataclasses.field(default_factory=list)
    idle: dict[int, int] = dataclasses.field(default_factory=dict)
    finished: bool = False
    whole: bool = False

    def next_epoch(self) -> None:
        self.epoch += 1
        self.steps = 0
        self.start = None
        self.padding = []
