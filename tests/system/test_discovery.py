"""Workers that find their coordinator by mDNS.

Every process runs in one of two network namespaces that are joined to nothing else, so no
announcement or query leaves them. They need root.
"""

import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import Scoring
from namespaces import FAR, NEAR, inside, joined
from processes import background
from support import Coli

# Prints each mDNS answer that reaches the far side, and sends nothing.
LISTENER = """
import socket, sys
ear = socket.socket(type=socket.SOCK_DGRAM)
ear.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
ear.bind(("", 5353))
group = socket.inet_aton("224.0.0.251") + socket.inet_aton("10.77.0.2")
ear.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
print("listening", file=sys.stderr, flush=True)
while packet := ear.recv(9000):
    if packet[2] & 0x80:
        print(packet, file=sys.stderr, flush=True)
"""


@pytest.fixture(autouse=True)
def wire() -> Iterator[None]:
    with joined():
        yield


def test_a_worker_joins_only_the_coordinator_with_its_token(coli: Coli, tiny: Path) -> None:
    with background([*inside(FAR), sys.executable, "-c", LISTENER]) as listener:
        listener.logged("(listening)")
        words = ["serve", tiny, "--port", 0, "--cluster-listen", "0.0.0.0:9200"]
        other = coli.start(*words, prefix=inside(NEAR), COLI_CLUSTER_TOKEN=secrets.token_hex(32))
        other.logged("(announcing)")
        worker = coli.start("worker", "--threads", 1, prefix=inside(FAR))
        worker.logged(r"(1 answered, but with another cluster token).*--coordinator")

        for listen in ["0.0.0.0:0", "10.77.0.1:0"]:
            scoring = Scoring(coli, tiny, 4, listen, inside(NEAR), first_id=1)
            scoring.start(1)
            assert scoring.finish() == 1, listen
        assert "refused" not in other.log.read_text() and "joined" not in other.log.read_text()

        heard = listener.log.read_text()
        (roster,) = (coli.folder / "state/members").iterdir()
        assert "proof=" in heard
        for secret in [os.environ["COLI_CLUSTER_TOKEN"][:8], roster.stem[:8], "tiny", "granite"]:
            assert secret not in heard


def test_nothing_is_announced_on_loopback_or_when_that_is_off(coli: Coli, tiny: Path) -> None:
    for flags in [["127.0.0.1:9100"], ["0.0.0.0:9200", "--no-announce"]]:
        words = ["serve", tiny, "--port", 0, "--cluster-listen", *flags]
        coli.start(*words, prefix=inside(NEAR)).logged("(ready to serve)")
    for worker in [coli.start("worker", prefix=inside(side)) for side in [NEAR, FAR]]:
        worker.logged(r"(mDNS for _coli\._tcp\.local\..*nobody answered).*--coordinator")
