//! The two directions of an HTTP/2 stream that has its connection to itself.

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use tokio::task::AbortHandle;

/// The task that runs a connection. Dropping this ends it, which closes the socket.
pub(crate) struct Driver(AbortHandle);

pub(crate) struct Outgoing {
    stream: h2::SendStream<Bytes>,
    _driver: Arc<Driver>,
}

pub(crate) struct Incoming {
    stream: h2::RecvStream,
    _driver: Arc<Driver>,
}

impl Driver {
    pub(crate) fn spawn(connection: impl Future<Output: Send> + Send + 'static) -> Self {
        Self(tokio::spawn(async { drop(connection.await) }).abort_handle())
    }

    pub(crate) fn share(
        self,
        send: h2::SendStream<Bytes>,
        recv: h2::RecvStream,
    ) -> (Outgoing, Incoming) {
        let _driver = Arc::new(self);
        (Outgoing { stream: send, _driver: _driver.clone() }, Incoming { stream: recv, _driver })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Outgoing {
    /// Waits until the earlier bytes fit the peer's window. False if the stream has closed.
    pub(crate) async fn send(&mut self, bytes: Bytes) -> bool {
        self.stream.reserve_capacity(bytes.len());
        while self.stream.capacity() == 0 {
            if !matches!(poll_fn(|context| self.stream.poll_capacity(context)).await, Some(Ok(_))) {
                return false;
            }
        }
        self.stream.send_data(bytes, false).is_ok()
    }
}

impl Incoming {
    /// `None` once the stream has closed.
    pub(crate) async fn next(&mut self) -> Option<Bytes> {
        let chunk = self.stream.data().await?.ok()?;
        self.stream.flow_control().release_capacity(chunk.len()).ok()?;
        Some(chunk)
    }
}
