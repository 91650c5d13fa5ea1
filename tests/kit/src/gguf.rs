//! GGUF files for tests.

use serde_json::{Map, Value};

const ALIGNMENT: usize = 32;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// The columns come last.
    pub shape: Vec<u64>,
    pub type_id: u32,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn floats(name: impl Into<String>, shape: &[u64], values: &[f32]) -> Self {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { name: name.into(), shape: shape.to_vec(), type_id: 0, bytes }
    }
}

/// A file's contents. Integers are written in 64 bits, and other numbers as f32.
#[derive(Clone, Debug)]
pub struct Gguf {
    pub keys: Map<String, Value>,
    pub tensors: Vec<Tensor>,
}

impl Gguf {
    pub fn new(keys: Value, tensors: Vec<Tensor>) -> Self {
        Self { keys: serde_json::from_value(keys).expect("keys are an object"), tensors }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut out = b"GGUF\x03\0\0\0".to_vec();
        out.extend([self.tensors.len(), self.keys.len()].map(count).concat());
        for (key, value) in &self.keys {
            out.extend(text(key));
            out.extend(kind(value).to_le_bytes());
            out.extend(encoded(value));
        }
        let mut data = Vec::new();
        for Tensor { name, shape, type_id, bytes } in &self.tensors {
            out.extend(text(name));
            out.extend((shape.len() as u32).to_le_bytes());
            out.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            out.extend(type_id.to_le_bytes());
            out.extend(count(data.len()));
            data.extend_from_slice(bytes);
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
        out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
        [out, data].concat()
    }

    /// The names and bytes of a split set, whose first part has the keys and no tensor.
    pub fn split(&self, stem: &str, tensors_per_part: usize) -> Vec<(String, Vec<u8>)> {
        let groups: Vec<_> =
            std::iter::once(&[][..]).chain(self.tensors.chunks(tensors_per_part)).collect();
        let part = |(index, tensors): (usize, &&[Tensor])| {
            let mut keys = if index == 0 { self.keys.clone() } else { Map::new() };
            keys.insert("split.no".into(), index.into());
            keys.insert("split.count".into(), groups.len().into());
            keys.insert("split.tensors.count".into(), self.tensors.len().into());
            let name = format!("{stem}-{:05}-of-{:05}.gguf", index + 1, groups.len());
            (name, Self { keys, tensors: tensors.to_vec() }.bytes())
        };
        groups.iter().enumerate().map(part).collect()
    }
}

fn count(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}

fn text(text: &str) -> Vec<u8> {
    [&count(text.len()), text.as_bytes()].concat()
}

fn kind(value: &Value) -> u32 {
    match value {
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        _ if value.is_i64() => 11,
        _ => 6,
    }
}

fn encoded(value: &Value) -> Vec<u8> {
    match (value, value.as_i64()) {
        (Value::Bool(is_on), _) => vec![u8::from(*is_on)],
        (Value::String(string), _) => text(string),
        (Value::Array(items), _) => {
            let start = [&items.first().map_or(11, kind).to_le_bytes()[..], &count(items.len())];
            start.concat().into_iter().chain(items.iter().flat_map(encoded)).collect()
        }
        (_, Some(integer)) => integer.to_le_bytes().into(),
        _ => (value.as_f64().unwrap_or(f64::NAN) as f32).to_le_bytes().into(),
    }
}
