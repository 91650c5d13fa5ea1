//! The tokenizer's routes, in the shapes of both vLLM and llama.cpp, and the count of a prompt.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use coli_engine::generate::render;
use coli_engine::scheduler::Scheduler;
use coli_text::{Conversation, TextModel, TooLong};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::fields::{Fields, fault};
use crate::respond::pieces_response;
use crate::state::Server;
use crate::{endpoint, lazy_json, openai, options, unsupported};

/// The context that a text is tokenized for when no model is to read it. The tokenizer goes on to
/// twice as many tokens.
const LONGEST: usize = 1 << 19;

/// The length of the prompt that `read` makes of a body, even if the context is shorter.
pub async fn count(
    server: &Server,
    body: Body,
    read: impl FnOnce(&Fields, &Scheduler) -> Result<Box<Conversation>, ApiError> + Send + 'static,
) -> Result<usize, ApiError> {
    let (conversation, stage) = endpoint::parse(server, body, |fields, scheduler| {
        unsupported::refuse(fields, unsupported::EVERYWHERE)?;
        read(fields, scheduler)
    })
    .await?;
    let counted = stage.run(move |scheduler| {
        let estimate = |error: anyhow::Error| error.downcast().map(|vast: TooLong| vast.tokens);
        match render(scheduler, &conversation) {
            Ok(prompt) => scheduler.engine().prompt_len(&prompt).map_err(ApiError::invalid),
            Err(error) => Ok(estimate(error)?),
        }
    });
    counted.await
}

pub async fn tokenize(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let parsed = endpoint::parse(&server, body, |fields, scheduler| {
        let (text, engine) = (scheduler.text().clone(), scheduler.engine());
        let tokens: Arc<[u32]> = encode(fields, scheduler)?.into();
        let each = |write: fn(u32, &TextModel) -> Value| {
            let (tokens, text) = (tokens.clone(), text.clone());
            let entries = (0..tokens.len()).map(move |at| write(tokens[at], &text));
            lazy_json::array(entries.map(lazy_json::value))
        };
        let ids = each(if fields.flag("with_pieces")? { with_piece } else { |id, _| id.into() });
        let mut lists = vec![("tokens", ids)];
        if fields.flag("return_token_strs")? {
            lists.push(("token_strs", each(|id, text| text.decode(&[id]).into())));
        }
        let counts = json!({ "count": tokens.len(), "max_model_len": engine.context() });
        Ok(lazy_json::object(counts, lists))
    });
    let (pieces, stage) = parsed.await?;
    Ok(pieces_response(pieces, stage.lease))
}

/// vLLM's `prompt` gets the tokenizer's own start token by default, and llama.cpp's `content` not.
fn encode(fields: &Fields, scheduler: &Scheduler) -> Result<Vec<u32>, ApiError> {
    let (text, context) = (scheduler.text(), scheduler.engine().context().max(LONGEST));
    let name = fields.spelling(&["prompt", "content"]);
    let is_framed = fields.get(fields.spelling(&["add_special_tokens", "add_special"]))?;
    let tokens = match fields.get::<String>(name)? {
        Some(raw) if is_framed.unwrap_or(name == "prompt") => text.encode_within(&raw, context),
        Some(raw) => text.encode_unframed(&raw, context),
        None if fields.has_items("messages")? => {
            let conversation = options::conversation(fields, scheduler, openai::draft)?;
            text.render_within(&conversation, context).map(|prompt| prompt.tokens)
        }
        None => return Err(fault(name, "give a text as `prompt` or `content`, or `messages`")),
    };
    tokens.map_err(ApiError::invalid)
}

/// A piece that is not whole characters is given as bytes.
fn with_piece(id: u32, text: &TextModel) -> Value {
    let piece = String::from_utf8(text.token_bytes(id));
    json!({ "id": id, "piece": piece.map_or_else(|raw| json!(raw.as_bytes()), Value::from) })
}

pub async fn detokenize(
    State(server): State<Arc<Server>>,
    body: Body,
) -> Result<Response, ApiError> {
    let parsed = endpoint::parse(&server, body, |fields, scheduler| {
        let tokens = fields.get::<Vec<u32>>("tokens")?;
        let tokens = tokens.ok_or_else(|| fault("tokens", "give an array of token ids"))?;
        let vocab = scheduler.engine().vocab();
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocab) {
            return Err(fault(
                "tokens",
                format!("it holds {id}; this model's ids are below {vocab}"),
            ));
        }
        let bytes = tokens.iter().map(|&id| scheduler.text().token_bytes(id).len()).sum::<usize>();
        Ok((tokens, bytes))
    });
    let ((tokens, bytes), stage) = parsed.await?;
    // A token may be a hundred times as long as its id, and its text is sent under two names.
    stage.lease.resize(stage.lease.bytes() + crate::census::COST_PER_BYTE * bytes).await?;
    let written = stage.run(move |scheduler| {
        let text = scheduler.text().decode(&tokens);
        Ok(lazy_json::value(json!({ "prompt": text, "content": text })))
    });
    Ok(pieces_response(written.await?, stage.lease))
}

/// What lm-evaluation-harness asks before it uses a server's tokenizer.
pub async fn info(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    let scheduler = server.running_scheduler()?;
    let text = scheduler.text();
    let spelled = |ids: &[u32]| ids.first().map(|&id| text.decode(&[id]));
    Ok(Json(json!({
        "bos_token": spelled(&text.encode("")?),
        "eos_token": spelled(text.stop_ids()),
        "model_max_length": scheduler.engine().context(),
    })))
}
