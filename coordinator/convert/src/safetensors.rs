//! Laying out a safetensors file before any of its tensors exists.

use coli_checkpoint::expert::RECORD_ALIGN;
use coli_kernels::format::Dtype;
use serde_json::{Map, json};

/// A file's tensors, end to end in the order they are added.
#[derive(Default)]
pub struct Table {
    entries: Map<String, serde_json::Value>,
    data_len: u64,
}

impl Table {
    /// Returns the tensor's offset from the end of the header.
    pub fn add(&mut self, name: &str, dtype: Dtype, shape: &[usize]) -> u64 {
        let start = self.data_len;
        let values: u64 = shape.iter().map(|&size| size as u64).product();
        self.data_len += values * dtype.bytes().unwrap_or(1);
        let entry = json!({ "dtype": dtype.to_string(), "shape": shape, "data_offsets": [start, self.data_len] });
        self.entries.insert(name.to_owned(), entry);
        start
    }

    pub fn data_len(&self) -> u64 {
        self.data_len
    }

    /// The length and the JSON, padded with spaces so that the data is aligned for direct I/O.
    pub fn into_header(self) -> Vec<u8> {
        let mut json = serde_json::Value::Object(self.entries).to_string().into_bytes();
        json.resize((json.len() + 8).next_multiple_of(RECORD_ALIGN) - 8, b' ');
        [&(json.len() as u64).to_le_bytes()[..], &json].concat()
    }
}
