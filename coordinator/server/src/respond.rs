//! Sends replies, streamed or plain, so that a long wait never looks like a dead server.

use std::io;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use tokio::time::timeout;
use tracing::{Instrument, Span};

use super::ApiError;
use super::reply::{Replies, Update, Usage};

/// The longest that a connection stays silent.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// How a protocol writes replies. All but `whole` give the text of server-sent events.
pub trait Writer: Send + 'static {
    fn open(&mut self, choices: usize, usage: Usage) -> String;
    fn update(&mut self, index: usize, update: Update) -> String;
    fn keep_alive(&self) -> String;
    fn close(&mut self, usage: Usage) -> String;
    fn error(&self, error: &ApiError) -> String;
    /// The reply that is not streamed.
    fn whole(self, choices: Vec<Update>, usage: Usage) -> Value;
}

pub async fn respond(
    replies: Replies,
    writer: impl Writer,
    streamed: bool,
) -> Result<Response, ApiError> {
    if streamed {
        let filler = writer.keep_alive();
        let events = kept_alive(events(replies, writer), move || filler.clone(), KEEP_ALIVE);
        Ok(unbuffered("text/event-stream", events.map(Ok)))
    } else {
        padded(collect(replies, writer).in_current_span(), KEEP_ALIVE).await
    }
}

fn events(
    replies: Replies,
    mut writer: impl Writer,
) -> impl Stream<Item = String> + Send + 'static {
    let opening = writer.open(replies.choices(), replies.usage());
    let rest = stream::unfold(Some((replies, writer, Span::current())), |state| async {
        let (mut replies, mut writer, span) = state?;
        Some(match replies.next().await {
            Ok(Some((index, update))) => {
                (writer.update(index, update), Some((replies, writer, span)))
            }
            Ok(None) => (writer.close(replies.usage()), None),
            Err(error) => (writer.error(&span.in_scope(|| error.into())), None),
        })
    });
    stream::iter([opening]).chain(rest)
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

async fn collect(mut replies: Replies, writer: impl Writer) -> Result<Value, ApiError> {
    let mut choices: Vec<_> = (0..replies.choices()).map(|_| Update::default()).collect();
    while let Some((index, update)) = replies.next().await? {
        choices[index].append(update);
    }
    Ok(writer.whole(choices, replies.usage()))
}

/// Sends a JSON reply. If it takes over `interval`, the headers go ahead of it, followed by
/// newlines, which JSON allows. An error after that cannot change the status, so it is written
/// and the connection broken, lest the client take it for a reply.
async fn padded(
    reply: impl Future<Output = Result<Value, ApiError>> + Send + 'static,
    interval: Duration,
) -> Result<Response, ApiError> {
    let mut reply = Box::pin(reply);
    if let Ok(reply) = timeout(interval, &mut reply).await {
        return Ok(Json(reply?).into_response());
    }
    let ending = stream::once(reply).flat_map(|reply| {
        let text = reply.as_ref().map_or_else(|error| error.body().to_string(), Value::to_string);
        let break_off = stream::iter(reply.err()).then(|error| async {
            // Lets the text be flushed first.
            tokio::task::yield_now().await;
            Err(io::Error::other(error.message))
        });
        stream::iter([Ok(text)]).chain(break_off)
    });
    let body = stream::iter([Ok("\n".to_owned())]).chain(ending);
    Ok(unbuffered("application/json", kept_alive(body, || Ok("\n".to_owned()), interval)))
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
        let response = padded(async { reply.await.unwrap() }, TICK).await.unwrap();
        assert_eq!(response.headers()["x-accel-buffering"], "no");
        let mut body = response.into_body().into_data_stream();
        for _ in 0..3 {
            assert_eq!(body.next().await.unwrap().unwrap(), "\n");
        }
        sender.send(outcome).unwrap();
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
    async fn a_silent_stream_gets_fillers() {
        let items = stream::iter(["first"]).chain(stream::pending());
        let sent: Vec<_> = kept_alive(items, || "filler", TICK).take(3).collect().await;
        assert_eq!(sent, ["first", "filler", "filler"]);
    }
}
