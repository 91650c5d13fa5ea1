//! Towers and their rows on a card.

use super::{device, share_self_test, with_drivers};
use crate::support::{Outcome, Sandbox, bits, fixture};

/// Scores a fixture's images on a device, and returns the logits and the `gpu` of the `stats`.
fn score(name: &str, gpu: &str, fault: &str) -> (Vec<u32>, serde_json::Value) {
    let (sandbox, model) = (Sandbox::new(), fixture(name));
    share_self_test(&sandbox);
    let mut score = sandbox.score(&model, &model.join("tokens.json"));
    for file in ["a.png", "b.png"] {
        score.arg("--image").arg(model.join(file));
    }
    let flags = ["--ctx", "320", "--chunk", "19", "--gpu", gpu];
    let mut result = with_drivers(&mut score).env("COLI_FAULT_GPU", fault).args(flags).json();
    (bits(&sandbox.written_logits()), result["stats"]["gpu"].take())
}

#[test]
#[ignore = "needs a device"]
fn images_have_the_cpus_bits() {
    for name in crate::vision::MODELS {
        let (found, stats) = score(name, &device(), "");
        assert!(found == score(name, "off", "").0 && stats["failed"] == false, "{name}");
    }
}

#[test]
#[ignore = "needs a device"]
fn the_cpu_takes_over_inside_a_tower_or_after_an_image() {
    let name = "qwen3.6-vision";
    let expected = score(name, "off", "").0;
    for fault in ["hang:4", "hang:30"] {
        let (found, stats) = score(name, &device(), fault);
        assert!(found == expected && stats["failed"] == true, "{fault}");
    }
}
