"""Generates the package's protobuf modules when pip builds it."""

from pathlib import Path

import grpc_tools
from grpc_tools import protoc
from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithMessages(build_py):
    def run(self) -> None:
        super().run()
        root = Path(self.build_lib)
        standard = f"-I{Path(grpc_tools.__file__).with_name('_proto')}"
        for include, out, files in [
            ("proto/ptc/v1", root / "ptc/_proto", ["worker.proto"]),
            ("proto", root, ["ptc/v1/dataset.proto"]),
            ("proto", root, [f"--grpc_python_out={root}", "ptc/v1/scheduler.proto"]),
        ]:
            outputs = [f"--python_out={out}", f"--pyi_out={out}"]
            if protoc.main(["protoc", f"-I{include}", standard, *outputs, *files]) != 0:
                raise RuntimeError(f"protoc failed on {files[-1]}")


setup(cmdclass={"build_py": BuildWithMessages})
