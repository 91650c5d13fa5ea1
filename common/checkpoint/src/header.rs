//! The header of one file of weights, and parsing that of a safetensors file.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use coli_kernels::format::{Dtype, Encoding};
use serde::Deserialize;

use crate::{Extent, Tensor};

/// The safetensors format sets this limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Enough of a file's start to tell what it is.
pub const PREFIX_BYTES: usize = 64;

/// A tensor's entry, or the metadata; one type for both keeps huge headers quick to parse.
#[derive(Deserialize)]
struct Entry {
    dtype: Option<Dtype>,
    shape: Option<Vec<usize>>,
    data_offsets: Option<(u64, u64)>,
    #[serde(rename = "colibri.fmt")]
    stamps: Option<String>,
}

/// A tensor as a header lists it, with its offset counted from the start of the file.
pub(super) struct Listed {
    pub name: String,
    pub dtype: Dtype,
    pub blocks: Option<Encoding>,
    pub shape: Vec<usize>,
    pub offset: u64,
    pub len: u64,
}

impl Listed {
    /// The tensor's name, and the tensor as number `index` of a checkpoint in its file `file`.
    pub fn numbered(self, index: usize, file: usize) -> (String, Tensor) {
        let Self { name, dtype, blocks, shape, offset, len } = self;
        (name, Tensor { index, dtype, blocks, shape, extent: Extent { file, offset, len } })
    }
}

/// A parsed header whose tensors all lie within the file.
pub struct Header {
    pub(super) name: String,
    pub(super) len: u64,
    pub(super) data_start: u64,
    /// The XXH3 of the header, from its ninth byte on.
    pub(super) hash: u64,
    pub(super) tensors: Vec<Listed>,
    /// colibri's format names, by tensor.
    pub(super) stamps: HashMap<String, String>,
}

impl Header {
    /// Reads the header of a file of `len` bytes through `read(offset, buffer)`.
    pub fn read(name: &str, len: u64, read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Result<Self> {
        let mut prefix = vec![0; len.min(PREFIX_BYTES as u64) as usize];
        read(0, &mut prefix)?;
        let mut json = vec![0; json_len(&prefix, len)?];
        read(8, &mut json)?;
        Self::parse(name, &json, len)
    }

    /// `json` is the text between the length and the data.
    pub fn parse(name: &str, json: &[u8], len: u64) -> Result<Self> {
        let entries: HashMap<String, Option<Entry>> =
            serde_json::from_slice(json).context("its header is not valid safetensors JSON")?;
        let data_start = 8 + json.len() as u64;
        let hash = xxhash_rust::xxh3::xxh3_64(json);
        let (tensors, stamps) = (Vec::with_capacity(entries.len()), HashMap::new());
        let mut header = Self { name: name.to_owned(), len, data_start, hash, tensors, stamps };
        for (name, entry) in entries {
            if name != "__metadata__" {
                header.tensors.push(list(name, entry, data_start)?);
            } else if let Some(stamps) = entry.and_then(|entry| entry.stamps) {
                header.stamps =
                    serde_json::from_str(&stamps).context("its colibri.fmt is not valid")?;
            }
        }
        header.checked()
    }

    /// Puts the tensors in file order, and checks that they lie apart and within the file.
    pub(super) fn checked(mut self) -> Result<Self> {
        self.tensors.sort_unstable_by_key(|tensor| (tensor.offset, tensor.len));
        let (mut end, len) = (self.data_start, self.len);
        for tensor in &self.tensors {
            ensure!(tensor.offset >= end, "tensor {:?} overlaps another", tensor.name);
            end = tensor.offset + tensor.len;
        }
        ensure!(end <= len, "it is truncated: it has {len} bytes, and its header needs {end}");
        Ok(self)
    }
}

fn list(name: String, entry: Option<Entry>, data_start: u64) -> Result<Listed> {
    let Some(Entry {
        dtype: Some(dtype),
        shape: Some(shape),
        data_offsets: Some((begin, end)),
        ..
    }) = entry
    else {
        bail!("tensor {name:?} lacks its type, shape or offsets");
    };
    ensure!(begin <= end && end < 1 << 60, "tensor {name:?} has impossible offsets");
    if let Some(bytes) = dtype.bytes() {
        let needed = shape.iter().try_fold(bytes, |total, &size| total.checked_mul(size as u64));
        let len = end - begin;
        ensure!(
            needed == Some(len),
            "tensor {name:?} has {len} bytes, which is not {dtype} {shape:?}"
        );
    }
    Ok(Listed { name, dtype, blocks: None, shape, offset: data_start + begin, len: end - begin })
}

/// The length of the header's JSON, from a file's first [`PREFIX_BYTES`].
fn json_len(prefix: &[u8], file_len: u64) -> Result<usize> {
    coli_host::text::refuse_stand_in(prefix)?;
    let Some(length) = prefix.first_chunk().map(|bytes| u64::from_le_bytes(*bytes)) else {
        bail!("it is truncated: it has only {file_len} bytes");
    };
    ensure!(
        length <= MAX_HEADER_BYTES,
        "its header length of {length} bytes is absurd, so it is no safetensors file"
    );
    ensure!(
        8 + length <= file_len,
        "it is truncated: it has {file_len} bytes, and its header length alone is {length}"
    );
    Ok(length as usize)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(file: &[u8]) -> Result<Header> {
        Header::read("x", file.len() as u64, |offset, buffer| {
            buffer.copy_from_slice(&file[offset as usize..][..buffer.len()]);
            Ok(())
        })
    }

    fn file(json: &str, data: usize) -> Vec<u8> {
        [&(json.len() as u64).to_le_bytes()[..], json.as_bytes(), &vec![0; data]].concat()
    }

    const SOUND: &str = r#"{"__metadata__":{"format":"pt"},"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]}}"#;

    #[test]
    fn sound_and_empty_files_open() {
        assert_eq!(read(&file(SOUND, 12)).unwrap().tensors[0].offset, 8 + SOUND.len() as u64);
        assert!(read(&file("{}      ", 0)).unwrap().tensors.is_empty());
    }

    #[test]
    fn each_kind_of_bad_file_is_named() {
        let cases = [
            (file(SOUND, 11), "truncated"),
            (vec![1, 2], "truncated"),
            (vec![0xff; 80], "absurd"),
            (b"version https://git-lfs.github.com/spec/v1\noid".to_vec(), "Git LFS"),
            (b"\n<!DOCTYPE html><html>".to_vec(), "HTML"),
            (file(&SOUND.replace("[2,3]", "[2,4]"), 12), "not BF16 [2, 4]"),
            (file(&SOUND.replace("[0,12]", "[12,0]"), 12), "impossible"),
            (file("[1]", 0), "not valid"),
        ];
        for (bytes, cause) in cases {
            let message = format!("{:#}", read(&bytes).err().unwrap());
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(coli_testkit::seeded(512))]
        #[test]
        fn damage_is_refused_or_stays_within_the_file(edits in prop::collection::vec((0..100_usize, any::<u8>()), 1..4)) {
            let mut bytes = file(SOUND, 12);
            edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            for tensor in read(&bytes).map(|header| header.tensors).unwrap_or_default() {
                prop_assert!(tensor.offset + tensor.len <= bytes.len() as u64);
            }
        }
    }
}
