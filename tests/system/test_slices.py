"""Real Granite keeps its bits with dense slices, in a prefill that takes several rounds."""

import json
from pathlib import Path

from cluster import Scoring
from support import Coli

LIMITED = ["--compute-limit", 0.3, "--threads", 1]


def test_a_long_prefill_through_slices(coli: Coli, granite: Path) -> None:
    # The logits of 200 tokens are 39 MB, which is more than one round may carry.
    scoring = Scoring(coli, granite, 200)
    # The coordinator is so slow that slices pay even where a busy host delays their answers.
    scoring.start(2, "--compute-limit", 0.005)
    for transport in ["grpc", "quic"]:
        scoring.join(transport, "--transport", transport, "--model", granite, *LIMITED)
    assert scoring.finish() == 1
    assert json.loads(scoring.coordinator.output())["stats"]["dense_remote_share"] > 0.3
