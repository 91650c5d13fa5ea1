//! Parsing a file's header: its keys, and its table of tensors.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::value::{Kind, Value};

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
/// The largest real headers, nearly all of which is the tokenizer, are a tenth of this.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 17;
const MAX_NAME_BYTES: u64 = 1024;
const MAX_RANK: u32 = 4;
const DEFAULT_ALIGNMENT: i128 = 32;
/// A header does not state its length, so it is read in pieces that double from this size.
const FIRST_READ_BYTES: u64 = 16 << 10;
const TENSOR_COUNT: Range<usize> = 8..16;

/// An entry of the table of tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub name: String,
    /// The columns come last, which is the reverse of the file's order.
    pub shape: Vec<u64>,
    pub type_id: u32,
    /// It counts from [`Header::data_start`].
    pub offset: u64,
}

struct Located {
    kind: Kind,
    is_array: bool,
    range: Range<usize>,
}

pub struct Header {
    /// The file up to [`Self::data_start`].
    bytes: Vec<u8>,
    keys: BTreeMap<String, Located>,
    keys_end: usize,
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    /// Reads the header of a local file. An error names the file and the remedy.
    pub fn open(path: &Path) -> Result<Self> {
        let read = || {
            // Opening a pipe would wait for a writer.
            ensure!(path.metadata()?.is_file(), "it is not a regular file");
            let file = File::open(path)?;
            Self::read(file.metadata()?.len(), |offset, buffer| {
                Ok(coli_host::read_exact_at(&file, buffer, offset)?)
            })
        };
        read().with_context(|| format!("cannot read {}; download it again", path.display()))
    }

    /// Reads the header from the first `len` bytes of a file, through `read(offset, buffer)`.
    pub fn read(len: u64, read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Result<Self> {
        let mut cursor = Cursor { bytes: Vec::new(), at: 0, len, read: &read };
        cursor.expect_magic_and_version()?;
        let tensor_count = cursor.count("tensors", MAX_TENSORS)?;
        let mut keys = BTreeMap::new();
        for _ in 0..cursor.count("keys", MAX_KEYS)? {
            let key = cursor.name()?;
            let value = cursor.value().with_context(|| format!("in the key {key:?}"))?;
            ensure!(!keys.contains_key(&key), "it has the key {key:?} twice");
            keys.insert(key, value);
        }
        let keys_end = cursor.at;
        let tensors: Vec<_> = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<_>>()?;

        let stated = keys.get("general.alignment").map(|at| at.value(&cursor.bytes).integer());
        let alignment = stated.map_or(DEFAULT_ALIGNMENT, Option::unwrap_or_default);
        ensure!((1..=1 << 24).contains(&alignment), "its alignment of {alignment} is impossible");
        let (end, alignment) = (cursor.at as u64, alignment as u64);
        // A file without tensors may end before its padding.
        let data_start = end.next_multiple_of(alignment);
        cursor.skip(if tensors.is_empty() { data_start.min(len) } else { data_start } - end)?;
        if let Some(TensorInfo { name, .. }) =
            tensors.iter().find(|tensor| !tensor.offset.is_multiple_of(alignment))
        {
            bail!("tensor {name:?} has an impossible offset");
        }
        cursor.bytes.truncate(cursor.at);
        Ok(Self { bytes: cursor.bytes, keys, keys_end, tensors })
    }

    /// The offset at which the header ends and the tensors begin.
    pub fn data_start(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn get(&self, key: &str) -> Option<Value<'_>> {
        Some(self.keys.get(key)?.value(&self.bytes))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.text()
    }

    /// Every key and its value, in order of name.
    pub fn keys(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.keys.iter().map(|(key, located)| (key.as_str(), located.value(&self.bytes)))
    }

    /// A GGUF file with the same keys and no tensors.
    pub fn without_tensors(&self) -> Vec<u8> {
        let mut bytes = self.bytes[..self.keys_end].to_vec();
        bytes[TENSOR_COUNT].fill(0);
        bytes
    }
}

impl Located {
    fn value<'a>(&self, header: &'a [u8]) -> Value<'a> {
        Value { kind: self.kind, is_array: self.is_array, bytes: &header[self.range.clone()] }
    }
}

struct Cursor<'a> {
    /// What has been read of the file so far.
    bytes: Vec<u8>,
    at: usize,
    len: u64,
    read: &'a dyn Fn(u64, &mut [u8]) -> Result<()>,
}

impl Cursor<'_> {
    /// Fails unless the header can hold `count` more bytes. Returns where those would end.
    fn end_after(&self, count: u64) -> Result<u64> {
        let (end, len) = ((self.at as u64).saturating_add(count), self.len);
        ensure!(end <= MAX_HEADER_BYTES, "its header claims an absurd {end} bytes");
        ensure!(end <= len, "it is truncated: it has {len} bytes, and its header needs more");
        Ok(end)
    }

    fn skip(&mut self, count: u64) -> Result<&[u8]> {
        let (start, end, held) = (self.at, self.end_after(count)?, self.bytes.len());
        if end > held as u64 {
            let wanted = end.max(2 * held as u64).clamp(FIRST_READ_BYTES, MAX_HEADER_BYTES);
            self.bytes.resize(wanted.min(self.len) as usize, 0);
            (self.read)(held as u64, &mut self.bytes[held..])?;
        }
        self.at = end as usize;
        Ok(&self.bytes[start..self.at])
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.skip(4)?.try_into()?))
    }

    fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.skip(8)?.try_into()?))
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        let count = self.u64()?;
        ensure!(count <= most, "its header claims an absurd {count} {what}");
        Ok(count)
    }

    fn name(&mut self) -> Result<String> {
        let len = self.count("bytes for a name", MAX_NAME_BYTES)?;
        let name = str::from_utf8(self.skip(len)?).ok();
        let name = name.filter(|name| !name.contains(char::is_control));
        Ok(name.context("a name in its header is not text")?.to_owned())
    }

    fn expect_magic_and_version(&mut self) -> Result<()> {
        if self.skip(MAGIC.len() as u64)? != MAGIC {
            coli_host::text::refuse_stand_in(&self.bytes)?;
            let is_older = [b"lmgg", b"fmgg", b"tjgg"].iter().any(|old| self.bytes[..4] == **old);
            ensure!(!is_older, "it is in GGML, the format before GGUF");
            bail!("it is no GGUF file, as it does not start with \"GGUF\"");
        }
        match self.u32()? {
            2 | 3 => Ok(()),
            version if version.swap_bytes() <= 3 && version != 0 => {
                bail!("it is big-endian; use the ordinary, little-endian file")
            }
            version => bail!("it is of GGUF version {version}, and coli reads versions 2 and 3"),
        }
    }

    fn value(&mut self) -> Result<Located> {
        let id = self.u32()?;
        let is_array = id == Kind::ARRAY_ID;
        let (id, count) = if is_array { (self.u32()?, self.u64()?) } else { (id, 1) };
        let kind = Kind::from_id(id).with_context(|| format!("there is no type {id} of value"))?;
        let (start, least) = (self.at, count.saturating_mul(kind.bytes() as u64));
        if kind == Kind::Text {
            self.end_after(least)?;
            for _ in 0..count {
                let len = self.u64()?;
                self.skip(len)?;
            }
        } else {
            self.skip(least)?;
        }
        Ok(Located { kind, is_array, range: start..self.at })
    }

    fn tensor(&mut self) -> Result<TensorInfo> {
        let (name, rank) = (self.name()?, self.u32()?);
        ensure!(rank <= MAX_RANK, "tensor {name:?} claims an absurd {rank} dimensions");
        let mut shape: Vec<_> = (0..rank).map(|_| self.u64()).collect::<Result<_>>()?;
        shape.reverse();
        Ok(TensorInfo { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use coli_testkit::gguf::{Gguf, Tensor};
    use serde_json::json;

    use super::*;

    fn read(file: &[u8]) -> Result<Header> {
        Header::read(file.len() as u64, |offset, buffer| {
            buffer.copy_from_slice(&file[offset as usize..][..buffer.len()]);
            Ok(())
        })
    }

    fn sample() -> Vec<u8> {
        let keys = json!({ "n": 7, "less": -2, "x": 1e-6, "on": true, "words": ["a", "", "世"] });
        Gguf::new(keys, vec![Tensor::floats("t", &[2, 3], &[0.0; 6])]).bytes()
    }

    fn with(at: usize, bytes: &[u8]) -> Vec<u8> {
        let mut file = sample();
        file[at..][..bytes.len()].copy_from_slice(bytes);
        file
    }

    #[test]
    fn a_file_of_llama_cpp_gives_its_keys_and_tensors() {
        let header = Header::open(&coli_testkit::fixture("gguf/granitemoe.gguf")).unwrap();
        assert_eq!(header.text("general.architecture"), Some("granitemoe"));
        assert_eq!(header.get("granitemoe.expert_count").unwrap().integer(), Some(8));
        assert_eq!(header.get("granitemoe.residual_scale").unwrap().to_json(), json!(0.22));
        let TensorInfo { name, shape, type_id, offset } = &header.tensors[0];
        assert_eq!((&**name, &shape[..]), ("token_embd.weight", &[123, 96][..]));
        assert_eq!((*type_id, *offset, header.tensors.len()), (30, 0, 22));
    }

    #[test]
    fn the_keys_survive_without_the_tensors() {
        let header = read(&read(&sample()).unwrap().without_tensors()).unwrap();
        let values: Vec<_> = header.keys().map(|(_, value)| value.to_json()).collect();
        assert_eq!(json!(values), json!([-2, 7, true, ["a", "", "世"], 1e-6]));
        assert!(header.tensors.is_empty());
    }

    #[test]
    fn each_kind_of_bad_file_is_named() {
        let cases = [
            (Vec::new(), "truncated"),
            (sample()[..60].to_vec(), "truncated"),
            (b"\n<!DOCTYPE html><html>".to_vec(), "HTML"),
            (b"version https://git-lfs.github.com/spec/v1\noid".to_vec(), "Git LFS"),
            (with(0, b"tjgg"), "GGML"),
            (vec![0; 100], "no GGUF file"),
            (with(4, &[1]), "version 1"),
            (with(4, &[0, 0, 0, 3]), "big-endian"),
            (with(8, &[0xff; 8]), "absurd 18446744073709551615 tensors"),
            (with(16, &[0xff; 4]), "absurd 4294967295 keys"),
            (with(24, &[0xff; 8]), "absurd"),
            (Gguf::new(json!({ "general.alignment": 0 }), Vec::new()).bytes(), "alignment"),
        ];
        for (bytes, cause) in cases {
            let message = format!("{:#}", read(&bytes).err().unwrap());
            assert!(message.contains(cause), "no {cause:?} in {message}");
        }
    }

    #[test]
    fn an_absurd_array_in_a_huge_file_is_refused_after_one_read() {
        let mut start = Gguf::new(json!({ "a": ["b"] }), Vec::new()).bytes();
        start[41..49].copy_from_slice(&(1_u64 << 33).to_le_bytes());
        let fetched = Cell::new(0);
        let header = Header::read(1 << 40, |_, buffer| {
            fetched.set(fetched.get() + buffer.len() as u64);
            buffer[..start.len()].copy_from_slice(&start);
            Ok(())
        });
        assert!(format!("{:#}", header.err().unwrap()).contains("absurd"));
        assert_eq!(fetched.get(), FIRST_READ_BYTES);
    }

    #[test]
    fn a_fuzzed_header_is_refused_or_can_be_read_whole() {
        let real = Header::open(&coli_testkit::fixture("gguf/glm-5.2.gguf")).unwrap();
        coli_testkit::fuzz::run(2000, [sample(), real.bytes], |file| {
            let Ok(header) = read(file) else { return false };
            assert!(header.data_start() <= file.len() as u64);
            for (_, value) in header.keys() {
                let whole: usize = value.items().map(|item| item.bytes.len()).sum();
                assert_eq!(whole, value.bytes.len(), "{}", value.to_json());
                value.to_json();
            }
            true
        });
    }
}
