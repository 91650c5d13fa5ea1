"""The crates that hold the kernels and the OS calls, built for the other platforms."""

import os
from pathlib import Path

import pytest
from support import ROOT, run

CRATES = ["--locked", "-p", "coli-kernels", "-p", "coli-host"]


def cargo(*words, **variables):
    rust = Path(os.environ["COLI_CROSS_RUST"])
    own = {"PATH": f"{rust / 'bin'}:{os.environ['PATH']}", "CARGO_TARGET_DIR": str(rust / "target")}
    return run("cargo", *words, cwd=ROOT, env=os.environ | own | variables)


def test_the_neon_kernels_pass_under_qemu():
    printed = cargo(
        *["test", *CRATES, "--lib", "--target", "aarch64-unknown-linux-gnu"],
        COLI_KERNEL="neon",
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER="aarch64-linux-gnu-gcc",
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu",
    )
    assert " 0 passed" not in printed


@pytest.mark.parametrize("target", ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"])
def test_the_os_calls_type_check(target):
    cargo("clippy", *CRATES, "--all-targets", "--target", target, "--", "-D", "warnings")


def test_the_metal_calls_type_check():
    target = ["--target", "aarch64-apple-darwin"]
    cargo("clippy", "--locked", "-p", "coli-device", *target, "--", "-D", "warnings")
