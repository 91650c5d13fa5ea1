"""The GPU back end on lavapipe, a software driver, under Vulkan's validation layers."""

import os
from pathlib import Path

import pytest
from support import FIXTURES, ROOT, ignored_rust_test, run


@pytest.fixture(scope="module")
def lavapipe(tmp_path_factory):
    """The variables that make lavapipe the only driver."""
    vulkan = Path(os.environ["COLI_CI_TOOLS"]) / "vulkan"
    return {
        "PATH": f"{os.environ['PATH']}:{vulkan / 'bin'}",
        "LD_LIBRARY_PATH": str(vulkan / "lib"),
        "VK_DRIVER_FILES": str(next(vulkan.glob("share/vulkan/icd.d/lvp_icd*.json"))),
        "VK_LAYER_PATH": str(vulkan / "share/vulkan/explicit_layer.d"),
        "MESA_SHADER_CACHE_DIR": str(tmp_path_factory.mktemp("shaders")),
    }


@pytest.fixture
def validated(lavapipe):
    """Variables under which any misuse of Vulkan, or any data race, stops the process."""
    return lavapipe | {
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "VK_KHRONOS_VALIDATION_DEBUG_ACTION": (
            "VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK"
        ),
        "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error",
    }


def test_the_validation_layers_are_loaded_and_silent(coli, validated):
    # Only the layers make this file.
    log = coli.folder / "validation.log"
    coli.environment |= validated | {"VK_KHRONOS_VALIDATION_LOG_FILENAME": str(log)}
    model = FIXTURES / "granitemoe"
    coli.run("score", "--model", model, "--tokens", model / "tokens.json", "--gpu", "llvmpipe")
    assert log.read_text() == ""


def test_every_operation_and_format_has_the_cpus_bits(validated):
    words = ["cargo", "test", "--workspace", "--lib", "--", "--ignored", "gpu::tests::"]
    assert "cpus_bits ... ok" in run(*words, cwd=ROOT, env=os.environ | validated)


def test_every_family_command_and_fault_gives_the_cpus_answer(validated):
    ignored_rust_test("gpu::", **validated)


def test_the_real_model_has_the_cpus_logits(coli, granite, lavapipe):
    coli.environment |= lavapipe
    tokens = coli.folder / "tokens.json"
    tokens.write_text(str(list(range(500, 1700, 100))))

    def score(gpu):
        logits = coli.folder / f"{gpu}.f32"
        flags = ["--tokens", tokens, "--logits", logits, "--chunk", 10, "--ctx", 512, "--gpu", gpu]
        return coli.json("score", "--model", granite, *flags)["stats"], logits.read_bytes()

    (stats, found), (_, expected) = score("llvmpipe"), score("off")
    assert stats["gpu"]["weight_bytes"] > 500e6 and not stats["gpu"]["failed"]
    assert found == expected
