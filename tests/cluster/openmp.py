"""LLVM's OpenMP runtime, which PyTorch may load, leaves a file unless its process exits in full."""

from pathlib import Path


def openmp_files(process_id):
    return list(Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{process_id}_*"))


def remove_openmp_files(process_id):
    for file in openmp_files(process_id):
        file.unlink(missing_ok=True)
