//! The model that a plan is for: a download, a shape or a bare config.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use coli_checkpoint::CONFIG_FILE;
use coli_convert::source;
use coli_host::json;
use coli_models::{Blueprint, Quant};

use crate::shapes::Shape;
use crate::workload::Workload;

pub struct Subject {
    blueprint: Blueprint,
    /// Says where the formats come from, if not from the model's own headers.
    pub assumption: Option<String>,
    /// The name by which it is downloaded or found, if it has one.
    pub source: Option<String>,
    /// Its files on this machine, to time their disk with.
    pub local_files: Vec<PathBuf>,
    file_bytes: Option<u64>,
    holds_experts: bool,
    flat_routing: bool,
}

impl Subject {
    /// Describes a folder, a hub id, or a config file with no weights beside it.
    pub fn of_model(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_file() && path.extension().is_some_and(|extension| extension == "json") {
            return Self::of_config(path);
        }
        if path.join(CONFIG_FILE).is_file() && !source::has_weights(path) {
            return Self::of_config(&path.join(CONFIG_FILE));
        }
        let checkpoint = Arc::new(source::inspect(model)?);
        let blueprint = Blueprint::new(&checkpoint)?;
        let files = (0..checkpoint.files().len()).map(|file| checkpoint.path(file));
        Ok(Self {
            source: Some(model.to_owned()),
            local_files: files.filter(|path| path.exists()).collect(),
            file_bytes: Some(checkpoint.files().iter().map(|file| file.len).sum()),
            holds_experts: coli_convert::holds_experts(&checkpoint, &blueprint)?,
            ..Self::new(blueprint, None)
        })
    }

    pub fn of_shape(shape: &Shape) -> Result<Self> {
        let sizes = shape.assumed().map(|sizes| format!("; {sizes}")).unwrap_or_default();
        let assumption =
            format!("the formats of {}, without draft layers{sizes}", shape.download());
        let is_whole = shape.label() == shape.name();
        Ok(Self {
            source: is_whole.then(|| shape.label()),
            flat_routing: !is_whole,
            ..Self::new(shape.blueprint()?, Some(assumption))
        })
    }

    fn of_config(path: &Path) -> Result<Self> {
        let config: serde_json::Value = json::read(path)?;
        let blueprint = Blueprint::from_config(&config)?;
        let quantised = [&config, &config["text_config"]]
            .iter()
            .any(|part| part["quantization_config"].is_object());
        let like = Shape::all()
            .find(|shape| quantised && shape.config()["model_type"] == config["model_type"]);
        let (blueprint, formats) = match like {
            Some(shape) => {
                (shape.with_formats(blueprint), format!("the formats of {}", shape.download()))
            }
            None => (blueprint, "BF16 throughout".to_owned()),
        };
        Ok(Self::new(blueprint, Some(format!("{formats}, since there is only a config"))))
    }

    fn new(blueprint: Blueprint, assumption: Option<String>) -> Self {
        Self {
            blueprint,
            assumption,
            source: None,
            local_files: Vec::new(),
            file_bytes: None,
            holds_experts: true,
            flat_routing: false,
        }
    }

    /// The model after any `quant`, on a coordinator with so many threads.
    pub fn workload(&self, quant: Option<Quant>, threads: usize) -> Workload {
        let workload =
            Workload::new(&self.blueprint, quant, threads, self.file_bytes, self.holds_experts);
        Workload { flat_routing: self.flat_routing, ..workload }
    }

    /// The model in int4, if that is smaller than `asked`.
    pub fn smaller_than(&self, asked: &Workload, threads: usize) -> Option<Workload> {
        let int4 = self.workload(Some(Quant::Int4), threads);
        (int4.bytes_per_token() < asked.bytes_per_token()).then_some(int4)
    }
}
