"""Lets loggers go on in the folder of the job's first generation."""

import csv
import sys
from typing import Any
from unittest import mock

import lightning.pytorch as pl
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter


def state(trainer: pl.Trainer) -> dict[str, Any]:
    """On rank 0. It flushes the loggers, so that what they have written is the snapshot's."""
    found = {}
    for key, logger in _with_versions(trainer).items():
        found[key] = {"version": logger.version}
        if isinstance(logger, CSVLogger):
            logger.save()
            found[key]["rows"] = len(_read(logger.experiment)[1:])
        else:
            logger.experiment.flush()
    return found


def resume(trainer: pl.Trainer, saved: dict[str, Any]) -> None:
    # LightningCLI fails if it finds the configuration that the first generation wrote.
    if cli := sys.modules.get("lightning.pytorch.cli"):
        for callback in trainer.callbacks:
            if isinstance(callback, cli.SaveConfigCallback):
                callback.already_saved = True
    for key, logger in _with_versions(trainer).items():
        if key not in saved:
            continue
        if logger._experiment is not None:
            logger.finalize("finished")
        logger._version, logger._experiment = saved[key]["version"], None
        if isinstance(logger, CSVLogger) and trainer.is_global_zero:
            # A new writer would delete the file.
            with mock.patch.object(ExperimentWriter, "_check_log_dir_exists"):
                _keep_rows(logger.experiment, saved[key]["rows"])


def _with_versions(trainer: pl.Trainer) -> dict[str, Any]:
    return {
        f"{index} {type(logger).__name__} {logger.name}": logger
        for index, logger in enumerate(trainer.loggers)
        if isinstance(logger, CSVLogger | TensorBoardLogger)
    }


def _read(writer: ExperimentWriter) -> list[list[str]]:
    if not writer._fs.isfile(writer.metrics_file_path):
        return []
    with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
        return list(csv.reader(file))


def _keep_rows(writer: ExperimentWriter, count: int) -> None:
    """Later rows are of steps that a crash has undone, and will be logged again."""
    lines = _read(writer)
    writer.metrics_keys = list(lines[0]) if lines else []
    if len(lines) > count + 1:
        with writer._fs.open(writer.metrics_file_path, "w", newline="") as file:
            csv.writer(file).writerows(lines[: count + 1])
