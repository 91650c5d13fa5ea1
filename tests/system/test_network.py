"""int4 Granite across two network namespaces, which need root. Nothing outside them is touched."""

import pytest
from cluster import Scoring
from namespaces import FAR, NEAR, inside, joined
from support import run


def iptables(*words):
    for side in NEAR, FAR:
        run(*inside(side), "iptables", *words)


@pytest.fixture
def gigabit_link():
    with joined():
        for side in NEAR, FAR:
            # Packets go one at a time, so that a drop loses one packet and not a batch.
            run(*f"ip -n {side} link set wire gso_max_segs 1 up".split())
            shaping = "root tbf rate 1gbit burst 128kb latency 10ms"
            run(*f"tc -n {side} qdisc add dev wire {shaping}".split())
        yield


@pytest.mark.parametrize("transport", ["grpc", "quic"])
def test_loss_and_a_partition_change_no_bit(gigabit_link, coli, granite, transport):
    def started(tokens, *flags):
        scoring = Scoring(coli, granite, tokens, "10.77.0.1:9100", inside(NEAR))
        scoring.start(1, "--no-announce", *flags)
        return scoring

    scoring = started(256)
    scoring.join("w", "--transport", transport, prefix=inside(FAR))
    assert scoring.finish() == 1, "fetching the share, and a prefill"

    iptables(
        *[
            "-A",
            "INPUT",
            "-i",
            "wire",
            "-m",
            "statistic",
            "--mode",
            "random",
            "--probability",
            "0.02",
            "-j",
            "DROP",
        ]
    )
    assert started(16, "--chunk", 1).finish() == 1, "decode with 2% of packets lost"
    iptables("-F", "INPUT")

    scoring = started(160, "--chunk", 1)
    scoring.wait_until_under_way()
    iptables(*["-A", "INPUT", "-i", "wire", "-j", "DROP"])
    assert 0 < scoring.finish() < 1, "a partition in the middle of decode"
    iptables("-F", "INPUT")
    scoring.start(1, "--no-announce")
    assert scoring.finish() == 1, "the worker returns when the partition heals"
