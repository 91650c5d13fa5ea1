//! Reads a request's body within limits of size, time and memory.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::error::ApiError;
use crate::limits::Limits;
use crate::memory::Lease;

/// This has room for a photo of 50 megapixels in base64.
const MAX_BYTES: usize = 48 << 20;
/// About four times the text of a million-token context.
const MAX_TEXT_BYTES: usize = 16 << 20;
/// An upload that has held its memory this long gives it up to any request that is short of some.
const GRACE: Duration = Duration::from_secs(2);

/// Reads a body, growing `lease` to the `cost` of what has arrived.
pub async fn read(
    body: Body,
    lease: &Lease,
    cost: fn(usize) -> usize,
    limits: Limits,
) -> Result<Vec<u8>, ApiError> {
    let declared = body.size_hint().lower();
    if declared > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let deadline = Instant::now() + limits.body_timeout;
    let mut upload = Upload { chunks: body.into_data_stream(), received: 0, deadline, limits };
    let (mut bytes, mut leased_at) = (Vec::new(), None);
    let refusal = loop {
        let chunk = tokio::select! {
            chunk = upload.next() => chunk?,
            () = displaced(lease, leased_at) => {
                break ApiError::busy("memory for requests ran short while this one arrived");
            }
        };
        let Some(chunk) = chunk else { return Ok(bytes) };
        // Leasing for the declared size at once keeps two uploads from each getting half.
        let size = upload.received.max(declared as usize);
        if let Err(refusal) = lease.resize(cost(size)).await {
            break refusal;
        }
        leased_at.get_or_insert_with(Instant::now);
        bytes.reserve(size - bytes.len());
        bytes.extend_from_slice(&chunk);
    };
    drop(bytes);
    lease.resize(0).await?;
    // Most clients read no response until they have sent everything.
    while upload.next().await?.is_some() {}
    Err(refusal)
}

/// Completes when an upload that has held memory since `leased_at` must give it up.
async fn displaced(lease: &Lease, leased_at: Option<Instant>) {
    let Some(leased_at) = leased_at else { return std::future::pending().await };
    sleep_until(leased_at + GRACE).await;
    lease.wanted().await
}

struct Upload {
    chunks: BodyDataStream,
    received: usize,
    deadline: Instant,
    limits: Limits,
}

impl Upload {
    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        let Limits { idle_timeout, body_timeout, .. } = self.limits;
        let deadline = self.deadline.min(Instant::now() + idle_timeout);
        let chunk = timeout_at(deadline, self.chunks.next()).await.map_err(|_| {
            let message = format!(
                "the body paused for {idle_timeout:?} or took over {body_timeout:?}; send it again"
            );
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })?;
        let cut_short = |_| ApiError::invalid("the body was cut short; send it again");
        let chunk = chunk.transpose().map_err(cut_short)?;
        self.received += chunk.as_ref().map_or(0, Bytes::len);
        if self.received > MAX_BYTES { Err(too_large()) } else { Ok(chunk) }
    }
}

/// Refuses a body that has too many `bytes` outside its images.
pub fn check_text(bytes: usize) -> Result<(), ApiError> {
    if bytes > MAX_TEXT_BYTES { Err(too_large()) } else { Ok(()) }
}

fn too_large() -> ApiError {
    let (text, all) = (MAX_TEXT_BYTES >> 20, MAX_BYTES >> 20);
    let message =
        format!("a body may have {text} MiB of text, and {all} MiB with images; send less");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

#[cfg(test)]
mod tests {
    use std::convert::identity;

    use futures_util::{FutureExt, stream};

    use super::*;
    use crate::memory::Pool;

    const SHORT: Duration = Duration::from_millis(50);
    const NEVER: Duration = Duration::from_secs(3600);

    fn limits(idle_timeout: Duration, body_timeout: Duration) -> Limits {
        Limits { idle_timeout, body_timeout, ..Limits::new(0, 0, 0) }
    }

    #[tokio::test]
    async fn a_body_that_pauses_or_never_ends_is_given_up() {
        let trickle = stream::repeat(()).then(|()| tokio::time::sleep(SHORT / 10));
        for (ticks, limits) in [
            (stream::iter([()]).chain(stream::pending()).boxed(), limits(SHORT, NEVER)),
            (trickle.boxed(), limits(NEVER, SHORT)),
        ] {
            let body = Body::from_stream(ticks.map(|()| Ok::<_, std::io::Error>(" ")));
            let lease = Pool::new(1 << 20).lease();
            let read =
                tokio::time::timeout(Duration::from_secs(60), read(body, &lease, identity, limits));
            let error = read.await.expect("the upload was left open").unwrap_err();
            assert_eq!(error.status, StatusCode::REQUEST_TIMEOUT);
        }
    }

    #[tokio::test]
    async fn an_unfinished_upload_gives_way_to_a_request_that_needs_its_memory() {
        let pool = Pool::new(1600);
        let (finish, finished) = tokio::sync::oneshot::channel::<()>();
        let rest = stream::once(finished.map(|_| vec![0]));
        let chunks = stream::iter([vec![0; 1000]]).chain(rest).map(Ok::<_, std::io::Error>);
        let (slow, quick) = (pool.lease(), pool.lease());
        let upload = read(Body::from_stream(chunks), &slow, identity, limits(NEVER, NEVER));
        let (refused, ()) = tokio::join!(biased; upload, async {
            quick.resize(1000).await.unwrap();
            drop(finish);
        });
        assert_eq!(refused.unwrap_err().status, StatusCode::TOO_MANY_REQUESTS);
    }
}
