"""What a release ships: the archive with its installer, the workflow, and the crates."""

import hashlib
import json
import os
import shlex
import shutil
import tarfile

import pytest
from support import BINARY, ROOT, run

pytestmark = pytest.mark.platforms

TARGET = "x86_64-unknown-linux-gnu"
WORKFLOW = ".github/workflows/release.yml"


@pytest.fixture
def checkout(coli):
    """A copy of the tracked files, since the release's steps change some."""
    copy = coli.folder / "checkout"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, copy / name)
    return copy


def cargo_with_the_binary_built(checkout):
    """A cargo whose `build` reports the binary under test, which spares dist an optimised build."""
    binary = shutil.copy(BINARY, checkout.parent / "coli")
    metadata = json.loads(run("cargo", "metadata", "--format-version=1", "--no-deps", cwd=checkout))
    (package,) = [package for package in metadata["packages"] if package["name"] == "coli"]
    (target,) = [target for target in package["targets"] if target["kind"] == ["bin"]]
    profile = {"opt_level": "3", "debug_assertions": False, "overflow_checks": False, "test": False}
    artifact = {"reason": "compiler-artifact", "package_id": package["id"], "target": target}
    artifact |= {"manifest_path": package["manifest_path"], "profile": profile, "features": []}
    artifact |= {"filenames": [str(binary)], "executable": str(binary), "fresh": True}
    report = f"printf '%s\\n' {shlex.quote(json.dumps(artifact))}"
    script = checkout.parent / "cargo"
    script.write_text(f'#!/bin/sh\nif [ "$1" = build ]; then {report}; else exec cargo "$@"; fi\n')
    script.chmod(0o755)
    return str(script)


def test_the_workflow_is_the_one_that_dist_writes(checkout):
    (checkout / WORKFLOW).unlink()
    run(checkout / ".ci/dist", "workflow")
    for name in [WORKFLOW, "Cargo.toml", "dist-workspace.toml"]:
        assert (checkout / name).read_text() == (ROOT / name).read_text()


def test_one_command_installs_the_archive_into_an_empty_home(checkout, coli, granite):
    dist, files = checkout / ".ci/dist", checkout / "target/distrib"
    variables = {"GITHUB_REPOSITORY": "OWNER/NAME", "CARGO": cargo_with_the_binary_built(checkout)}
    variables = os.environ | variables
    run(dist, "address", env=variables)
    # As in the workflow, the installers take the archives' checksums from their manifests.
    local = ["--artifacts=local", "--target", TARGET, "--output-format=json"]
    manifest = run(dist, "build", *local, env=variables)
    (files / f"{TARGET}-dist-manifest.json").write_text(manifest)
    run(dist, "build", "--artifacts=global", env=variables)

    archive = files / f"coli-{TARGET}.tar.gz"
    checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
    for name in [f"{archive.name}.sha256", "sha256.sum", "coli-installer.sh"]:
        assert checksum in (files / name).read_text(), name
    assert (files / "coli-installer.ps1").exists()
    with tarfile.open(archive) as contents:
        assert f"coli-{TARGET}/docs/install.md" in contents.getnames()

    home = coli.folder / "home"
    home.mkdir()
    newcomer = {"HOME": str(home), "PATH": "/usr/bin:/bin", "COLI_DOWNLOAD_URL": files.as_uri()}
    run("sh", "-c", "curl -LsSf $COLI_DOWNLOAD_URL/coli-installer.sh | sh", env=newcomer)
    ask = f"coli run {granite} --temp 0 --ngen 16 'What is the capital of France?'"
    assert "Paris" in run("sh", "-l", "-c", ask, env=newcomer)


def test_each_crate_builds_from_its_package():
    # The packages' manifests have no profiles, and debug information would take gigabytes.
    variables = os.environ | {"CARGO_PROFILE_DEV_DEBUG": "false"}
    run("cargo", "package", "--workspace", "--locked", "--allow-dirty", cwd=ROOT, env=variables)
