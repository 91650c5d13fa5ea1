//! Holding a container's bytes to the checksums in its manifest.
//!
//! Checking everything takes as long as reading it, so a check that passes is remembered with the
//! files' stamps. It holds until a stamp changes or a read meets damage.

use std::fmt::Display;

use anyhow::{Result, anyhow};
use coli_host::progress::Progress;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::digest_cache::{self, Fact};
use crate::expert::ExpertId;
use crate::{Checkpoint, Digest, Extent, MANIFEST_FILE};

const READ_BYTES: usize = 4 << 20;
/// A larger tensor is a table that is read from disk by row, and may run to tens of gigabytes.
const SMALL_TENSOR_BYTES: u64 = 64 << 20;

/// A matrix, a tensor or an expert that the manifest has a checksum for.
struct Part {
    name: String,
    /// Absent if the files lack it.
    extent: Option<Extent>,
    checksum: u64,
}

impl Part {
    fn bytes(&self) -> u64 {
        self.extent.map_or(0, |extent| extent.len)
    }
}

impl Checkpoint {
    /// Checks the tensors that a container holds unpacked, such as norms. Matrices and experts
    /// are checked as they are read.
    pub fn verify_tensors(&self) -> Result<()> {
        let mut parts = self.tensor_parts();
        let is_table = |part: &Part| part.bytes() > SMALL_TENSOR_BYTES;
        let has_tables = parts.iter().any(is_table);
        if has_tables && (self.has_passed(Fact::SoundTables) || self.is_known_sound()) {
            parts.retain(|part| !is_table(part));
        }
        if let Some(fault) = self.faults(&parts).into_iter().next() {
            return Err(fault);
        }
        if parts.iter().any(is_table) {
            self.note_passed(Fact::SoundTables);
        }
        Ok(())
    }

    /// Checks a container's vision tower, which a start does not read.
    pub fn verify_tower(&self) -> Result<()> {
        self.faults(&self.tower_parts()).into_iter().next().map_or(Ok(()), Err)
    }

    /// Reads all of a container, and returns one error for each part that is not sound.
    pub fn verify_all(&self) -> Vec<anyhow::Error> {
        let Some(manifest) = &self.manifest else { return Vec::new() };
        let mut parts = self.tensor_parts();
        parts.extend(self.tower_parts());
        for (key, matrix) in &manifest.matrices {
            parts.push(self.part("matrix", key, matrix.checksum));
        }
        for (&layer, experts) in &manifest.experts {
            let records = self.tensor(&experts.tensor).map(|tensor| tensor.extent);
            for (expert, &checksum) in experts.checksums.iter().enumerate() {
                let extent = records.map(|records| {
                    let size = records.len as usize / experts.checksums.len();
                    records.part(expert * size, size)
                });
                let name = ExpertId { layer, expert: expert as u32 }.to_string();
                parts.push(Part { name, extent, checksum });
            }
        }
        // A dense-only download of a container lacks the experts by design.
        parts.retain(|part| part.extent.is_none_or(|extent| self.holds(extent)));
        self.faults(&parts)
    }

    /// Whether [`Self::note_sound`] was called on these very files, and no damage was met since.
    pub fn is_known_sound(&self) -> bool {
        self.has_passed(Fact::SoundContainer)
    }

    /// For one who has just written or checked the whole container.
    pub fn note_sound(&self) {
        self.note_passed(Fact::SoundContainer);
    }

    /// The error for a part of a container that fails its checksum. Failing media change no
    /// stamp, so this also withdraws [`Self::note_sound`].
    pub fn damaged(&self, file: usize, part: impl Display) -> anyhow::Error {
        digest_cache::forget(Fact::SoundContainer, &self.folder);
        digest_cache::forget(Fact::SoundTables, &self.folder);
        anyhow!(
            "{} is damaged: {part} fails its checksum; repeat `coli convert` to repair it, or just \
             start again if --quant made it",
            self.path(file).display()
        )
    }

    fn tensor_parts(&self) -> Vec<Part> {
        let tensors = self.manifest.iter().flat_map(|manifest| &manifest.tensors);
        tensors.map(|(name, &checksum)| self.part("tensor", name, checksum)).collect()
    }

    fn tower_parts(&self) -> Vec<Part> {
        let tensors = self.manifest.iter().flat_map(|manifest| &manifest.tower);
        tensors.map(|(name, &checksum)| self.part("tensor", name, checksum)).collect()
    }

    fn part(&self, kind: &str, tensor: &str, checksum: u64) -> Part {
        let extent = self.tensor(tensor).map(|tensor| tensor.extent);
        Part { name: format!("{kind} {tensor}"), extent, checksum }
    }

    fn faults(&self, parts: &[Part]) -> Vec<anyhow::Error> {
        let progress = Progress::bytes("checking weights", parts.iter().map(Part::bytes).sum());
        let check = |Part { name, extent, checksum }: &Part| {
            let extent = extent.ok_or_else(|| {
                let folder = self.folder.display();
                anyhow!("{folder} lacks the {name} of its {MANIFEST_FILE}; repeat `coli convert`")
            })?;
            let (mut hash, len) = (Xxh3::new(), extent.len as usize);
            for start in (0..len).step_by(READ_BYTES) {
                let bytes = self.read(extent.part(start, READ_BYTES.min(len - start)))?;
                hash.update(&bytes);
                progress.add(bytes.len() as u64);
            }
            if hash.digest() == *checksum { Ok(()) } else { Err(self.damaged(extent.file, name)) }
        };
        parts.par_iter().filter_map(|part| check(part).err()).collect()
    }

    fn has_passed(&self, check: Fact) -> bool {
        self.state().is_some_and(|state| digest_cache::get(check, &self.folder) == Some(state))
    }

    fn note_passed(&self, check: Fact) {
        self.state().inspect(|state| digest_cache::put(check, &self.folder, state));
    }

    /// A hash of the manifest and of every file's stamp, if the files are local.
    fn state(&self) -> Option<Digest> {
        let stamps = (0..self.shards.len()).map(|file| Some(self.weight_file(file)?.stamp()));
        let json = serde_json::to_vec(&(&self.manifest, stamps.collect::<Option<Vec<_>>>()?));
        Some(Digest::of(&json.ok()?))
    }
}
