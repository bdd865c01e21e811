"""Nodes in network namespaces of their own, on links of a set speed, and raw TCP between them."""

import concurrent.futures
import contextlib
import ctypes
import os
import socket
import subprocess
import time

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNET = 0x40000000
_WRITE_BYTES = 2 << 20


def _check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _current_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _run(command):
    result = subprocess.run(command.split(), capture_output=True, text=True)
    if result.returncode != 0:
        raise OSError(f"{command}: {result.stderr.strip()}")


class Loopback:
    flags = ()

    def inside(self, node):
        return contextlib.nullcontext()

    def address(self, node):
        return "127.0.0.1"


class Switch:
    """Nodes 0, 1, ... on one bridge. Each link is shaped in both directions.

    The namespaces have no names and no way out, so nothing outlasts this process. Raises OSError
    where it cannot make them.
    """

    flags = ("--insecure",)

    def __init__(self, nodes, rate):
        self._namespaces = {}
        shape = f"root tbf rate {rate} burst 256k latency 20ms"
        self._add("hub")
        with self.inside("hub"):
            _run("ip link add name hub up type bridge")
        for node in range(nodes):
            far = f"/proc/{os.getpid()}/fd/{self._add(node)}"
            with self.inside("hub"):
                _run(f"ip link add name port{node} up type veth peer name eth0 netns {far}")
                _run(f"ip link set port{node} master hub")
                _run(f"tc qdisc add dev port{node} {shape}")
            with self.inside(node):
                _run(f"ip address add {self.address(node)}/24 dev eth0")
                _run("ip link set eth0 up")
                _run("ip link set lo up")
                _run(f"tc qdisc add dev eth0 {shape}")

    def _add(self, name):
        with self._moved(lambda: _libc.unshare(_CLONE_NEWNET)):
            self._namespaces[name] = _current_namespace()
        return self._namespaces[name]

    def inside(self, node):
        """Sockets and processes that this thread makes meanwhile belong to the node."""
        return self._moved(lambda: _libc.setns(self._namespaces[node], _CLONE_NEWNET))

    @contextlib.contextmanager
    def _moved(self, move):
        with contextlib.ExitStack() as stack:
            home = _current_namespace()
            stack.callback(os.close, home)
            _check(move())
            stack.callback(lambda: _check(_libc.setns(home, _CLONE_NEWNET)))
            yield

    def address(self, node):
        return f"10.0.0.{node + 1}"


def stream_seconds(network, streams):
    """Times raw TCP streams that run at once, from and into touched memory.

    Each is (source, receiver, size in bytes).
    """
    largest = max(size for _, _, size in streams)
    sent, received = (memoryview(np.ones(largest, np.uint8)) for _ in range(2))

    def send(peer, size):
        for start in range(0, size, _WRITE_BYTES):
            peer.sendall(sent[start : min(size, start + _WRITE_BYTES)])

    def receive(peer, size):
        done = 0
        while done < size:
            count = peer.recv_into(received[done:size], 0, socket.MSG_WAITALL)
            assert count > 0
            done += count

    with contextlib.ExitStack() as stack:
        work = []
        for source, receiver, size in streams:
            with network.inside(receiver):
                listener = stack.enter_context(socket.create_server((network.address(receiver), 0)))
            with network.inside(source):
                near = stack.enter_context(socket.create_connection(listener.getsockname()))
            work += [(send, near, size), (receive, stack.enter_context(listener.accept()[0]), size)]
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(len(work)))
        start = time.perf_counter()
        for future in [pool.submit(*task) for task in work]:
            future.result()
        return time.perf_counter() - start
