//! Hashes of every family's logits. Saved prefixes and the machines of a cluster rely on these bits,
//! so whoever changes one must raise `NUMERICS_VERSION` and write the hashes again.

use coli_kernels::NUMERICS_VERSION;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{Sandbox, fixture, read_json};

fn hash(logits: &[f32]) -> String {
    format!("{:016x}", xxh3_64(bytemuck::cast_slice(logits)))
}

/// Whether these are the fixture's logits without any flag.
pub fn is_pinned(name: &str, logits: &[f32]) -> bool {
    read_json(&fixture("logit-hashes.json"))["xxh3"][name]["rounded"] == hash(logits)
}

pub fn logits_keep_their_bits(name: &str) {
    let (sandbox, pinned) = (Sandbox::new(), read_json(&fixture("logit-hashes.json")));
    assert_eq!(pinned["numerics_version"], NUMERICS_VERSION);
    let hash = |flags| hash(&sandbox.logits(&fixture(name), flags));
    let found = json!({ "rounded": hash(&[]), "exact": hash(&["--exact"]), "int4": hash(&["--quant=int4"]) });
    assert!(pinned["xxh3"][name] == found, "logit-hashes.json lacks the line {name:?}: {found}");
}
