//! A small model, written afresh for each test, and the plainest way to run its experts.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coli_checkpoint::expert::{Catalog, ExpertId, ExpertLayer, ExpertNames};
use coli_checkpoint::{Checkpoint, Manifest, PackedExperts, checksum};
use coli_kernels::format::Encoding;
use coli_kernels::{Activation, Activations, Rows, ThreadPool};
use coli_testkit::checkpoints::{Tensor, aligned_safetensors, safetensors};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::{ExpertCall, ExpertOutputs, Group, Job, Store, StoreOptions, compute};

pub const EXPERTS: u32 = 8;
/// Layer 0 is dense, and the experts of the other two differ in size.
pub const LAYERS: [u32; 2] = [1, 2];
const WIDTH: usize = 32;

pub struct Model {
    pub root: tempfile::TempDir,
    pub checkpoint: Arc<Checkpoint>,
    pub catalog: Arc<Catalog>,
    thread_pool: Arc<ThreadPool>,
    records: BTreeMap<ExpertId, Vec<u8>>,
}

impl Model {
    /// F32 tensors at unaligned offsets, one file for each layer.
    pub fn publishers() -> Self {
        let root = new_root();
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let layers = LAYERS.map(|layer| {
            let [gate, up, down] =
                ["gate", "up", "down"].map(|name| format!("{layer}.{name}.{{e}}"));
            ExpertLayer {
                layer,
                count: EXPERTS,
                width: WIDTH,
                inner: 16 * layer as usize,
                activation: Activation::Silu,
                names: ExpertNames::Separate { gate, up, down },
                encodings: [Encoding::F32; 3],
                biases: None,
            }
        });
        for layer in &layers {
            let slices = (0..EXPERTS).flat_map(|expert| layer.slices(expert).unwrap());
            let tensors: Vec<_> = slices
                .map(|slice| {
                    let values =
                        (0..slice.rows * slice.cols()).map(|_| rng.random_range(-1.0..1.0));
                    let bytes: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
                    Tensor::new(&slice.tensor, "F32", &[slice.rows, slice.cols()], bytes)
                })
                .collect();
            fs::write(file(root.path(), layer.layer), safetensors(&tensors)).unwrap();
        }
        Self::open(root, Catalog { layers: layers.into() })
    }

    /// The same experts as checksummed records.
    pub fn container() -> Self {
        let (source, root) = (Self::publishers(), new_root());
        let (mut catalog, mut experts) = (Catalog::clone(&source.catalog), BTreeMap::new());
        for layer in &mut catalog.layers {
            let own = source.records.iter().filter(|(id, _)| id.layer == layer.layer);
            let records: Vec<&[u8]> = own.map(|(_, record)| record.as_slice()).collect();
            let (tensor, formats) = (format!("experts.{}", layer.layer), layer.formats());
            let all =
                Tensor::new(&tensor, "U8", &[records.len(), records[0].len()], records.concat());
            fs::write(file(root.path(), layer.layer), aligned_safetensors(&[all], 4096)).unwrap();
            layer.names = ExpertNames::Records { tensor: tensor.clone() };
            layer.encodings = formats.map(Encoding::Packed);
            let checksums = records.into_iter().map(checksum).collect();
            experts.insert(layer.layer, PackedExperts { tensor, formats, checksums });
        }
        let (quant, source, matrices, tensors, tower, checked_source) = Default::default();
        let manifest = Manifest {
            coli_container: 1,
            quant,
            source,
            matrices,
            experts,
            tensors,
            tower,
            checked_source,
        };
        fs::write(root.path().join("model/coli.json"), json!(manifest).to_string()).unwrap();
        Self::open(root, catalog)
    }

    fn open(root: tempfile::TempDir, catalog: Catalog) -> Self {
        let checkpoint = Arc::new(Checkpoint::open(&root.path().join("model")).unwrap());
        let read = |id: ExpertId| catalog.layer(id.layer)?.read(&checkpoint, id.expert).ok();
        let records = catalog.ids().map(|id| (id, read(id).unwrap())).collect();
        Self {
            root,
            checkpoint,
            catalog: Arc::new(catalog),
            thread_pool: Arc::new(ThreadPool::new(1)),
            records,
        }
    }

    pub fn store(&self, options: StoreOptions) -> Arc<Store> {
        Store::open(
            self.checkpoint.clone(),
            self.catalog.clone(),
            self.thread_pool.clone(),
            options,
        )
        .unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn file(&self, layer: u32) -> PathBuf {
        file(self.root.path(), layer)
    }

    pub fn record(&self, id: ExpertId) -> &[u8] {
        &self.records[&id]
    }

    /// Two tokens; the first goes to every expert listed and the second to the odd ones.
    pub fn call(&self, layer: u32, experts: &[u32]) -> ExpertCall {
        let input = Rows::from_values(WIDTH, (0..2 * WIDTH).map(|x| (x as f32).sin()).collect());
        let form = self.catalog.layers[0].input_form(false);
        let group = |&expert: &u32| Group { expert, rows: (0..=expert % 2).collect() };
        ExpertCall {
            layer,
            input: Arc::new(Activations::new(&self.thread_pool, &input, form)),
            groups: experts.iter().map(group).collect(),
            hints: Vec::new(),
        }
    }

    pub fn expected(&self, call: &ExpertCall) -> ExpertOutputs {
        let (layer, mut outputs) = (self.catalog.layer(call.layer).unwrap(), call.empty_outputs());
        for (Group { expert, rows }, first_output) in call.groups.iter().zip(call.first_outputs()) {
            let expert = layer.view(self.record(ExpertId { layer: call.layer, expert: *expert }));
            compute(
                &self.thread_pool,
                &call.input,
                &[Job { expert, rows, first_output }],
                &mut outputs,
            );
        }
        outputs
    }

    /// Damages one expert in the model's own folder.
    pub fn flip_byte(&self, id: ExpertId) {
        let layer = self.catalog.layer(id.layer).unwrap();
        let extent = layer.locate(&self.checkpoint, id.expert).unwrap().extents[0];
        flip_byte(&self.file(id.layer), extent.offset as usize + 1);
    }
}

pub fn flip_byte(path: &Path, position: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[position] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

fn new_root() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("model")).unwrap();
    let config = json!({"model_type": "test", "num_hidden_layers": 3});
    fs::write(root.path().join("model/config.json"), config.to_string()).unwrap();
    root
}

fn file(root: &Path, layer: u32) -> PathBuf {
    root.join(format!("model/{layer}.safetensors"))
}
