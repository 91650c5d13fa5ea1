//! Hashes of every family's logits. Saved prefixes and the machines of a cluster rely on these bits,
//! so whoever changes one must raise `NUMERICS_VERSION` and write the hashes again.

use coli_kernels::NUMERICS_VERSION;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{Sandbox, fixture, read_json};

pub fn logits_keep_their_bits(name: &str) {
    let (sandbox, pinned) = (Sandbox::new(), read_json(&fixture("logit-hashes.json")));
    assert_eq!(pinned["numerics_version"], NUMERICS_VERSION);
    let hash = |flags| {
        let logits = sandbox.logits(&fixture(name), flags);
        format!("{:016x}", xxh3_64(bytemuck::cast_slice(&logits)))
    };
    let found = json!({ "rounded": hash(&[]), "exact": hash(&["--exact"]), "int4": hash(&["--quant=int4"]) });
    assert!(pinned["xxh3"][name] == found, "logit-hashes.json lacks the line {name:?}: {found}");
}
