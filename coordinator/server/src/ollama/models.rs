//! What Ollama's clients ask about a server and its models.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use coli_engine::Engine;
use coli_engine::scheduler::Scheduler;
use coli_text::{ConversationDraft, Message, Role, Tool};
use serde_json::{Value, json};

use crate::endpoint;
use crate::error::ApiError;
use crate::ids::rfc3339;
use crate::state::Server;

/// Clients choose features by this number, so it is that of an Ollama with the same ones.
const VERSION: &str = "0.13.0";
/// The model is never unloaded.
const NEVER: &str = "2200-01-01T00:00:00Z";

pub async fn version() -> Json<Value> {
    Json(json!({ "version": VERSION }))
}

/// Some clients add `:latest` to a name without a tag, and then look for that in the list.
pub fn name(server: &Server) -> String {
    let id = server.model_id();
    if id.contains(':') { id.to_owned() } else { format!("{id}:latest") }
}

pub async fn tags(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({ "models": [entry(&server)?] })))
}

pub async fn loaded(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    let Some(scheduler) = server.scheduler() else { return Ok(Json(json!({ "models": [] }))) };
    let mut model = entry(&server)?;
    model["expires_at"] = NEVER.into();
    model["context_length"] = scheduler.engine().context().into();
    Ok(Json(json!({ "models": [model] })))
}

pub async fn show(State(server): State<Arc<Server>>, body: Body) -> Result<Json<Value>, ApiError> {
    let (name, modified) = (server.model_id().to_owned(), rfc3339(server.started));
    let shown = endpoint::parse(&server, body, move |_, scheduler| {
        let (engine, blueprint) = (scheduler.engine(), scheduler.engine().blueprint());
        let family = &blueprint.family;
        Ok(json!({
            "capabilities": capabilities(scheduler)?,
            "details": details(Some(engine)),
            // This is what Ollama shows for a model whose format is not one of its Go templates.
            "template": "{{ .Prompt }}",
            "parameters": format!("num_ctx {}", engine.context()),
            "modified_at": modified,
            "model_info": {
                "general.architecture": family,
                "general.basename": name,
                "general.parameter_count": blueprint.parameters(),
                format!("{family}.context_length"): engine.context(),
                format!("{family}.block_count"): blueprint.dimensions.layers,
                format!("{family}.embedding_length"): blueprint.dimensions.hidden,
            },
        }))
    });
    Ok(Json(shown.await?.0))
}

/// The model in a list. Of one that still loads, only the name is known.
fn entry(server: &Server) -> Result<Value, ApiError> {
    let engine = server.scheduler().map(|scheduler| &**scheduler.engine());
    let digest = engine.map(|engine| engine.weights().dense.fingerprint()).transpose()?;
    let blueprint = engine.map(Engine::blueprint);
    let size = blueprint.map_or(0, |model| model.dense_bytes(None) + model.catalog.stored_bytes());
    Ok(json!({
        "name": name(server),
        "model": name(server),
        "modified_at": rfc3339(server.started),
        "size": size,
        // Clients cut a digest to its first digits without looking at its length.
        "digest": format!("{:0<64}", digest.unwrap_or_default()),
        "details": details(engine),
    }))
}

fn details(engine: Option<&Engine>) -> Value {
    let fields = engine.map(|engine| {
        let (blueprint, weights) = (engine.blueprint(), &engine.weights().experts);
        let encodings = blueprint.catalog.layers.iter().flat_map(|layer| &layer.encodings);
        let stored = || Vec::from_iter(BTreeSet::from_iter(encodings.map(ToString::to_string)));
        [
            if weights.is_gguf() { "gguf" } else { "safetensors" }.to_owned(),
            blueprint.family.clone(),
            format!("{:.1}B", blueprint.parameters() as f64 / 1e9),
            weights.manifest().map_or_else(|| stored().join("/"), |own| own.quant.clone()),
        ]
    });
    let [format, family, size, quantization] = fields.unwrap_or_default();
    json!({
        "parent_model": "", "format": format, "family": family, "families": [family],
        "parameter_size": size, "quantization_level": quantization,
    })
}

/// A model has tools or reasoning if asking for them changes its prompt.
fn capabilities(scheduler: &Scheduler) -> anyhow::Result<Vec<&'static str>> {
    let prompt = |tools, thinks| {
        let messages = vec![Message::new(Role::User, "Hi")];
        let draft =
            ConversationDraft { messages, tools, thinking: Some(thinks), ..Default::default() };
        Some(scheduler.text().render(&draft.check().ok()?).ok()?.tokens)
    };
    let plain = prompt(Vec::new(), false);
    let differs = |other: Option<Vec<u32>>| other.is_some() && other != plain;
    let parameters = json!({ "type": "object", "properties": {} });
    let tool = Tool::new(json!({ "name": "f", "description": "", "parameters": parameters }))?;
    let all = [
        ("completion", true),
        ("tools", differs(prompt(vec![tool], false))),
        ("thinking", differs(prompt(Vec::new(), true))),
        ("vision", scheduler.engine().sees().is_ok()),
    ];
    Ok(all.into_iter().filter_map(|(name, has)| has.then_some(name)).collect())
}
