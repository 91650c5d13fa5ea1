//! New connections of both transports, from their arrival until they have proved the token.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::{Link, Refused, SILENCE_LIMIT};

/// Bounds the sockets and memory that strangers can make the coordinator hold.
const MAX_HANDSHAKES: usize = 256;

#[derive(Clone)]
pub(crate) struct Admission {
    entered: mpsc::Sender<Link>,
    /// The oldest comes first.
    handshakes: Arc<Mutex<VecDeque<AbortHandle>>>,
}

impl Admission {
    /// Also returns the queue of the links that have entered.
    pub(crate) fn new() -> (Self, mpsc::Receiver<Link>) {
        let (entered, links) = mpsc::channel(MAX_HANDSHAKES);
        (Self { entered, handshakes: Arc::default() }, links)
    }

    /// Runs a handshake in the background, bounded in time, and logs its failure. When there are
    /// too many, the oldest is dropped: a worker's takes milliseconds, so idle sockets cannot keep
    /// it out.
    pub(crate) fn admit(
        &self,
        peer: SocketAddr,
        handshake: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let task = tokio::spawn(async move {
            match tokio::time::timeout(SILENCE_LIMIT, handshake).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if error.is::<Refused>() => {
                    tracing::warn!("refused {peer}: {error}")
                }
                Ok(Err(error)) => tracing::debug!("no handshake with {peer}: {error:#}"),
                Err(_) => tracing::debug!("no handshake with {peer} in time"),
            }
        });
        let mut handshakes = self.handshakes.lock();
        handshakes.retain(|task| !task.is_finished());
        if handshakes.len() == MAX_HANDSHAKES {
            handshakes.pop_front().inspect(|oldest| oldest.abort());
        }
        handshakes.push_back(task.abort_handle());
    }

    pub(crate) async fn enter(&self, link: Link) {
        // This fails only when the listener is gone, and then closing the link is right.
        self.entered.send(link).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[tokio::test]
    async fn idle_connections_make_way_for_a_new_one() {
        let (admission, peer) = (Admission::new().0, ([127, 0, 0, 1], 1).into());
        let idle = |_| {
            let (socket, far_end) = oneshot::channel::<()>();
            admission.admit(peer, async move {
                let _held = socket;
                std::future::pending().await
            });
            far_end
        };
        let mut far_ends: Vec<_> = (0..MAX_HANDSHAKES + 9).map(idle).collect();
        let (greet, greeted) = oneshot::channel();
        admission.admit(peer, async move {
            greet.send(()).unwrap();
            Ok(())
        });
        greeted.await.unwrap();
        let closed = far_ends.iter_mut().map(|end| end.try_recv() == Err(TryRecvError::Closed));
        assert!(closed.eq((0..MAX_HANDSHAKES + 9).map(|age| age < 10)));
    }
}
