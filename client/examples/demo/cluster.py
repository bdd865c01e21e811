"""Several daemons on this machine, each standing for a node."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from processes import DemoError, Processes

_BUILD = Path(os.environ.get("PTC_BUILD_DIR", Path(__file__).resolve().parents[3] / "build"))
_BIN = _BUILD.resolve() / "bin"
_FUSE_DEVICE = Path("/dev/fuse")
_FUSE_HELP = (
    "The demo reads its text through FUSE mounts. On a host, run `modprobe fuse` and install "
    "fuse3. Start a container with `--device /dev/fuse --cap-add SYS_ADMIN`, and where AppArmor "
    "is on, `--security-opt apparmor=unconfined`."
)


class Cluster:
    """The daemons of `local_cluster`. `folder` goes with them, and `cleanup` is run before."""

    def __init__(self, processes: Processes, folder: Path, nodes: Sequence[str]) -> None:
        self.cleanup = contextlib.ExitStack()
        self.processes = processes
        self.folder = folder
        self.nodes = nodes

    def endpoint(self, node: str) -> str:
        return f"unix:{self.folder / node / 'ptcd.sock'}"

    def mount(self, node: str) -> Path:
        return self.folder / f"{node}-mount"

    def ptcctl(self, node: str) -> list[str | Path]:
        return [_BIN / "ptcctl", "--endpoint", self.endpoint(node)]

    def ctl(self, *arguments: str | Path) -> Any:
        """Runs ptcctl, and returns its parsed output."""
        name = f"`ptcctl {' '.join(map(str, arguments))}`"
        command = [*self.ptcctl(self.nodes[0]), *arguments, "--json"]
        output = self.folder / "ptcctl.json"
        process = self.processes.start(name, command, self.folder / "ptcctl.log", output=output)
        self.processes.wait_until(process.ended, name)
        return json.loads(output.read_text())

    def serving(self) -> bool:
        for node in self.nodes:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(self.endpoint(node).removeprefix("unix:")):
                    return False
        return True


@contextlib.contextmanager
def local_cluster(nodes: Sequence[str], catalog: str | None, data_root: Path) -> Iterator[Cluster]:
    """Starts the daemons. Afterwards no process, mount, file or shared memory is left."""
    _check_machine()
    processes = Processes()
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ptc-demo-")))
        shared_memory = Path("/dev/shm", folder.name)
        shared_memory.mkdir(mode=0o700)
        cleanup.callback(shutil.rmtree, shared_memory)
        cluster = Cluster(processes, folder.resolve(), nodes)
        for node in nodes:
            cleanup.callback(_unmount, cluster.mount(node))
        cleanup.callback(processes.stop_all)
        for node in nodes:
            flags = {
                "node": node,
                "dir": cluster.folder / node,
                "catalog": catalog or f"sqlite:{cluster.folder / 'catalog.db'}",
                "listen": "127.0.0.1:0",
                "mount": cluster.mount(node),
                "shm-dir": shared_memory / node,
                "data-root": data_root,
            }
            command = [str(_BIN / "ptcd"), *(f"--{flag}={value}" for flag, value in flags.items())]
            processes.start(f"ptcd on {node}", command, folder / f"{node}.log")
        try:
            processes.wait_until(cluster.serving, "the daemons to start", timeout=60)
        except DemoError as error:
            if "fuse" in str(error).lower():
                raise DemoError(f"{error}\n{_FUSE_HELP}") from None
            raise
        with cluster.cleanup:
            yield cluster


def _check_machine() -> None:
    for program in ("ptcd", "ptcctl"):
        if not (_BIN / program).is_file():
            raise DemoError(f"{_BIN / program} does not exist; run scripts/setup.sh")
    try:
        os.close(os.open(_FUSE_DEVICE, os.O_RDWR))
    except OSError as error:
        raise DemoError(f"cannot open {_FUSE_DEVICE}: {error.strerror}. {_FUSE_HELP}") from None


def _unmount(mount: Path) -> None:
    """A daemon unmounts as it ends, unless it crashed."""
    subprocess.run(["fusermount3", "-uz", mount], capture_output=True, start_new_session=True)
