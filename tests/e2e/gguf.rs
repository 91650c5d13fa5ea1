//! GGUF files: llama.cpp's conversions of the tiny checkpoints, and the ways to come by them.

mod bad_files;
mod families;
mod hub;
mod library;
mod local;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use coli_checkpoint::Checkpoint;
use coli_gguf::{Header, TensorInfo};
use coli_models::Blueprint;
use coli_testkit::gguf::{Gguf, Tensor};
use serde_json::{Value, json};

use crate::support::{Outcome, Sandbox, bits, fixture, read_json};

const GRANITE: &str = "gguf/granitemoe.gguf";

fn load(name: &str) -> Gguf {
    let (header, checkpoint) =
        (Header::open(&fixture(name)).unwrap(), Checkpoint::open(&fixture(name)).unwrap());
    let tensor = |TensorInfo { name, shape, type_id, .. }: TensorInfo| {
        let bytes = checkpoint.read(checkpoint.require(&name).unwrap().extent).unwrap();
        Tensor { name, shape, type_id, bytes }
    };
    let keys = header.keys().map(|(key, value)| (key.to_owned(), value.to_json())).collect();
    Gguf { keys, tensors: header.tensors.into_iter().map(tensor).collect() }
}

/// The routed experts of a safetensors fixture as a GGUF stacks them, in f32.
fn experts_of(name: &str, joins_gate_and_up: bool) -> Vec<Tensor> {
    stacked_experts(name, joins_gate_and_up, false)
}

/// Those of the draft layer alone, or of all the others.
fn stacked_experts(name: &str, joins_gate_and_up: bool, drafts: bool) -> Vec<Tensor> {
    let checkpoint = Arc::new(Checkpoint::open(&fixture(name)).unwrap());
    let (Blueprint { catalog, dimensions, .. }, mut tensors) =
        (Blueprint::new(&checkpoint).unwrap(), Vec::new());
    for layer in
        catalog.layers.iter().filter(|own| (own.layer as usize == dimensions.layers) == drafts)
    {
        let records = (0..layer.count).map(|expert| layer.read(&checkpoint, expert).unwrap());
        let records: Vec<_> = records.collect();
        let stacks: &[(&str, &[usize])] = match joins_gate_and_up {
            true => &[("gate_up", &[0, 1]), ("down", &[2])],
            false => &[("gate", &[0]), ("up", &[1]), ("down", &[2])],
        };
        for (own, projections) in stacks {
            let ((rows, cols), mut values) = (layer.shapes()[projections[0]], Vec::new());
            for expert in records.iter().map(|record| layer.view(record)) {
                for matrix in
                    projections.iter().map(|&it| [expert.gate, expert.up, expert.down][it])
                {
                    let start = values.len();
                    values.resize(start + rows * cols, 0.0);
                    let rows = values[start..].chunks_mut(cols).enumerate();
                    rows.for_each(|(row, out)| matrix.read_row(row, out));
                }
            }
            let shape = [records.len(), projections.len() * rows, cols].map(|size| size as u64);
            let name = format!("blk.{}.ffn_{own}_exps.weight", layer.layer);
            tensors.push(Tensor::floats(name, &shape, &values));
        }
    }
    tensors
}

/// The tiny Granite with the tokenizer and the template of `tiny-chat` among its keys.
fn chatty_granite() -> Gguf {
    let tokenizer = read_json(&fixture("tiny-chat/tokenizer.json"));
    let (mut tokens, mut kinds) = (vec![json!("[PAD]"); 123], vec![5; 123]);
    for (token, id) in tokenizer["model"]["vocab"].as_object().unwrap() {
        let id = id.as_u64().unwrap() as usize;
        (tokens[id], kinds[id]) = (json!(token), 1);
    }
    for added in tokenizer["added_tokens"].as_array().unwrap() {
        let id = added["id"].as_u64().unwrap() as usize;
        (tokens[id], kinds[id]) =
            (added["content"].clone(), 4 - u8::from(added["special"] == true));
    }
    let spelled = |merge: &Value| match merge.as_str() {
        Some(merge) => merge.to_owned(),
        None => [0, 1].map(|side| merge[side].as_str().unwrap()).join(" "),
    };
    let merges: Vec<_> =
        tokenizer["model"]["merges"].as_array().unwrap().iter().map(spelled).collect();
    let keys = json!({
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": coli_host::text::read(&fixture("tiny-chat/chat_template.jinja")).unwrap(),
    });
    let mut file = load(GRANITE);
    file.keys.extend(Gguf::new(keys, Vec::new()).keys);
    file
}

impl Sandbox {
    fn save(&self, name: &str, bytes: &[u8]) -> PathBuf {
        coli_host::write_atomic(&self.path(name), bytes).unwrap();
        self.path(name)
    }

    /// The logits of `model` for the ids of the fixture `name`.
    #[track_caller]
    fn logits_on(&self, model: impl AsRef<Path>, name: &str, flags: &[&str]) -> Vec<f32> {
        let mut score = self.score(model.as_ref(), &fixture(name).join("tokens.json"));
        score.env("HOME", self.path("home")).args(["--threads", "1"]).args(flags).succeeds();
        self.written_logits()
    }

    /// Asserts that `model` is the tiny Granite, bit for bit.
    #[track_caller]
    fn assert_is_granite(&self, model: impl AsRef<Path>, flags: &[&str]) {
        let expected = bits(&self.logits_on(fixture(GRANITE), "granitemoe", &[]));
        assert!(bits(&self.logits_on(model, "granitemoe", flags)) == expected, "the logits differ");
    }

    /// The greedy answer of `model` to a question.
    #[track_caller]
    fn answer(&self, model: impl AsRef<Path>, flags: &[&str]) -> Value {
        let mut run = self.coli(["run", "--json", "--exact", "--temp", "0", "--ngen", "6"]);
        run.args(flags).arg(model.as_ref()).arg("Who are you?").json()["tokens"].take()
    }
}
