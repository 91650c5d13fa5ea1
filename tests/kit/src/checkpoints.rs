//! Safetensors files for tests, written by the format's own library.

use std::collections::HashMap;

use safetensors::tensor::TensorView;

/// One tensor of a file.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// The type as a header spells it, such as `F32` or `F8_E4M3`.
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(
        name: impl Into<String>,
        dtype: &'static str,
        shape: &[usize],
        bytes: Vec<u8>,
    ) -> Self {
        Self { name: name.into(), dtype, shape: shape.to_vec(), bytes }
    }
}

/// The bytes of a file that holds `tensors`, widest type first and then in order of name.
pub fn safetensors(tensors: &[Tensor]) -> Vec<u8> {
    serialize(tensors, None)
}

/// Like [`safetensors`], but the data starts on a multiple of `align`, as in coli's container.
pub fn aligned_safetensors(tensors: &[Tensor], align: usize) -> Vec<u8> {
    let padded = |len| serialize(tensors, Some([("padding".into(), " ".repeat(len))].into()));
    let data_bytes: usize = tensors.iter().map(|tensor| tensor.bytes.len()).sum();
    let data_start = padded(0).len() - data_bytes;
    padded(data_start.next_multiple_of(align) - data_start)
}

fn serialize(tensors: &[Tensor], metadata: Option<HashMap<String, String>>) -> Vec<u8> {
    let views = tensors.iter().map(|Tensor { name, dtype, shape, bytes }| {
        let dtype = serde_json::from_value((*dtype).into()).expect("a safetensors type");
        let view = TensorView::new(dtype, shape.clone(), bytes);
        (name, view.unwrap_or_else(|error| panic!("tensor {name}: {error}")))
    });
    safetensors::serialize(views, metadata).expect("tensors with distinct names")
}
