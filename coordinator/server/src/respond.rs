//! Sends replies, streamed or plain, so that a long wait never looks like a dead server.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use coli_engine::generate::{Replies, Update, Usage};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{Instrument, Span};

use crate::error::ApiError;
use crate::lazy_json::Pieces;
use crate::limits::BUFFER_BYTES;
use crate::memory::Lease;
use crate::pace::Paced;

/// The longest that a connection stays silent.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const JSON: &str = "application/json";

/// How a protocol writes replies. All methods that return a string give a part of a stream.
pub trait Writer: Send + 'static {
    /// The content type of a streamed reply.
    const STREAM_TYPE: &'static str;
    /// Whether the writer keeps what it has streamed, to send it again at the end.
    const KEEPS_STREAM: bool = false;

    fn open(&mut self, choices: usize, usage: Usage) -> String;
    fn update(&mut self, index: usize, update: Update) -> String;
    fn keep_alive(&mut self) -> String;
    fn close(&mut self, usage: Usage) -> String;
    fn error(&mut self, error: &ApiError) -> String;
    /// The JSON of a reply that is not streamed.
    fn whole(self, choices: Vec<Update>, usage: Usage) -> Pieces;

    fn error_body(error: &ApiError) -> Value {
        error.body()
    }

    /// The size of what the writer keeps of the request, if that can be large.
    fn held_bytes(&self) -> usize {
        0
    }
}

/// A server-sent event that is named after its data's `type`.
pub fn named_event(data: Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default())
}

/// An object with the fields by which every protocol's usage says that a reply is not the model's
/// own. It is empty if nothing lossy is on.
pub fn lossy_fields(usage: Usage) -> Value {
    let changed = usage.experts_changed.map(|share| ("experts_changed", share.into()));
    let past = usage.lossy_past.map(|tokens| ("lossy_past", Value::from(tokens)));
    changed.into_iter().chain(past).collect()
}

/// The `lease` is held until the response has been sent.
pub async fn respond<W: Writer>(
    replies: Replies,
    writer: W,
    streamed: bool,
    lease: Arc<Lease>,
) -> Result<Response, ApiError> {
    if streamed {
        Ok(unbuffered(W::STREAM_TYPE, events(replies, writer, lease).map(Ok)))
    } else {
        let engine = replies.engine().clone();
        let may_fail = move || engine.experts().check_available().is_err();
        let reply = collect(replies, writer, lease).in_current_span();
        padded(reply, may_fail, W::error_body, KEEP_ALIVE).await
    }
}

fn events(
    replies: Replies,
    mut writer: impl Writer,
    lease: Arc<Lease>,
) -> impl Stream<Item = String> + Send + 'static {
    let opening = writer.open(replies.choices(), replies.usage());
    let rest = stream::unfold(
        Some((Paced::new(replies), writer, Span::current(), lease)),
        |state| async {
            let (mut paced, mut writer, span, lease) = state?;
            Some(match next_part(&mut paced, &mut writer, &lease, &span).await {
                Ok(Some(part)) => (part, Some((paced, writer, span, lease))),
                Ok(None) => (writer.close(paced.replies.usage()), None),
                Err(error) => (writer.error(&error), None),
            })
        },
    );
    stream::iter(Some(opening).filter(|opening| !opening.is_empty())).chain(rest)
}

/// What a stream says next, which is a keep-alive if it has been silent for long.
async fn next_part<W: Writer>(
    paced: &mut Paced,
    writer: &mut W,
    lease: &Lease,
    span: &Span,
) -> Result<Option<String>, ApiError> {
    // A token that the parser holds back gives no text, and must not put off the keep-alive.
    let deadline = Instant::now() + KEEP_ALIVE;
    while let Ok(next) = timeout_at(deadline, paced.next()).await {
        let next = next.map_err(|error| span.in_scope(|| ApiError::from(error)))?;
        let Some((index, update)) = next else { return Ok(None) };
        if W::KEEPS_STREAM {
            lease.resize(lease.bytes() + update.heap_bytes()).await?;
        }
        let part = writer.update(index, update);
        if !part.is_empty() {
            return Ok(Some(part));
        }
    }
    Ok(Some(writer.keep_alive()))
}

/// Adds a filler to a stream whenever it has been silent for `interval`.
fn kept_alive<T: Send>(
    items: impl Stream<Item = T> + Send + 'static,
    filler: impl Fn() -> T + Send + 'static,
    interval: Duration,
) -> impl Stream<Item = T> + Send + 'static {
    stream::unfold((Box::pin(items), filler), move |(mut items, filler)| async move {
        let item = timeout(interval, items.next()).await;
        Some((item.unwrap_or_else(|_| Some(filler()))?, (items, filler)))
    })
}

/// Waits for all choices, and gives their JSON.
async fn collect(
    replies: Replies,
    writer: impl Writer,
    lease: Arc<Lease>,
) -> Result<Pieces, ApiError> {
    let mut choices: Vec<_> = (0..replies.choices()).map(|_| Update::default()).collect();
    let mut paced = Paced::new(replies);
    while let Some((index, update)) = paced.next().await? {
        lease.resize(lease.bytes() + update.heap_bytes()).await?;
        choices[index].append(update);
    }
    Ok(buffered(writer.whole(choices, paced.replies.usage()), lease))
}

/// Sends JSON that is ready, and holds the `lease` until it has gone.
pub fn pieces_response(pieces: Pieces, lease: Arc<Lease>) -> Response {
    parts_response(buffered(pieces, lease))
}

fn parts_response(parts: Pieces) -> Response {
    let mut parts = parts.peekable();
    let first = parts.next().unwrap_or_default();
    match parts.peek() {
        None => ([(CONTENT_TYPE, JSON)], first).into_response(),
        Some(_) => unbuffered(JSON, stream::iter([first].into_iter().chain(parts)).map(Ok)),
    }
}

/// Joins pieces into parts that each fill a connection's buffer.
fn buffered(mut pieces: Pieces, lease: Arc<Lease>) -> Pieces {
    Box::new(std::iter::from_fn(move || {
        let _held = &lease;
        let mut part = pieces.next()?;
        while part.len() < BUFFER_BYTES
            && let Some(piece) = pieces.next()
        {
            part += &piece;
        }
        Some(part)
    }))
}

/// Sends a JSON reply. If it takes over `interval`, the headers go ahead of it, followed by
/// newlines, which JSON allows. An error after that cannot change the status, so it is written
/// and the connection broken, lest the client take it for a reply. So the headers wait for as long
/// as the reply `may_fail`.
async fn padded(
    reply: impl Future<Output = Result<Pieces, ApiError>> + Send + 'static,
    may_fail: impl Fn() -> bool,
    error_body: fn(&ApiError) -> Value,
    interval: Duration,
) -> Result<Response, ApiError> {
    let mut reply = Box::pin(reply);
    let mut early = timeout(interval, &mut reply).await;
    while early.is_err() && may_fail() {
        early = timeout(interval, &mut reply).await;
    }
    if let Ok(parts) = early {
        return parts.map(parts_response);
    }
    let ending = stream::once(reply).flat_map(move |reply| match reply {
        Ok(parts) => stream::iter(parts).map(Ok).left_stream(),
        Err(error) => {
            let text = stream::iter([Ok(error_body(&error).to_string())]);
            let break_off = stream::once(async {
                // This lets the text be flushed first.
                tokio::task::yield_now().await;
                Err(io::Error::other(error.message))
            });
            text.chain(break_off).right_stream()
        }
    });
    let body = stream::iter([Ok("\n".to_owned())]).chain(ending);
    Ok(unbuffered(JSON, kept_alive(body, || Ok("\n".to_owned()), interval)))
}

fn unbuffered(
    content_type: &'static str,
    body: impl Stream<Item = io::Result<String>> + Send + 'static,
) -> Response {
    let headers = [(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-cache")];
    (headers, [("x-accel-buffering", "no")], Body::from_stream(body)).into_response()
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use serde_json::json;
    use tokio::sync::oneshot;

    use super::*;

    const TICK: Duration = Duration::from_millis(1);

    /// The rest of a slow reply's body, once three newlines have come and then `outcome`.
    async fn after_padding(outcome: Result<Value, ApiError>) -> Vec<Result<String, axum::Error>> {
        let (sender, reply) = oneshot::channel();
        let response =
            padded(async { reply.await.unwrap() }, || false, ApiError::body, TICK).await.unwrap();
        assert_eq!(response.headers()["x-accel-buffering"], "no");
        let mut body = response.into_body().into_data_stream();
        for _ in 0..3 {
            assert_eq!(body.next().await.unwrap().unwrap(), "\n");
        }
        assert!(sender.send(outcome.map(crate::lazy_json::value)).is_ok());
        body.map(|part| Ok(String::from_utf8(part?.to_vec()).unwrap())).collect().await
    }

    #[tokio::test]
    async fn a_slow_plain_reply_is_preceded_by_newlines() {
        let rest = after_padding(Ok(json!({ "a": 1 }))).await;
        assert_eq!(rest.into_iter().map(Result::unwrap).collect::<String>(), r#"{"a":1}"#);
    }

    #[tokio::test]
    async fn a_late_failure_is_written_and_breaks_the_connection() {
        let rest = after_padding(Err(ApiError::new(StatusCode::BAD_GATEWAY, "no worker"))).await;
        assert!(rest[0].as_ref().unwrap().contains("no worker"));
        assert!(rest.last().unwrap().is_err());
    }

    #[tokio::test]
    async fn a_failure_that_was_foreseen_keeps_its_status() {
        let late = async {
            tokio::time::sleep(20 * TICK).await;
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no worker"))
        };
        let error = padded(late, || true, ApiError::body, TICK).await.unwrap_err();
        assert_eq!(error.status, StatusCode::SERVICE_UNAVAILABLE);
    }

    #[tokio::test]
    async fn a_silent_stream_gets_fillers() {
        let items = stream::iter(["first"]).chain(stream::pending());
        let sent: Vec<_> = kept_alive(items, || "filler", TICK).take(3).collect().await;
        assert_eq!(sent, ["first", "filler", "filler"]);
    }
}
