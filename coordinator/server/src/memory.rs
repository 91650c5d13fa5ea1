//! The memory that open requests share, so that no number of them passes the RAM ceiling.
//!
//! A request leases an estimate of what it is about to allocate. There is no queue, so a large
//! request that waits for room never holds up a small one.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::error::ApiError;

/// How long a request waits for others to give memory back.
const PATIENCE: Duration = Duration::from_secs(8);
const RETRY: Duration = Duration::from_millis(20);

pub struct Pool {
    capacity: usize,
    free: AtomicUsize,
    shortage: Notify,
}

impl Pool {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, free: capacity.into(), shortage: Notify::new() })
    }

    /// An empty lease. Work on another thread holds a clone, since it may outlive its request.
    pub fn lease(self: &Arc<Self>) -> Arc<Lease> {
        Arc::new(Lease { pool: self.clone(), bytes: 0.into() })
    }
}

/// One request's part of the pool, which goes back when it is dropped.
pub struct Lease {
    pool: Arc<Pool>,
    bytes: AtomicUsize,
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Makes the lease `bytes` in all, waiting a while for room if it has to grow.
    pub async fn resize(&self, bytes: usize) -> Result<(), ApiError> {
        if bytes > self.pool.capacity / 16 * 15 {
            let message = format!(
                "the request would take about {} MB of memory, and all requests share {} MB; send \
                 less text, fewer messages, tools or choices, or stream the reply",
                bytes.div_ceil(1_000_000),
                self.pool.capacity / 1_000_000
            );
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let deadline = Instant::now() + PATIENCE;
        while !self.try_resize(bytes) {
            if Instant::now() > deadline {
                return Err(ApiError::busy("other requests hold the memory that this one needs"));
            }
            self.pool.shortage.notify_waiters();
            sleep(RETRY).await;
        }
        Ok(())
    }

    fn try_resize(&self, bytes: usize) -> bool {
        let held = self.bytes();
        // A lease that grows leaves a sixteenth of its size free, for smaller ones.
        let headroom = if bytes > held { bytes / 16 } else { 0 };
        let take = |free: usize| (free + held).checked_sub(bytes).filter(|&left| left >= headroom);
        let fits = self.pool.free.fetch_update(Relaxed, Relaxed, take).is_ok();
        if fits {
            self.bytes.store(bytes, Relaxed);
        }
        fits
    }

    /// Completes when some request next finds no room.
    pub async fn wanted(&self) {
        self.pool.shortage.notified().await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.free.fetch_add(self.bytes(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_large_lease_waits_for_room_and_small_ones_pass_it() {
        let pool = Pool::new(1600);
        let (first, second) = (pool.lease(), pool.lease());
        assert_eq!(first.resize(1501).await.unwrap_err().status, StatusCode::PAYLOAD_TOO_LARGE);
        first.resize(1500).await.unwrap();
        let mut waiting = Box::pin(second.resize(800));
        assert!((&mut waiting).now_or_never().is_none());
        pool.lease().resize(90).now_or_never().unwrap().unwrap();
        drop(first);
        waiting.await.unwrap();
        assert_eq!(pool.free.load(Relaxed), 800);
    }
}
