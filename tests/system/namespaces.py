"""Network namespaces from which nothing outside can be reached. They need root."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from support import eventually, run

CLONE_NEWNET = 0x40000000
NEAR, FAR = (f"coli-{side}-{os.getpid()}" for side in ["near", "far"])


def inside(side: str) -> list[str]:
    return ["ip", "netns", "exec", side]


@contextmanager
def loopback_only() -> Iterator[None]:
    """Moves this thread, and all that it starts meanwhile, to a namespace with only `lo`."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            run("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


@contextmanager
def joined() -> Iterator[None]:
    """Two sides that a device `wire` joins, with 10.77.0.1 near and 10.77.0.2 far."""
    with ExitStack() as stack:
        for side in NEAR, FAR:
            run("ip", "netns", "add", side)
            stack.callback(run, "ip", "netns", "delete", side)
        run(*f"ip -n {NEAR} link add name wire type veth peer name wire netns {FAR}".split())
        for number, side in enumerate([NEAR, FAR], start=1):
            run(*f"ip -n {side} address add 10.77.0.{number}/24 dev wire".split())
            run(*f"ip -n {side} link set lo up".split())
            run(*f"ip -n {side} link set wire up".split())
        # A link takes a moment to come up, and mDNS passes over it until then.
        show = ["link", "show", "wire"]
        eventually(lambda: all("state UP" in run("ip", "-n", side, *show) for side in [NEAR, FAR]))
        yield
