"""The fixtures' job "arrays": numpy state of each kind, two datasets and a durable folder."""

import numpy as np

import ptc

STEP = 3
SPEC = {
    "rules": [{"match": "rows", "split": [{"axis": "tp", "dim": 0}]}],
    "tensors": [{"name": "rows", "dtype": "I32", "shape": [6, 5]}],
}
DATASETS = {
    "json": ["--global-batch=4", "--global-batch-at=6:7", "--epochs=3", "--seed=11"],
    "text": ["--global-batch=5", "--epochs=2", "--shuffle-block=2", "--seed=5"],
}


def whole(step):
    return {
        "rows": np.arange(30, dtype=np.int32).reshape(6, 5) + 100 * step,
        "columns": np.arange(12, dtype=np.uint16).reshape(2, 6) + 0x3F80 + step,
        "count": np.array(step / 8),
    }


def own(rank, step):
    return np.array([rank, step], np.int64)


def part(job, step):
    """For any mesh of `dp` and `tp` with a number of ranks that divides 6."""
    state, tp, ranks = whole(step), job.mesh["tp"], job.mesh["tp"] * job.mesh["dp"]
    columns = np.hsplit(state["columns"], ranks)[job.rank]
    return {
        "rows": np.vsplit(state["rows"], tp)[job.rank % tp],
        "columns": ptc.Shard(columns, (2, 6), (0, 6 // ranks * job.rank), dtype="BF16"),
        "count": state["count"],
        "own": ptc.PerRank(own(job.rank, step)),
    }


def samples(cluster, job, dataset):
    """What the mount gives each data rank from the generation's start on: numbers and bytes."""
    folders = sorted((cluster.mount() / job / "data" / dataset / "current").glob("dp-*"))
    return [
        {
            kind: "".join(path.read_text() for path in sorted(folder.glob(f"*.{kind}")))
            for kind in ("ids", "offsets", "jsonl" if dataset == "json" else "txt")
        }
        for folder in folders
    ]
