//! Images' rows in the language models, against the reference and across placements.

use std::path::Path;
use std::sync::Arc;

use coli_checkpoint::Checkpoint;
use coli_device::Cpu;
use coli_engine::{Audience, Engine, Entry, Logits, Options, Weights};
use coli_image::Image;
use coli_kernels::ThreadPool;
use coli_models::{Design, Encoding, Tower};
use coli_testkit::gguf::{Gguf, Tensor};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use crate::cluster::harness::Lan;
use crate::families::sequences::open;
use crate::families::{largest_difference, tokens};
use crate::support::{Outcome, Sandbox, bits, fixture, read_f32, read_json};

pub const MODELS: [&str; 3] =
    ["qwen3.6-vision", "qwen3.8-flash-next-vision", "glm-5.3-flash-vision"];

/// The logits of a fixture's tokens and images, in steps of `chunk`.
pub fn logits(engine: &Engine, name: &str, chunk: usize) -> Vec<f32> {
    let files = ["a.png", "b.png"].map(|file| Image::read(&fixture(name).join(file)).unwrap());
    let (tokens, images) = engine.show(tokens(name), &files, Audience::Private).unwrap();
    let (mut sequence, mut logits) = (engine.new_sequence(), Vec::new());
    for tokens in tokens.chunks(chunk).map(Vec::from) {
        let entry = Entry { sequence, tokens, logits: Logits::All, images: images.clone() };
        let output = engine.forward(vec![entry]).unwrap().remove(0);
        logits.extend(output.logits.values());
        sequence = output.sequence;
    }
    logits
}

#[test]
fn logits_match_the_reference_in_prefill_and_decode() {
    for name in MODELS {
        let engine = open(&fixture(name), Options { exact: true, ..Options::default() });
        let expected = read_f32(&fixture(name).join("logits.f32"));
        for chunk in [100, 1] {
            let worst = largest_difference(&logits(&engine, name, chunk), &expected);
            assert!(worst <= 2e-3, "{name} is off by {worst} in chunks of {chunk}");
        }
        assert_eq!(engine.images_encoded(), 4);
    }
}

#[test]
fn chunks_and_threads_change_no_bit() {
    for name in MODELS {
        let expected = bits(&logits(&open(&fixture(name), Options::default()), name, 100));
        let options = Options { threads: Some(3), ..Options::default() };
        let engine = Engine::open(Weights::open(&fixture(name)).unwrap(), options);
        for chunk in [1, 7] {
            assert!(bits(&logits(engine.as_ref().unwrap(), name, chunk)) == expected, "{name}");
        }
    }
}

/// Saved prefixes hold what a tower gave, so its bits belong to `NUMERICS_VERSION` too.
#[test]
fn logits_keep_their_bits() {
    let pinned = read_json(&fixture("logit-hashes.json"));
    let hash = |name| {
        let logits = logits(&open(&fixture(name), Options::default()), name, 100);
        json!({ "rounded": format!("{:016x}", xxh3_64(bytemuck::cast_slice(&logits))) })
    };
    assert_eq!(MODELS.map(hash), MODELS.map(|name| pinned["xxh3"][name].clone()));
}

#[test]
fn workers_change_no_bit() {
    let model = fixture(MODELS[1]);
    let [a, b] = ["a.png", "b.png"].map(|file| format!("--image={}", model.join(file).display()));
    let lan = Lan::new(model);
    let coordinator = lan.coordinator(2, &[&a, &b, "--chunk", "19"]);
    let _workers = ["one", "two"].map(|name| lan.start(&mut coordinator.worker(name)));
    assert_eq!(coordinator.gives_the_same_logits()["remote_share"], 1.0);
}

#[track_caller]
fn is_blind(model: &Path, cause: &str) {
    let engine = open(model, Options::default());
    let error = format!("{:#}", engine.sees().unwrap_err());
    assert!(error.starts_with("this model cannot see images") && error.contains(cause), "{error}");
    engine.extend(engine.new_sequence(), &[1, 2], Logits::Last).unwrap();
}

#[test]
fn a_model_that_cannot_see_says_why_and_still_runs() {
    is_blind(&fixture("olmoe"), "Qwen3.6");
    is_blind(&fixture("qwen3.6"), "preprocessor_config.json");
    let sandbox = Sandbox::new();
    let model = sandbox.copy(&["qwen3.6-vision"], "model");
    for (key, value, cause) in [
        ("depth", 1, "blocks.1.attn.proj.bias"),
        ("depth", 3, "blocks.2."),
        ("intermediate_size", 81, "linear_fc1"),
    ] {
        let mut config = read_json(&fixture("qwen3.6-vision").join("config.json"));
        config["vision_config"][key] = value.into();
        std::fs::write(model.join("config.json"), config.to_string()).unwrap();
        is_blind(&model, cause);
    }
}

/// A fixture's tower, with the names and the layout that llama.cpp's converter gives it.
pub fn mmproj(name: &str, projector: &str) -> Gguf {
    let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
    let mut tensors = Vec::new();
    for (name, tensor) in checkpoint.tensors() {
        let Some(own) = name.strip_prefix("model.visual.") else { continue };
        let renamed = [
            "blocks.>v.blk. norm1>ln1 norm2>ln2 attn.proj>attn_out attn.>attn_ pos_embed>v.position_embd",
            "mlp.linear_fc1>ffn_up mlp.linear_fc2>ffn_down mlp.gate_proj>ffn_gate mlp.up_proj>ffn_up",
            "mlp.down_proj>ffn_down patch_embed.proj>v.patch_embd merger.norm>v.post_ln",
            "merger.linear_fc1>mm.0 merger.linear_fc2>mm.2 post_layernorm>v.post_ln",
            "merger.post_projection_norm>mm.post_norm merger.proj>mm.model.fc merger.>mm. _proj>",
            "downsample>mm.patch_merger",
        ];
        let changes =
            renamed.iter().flat_map(|line| line.split(' ')).flat_map(|one| one.split_once('>'));
        let own = changes.fold(own.to_owned(), |name, (from, to)| name.replace(from, to));
        let mut values = vec![0.0; tensor.shape.iter().product()];
        tensor.element().unwrap().decode(&checkpoint.read(tensor.extent).unwrap(), &mut values);
        let shape: Vec<_> = tensor.shape.iter().map(|&size| size as u64).collect();
        let [rows, channels, _, side, _] = shape[..] else {
            tensors.push(Tensor::floats(own, &shape, &values));
            continue;
        };
        for (frame, name) in [own.clone(), own + ".1"].into_iter().enumerate() {
            let own = values.chunks((side * side) as usize).skip(frame).step_by(2);
            let own: Vec<_> = own.flatten().copied().collect();
            tensors.push(Tensor::floats(name, &[rows, channels, side, side], &own));
        }
    }
    let config = &checkpoint.config()["vision_config"];
    let keys = json!({
        "general.architecture": "clip", "general.type": "mmproj", "clip.projector_type": projector,
        "clip.vision.block_count": config["depth"],
        "clip.vision.embedding_length": config["hidden_size"],
        "clip.vision.attention.head_count": config["num_heads"],
        "clip.vision.attention.layer_norm_epsilon": 1e-5,
        "clip.vision.patch_size": config["patch_size"],
        "clip.vision.projection_dim": config["out_hidden_size"],
        "clip.vision.swiglu_clamp": 1.5,
        "clip.vision.image_mean": [0.5, 0.5, 0.5], "clip.vision.image_std": [0.5, 0.5, 0.5],
    });
    Gguf::new(keys, tensors)
}

#[test]
fn a_tower_in_an_mmproj_file_gives_the_references_rows() {
    let sandbox = Sandbox::new();
    let cpu = Cpu::new(Arc::new(ThreadPool::new(1)), true);
    for (name, family, projector) in
        [(MODELS[0], "qwen3_5_moe", "qwen3vl_merger"), (MODELS[2], "glm5_next", "glm5v")]
    {
        let file = sandbox.path(&format!("mmproj-{family}.gguf"));
        std::fs::write(&file, mmproj(name, projector).bytes()).unwrap();
        let checkpoint = Arc::new(Checkpoint::open_mmproj(&file).unwrap());
        let tower = Tower::new(Design::of(family).unwrap(), &checkpoint, true).unwrap();
        tower.load(&checkpoint, &cpu).unwrap();
        let grid = read_json(&fixture(name).join("grids.json"))[0].take();
        let [_, rows, columns]: [usize; 3] = serde_json::from_value(grid).unwrap();
        let mut pixels = read_f32(&fixture(name).join("pixels.f32"));
        pixels.truncate(rows * columns * 6 * tower.patch_side().pow(2));
        let mut encoding = Encoding::new(Arc::new(tower), rows, columns, pixels);
        let mut bands = std::iter::repeat_with(|| encoding.advance(&cpu, 1).unwrap()).flatten();
        let (found, expected) =
            (bands.next().unwrap(), read_f32(&fixture(name).join("image-rows.f32")));
        assert!(largest_difference(found.values(), &expected[..found.values().len()]) <= 1e-4);
    }
}

#[test]
fn the_benchmark_refuses_a_side_of_no_whole_tokens() {
    Sandbox::new().coli(["bench", "vision", "--side", "100"]).fails_with(&["a multiple of 32"]);
}
