"""What the DeepSpeed adapter reads from a script's frames, which differ by Python's version."""

import sys
import weakref

import pytest


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("while engine.steps < 0: pass", True),
        ("if engine.steps + 1 >= 9: print(f'{engine}')", True),
        ("for step in range(engine.steps, 9): pass", True),
        ("step = engine.steps", True),
        ("print(engine.steps)", False),
        ("text = f'{engine.steps!r} of 9'", False),
        ("logs = {'step': engine.steps, 'loss': 0}", False),
        ("if (engine.steps + 1) % 10 == 0: pass", False),
    ],
)
def test_a_count_that_is_only_logged_ends_no_loop(line, expected):
    from ptc.integrations.deepspeed._caller import may_end_loop

    found = set()

    class Engine:
        @property
        def steps(self):
            found.add(may_end_loop(sys._getframe(1)))
            return 0

    # Often enough for Python to specialize the code.
    exec(f"def script(engine):\n for _ in range(50):\n  {line}", names := {})
    names["script"](Engine())
    assert found == {expected}


def test_a_look_at_the_epoch_keeps_no_variable_alive():
    from ptc.integrations.deepspeed._caller import Caller

    class Loader:
        def __iter__(self):
            yield Caller.of(sys._getframe(1))

    epoch, outputs = 3, Loader()
    alive = weakref.ref(outputs)
    for caller in Loader():
        assert caller == Caller(repeats=False, loops=True, counts=False, epoch=epoch)
    del outputs
    assert alive() is None
