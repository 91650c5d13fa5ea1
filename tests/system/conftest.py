import os
import shutil
from pathlib import Path

import pytest
from harness import GRANITE

pytest.register_assert_rewrite("support", "cluster", "dashboard")

from namespaces import loopback_only
from support import Coli, tiny_model


@pytest.fixture
def coli(tmp_path):
    with Coli(tmp_path) as coli:
        yield coli
    # Workers' stores and downloads take gigabytes.
    shutil.rmtree(tmp_path)


@pytest.fixture
def tiny(tmp_path):
    return tiny_model(tmp_path / "tiny")


@pytest.fixture(scope="module")
def loopback(granite):
    """Cuts a module's clients off from the network, once the model has been downloaded."""
    with loopback_only(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """The default model in int4: $COLI_INT4_MODEL, or else downloaded and converted."""
    if given := os.environ.get("COLI_INT4_MODEL"):
        yield Path(given).resolve()
        return
    coli = Coli(tmp_path_factory.mktemp("granite"))
    source = coli.run("pull", GRANITE).strip()
    coli.run("convert", "--repo", source, "--model", coli.folder / "int4")
    yield coli.folder / "int4"
    shutil.rmtree(coli.folder)
