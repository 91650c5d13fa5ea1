//! Releases in the layout of compressed-tensors, each against a copy that holds its values in f32.

use std::fs;

use coli_checkpoint::Checkpoint;
use coli_testkit::checkpoints::{Tensor, safetensors};
use serde_json::{Value, json};

use super::largest_difference;
use crate::support::{Outcome, Sandbox, fixture};

fn e4m3(code: u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let size = (fraction + f32::from(exponent > 0)) * 2_f32.powi(exponent.max(1) - 7);
    if code < 128 { size } else { -size }
}

/// The values of a float tensor, or of a matrix in block-scaled FP8.
pub fn values(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    let (tensor, scales) = (checkpoint.require(name).unwrap(), format!("{name}_scale_inv"));
    let bytes = checkpoint.read(tensor.extent).unwrap();
    if checkpoint.tensor(&scales).is_none() {
        let mut values = vec![0.0; tensor.shape.iter().product()];
        tensor.element().unwrap().decode(&bytes, &mut values);
        return values;
    }
    let (scales, cols) = (values(checkpoint, &scales), tensor.shape[1]);
    let scale = |at: usize| scales[at / cols / 128 * cols.div_ceil(128) + at % cols / 128];
    bytes.into_iter().enumerate().map(|(at, code)| e4m3(code) * scale(at)).collect()
}

fn floats(name: &str, shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(name, "F32", shape, bytemuck::cast_slice(values).into())
}

/// A made-up matrix.
struct Encoded {
    tensors: Vec<Tensor>,
    values: Vec<f32>,
}

fn noise(at: usize) -> u8 {
    (at * at % 65_521 % 251) as u8
}

/// `encode` replaces each matrix whose name holds `part`, given its name, rows and columns.
fn assert_same_as_f32(
    name: &str,
    part: &str,
    scheme: Value,
    encode: fn(&str, usize, usize) -> Encoded,
) {
    let (sandbox, source) = (Sandbox::new(), Checkpoint::open(&fixture(name)).unwrap());
    let mut config = source.config().clone();
    config["quantization_config"] = json!({
        "quant_method": "compressed-tensors",
        "format": if scheme["type"] == "int" { "pack-quantized" } else { "float-quantized" },
        "config_groups": { "group_0": { "weights": scheme } },
    });
    let (mut encoded, mut plain) = (Vec::new(), Vec::new());
    for (name, tensor) in source.tensors().filter(|(name, _)| !name.ends_with("_scale_inv")) {
        if let [rows, cols] = tensor.shape[..]
            && name.contains(part)
        {
            let Encoded { tensors, values } = encode(name, rows, cols);
            encoded.extend(tensors);
            plain.push(floats(name, &tensor.shape, &values));
        } else {
            let kept = floats(name, &tensor.shape, &values(&source, name));
            encoded.push(kept.clone());
            plain.push(kept);
        }
    }
    let [encoded, plain] = [("encoded", encoded), ("plain", plain)].map(|(folder, tensors)| {
        let model = sandbox.path(folder);
        fs::create_dir(&model).unwrap();
        fs::write(model.join("model.safetensors"), safetensors(&tensors)).unwrap();
        fs::write(model.join("config.json"), config.to_string()).unwrap();
        sandbox.score(&model, &fixture(name).join("tokens.json")).arg("--exact").succeeds();
        sandbox.written_logits()
    });
    assert!(largest_difference(&encoded, &plain) <= 2e-3);
}

#[test]
fn glm_may_have_fp8_with_a_scale_for_each_row() {
    let scheme = json!({ "type": "float", "num_bits": 8, "strategy": "channel" });
    assert_same_as_f32("glm-4.5", "_proj", scheme, |name, rows, cols| {
        let codes: Vec<_> = (0..rows * cols).map(|at| noise(at) & 0xbf).collect();
        let scales: Vec<_> = (0..rows).map(|row| 0.1 + (row % 7) as f32 / 50.0).collect();
        let values = (0..rows * cols).map(|at| e4m3(codes[at]) * scales[at / cols]).collect();
        let scales = floats(&format!("{name}_scale"), &[rows, 1], &scales);
        Encoded {
            tensors: vec![Tensor::new(name, "F8_E4M3", &[rows, cols], codes), scales],
            values,
        }
    });
}

#[test]
fn kimi_may_have_experts_of_int4_in_groups_of_32() {
    let scheme = json!({ "type": "int", "num_bits": 4, "strategy": "group", "group_size": 32 });
    assert_same_as_f32("kimi-k2", ".experts.", scheme, |name, rows, cols| {
        let code = |at| noise(at) % 16;
        let scale = |group: usize| (2 + group % 7) as f32 / 256.0;
        let values = (0..rows * cols).map(|at| (f32::from(code(at)) - 8.0) * scale(at / 32));
        let word = |word| (0..8).map(|at| u32::from(code(8 * word + at)) << (4 * at)).sum();
        let words = (0..rows * cols / 8).map(word).flat_map(u32::to_le_bytes);
        let scales = (0..rows * cols / 32).map(|group| (scale(group).to_bits() >> 16) as u16);
        let scales = scales.flat_map(u16::to_le_bytes);
        let shape = [rows, cols].map(|size| (size as i32).to_le_bytes()).concat();
        let tensors = vec![
            Tensor::new(format!("{name}_packed"), "I32", &[rows, cols / 8], words.collect()),
            Tensor::new(format!("{name}_scale"), "BF16", &[rows, cols / 32], scales.collect()),
            Tensor::new(format!("{name}_shape"), "I32", &[2], shape),
        ];
        Encoded { tensors, values: values.collect() }
    });
}
