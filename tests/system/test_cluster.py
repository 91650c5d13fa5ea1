"""Real Granite gives the same bits through any workers, and through their deaths."""

import signal

import pytest
from cluster import Scoring
from harness import GRANITE
from support import run

TRANSPORTS = ["grpc", "quic"]


def through(scoring, count, *flags, **options):
    scoring.start(count)
    for index in range(count):
        own = ["--threads", 1, "--transport", TRANSPORTS[index % 2]]
        scoring.join(f"w{index}", *own, *flags, **options)
    assert scoring.finish() == 1


def test_five_workers_fetch_their_shares(coli, granite):
    through(Scoring(coli, granite, 16), 5)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_workers_with_their_own_copy(coli, granite, count):
    through(Scoring(coli, granite, 16), count, "--model", granite)


def test_a_worker_on_the_scalar_kernels(coli, granite):
    through(Scoring(coli, granite, 16), 1, "--model", granite, COLI_KERNEL="scalar")


@pytest.mark.parametrize(
    ("fault", "transport", "chunk"),
    [
        ("SIGKILL", "grpc", 1),
        ("SIGKILL", "quic", 16),
        ("SIGSTOP", "quic", 1),
        ("SIGSTOP", "grpc", 16),
    ],
)
def test_a_worker_is_lost_mid_answer(coli, granite, fault, transport, chunk):
    scoring = Scoring(coli, granite, 32)
    scoring.start(1, "--chunk", chunk)
    # The slow disk keeps the answer from ending before the signal comes.
    slow = ["--cap", 0, "--disk-limit", 100]
    worker = scoring.join("w", "--transport", transport, "--model", granite, *slow)
    scoring.wait_until_under_way()
    worker.child.send_signal(signal.Signals[fault])
    assert 0 < scoring.finish() < 1


def test_no_machine_holds_the_whole_model(coli):
    scoring = Scoring(coli, GRANITE, 16)
    # The experts are 2.4 GB. With an empty cache, each worker downloads its third from the hub.
    hub = coli.folder / "hub"
    coli.environment |= {"HF_HOME": str(hub), "HF_HUB_CACHE": str(hub / "hub")}
    coli.run("pull", "--dense-only", GRANITE)
    through(scoring, 3, "--model", GRANITE, "--store-gb", 1, "--ram", 0.5)
    for name in ["hub", "w0", "w1", "w2"]:
        assert int(run("du", "-sm", coli.folder / name).split()[0]) <= 1000, name
