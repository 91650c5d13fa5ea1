//! The GGUF models that LM Studio, Ollama and llama.cpp keep. coli only ever reads them.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use coli_checkpoint::Digest;
use coli_gguf::{files_under, names};
use coli_host::json;
use serde::Deserialize;
use serde_json::Value;

const LM_STUDIO: &str = "lmstudio:";
const OLLAMA: &str = "ollama:";

pub(super) struct AppModel {
    pub app: &'static str,
    pub name: String,
    pub file: PathBuf,
    /// Why the file alone is not the model that the name stands for.
    pub obstacle: Option<&'static str>,
}

pub(super) fn all() -> Vec<AppModel> {
    lm_studio().into_iter().chain(ollama()).chain(llama_cpp()).collect()
}

/// The file of a model of LM Studio or Ollama, if `name` is meant as one.
pub(super) fn find(name: &str) -> Option<Result<PathBuf>> {
    let is_prefixed = name.starts_with(LM_STUDIO) || name.starts_with(OLLAMA);
    // `qwen3:30b` is Ollama's own spelling, and no hub id.
    let whole = match name {
        _ if is_prefixed => name.to_owned(),
        _ if name.contains(':') && !name.contains('/') => format!("{OLLAMA}{name}"),
        _ => return None,
    };
    let models = if name.starts_with(LM_STUDIO) { lm_studio() } else { ollama() };
    let spellings = [format!("{whole}:latest"), whole];
    let is_it = |model: &AppModel| spellings.iter().any(|it| it.eq_ignore_ascii_case(&model.name));
    match models.into_iter().find(is_it) {
        Some(AppModel { obstacle: Some(why), .. }) => {
            Some(Err(anyhow!("cannot run {name}: {why}")))
        }
        Some(model) => Some(Ok(model.file)),
        None => is_prefixed.then(|| {
            Err(anyhow!("there is no {name}; `coli list` shows the models that are here"))
        }),
    }
}

fn in_home(path: &str) -> Option<PathBuf> {
    Some(env::home_dir()?.join(path))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Its files lie in `OWNER/REPO`, as they do on the hub.
fn lm_studio() -> Vec<AppModel> {
    let settings = in_home(".lmstudio/settings.json").and_then(|path| json::read(&path).ok());
    let chosen = settings.and_then(|all: Value| Some(all["downloadsFolder"].as_str()?.into()));
    let roots = [chosen.or(in_home(".lmstudio/models")), in_home(".cache/lm-studio/models")];
    let mut found: Vec<AppModel> = Vec::new();
    for root in roots.into_iter().flatten() {
        let models = names::models(files_under(&root, 3));
        let repo = |model: &str| model.split('/').take(2).collect::<Vec<_>>().join("/");
        for of_repo in models.chunk_by(|a, b| repo(a) == repo(b)) {
            for model in of_repo {
                let name = format!("{LM_STUDIO}{}:{}", repo(model), names::tag_of(of_repo, model));
                if found.iter().all(|earlier| earlier.name != name) {
                    let file = root.join(model);
                    found.push(AppModel { app: "LM Studio", name, file, obstacle: None });
                }
            }
        }
    }
    found
}

#[derive(Deserialize)]
struct OllamaManifest {
    layers: Vec<OllamaLayer>,
}

#[derive(Deserialize)]
struct OllamaLayer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
}

/// A file `manifests/HOST/OWNER/NAME/TAG` names each model's blobs.
fn ollama() -> Vec<AppModel> {
    let roots = match variable("OLLAMA_MODELS") {
        Some(chosen) => vec![chosen],
        None => in_home(".ollama/models")
            .into_iter()
            .chain(["/usr/share/ollama/.ollama/models".into()])
            .collect(),
    };
    let of_root = |root: &PathBuf| {
        let mut manifests = files_under(&root.join("manifests"), 3);
        manifests.sort();
        manifests.iter().filter_map(|manifest| ollama_model(root, manifest)).collect::<Vec<_>>()
    };
    roots.iter().flat_map(of_root).collect()
}

fn ollama_model(root: &Path, manifest: &str) -> Option<AppModel> {
    let [_, owner, name, tag] = manifest.split('/').collect::<Vec<_>>()[..] else { return None };
    let OllamaManifest { layers } = json::read(&root.join("manifests").join(manifest)).ok()?;
    let layer = |kind: &str| {
        let wanted = format!("application/vnd.ollama.image.{kind}");
        layers.iter().find(|layer| layer.media_type == wanted)
    };
    let digest: Digest = layer("model")?.digest.strip_prefix("sha256:")?.parse().ok()?;
    let owner = if owner == "library" { String::new() } else { format!("{owner}/") };
    let file = root.join("blobs").join(format!("sha256-{digest}"));
    let obstacle = match layer("adapter") {
        Some(_) => Some("it has a LoRA adapter, which coli does not apply; merge it first"),
        None => (!file.is_file()).then_some("its weights are missing; repeat `ollama pull`"),
    };
    Some(AppModel { app: "Ollama", name: format!("{OLLAMA}{owner}{name}:{tag}"), file, obstacle })
}

/// llama.cpp shares the hub's cache, but for the flat folder of its earlier releases.
fn llama_cpp() -> Vec<AppModel> {
    let Some(root) = variable("LLAMA_CACHE").or(in_home(".cache/llama.cpp")) else {
        return Vec::new();
    };
    let files = names::models(files_under(&root, 0)).into_iter().map(|model| root.join(model));
    let model = |file: PathBuf| AppModel {
        app: "llama.cpp",
        name: file.display().to_string(),
        file,
        obstacle: None,
    };
    files.map(model).collect()
}
