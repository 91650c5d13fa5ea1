//! The manifest of our own container: it names each tensor's format and checksum.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coli_kernels::format::Format;
use serde::{Deserialize, Serialize};

pub const MANIFEST_FILE: &str = "coli.json";
/// Holds the vision tower. No fingerprint covers it, so an older container can be given one and
/// keep what is stored under its name.
pub const TOWER_FILE: &str = "tower.safetensors";
pub const CONTAINER_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The container's version, and the first field of the file.
    pub coli_container: u32,
    /// The recipe that was applied.
    pub quant: String,
    /// The fingerprint of the checkpoint that was converted.
    pub source: String,
    /// The key is [`super::Slice::key`], which also names the U8 tensor that holds the panels.
    pub matrices: BTreeMap<String, PackedMatrix>,
    /// The key is the layer. A layer that is absent has its experts in the source checkpoint.
    pub experts: BTreeMap<u32, PackedExperts>,
    /// The checksum of each tensor that was copied as it is, such as a norm. The first containers
    /// have none until `coli convert` has checked them against their source.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tensors: BTreeMap<String, u64>,
    /// The checksum of each tensor in the [`TOWER_FILE`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tower: BTreeMap<String, u64>,
    /// Where `source` is a sampled fingerprint, the full one of the weights that the container
    /// has since been checked against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checked_source: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackedMatrix {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub checksum: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackedExperts {
    /// A U8 tensor `[experts, record bytes]` that starts on a 4 KiB boundary.
    pub tensor: String,
    /// The formats of the gate, up and down matrices.
    pub formats: [Format; 3],
    /// The checksum of each expert's record.
    pub checksums: Vec<u64>,
}

/// The checksum of a container's matrices, tensors and expert records: XXH3, 64 bits.
pub fn checksum(bytes: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytes)
}

impl Manifest {
    /// What a container's fingerprint hashes. Stored data is found by that fingerprint, so these
    /// fields, their order and their JSON must never change.
    pub(crate) fn fingerprinted(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Fingerprinted<'a> {
            coli_container: u32,
            quant: &'a str,
            source: &'a str,
            matrices: &'a BTreeMap<String, PackedMatrix>,
            experts: &'a BTreeMap<u32, PackedExperts>,
        }
        let Self { coli_container, quant, source, matrices, experts, .. } = self;
        Fingerprinted { coli_container: *coli_container, quant, source, matrices, experts }
    }

    /// The folder's manifest, if it has one. Damage, unlike a failed read or a newer version,
    /// gives an error that is a [`serde_json::Error`].
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MANIFEST_FILE);
        let read =
            || Self::parse(&coli_host::text::decode(&std::fs::read(&path)?).unwrap_or_default());
        let manifest = path.exists().then(read).transpose();
        manifest.with_context(|| format!("cannot open {}", folder.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            coli_container: u32,
        }
        let damaged = || format!("{MANIFEST_FILE} is damaged; convert the model again");
        let version = serde_json::from_str::<Versioned>(text).with_context(damaged)?.coli_container;
        ensure!(
            version == CONTAINER_VERSION,
            "{MANIFEST_FILE} is of container version {version}, and this coli reads version {CONTAINER_VERSION}; upgrade coli"
        );
        serde_json::from_str(text).with_context(damaged)
    }
}
