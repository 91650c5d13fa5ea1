//! Reads a request's body within limits of size, time and memory.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::{Instant, sleep, timeout_at};

use crate::error::ApiError;
use crate::memory::Lease;

/// About four times the text of a million-token context.
const MAX_BYTES: usize = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(120);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// An upload that has taken this long gives up its memory to any request that is short of some.
const GRACE: Duration = Duration::from_secs(2);

/// Reads a body, growing `lease` to `cost` times what has arrived.
pub async fn read(body: Body, lease: &Lease, cost: usize) -> Result<Vec<u8>, ApiError> {
    let declared = body.size_hint().lower();
    if declared > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let deadline = Instant::now() + TIMEOUT;
    let mut upload = Upload { chunks: body.into_data_stream(), received: 0, deadline };
    let displaced = async {
        sleep(GRACE).await;
        lease.wanted().await
    };
    let refusal = tokio::select! {
        kept = upload.keep(declared as usize, lease, cost) => match kept? {
            Ok(bytes) => return Ok(bytes),
            Err(refusal) => refusal,
        },
        () = displaced => ApiError::busy("memory for requests ran short while this one arrived"),
    };
    // Most clients read no response until they have sent everything.
    lease.resize(0).await?;
    while upload.next().await?.is_some() {}
    Err(refusal)
}

struct Upload {
    chunks: BodyDataStream,
    received: usize,
    deadline: Instant,
}

impl Upload {
    /// The outer error is the upload's own, and the inner one a want of memory.
    async fn keep(
        &mut self,
        declared: usize,
        lease: &Lease,
        cost: usize,
    ) -> Result<Result<Vec<u8>, ApiError>, ApiError> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.next().await? {
            // Leasing for the declared size at once keeps two uploads from each getting half.
            let size = declared.max(self.received);
            if let Err(refusal) = lease.resize(cost * size).await {
                return Ok(Err(refusal));
            }
            bytes.reserve(size - bytes.len());
            bytes.extend_from_slice(&chunk);
        }
        Ok(Ok(bytes))
    }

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
