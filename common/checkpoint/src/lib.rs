//! A model's files: their headers, the way from a tensor's name to its bytes, and which model
//! those bytes are. It opens a publisher's folder, a GGUF, a container or a dense-only download.
//!
//! It knows nothing of model families, the network or caching experts, and writes only to the
//! state folder.

mod colibri;
mod digest;
mod digest_cache;
pub mod expert;
mod folder;
pub mod gguf;
mod header;
mod identity;
mod manifest;
mod overlay;
pub mod partial;
mod quantization;
mod shards;
mod slice;
mod stored;
mod verify;
mod weight_file;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail, ensure};
use coli_kernels::format::{Dtype, Element, Encoding};
use serde::{Deserialize, Serialize};

pub use digest::Digest;
pub use digest_cache::{keep_digests_in, record_digest, state_dir};
pub use folder::JOURNAL_FILE;
pub use header::{Header, PREFIX_BYTES};
pub use manifest::{
    CONTAINER_VERSION, MANIFEST_FILE, Manifest, PackedExperts, PackedMatrix, TOWER_FILE, checksum,
};
pub use quantization::unsupported_quant_method;
pub use shards::{INDEX_FILE, choose_shards};
pub use slice::Slice;
pub use stored::Stored;
pub use weight_file::{Changed, WeightFile};

pub const CONFIG_FILE: &str = "config.json";

/// Reads this long from files this large bypass the page cache, which would halve their speed to
/// keep a second copy of weights that stay in memory anyway.
const BULK_READ_BYTES: usize = 4 << 20;
const BULK_FILE_BYTES: u64 = 1 << 30;

/// Where a checkpoint's bytes come from: a folder, or a server that serves ranges.
pub trait Files: Send + Sync {
    fn read_at(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Reads bytes that are not worth keeping in the page cache.
    fn read_once(&self, file: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.read_at(file, offset, buffer)
    }

    /// False for a range that was left out of a partial download.
    fn holds(&self, _file: &str, _offset: u64, _len: u64) -> bool {
        true
    }

    /// The hash that the hub lists for a file. Without it, the file is read whole to be hashed.
    fn sha256(&self, _file: &str) -> Option<Digest> {
        None
    }

    /// Present if the file lies whole on this machine.
    fn weight_file(&self, _file: &str) -> Option<&Arc<WeightFile>> {
        None
    }
}

/// A run of bytes in one of [`Checkpoint::files`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Extent {
    pub file: usize,
    pub offset: u64,
    pub len: u64,
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.offset + self.len
    }

    /// `len` bytes from `start` within this extent.
    pub fn part(self, start: usize, len: usize) -> Self {
        Self { offset: self.offset + start as u64, len: len as u64, ..self }
    }
}

#[derive(Clone, Debug)]
pub struct Shard {
    pub name: String,
    pub len: u64,
    /// The offset at which the header ends and the tensors begin.
    pub data_start: u64,
    header_hash: u64,
}

#[derive(Clone, Debug)]
pub struct Tensor {
    /// The checkpoint's tensors are numbered from 0.
    pub index: usize,
    /// This is [`Dtype::Other`] for a tensor of `blocks`.
    pub dtype: Dtype,
    /// The type of a GGUF's quantised tensor, whose scales lie among its weights.
    pub blocks: Option<Encoding>,
    pub shape: Vec<usize>,
    pub extent: Extent,
}

impl Tensor {
    /// The number type, if it is a plain float.
    pub fn element(&self) -> Option<Element> {
        match self.dtype {
            Dtype::F32 => Some(Element::F32),
            Dtype::F16 => Some(Element::F16),
            Dtype::Bf16 => Some(Element::Bf16),
            _ => None,
        }
    }

    /// The name of its type, in either format's spelling.
    pub fn type_name(&self) -> String {
        self.blocks.map_or_else(|| self.dtype.to_string().to_lowercase(), |own| own.to_string())
    }

    /// Whether it has this shape, if axes of length 1 are disregarded.
    pub fn fits(&self, shape: &[usize]) -> bool {
        let is_long = |size: &&usize| **size != 1;
        self.shape.iter().filter(is_long).eq(shape.iter().filter(is_long))
    }
}

/// The config and tensor table of a model. No weights are held.
pub struct Checkpoint {
    folder: PathBuf,
    location: PathBuf,
    config: serde_json::Value,
    manifest: Option<Manifest>,
    shards: Vec<Shard>,
    missing: Vec<String>,
    tensors: HashMap<String, Tensor>,
    /// The names of formats that colibri's containers give, by tensor.
    stamps: HashMap<String, String>,
    source: Box<dyn Files>,
    digests: OnceLock<Vec<Digest>>,
    fingerprint: OnceLock<String>,
}

impl Checkpoint {
    /// `folder` names the model in messages, and is where [`Self::path`] points.
    pub fn from_headers(
        folder: &Path,
        config: serde_json::Value,
        manifest: Option<Manifest>,
        mut headers: Vec<Header>,
        source: Box<dyn Files>,
    ) -> Result<Self> {
        headers.sort_by(|a, b| a.name.cmp(&b.name));
        let mut tensors =
            HashMap::with_capacity(headers.iter().map(|header| header.tensors.len()).sum());
        let (mut shards, mut stamps) = (Vec::<Shard>::new(), HashMap::new());
        for (file, header) in headers.into_iter().enumerate() {
            let Header { name, len, data_start, hash, .. } = header;
            shards.push(Shard { name, len, data_start, header_hash: hash });
            stamps.extend(header.stamps);
            for listed in header.tensors {
                let (name, tensor) = listed.numbered(tensors.len(), file);
                match tensors.entry(name) {
                    Entry::Vacant(slot) => drop(slot.insert(tensor)),
                    Entry::Occupied(other) => bail!(
                        "in {}, both {} and {} hold {:?}; remove the file that belongs to another model",
                        folder.display(),
                        shards[other.get().extent.file].name,
                        shards[file].name,
                        other.key()
                    ),
                }
            }
        }
        let mut checkpoint = Self {
            folder: folder.to_owned(),
            location: folder.to_owned(),
            config,
            manifest,
            shards,
            missing: Vec::new(),
            tensors,
            stamps,
            source,
            digests: OnceLock::new(),
            fingerprint: OnceLock::new(),
        };
        checkpoint.ensure_readable_quantization()?;
        checkpoint.restore_copied_blocks();
        Ok(checkpoint)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The path that opens this model again: its folder, or the first file of a GGUF.
    pub fn location(&self) -> &Path {
        &self.location
    }

    /// A publisher's `config.json`, or the [`gguf::Description`] of a GGUF.
    pub fn config(&self) -> &serde_json::Value {
        &self.config
    }

    /// Only coli's own container has one.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref()
    }

    /// The shards, in order of name.
    pub fn files(&self) -> &[Shard] {
        &self.shards
    }

    /// Whether one of [`Self::files`] is a container's [`TOWER_FILE`].
    pub fn is_tower_file(&self, file: usize) -> bool {
        self.manifest.is_some() && self.shards[file].name == TOWER_FILE
    }

    /// Shards that the index names, or parts of a GGUF, that the folder lacks.
    pub fn missing_files(&self) -> &[String] {
        &self.missing
    }

    pub fn path(&self, file: usize) -> PathBuf {
        self.folder.join(&self.shards[file].name)
    }

    /// For those who read with descriptors of their own. A remote or dense-only model has none.
    pub fn weight_file(&self, file: usize) -> Option<&Arc<WeightFile>> {
        self.source.weight_file(&self.shards[file].name)
    }

    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    pub fn require(&self, name: &str) -> Result<&Tensor> {
        self.tensor(name).ok_or_else(|| anyhow!("tensor {name} is missing"))
    }

    /// The tensor, if it has the shape that the config implies.
    pub fn shaped(&self, name: &str, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.require(name)?;
        ensure!(
            tensor.shape == shape,
            "{}: tensor {name} has shape {:?}, but {CONFIG_FILE} implies {shape:?}",
            self.shards[tensor.extent.file].name,
            tensor.shape
        );
        Ok(tensor)
    }

    /// False if these bytes were left out of a partial download.
    pub fn holds(&self, extent: Extent) -> bool {
        self.source.holds(&self.shards[extent.file].name, extent.offset, extent.len)
    }

    pub fn read_into(&self, extent: Extent, buffer: &mut [u8]) -> Result<()> {
        assert_eq!(buffer.len() as u64, extent.len);
        if buffer.is_empty() {
            return Ok(());
        }
        let shard = &self.shards[extent.file];
        let is_bulk = buffer.len() >= BULK_READ_BYTES && shard.len >= BULK_FILE_BYTES;
        let read = if is_bulk { Files::read_once } else { Files::read_at };
        read(&*self.source, &shard.name, extent.offset, buffer).map_err(|error| {
            if error.is::<Changed>() {
                return error;
            }
            error.context(format!(
                "cannot read {} at byte {}; check the drive, or fetch the file again",
                self.path(extent.file).display(),
                extent.offset
            ))
        })
    }

    pub fn read(&self, extent: Extent) -> Result<Vec<u8>> {
        let mut bytes = vec![0; extent.len as usize];
        self.read_into(extent, &mut bytes)?;
        Ok(bytes)
    }
}
