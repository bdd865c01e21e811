"""Checks that a framework still has the hooks that its adapter relies on."""

import importlib.metadata
import inspect
from collections.abc import Iterable

from ptc._errors import Error


def require(package: str, supported: str, hooks: Iterable[tuple[object, str]]) -> None:
    """Fails unless every hook exists, since an override that is never called fails in silence.

    A hook is a module, class or object, and the dotted name of one of its attributes. The name may
    end in parameters that it must take, as in `"train(resume_from_checkpoint, trial)"`.
    `supported` names the versions of the distribution `package` that are known to work.
    """
    missing = [
        f"{getattr(owner, '__name__', type(owner).__name__)}.{hook}"
        for owner, hook in hooks
        if not _exists(owner, hook)
    ]
    if missing:
        raise Error(
            f"{package} {_installed(package)} lacks {', '.join(missing)}, which ptc's adapter "
            f"needs. It supports {package} {supported}; install such a version, or upgrade ptc"
        )


def _exists(owner: object, hook: str) -> bool:
    path, _, parameters = hook.removesuffix(")").partition("(")
    for name in path.split("."):
        if not hasattr(owner, name):
            return False
        owner = getattr(owner, name)
    wanted = {name.strip() for name in parameters.split(",") if name}
    return not wanted or (callable(owner) and wanted <= inspect.signature(owner).parameters.keys())


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of an unknown version"
