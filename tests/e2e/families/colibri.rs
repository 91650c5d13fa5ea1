//! colibri's formats that no fixture has. Experts are drawn as codes, and decoded here by the
//! formats' description into a twin checkpoint of floats.

use std::fs;

use coli_testkit::checkpoints::{Tensor, safetensors};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::largest_difference;
use crate::cluster::harness::Lan;
use crate::support::Sandbox;

/// The E8 format rotates a vector of this width in two segments.
const HIDDEN: usize = 768;
const INNER: usize = 256;
/// Some rows of ggml's IQ3_XXS table.
const GRID: [(u8, [f32; 4]); 4] = [
    (0, [4.0, 4.0, 4.0, 4.0]),
    (1, [20.0, 4.0, 4.0, 4.0]),
    (3, [12.0, 12.0, 4.0, 4.0]),
    (255, [4.0, 28.0, 52.0, 62.0]),
];

#[derive(Default)]
struct Drawn {
    codes: Vec<u8>,
    scales: Vec<f32>,
    values: Vec<f32>,
}

type DrawRow = fn(&mut Drawn, &mut ChaCha8Rng, usize);

fn int2(drawn: &mut Drawn, random: &mut ChaCha8Rng, cols: usize) {
    let scale = random.random_range(0.02..0.04);
    for byte in random.random_iter::<u8>().take(cols / 4) {
        drawn.values.extend([0, 2, 4, 6].map(|bit| (f32::from(byte >> bit & 3) - 2.0) * scale));
        drawn.codes.push(byte);
    }
    drawn.scales.push(scale);
}

fn int3(drawn: &mut Drawn, random: &mut ChaCha8Rng, cols: usize) {
    for _ in 0..cols / 64 {
        let (bytes, scale): ([u8; 24], f32) = (random.random(), random.random_range(0.01..0.02));
        let code =
            |j: usize| (bytes[j / 4] >> (j % 4 * 2) & 3) + 4 * (bytes[16 + j / 8] >> (j % 8) & 1);
        drawn.values.extend((0..64).map(|j| (f32::from(code(j)) - 4.0) * scale));
        drawn.codes.extend(bytes);
        drawn.scales.push(scale);
    }
}

fn e8(drawn: &mut Drawn, random: &mut ChaCha8Rng, cols: usize) {
    let mut row = Vec::new();
    for _ in 0..cols / 256 {
        let (cells, words): ([u8; 64], [u32; 8]) = (random.random(), random.random());
        let cells = cells.map(|cell| GRID[usize::from(cell % 4)]);
        row.extend((0..256).map(|col| {
            let word = words[col / 32];
            let signs = word >> (col % 32 / 8 * 7) & 127;
            let negative = (signs | (signs.count_ones() % 2) << 7) >> (col % 8) & 1 == 1;
            let size = ((word >> 28) as f32 + 0.5) * cells[col / 4].1[col % 4] / 4.0 / 1024.0;
            if negative { -size } else { size }
        }));
        drawn.codes.extend(cells.map(|(index, _)| index));
        drawn.codes.extend(words.into_iter().flat_map(u32::to_le_bytes));
        // The block's scale is 1/1024, as an f16.
        drawn.codes.extend([0x00, 0x14]);
    }
    while !row.is_empty() {
        let length = 1 << row.len().trailing_zeros();
        drawn.values.extend(unrotated(row.drain(..length).collect()));
    }
    drawn.scales = vec![6.0];
}

/// The weights that give for a plain input what `row` gives for a rotated one.
fn unrotated(mut row: Vec<f32>) -> Vec<f32> {
    let length = row.len();
    for bit in (0..length.ilog2()).map(|power| 1 << power) {
        for low in (0..length).filter(|index| index & bit == 0) {
            (row[low], row[low | bit]) = (row[low] + row[low | bit], row[low] - row[low | bit]);
        }
    }
    let mut state = 417 + length as u64;
    for eight in row.chunks_mut(8) {
        state ^= state >> 12;
        state ^= state << 25;
        state ^= state >> 27;
        let signs = state.wrapping_mul(2_685_821_657_736_338_717) >> 56;
        for (bit, value) in eight.iter_mut().enumerate() {
            *value *= if signs >> bit & 1 == 1 { -1.0 } else { 1.0 } / (length as f32).sqrt();
        }
    }
    row
}

/// Writes the folders `coded` and `plain`, with gate, up and down in these formats.
fn write_twins(sandbox: &Sandbox, [gate, up, down]: [DrawRow; 3]) {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let floats = |name: &str, shape: &[usize], values: &[f32]| {
        Tensor::new(name, "F32", shape, bytemuck::cast_slice(values).to_vec())
    };
    let dense: [(&str, &[usize]); 10] = [
        ("lm_head", &[16, HIDDEN]),
        ("model.embed_tokens", &[16, HIDDEN]),
        ("model.norm", &[HIDDEN]),
        ("model.layers.0.input_layernorm", &[HIDDEN]),
        ("model.layers.0.post_attention_layernorm", &[HIDDEN]),
        ("model.layers.0.self_attn.q_proj", &[16, HIDDEN]),
        ("model.layers.0.self_attn.k_proj", &[16, HIDDEN]),
        ("model.layers.0.self_attn.v_proj", &[16, HIDDEN]),
        ("model.layers.0.self_attn.o_proj", &[HIDDEN, 16]),
        ("model.layers.0.block_sparse_moe.gate", &[1, HIDDEN]),
    ];
    let mut plain = Vec::new();
    for (name, shape) in dense {
        let range = if shape.len() == 1 { 0.5..1.5 } else { -0.06..0.06 };
        let values: Vec<f32> = (0..shape.iter().product())
            .map(|_: usize| random.random_range(range.clone()))
            .collect();
        plain.push(floats(&format!("{name}.weight"), shape, &values));
    }
    let mut coded = plain.clone();
    for (name, draw, rows, cols) in
        [("w1", gate, INNER, HIDDEN), ("w3", up, INNER, HIDDEN), ("w2", down, HIDDEN, INNER)]
    {
        let name = format!("model.layers.0.block_sparse_moe.experts.0.{name}.weight");
        let mut drawn = Drawn::default();
        (0..rows).for_each(|_| draw(&mut drawn, &mut random, cols));
        plain.push(floats(&name, &[rows, cols], &drawn.values));
        coded.push(floats(&format!("{name}.qs"), &[drawn.scales.len()], &drawn.scales));
        coded.push(Tensor::new(name, "U8", &[drawn.codes.len()], drawn.codes));
    }
    let config = json!({
        "model_type": "mixtral", "vocab_size": 16, "hidden_size": HIDDEN, "intermediate_size": INNER,
        "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16,
        "num_local_experts": 1, "num_experts_per_tok": 1, "max_position_embeddings": 16,
    });
    for (folder, tensors) in [(sandbox.path("plain"), plain), (sandbox.path("coded"), coded)] {
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
        fs::write(folder.join("tokens.json"), "[3, 1, 4, 1, 5]").unwrap();
        fs::write(folder.join("out-00000.safetensors"), safetensors(&tensors)).unwrap();
    }
}

#[test]
fn experts_in_e8_int3_and_int2_compute_as_their_values_do() {
    for formats in [[e8 as DrawRow; 3], [int3, int2, int3]] {
        let sandbox = Sandbox::new();
        write_twins(&sandbox, formats);
        let (expected, coded) =
            (sandbox.logits(&sandbox.path("plain"), &["--exact"]), sandbox.path("coded"));
        for (flags, bound) in [(&["--exact"][..], 2e-3), (&[], 0.1)] {
            let worst = largest_difference(&sandbox.logits(&coded, flags), &expected);
            assert!(worst <= bound, "off by {worst} with {flags:?}");
        }
        let lan = Lan::new(coded);
        let coordinator = lan.coordinator(1, &[]);
        let _worker = lan.start(&mut coordinator.worker("w"));
        assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
    }
}
