//! Answers from a running server, over its OpenAI API.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use coli_engine::scheduler::Finish;
use coli_text::{Conversation, Effort, Message, Part, ReplyEvent};
use eventsource_stream::Eventsource;
use futures_util::{StreamExt, stream};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::Notify;

use crate::answer::interrupt::Armed;
use crate::answer::printer::Printer;
use crate::answer::settings::Settings;
use crate::output::{lossy_warning, note};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The server sends something every 10 s however long the model takes.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Attached {
    runtime: Runtime,
    client: Client,
    base: String,
    api_key: Option<String>,
    model: String,
}

/// What the stream has told so far, besides the text.
#[derive(Default)]
struct Tally {
    finish: Option<Finish>,
    usage: Value,
    first_token: Option<Instant>,
}

impl Attached {
    /// Sends nothing, and so does not know the server's model.
    pub fn new(url: &str, api_key: Option<String>) -> Result<Self> {
        let base = url.trim_end_matches('/').trim_end_matches("/v1");
        let base = if base.contains("://") { base.to_owned() } else { format!("http://{base}") };
        let client =
            Client::builder().connect_timeout(CONNECT_TIMEOUT).read_timeout(SILENCE_TIMEOUT);
        Ok(Self {
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            // Connections are not pooled, since nothing drives a connection while the user types.
            client: client.no_proxy().pool_max_idle_per_host(0).build()?,
            base,
            api_key,
            model: String::new(),
        })
    }

    pub fn connect(url: &str, api_key: Option<String>) -> Result<Self> {
        let mut server = Self::new(url, api_key)?;
        let models: Value = server.runtime.block_on(async {
            let response = server.send(server.client.get(format!("{}/v1/models", server.base)));
            anyhow::Ok(response.await?.json().await.unwrap_or_default())
        })?;
        let model = models["data"][0]["id"].as_str().with_context(|| {
            format!("{} lists no model; give the address of a `coli serve`", server.base)
        })?;
        server.model = model.to_owned();
        tracing::info!("attached to {model} at {}", server.base);
        Ok(server)
    }

    /// The id under which the server offers its model.
    pub fn model(&self) -> &str {
        &self.model
    }

    pub fn url(&self) -> &str {
        &self.base
    }

    /// Fails if the server says that its model cannot see. It would put a note in an image's place.
    pub fn sees(&self) -> Result<()> {
        let state: Option<Value> = self.runtime.block_on(async {
            let request = self.client.get(format!("{}/dashboard/state", self.base));
            self.send(request).await.ok()?.json().await.ok()
        });
        match state.unwrap_or_default()["engine"]["cannot_see"].as_str() {
            Some(reason) => bail!("{reason}"),
            None => Ok(()),
        }
    }

    /// Has the server delete the prefixes that answers with this `label` left. Only a wrong key is
    /// an error, since a server that is gone for good must not keep a chat from being deleted.
    pub fn forget(&self, label: &str) -> Result<()> {
        let url = format!("{}/v1/cache/{label}", self.base);
        match self.runtime.block_on(self.send(self.client.delete(&url))) {
            Err(error) if error.downcast_ref() != Some(&StatusCode::UNAUTHORIZED) => {
                tracing::warn!(
                    "{} could not delete the conversation's prefixes ({}); if it has a state folder \
                     of its own, repeat that with `curl -X DELETE {url}`",
                    self.base,
                    error.root_cause()
                );
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    /// The error for a refusal can be downcast to its status.
    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        let response = request.send().await.with_context(|| {
            format!("no server answers at {}; start `coli serve` or mend --attach", self.base)
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body: Value = response.json().await.unwrap_or_default();
        let cause = body["error"]["message"].as_str().unwrap_or("it may not be a `coli serve`");
        let remedy = if status == StatusCode::UNAUTHORIZED { "; pass its --api-key" } else { "" };
        let refusal = anyhow!("{cause}{remedy}").context(status);
        Err(refusal.context(format!("the server at {} refused", self.base)))
    }

    /// Prints an answer and its footer.
    pub fn answer(
        &self,
        conversation: &Conversation,
        label: &str,
        settings: &Settings,
        printer: &mut Printer,
    ) -> Result<Finish> {
        let interrupted = Arc::new(Notify::new());
        let _armed = Armed::new({
            let interrupted = interrupted.clone();
            move || interrupted.notify_one()
        });
        let (body, mut tally) = (self.request(conversation, label, settings), Tally::default());
        let finish = self.runtime.block_on(async {
            let finish = tokio::select! {
                finish = self.stream(&body, printer, &mut tally) => finish,
                () = interrupted.notified() => Ok(Finish::Cancelled),
            };
            // The pause lets the dropped connection close, which is what cancels the work on the server.
            tokio::time::sleep(Duration::from_millis(1)).await;
            finish
        })?;
        printer.end()?;
        if let Some(footer) = tally.footer() {
            note(footer);
        }
        Ok(finish)
    }

    fn request(&self, conversation: &Conversation, label: &str, settings: &Settings) -> Value {
        let messages = conversation.messages.iter().chain(conversation.continued());
        let mut body = json!(settings.sampling);
        body["model"] = json!(self.model);
        body["messages"] = messages.map(to_openai).collect();
        body["max_tokens"] = json!(settings.ngen.map_or(super::DEFAULT_NGEN, usize::from));
        body["enable_thinking"] = json!(conversation.thinking);
        body["reasoning_effort"] = json!(conversation.effort.map(Effort::as_str));
        body["continue_final_message"] = json!(conversation.continue_last);
        body["cache_label"] = json!(label);
        body["stream"] = json!(true);
        body["stream_options"] = json!({ "include_usage": true });
        body
    }

    async fn stream(
        &self,
        body: &Value,
        printer: &mut Printer,
        tally: &mut Tally,
    ) -> Result<Finish> {
        let request = self.client.post(format!("{}/v1/chat/completions", self.base));
        let response = self.send(request.json(body)).await?;
        let lost = || format!("the server at {} broke off the answer; see its log", self.base);
        let chunks = stream::try_unfold(response, async |mut response| {
            Ok::<_, reqwest::Error>(response.chunk().await?.map(|bytes| (bytes, response)))
        });
        // The parser panics on a byte order mark at the very start, so a blank line goes first.
        let mut events = pin!(stream::iter([Ok("\n".into())]).chain(chunks).eventsource());
        while let Some(event) = events.next().await {
            // The closing `[DONE]` is not JSON.
            if let Ok(chunk) = serde_json::from_str(&event.with_context(lost)?.data) {
                printer.show(tally.take(&chunk)?)?;
            }
        }
        tally.finish.with_context(lost)
    }
}

fn to_openai(message: &Message) -> Value {
    let mut fields = json!({ "role": message.role.as_str(), "content": message.text() });
    if message.images().next().is_some() {
        let part = |part: &Part| match part {
            Part::Text(text) => json!({ "type": "text", "text": text }),
            Part::Image(image) => {
                json!({ "type": "image_url", "image_url": { "url": image.to_data_url() } })
            }
        };
        fields["content"] = message.parts.iter().map(part).collect();
    }
    if let Some(reasoning) = &message.reasoning {
        fields["reasoning_content"] = json!(reasoning);
    }
    fields
}

impl Tally {
    fn take(&mut self, chunk: &Value) -> Result<Vec<ReplyEvent>> {
        if let Some(cause) = chunk["error"]["message"].as_str() {
            bail!("the server failed: {cause}");
        }
        if chunk["usage"].is_object() {
            self.usage = chunk["usage"].clone();
        }
        let choice = &chunk["choices"][0];
        if let Some(reason) = choice["finish_reason"].as_str() {
            self.finish = Some(if reason == "length" { Finish::Length } else { Finish::Stop });
        }
        let text =
            |key| choice["delta"][key].as_str().filter(|text| !text.is_empty()).map(Into::into);
        let events = [
            text("reasoning_content").map(ReplyEvent::Reasoning),
            text("content").map(ReplyEvent::Content),
        ];
        if events.iter().any(Option::is_some) {
            self.first_token.get_or_insert_with(Instant::now);
        }
        Ok(events.into_iter().flatten().collect())
    }

    fn footer(&self) -> Option<String> {
        let tokens = self.usage["completion_tokens"].as_u64()?;
        let cached = self.usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0);
        let computed = self.usage["prompt_tokens"].as_u64()?.saturating_sub(cached);
        let speed = self.first_token.filter(|_| tokens > 1).map(|first| {
            format!(" · {:.2} tok/s", (tokens - 1) as f64 / first.elapsed().as_secs_f64())
        });
        let lossy_past = self.usage["lossy_past"].as_u64().map(|tokens| tokens as usize);
        let lossy = lossy_warning(self.usage["experts_changed"].as_f64(), lossy_past);
        let lossy = lossy.map(|warning| format!(" · {warning}"));
        let [speed, lossy] = [speed, lossy].map(Option::unwrap_or_default);
        Some(format!("{tokens} tok{speed} · prefill {computed} tok{lossy}"))
    }
}
