//! Reads a request's body within limits of size, time and memory.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::error::ApiError;
use crate::memory::Lease;

/// About four times the text of a million-token context.
const MAX_BYTES: usize = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(120);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// An upload that has held its memory this long gives it up to any request that is short of some.
const GRACE: Duration = Duration::from_secs(2);

/// Reads a body, growing `lease` to `cost` times what has arrived.
pub async fn read(body: Body, lease: &Lease, cost: usize) -> Result<Vec<u8>, ApiError> {
    let declared = body.size_hint().lower();
    if declared > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let deadline = Instant::now() + TIMEOUT;
    let mut upload = Upload { chunks: body.into_data_stream(), received: 0, deadline };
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
        if let Err(refusal) = lease.resize(cost * size).await {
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
}

impl Upload {
    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        let deadline = self.deadline.min(Instant::now() + SILENCE_TIMEOUT);
        let chunk = timeout_at(deadline, self.chunks.next()).await.map_err(|_| {
            let message = format!(
                "the body paused for {SILENCE_TIMEOUT:?} or took over {TIMEOUT:?}; send it again"
            );
            ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
        })?;
        let cut_short = |_| ApiError::invalid("the body was cut short; send it again");
        let chunk = chunk.transpose().map_err(cut_short)?;
        self.received += chunk.as_ref().map_or(0, Bytes::len);
        if self.received > MAX_BYTES { Err(too_large()) } else { Ok(chunk) }
    }
}

fn too_large() -> ApiError {
    let message = format!("the body is over {} MiB; send less", MAX_BYTES >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};

    use super::*;
    use crate::memory::Pool;

    #[tokio::test]
    async fn an_unfinished_upload_gives_way_to_a_request_that_needs_its_memory() {
        let pool = Pool::new(1600);
        let (finish, finished) = tokio::sync::oneshot::channel::<()>();
        let rest = stream::once(finished.map(|_| vec![0]));
        let chunks = stream::iter([vec![0; 1000]]).chain(rest).map(Ok::<_, std::io::Error>);
        let (slow, quick) = (pool.lease(), pool.lease());
        let (refused, ()) = tokio::join!(biased; read(Body::from_stream(chunks), &slow, 1), async {
            quick.resize(1000).await.unwrap();
            drop(finish);
        });
        assert_eq!(refused.unwrap_err().status, StatusCode::TOO_MANY_REQUESTS);
    }
}
