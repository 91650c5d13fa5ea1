"""GLM-5.2 and Kimi K3 at full size, as sparse files."""

import os
import sys
import tempfile

import pytest
from support import BINARY, ROOT, ignored_rust_test, run


def rehearse(step, folder):
    script = ROOT / "tests/system/rehearsal/rehearse.py"
    state = {"COLI_STATE_DIR": f"{folder}/state", "HF_HUB_OFFLINE": "1"}
    print(run(sys.executable, "-B", script, step, BINARY, folder, env=os.environ | state))


@pytest.fixture(scope="module")
def models():
    # The folder must be on a disk that supports holes of terabytes.
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        rehearse("write", folder)
        yield folder


def test_info_doctor_and_plan_give_the_published_totals(models):
    rehearse("check", models)


def test_experts_planted_in_awkward_places_compute_rightly(models):
    ignored_rust_test("families::rehearsal", COLI_REHEARSAL=models)


@pytest.mark.large
def test_a_token_goes_through_all_of_glms_layers(models):
    rehearse("decode", models)
