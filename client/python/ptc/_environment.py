"""The defaults of `attach`, which a launcher passes in environment variables."""

import os
from pathlib import Path

from ptc._errors import Error


def socket_path(endpoint: str | None) -> str:
    """The socket that `endpoint` names, else PTC_ENDPOINT, else that of a plain `ptcd`."""
    endpoint = endpoint or os.environ.get("PTC_ENDPOINT")
    if not endpoint:
        return _default_socket()
    if not isinstance(endpoint, str) or not endpoint.startswith("unix:"):
        raise Error(
            f"a worker shares memory with its own node's ptcd, so its endpoint must be unix:PATH, "
            f"not {endpoint!r}"
        )
    return endpoint.removeprefix("unix:")


def number(variable: str) -> int | None:
    """The variable's value, or None if it is unset or empty."""
    text = os.environ.get(variable)
    if not text:
        return None
    if not text.isdecimal():
        raise Error(f"{variable} must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _default_socket() -> str:
    """That of this user's own daemon, unless there is only root's, which serves all users."""
    system = "/var/lib/ptcd/ptcd.sock"
    if os.geteuid() == 0:
        return system
    own = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ptcd/ptcd.sock"
    return system if not os.path.exists(own) and os.path.exists(system) else str(own)
