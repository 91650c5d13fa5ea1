"""The code for the other platforms: type-checked for macOS and Windows, and run on Arm Linux."""

import json
import re

import pytest
from cross import ARM, QEMU, built, cargo
from support import BINARY, FIXTURES, ROOT, run

MACOS, WINDOWS = "aarch64-apple-darwin", "x86_64-pc-windows-msvc"
LOWEST_CRATES = ["-p", "coli-kernels", "-p", "coli-host"]
FAMILIES = list(json.loads((FIXTURES / "logit-hashes.json").read_text())["xxh3"])


def test_the_neon_kernels_pass_under_qemu():
    assert " 0 passed" not in cargo("test", ARM, *LOWEST_CRATES, "--lib", COLI_KERNEL="neon")


def type_check(target, *crates):
    # ring's build script needs the platform's C compiler. Settings under the name of the library
    # that it links stand in for the script.
    version = re.search(r'name = "ring"\nversion = "(.*)"', (ROOT / "Cargo.lock").read_text())[1]
    library = f"ring_core_{version.replace('.', '_')}_"
    without_c = ["--config", f"target.{target}.{library}.rustc-link-lib=[]"]
    cargo("clippy", target, *without_c, *crates, "--all-targets", "--", "-D", "warnings")


def test_the_os_calls_type_check_for_windows():
    type_check(WINDOWS, *LOWEST_CRATES)


@pytest.mark.parametrize("target", [MACOS, pytest.param(WINDOWS, marks=pytest.mark.platforms)])
def test_the_workspace_type_checks(target):
    type_check(target, "--workspace")


@pytest.fixture(scope="module")
def arm():
    cargo("build", ARM)
    return [*QEMU, built(ARM, "coli")]


@pytest.mark.platforms
@pytest.mark.parametrize("family", FAMILIES)
def test_arm_gives_the_same_bits(arm, coli, family):
    def logits(*program, **variables):
        model, file = FIXTURES / family, coli.folder / "logits.f32"
        words = ["score", "--model", model, "--tokens", model / "tokens.json", "--logits", file]
        run(*program, *words, "--gpu", "off", env=coli.environment | variables)
        return file.read_bytes()

    assert logits(BINARY) == logits(*arm, COLI_KERNEL="neon")
