"""Runs the example as it is, under a recorder.

Usage: worker.py RECORDS_FOLDER [ARGUMENTS OF train.py]
"""

import os
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "gpt"


def main() -> None:
    folder = Path(sys.argv.pop(1))

    def note_process() -> None:
        """So that the demo can clear up after it. This has to come before PyTorch is loaded."""
        (folder / f"{os.getpid()}.pid").touch()

    note_process()
    os.register_at_fork(after_in_child=note_process)

    import recorder

    recorder.install(folder)
    sys.path.insert(0, str(EXAMPLE))
    runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")


if __name__ == "__main__":
    main()
