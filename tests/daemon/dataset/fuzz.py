"""Builds the parsers of users' files with libFuzzer and sanitizers, and fuzzes each in turn.

Needs Debian's clang and libclang-rt-dev. What it finds is left in the build folder as crash-*.
"""

import argparse
import io
import os
import struct
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from tfrecord import TFRecordWriter

ROOT = Path(__file__).resolve().parents[3]
SANITIZE = "-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"


def tar(dialect):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=dialect) as archive:
        for name in ["a.x", "a.y", "d/" * 60 + "b.x"]:
            info = tarfile.TarInfo(name)
            info.size = 1
            archive.addfile(info, io.BytesIO(b"1"))
    return stream.getvalue().rstrip(b"\0") + bytes(1023)


def npy(dtype):
    stream = io.BytesIO()
    np.save(stream, np.zeros((2, 2), dtype))
    return stream.getvalue()


def record(data):
    length = struct.pack("<Q", len(data))
    return length + TFRecordWriter.masked_crc(length) + data + TFRecordWriter.masked_crc(data)


def seeds():
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q2q", 1, 8, 2, 2, 3, 9, 0, 6, 0, 2)
    by_format = {
        "text": ["\ufeffa\r\n\né".encode()],
        "jsonl": [b'{"a": [1.5e3, "\\u00e9", null, {}]}\r\n\n-Infinity'],
        "tar": [tar(d) for d in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)],
        "tfrecord": [record(b"") + record(b"data")],
        "megatron": [index, index + b"\1\2"],
        "windows": [index],
        "npy": [npy("<f4"), npy([("a", "U1"), ("b", [("c", "i2", (2,))])])],
        "index": [b"2\na.bin 2\n0 1\n5 9\n/a.bin 1\n1 2\n"],
    }
    # Without a format, detection runs too.
    by_format[""] = [files[0] for files in by_format.values()]
    tensors = {"a": np.ones((2, 3), "f2"), "b": np.array(1), "é": np.ones((0, 2), "?")}
    return {**by_format, "safetensors": [safetensors.numpy.save(tensors, {"format": "pt"})]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "fuzz")
    parser.add_argument("--seconds", type=int, default=60, help="for each parser")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="of the build")
    parser.add_argument("--only", choices=seeds(), help="one parser")
    args = parser.parse_args()
    flags = ["-DCMAKE_CXX_COMPILER=clang++", f"-DCMAKE_CXX_FLAGS={SANITIZE}"]
    flags += ["-DPTC_BUILD_TESTS=ON"]
    subprocess.run(["cmake", "-S", ROOT, "-B", args.build, "-G", "Ninja", *flags], check=True)
    for name, files in seeds().items():
        if args.only not in (None, name):
            continue
        fuzzer = "safetensors_fuzzer" if name == "safetensors" else "parser_fuzzer"
        subprocess.run(["ninja", "-C", args.build, f"-j{args.jobs}", fuzzer], check=True)
        corpus = args.build / "corpus" / (name or "detected")
        corpus.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(files):
            (corpus / f"seed-{number}").write_bytes(data)
        print(f"fuzzing {corpus.name}", flush=True)
        command = [args.build / "bin" / fuzzer, corpus, f"-artifact_prefix={args.build}/"]
        command += [f"-max_total_time={args.seconds}", "-max_len=8192", "-timeout=10"]
        subprocess.run(command, env={**os.environ, "PTC_FUZZ_FORMAT": name}, check=True)


if __name__ == "__main__":
    main()
