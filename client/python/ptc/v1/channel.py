"""A gRPC channel to a daemon, with the same defaults as ptcctl."""

import os
from pathlib import Path

import grpc

from ptc._environment import socket_path

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # Without pings, a watch on a daemon that has frozen or vanished would stay silent for ever.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def connect(
    endpoint: str | None = None,
    *,
    tls_dir: str | os.PathLike[str] | None = None,
    token_file: str | os.PathLike[str] | None = None,
) -> grpc.Channel:
    """Opens a channel to `unix:PATH` or `HOST:PORT`.

    Over TCP it uses mutual TLS with `ca.crt`, `tls.crt` and `tls.key` of `tls_dir`, or else sends
    the token, but only to loopback. The defaults are PTC_ENDPOINT, PTC_TLS_DIR and PTC_TOKEN_FILE.
    The files are read now, so open a new channel after renewing them. Calls fail with UNAVAILABLE
    once the daemon has not answered for 30 s.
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
