//! The towers against the reference's rows.

use std::path::Path;
use std::sync::Arc;

use coli_checkpoint::Checkpoint;
use coli_device::Cpu;
use coli_kernels::{Rows, ThreadPool};
use serde_json::json;

use super::*;

fn cpu(threads: usize) -> Cpu {
    Cpu::new(Arc::new(ThreadPool::new(threads)), true)
}

fn encode(mut encoding: Encoding, cpu: &Cpu, band: usize) -> Rows {
    std::iter::repeat_with(|| encoding.advance(cpu, band).unwrap()).flatten().next().unwrap()
}

#[test]
fn rows_match_the_reference() {
    for name in ["qwen3.6-vision", "qwen3.8-flash-next-vision", "glm-5.3-flash-vision"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name);
        let floats = |file| -> Vec<f32> {
            let bytes = std::fs::read(folder.join(file)).unwrap();
            bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
        };
        let (checkpoint, cpu) = (Arc::new(Checkpoint::open(&folder).unwrap()), cpu(1));
        let design = Design::of(checkpoint.config()["model_type"].as_str().unwrap()).unwrap();
        let tower = Arc::new(Tower::new(design, &checkpoint, true).unwrap());
        tower.load(&checkpoint, &cpu).unwrap();
        let grids: Vec<[usize; 3]> = coli_host::json::read(&folder.join("grids.json")).unwrap();
        let (mut pixels, mut found) = (floats("pixels.f32"), Rows::default());
        for [_, rows, columns] in grids {
            let own = pixels.drain(..rows * columns * 6 * tower.patch_side().pow(2)).collect();
            found.append(encode(Encoding::new(Arc::clone(&tower), rows, columns, own), &cpu, 128));
        }
        let expected = floats("image-rows.f32");
        assert_eq!(found.values().len(), expected.len());
        for (found, expected) in found.values().iter().zip(expected) {
            assert!((found - expected).abs() <= 1e-4, "{name}: {found} for {expected}");
        }
    }
}

fn small_config() -> Value {
    json!({
        "depth": 2, "hidden_size": 24, "intermediate_size": 19, "num_heads": 2, "patch_size": 1,
        "out_hidden_size": 10, "num_position_embeddings": 9, "projection_intermediate_size": 7,
    })
}

#[test]
fn bands_and_threads_change_no_bit() {
    let (rows, columns) = (14, 22);
    let patches: Vec<_> =
        (0..rows * columns * 6).map(|at| (at as f32 * 0.37).sin() * 30.0).collect();
    for design in [&qwen::DESIGN, &glm::DESIGN] {
        let tower = Arc::new(Tower::random(design, &small_config(), &cpu(1)).unwrap());
        let start = || Encoding::new(Arc::clone(&tower), rows, columns, patches.clone());
        let whole = encode(start(), &cpu(1), Encoding::MOST_BAND);
        assert!(whole.len() == rows * columns / 4 && whole[0] != whole[1]);
        assert_eq!(whole, encode(start(), &cpu(3), 1));
    }
}

#[test]
fn a_config_that_cannot_be_run_is_refused_by_its_key() {
    for (key, value, cause) in [
        ("deepstack_visual_indexes", json!([1]), "deepstack_visual_indexes"),
        ("spatial_merge_size", json!(3), "spatial_merge_size"),
        ("num_heads", json!(0), "num_heads"),
        ("num_heads", json!(5), "5 heads"),
        ("num_position_embeddings", json!(8), "no square"),
        ("patch_size", json!(0), "impossible shape"),
        ("depth", json!(0), "0 layers"),
    ] {
        let mut config = small_config();
        config[key] = value;
        let error = Tower::random(&qwen::DESIGN, &config, &cpu(1)).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
