"""A gRPC channel to a daemon, with the same defaults as ptcctl."""

import os
from pathlib import Path

import grpc

from ptc._environment import socket_path

_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


def connect(
    endpoint: str | None = None,
    *,
    tls_dir: str | os.PathLike[str] | None = None,
    token_file: str | os.PathLike[str] | None = None,
) -> grpc.Channel:
    """Opens a channel to `unix:PATH` or `HOST:PORT`.

    Over TCP it uses mutual TLS with `ca.crt`, `tls.crt` and `tls.key` of `tls_dir`, or else sends
    the token, but only to loopback. The defaults are PTC_ENDPOINT, PTC_TLS_DIR and PTC_TOKEN_FILE.
    """
    endpoint = endpoint or os.environ.get("PTC_ENDPOINT") or f"unix:{socket_path(None)}"
    if endpoint.startswith("unix:"):
        return grpc.insecure_channel(endpoint, _OPTIONS)
    if folder := tls_dir or os.environ.get("PTC_TLS_DIR"):
        files = (Path(folder, name).read_bytes() for name in ("ca.crt", "tls.key", "tls.crt"))
        return grpc.secure_channel(endpoint, grpc.ssl_channel_credentials(*files), _OPTIONS)
    if file := token_file or os.environ.get("PTC_TOKEN_FILE"):
        credentials = grpc.composite_channel_credentials(
            grpc.local_channel_credentials(),
            grpc.access_token_call_credentials(Path(file).read_text().strip()),
        )
        return grpc.secure_channel(endpoint, credentials, _OPTIONS)
    return grpc.insecure_channel(endpoint, _OPTIONS)
