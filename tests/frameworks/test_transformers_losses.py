"""Which losses let a micro-batch be split between ranks, and how micro-batches are dealt."""

import itertools

import pytest

ROWS, LENGTH, CLASSES = 4, 5, 7


def unit_of(name, norm=False):
    import torch
    from torch.nn import functional

    from ptc.integrations.transformers import _losses

    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (ROWS, LENGTH))
    labels[0, 3:] = -100
    classes, items = labels[:, 0], torch.tensor(50.0)
    model = torch.nn.Sequential(torch.nn.Linear(3, CLASSES))
    if norm:
        model.append(torch.nn.BatchNorm1d(LENGTH))
    logits = model(torch.randn(ROWS, LENGTH, 3))
    first = logits[:, 0]

    def tokens(shift=0, **options):
        flat = logits[:, : LENGTH - shift].flatten(0, 1)
        return functional.cross_entropy(flat, labels[:, shift:].flatten(), **options)

    losses = {
        "items": lambda: tokens(1, reduction="sum") / items * 2,
        "tokens": lambda: tokens() / 3,
        "next tokens": lambda: tokens(1),
        "counted tokens": lambda: tokens(reduction="none").sum() / (labels != -100).sum(),
        "classes": lambda: functional.cross_entropy(first, classes),
        "regression": lambda: functional.mse_loss(first, torch.ones_like(first)),
        "two means": lambda: first.abs().mean() + 0.1 * logits.square().mean(),
        "smoothed": lambda: -logits.log_softmax(-1).mean(1).sum(-1).mean(),
        "centred": lambda: (first - first.mean(0)).square().mean(),
        "normalized": lambda: functional.cross_entropy(first / first.std(), classes),
        "survival": lambda: (first[:, 0].logcumsumexp(-1) - first[:, 0]).mean(),
        "dice": lambda: (1 - first[:, :ROWS].sigmoid().sum(0) / 3).mean(),
        "class weights": lambda: functional.cross_entropy(first, classes, torch.rand(CLASSES)),
        "contrastive": lambda: functional.cross_entropy(first @ first.T, torch.arange(ROWS)),
        "pairs": lambda: -(first @ first.T).log_softmax(1).diag().mean(),
        "broadcast": lambda: (first[:, :1] - classes).square().mean(),
        "root": lambda: first.square().mean().sqrt(),
        "sum": lambda: first.sum(),
        "mean times rows": lambda: first.mean() * ROWS,
        "two units": lambda: tokens() + first.mean(),
        "masked mean": lambda: logits[labels != -100].mean(),
    }
    batch = {"labels": labels, "classes": classes}
    witness = _losses.Witness(model, batch, ROWS, items, {1, 2, 3}, copies_items=False)
    unit = _losses.choose(_losses.units(losses[name](), witness), shifts=False)
    return unit and unit[:3]


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("items", ("step", "", 0)),
        ("tokens", ("labels", "labels", 0)),
        ("next tokens", ("labels", "labels", 1)),
        ("counted tokens", ("labels", "labels", 0)),
        ("classes", ("labels", "classes", 0)),
        ("regression", ("rows", "", 0)),
        ("two means", ("rows", "", 0)),
        ("smoothed", ("rows", "", 0)),
    ],
)
def test_plain_sums_and_means_are_recognized(name, unit):
    assert unit_of(name) == unit
    assert unit_of(name, norm=True) is None


@pytest.mark.parametrize(
    "name",
    [
        *("class weights", "contrastive", "pairs", "broadcast", "root"),
        *("sum", "mean times rows", "two units", "masked mean"),
        *("centred", "normalized", "survival", "dice"),
    ],
)
def test_other_losses_are_never_split(name):
    assert unit_of(name) is None


def test_every_sample_is_dealt_once_and_all_ranks_make_equally_many_passes():
    from ptc.integrations.transformers._dealing import deal

    shapes = [[1], [3, 3], [3, 3, 3, 1], [8] * 6]
    for sizes, ranks, limit in itertools.product(shapes, range(1, 10), [None, 2, 8]):
        hands = deal(sizes, ranks, limit)
        pieces = list(itertools.chain(*hands))
        assert len(hands) == ranks and len(set(map(len, hands))) == 1
        dealt = sorted((piece.number, row) for piece in pieces for row in piece.rows)
        assert dealt == [(number, row) for number, size in enumerate(sizes) for row in range(size)]
        if limit is None:
            assert all(len(piece.rows) in (0, sizes[piece.number]) for piece in pieces)
        else:
            assert max(len(piece.rows) for piece in pieces) <= limit
            assert sum(not piece.rows for piece in pieces) == max(len(pieces) - sum(sizes), 0)
