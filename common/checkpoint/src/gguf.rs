//! A checkpoint in GGUF files, whose keys and tensor table stand in for a config.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coli_gguf::{ARCHITECTURE_KEY, TensorInfo, names};
use coli_kernels::Matrix;
use coli_kernels::format::{Dtype, Encoding, Source, ggml_type};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::header::Listed;
use crate::{Checkpoint, Files, Header, Tensor};

/// The one field of the config of a GGUF, or of a container that was made from one.
const CONFIG_FIELD: &str = "gguf";
/// An array of a model's own has an item for each layer, or fewer.
const MAX_ITEMS: usize = 4096;
const MAX_OWN_KEYS: usize = 512;
const MAX_TENSOR_BYTES: u64 = 1 << 56;
const PLAIN_TYPES: [(u32, Dtype); 5] =
    [(0, Dtype::F32), (1, Dtype::F16), (30, Dtype::Bf16), (26, Dtype::I32), (27, Dtype::I64)];

/// All that a family needs to know of a GGUF. Fingerprints and containers hold its JSON, so its
/// fields and their order must not change.
#[derive(Default, Serialize, Deserialize)]
pub struct Description {
    pub architecture: String,
    /// The keys that start with the architecture's name, without it.
    pub keys: Map<String, Value>,
    pub tensors: BTreeMap<String, Described>,
}

#[derive(Serialize, Deserialize)]
pub struct Described {
    #[serde(rename = "type")]
    type_id: u32,
    /// The columns come last.
    pub shape: Vec<usize>,
}

impl Description {
    /// The description in a checkpoint's config, unless that is a publisher's.
    pub fn of(config: &Value) -> Result<Option<Self>> {
        let description = config.get(CONFIG_FIELD).map(Self::deserialize).transpose();
        description.context("the description of the GGUF is damaged; convert the model again")
    }

    fn take_keys(&mut self, header: &coli_gguf::Header, is_tower: bool) -> Result<()> {
        let architecture = header.text(ARCHITECTURE_KEY).filter(|name| name.len() < 256);
        self.architecture = architecture.context("it names no architecture")?.to_owned();
        let kind = header.text("general.type").unwrap_or("model");
        if is_tower {
            ensure!(self.architecture == "clip", "it is no vision tower; download it again");
        } else {
            ensure!(
                kind == "model",
                "it is no model but of the type {kind:?}; name the model's file"
            );
        }
        let prefix = format!("{}.", self.architecture);
        for (key, value) in header.keys() {
            ensure!(
                !key.starts_with("prism.hadamard."),
                "its weights are rotated ({key}), which coli cannot read; use another quant"
            );
            if let Some(own) = key.strip_prefix(&prefix) {
                let is_sane = value.items().nth(MAX_ITEMS).is_none();
                ensure!(is_sane && self.keys.len() < MAX_OWN_KEYS, "its key {key} is absurd");
                self.keys.insert(own.to_owned(), value.to_json());
            }
        }
        Ok(())
    }
}

/// One file of a GGUF model.
pub struct Part {
    name: String,
    len: u64,
    header: coli_gguf::Header,
    /// Whether it is meant to be an `mmproj` file, and not a model.
    pub(crate) is_tower: bool,
}

impl Part {
    /// Reads the header of a file of `len` bytes, whose first `held` can be had through
    /// `read(offset, buffer)`.
    pub fn read(
        name: &str,
        len: u64,
        held: u64,
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let header = coli_gguf::Header::read(held, read)?;
        Ok(Self { name: name.to_owned(), len, header, is_tower: false })
    }

    fn number(&self, key: &str) -> Option<i128> {
        self.header.get(key)?.integer()
    }

    /// Checks that the file is the part that its name says.
    fn check_place(&self) -> Result<()> {
        let names = names::parts(&self.name);
        let count = self.number("split.count").unwrap_or(1).max(1);
        let index = self.number("split.no").unwrap_or(0);
        let named = usize::try_from(index).ok().and_then(|index| names.get(index));
        ensure!(
            count == names.len() as i128 && named == Some(&self.name),
            "it is part {} of {count}; give every part back its name, which for this one ends in \
             -{:05}-of-{count:05}.gguf",
            index + 1,
            index + 1
        );
        Ok(())
    }

    fn into_header(self, description: &mut Description) -> Result<Header> {
        self.check_place()?;
        if self.name == names::first_part(&self.name) {
            description.take_keys(&self.header, self.is_tower)?;
        }
        let (data_start, mut tensors) = (self.header.data_start(), Vec::new());
        for info in &self.header.tensors {
            let listed = list(info, data_start).with_context(|| format!("tensor {}", info.name))?;
            let described = Described { type_id: info.type_id, shape: listed.shape.clone() };
            let is_new = description.tensors.insert(info.name.clone(), described).is_none();
            ensure!(is_new, "tensor {} is there twice; download it again", info.name);
            tensors.push(listed);
        }
        let hash = xxhash_rust::xxh3::xxh3_64(&self.header.bytes()[8..]);
        let Self { name, len, .. } = self;
        let header = Header { name, len, data_start, hash, tensors, stamps: Default::default() };
        header.checked().map_err(|error| anyhow::anyhow!("{error}; download it again"))
    }
}

fn list(info: &TensorInfo, data_start: u64) -> Result<Listed> {
    let TensorInfo { name, shape, type_id, offset } = info;
    let plain = PLAIN_TYPES.iter().find(|(id, _)| id == type_id).map(|&(_, dtype)| dtype);
    let blocks = plain.is_none().then(|| Encoding::from_ggml(*type_id)).transpose()?;
    let sizes = ggml_type(*type_id).with_context(|| format!("there is no type {type_id}"))?;
    let (block_cols, cols) = (sizes.block_cols as u64, shape.last().copied().unwrap_or(1));
    let values = shape.iter().try_fold(1_u64, |total, &size| total.checked_mul(size));
    let len = values.and_then(|values| (values / block_cols).checked_mul(sizes.block_bytes as u64));
    let is_possible = cols.is_multiple_of(block_cols) && *offset < MAX_TENSOR_BYTES;
    let Some(len) = len.filter(|len| is_possible && (1..MAX_TENSOR_BYTES).contains(len)) else {
        bail!("it cannot be {} {shape:?} at offset {offset}; download it again", sizes.name);
    };
    Ok(Listed {
        name: name.clone(),
        dtype: plain.unwrap_or(Dtype::Other),
        blocks,
        shape: shape.iter().map(|&size| size as usize).collect(),
        offset: data_start + offset,
        len,
    })
}

impl Checkpoint {
    /// The parts' names count from `folder`, and `location` opens the model again.
    pub fn from_gguf(
        folder: &Path,
        location: &Path,
        parts: Vec<Part>,
        files: Box<dyn Files>,
    ) -> Result<Self> {
        let is_whole =
            parts.first().is_some_and(|one| names::parts(&one.name).len() == parts.len());
        let stated: Vec<_> =
            parts.iter().flat_map(|one| one.number("split.tensors.count")).collect();
        let mut description = Description::default();
        let headers = parts.into_iter().map(|part| {
            let path = folder.join(&part.name);
            let header = part.into_header(&mut description);
            header.with_context(|| format!("cannot use {}", path.display()))
        });
        let headers = headers.collect::<Result<_>>()?;
        ensure!(
            !is_whole || stated.iter().all(|&count| count == description.tensors.len() as i128),
            "the parts of {} are of different uploads; download them all again",
            location.display()
        );
        let config = serde_json::json!({ CONFIG_FIELD: description });
        let checkpoint = Self::from_headers(folder, config, None, headers, files)?;
        Ok(Self { location: location.to_owned(), ..checkpoint })
    }

    /// Whether its files are GGUF. Those of a container never are.
    pub fn is_gguf(&self) -> bool {
        self.manifest.is_none() && self.config.get(CONFIG_FIELD).is_some()
    }

    /// The contents of the [`coli_gguf::KEYS_FILE`] for a folder that is made from this GGUF.
    pub fn gguf_keys(&self) -> Result<Vec<u8>> {
        let first = self.shards.first().context("a GGUF has a first part")?;
        let read = |offset, buffer: &mut [u8]| self.source.read_at(&first.name, offset, buffer);
        Ok(coli_gguf::Header::read(first.data_start, read)?.without_tensors())
    }

    /// Safetensors has no block types, so a container holds such a tensor as plain bytes.
    pub(crate) fn restore_copied_blocks(&mut self) {
        let Some(manifest) = &self.manifest else { return };
        let Ok(Some(description)) = Description::of(&self.config) else { return };
        for name in manifest.tensors.keys() {
            let (Some(tensor), Some(Described { type_id, shape })) =
                (self.tensors.get_mut(name), description.tensors.get(name))
            else {
                continue;
            };
            let shape = shape.iter().map(|&size| size as u64).collect();
            let info = TensorInfo { name: name.clone(), shape, type_id: *type_id, offset: 0 };
            if let Ok(Listed { dtype, blocks: blocks @ Some(_), shape, len, .. }) = list(&info, 0)
                && len == tensor.extent.len
            {
                *tensor = Tensor { dtype, blocks, shape, ..*tensor };
            }
        }
    }
}

/// Dequantises whole blocks, which hold as many values as `out`.
pub fn decode_blocks(encoding: Encoding, weights: &[u8], out: &mut [f32]) {
    let (format, cols) = (encoding.format(), out.len());
    let mut panel = vec![0; format.panel_bytes(cols)];
    Source { encoding, rows: 1, cols, step: 1, scale_phase: 0, weights, scales: &[], factor: 1.0 }
        .pack(&mut panel);
    Matrix::new(format, 1, cols, &panel).read_row(0, out);
}
