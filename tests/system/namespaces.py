"""Two network namespaces that are joined to each other and to nothing else. They need root."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from support import eventually, run

NEAR, FAR = (f"coli-{side}-{os.getpid()}" for side in ["near", "far"])


def inside(side: str) -> list[str]:
    return ["ip", "netns", "exec", side]


@contextmanager
def joined() -> Iterator[None]:
    """Each side has a device `wire`, with 10.77.0.1 on the near one and 10.77.0.2 on the far."""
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
