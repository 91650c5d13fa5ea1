//! Whether a connection is being answered, or is waiting for its client to send a request.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;

pub struct Activity {
    /// There is no such time between the end of a request and the end of its response.
    waiting_since: Mutex<Option<Instant>>,
}

impl Activity {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { waiting_since: Mutex::new(Some(Instant::now())) })
    }

    /// How long the server has been waiting for the client; zero while it answers.
    pub fn waited(&self) -> Duration {
        self.waiting_since.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn watch_request<B>(self: &Arc<Self>, body: B) -> Watched<B> {
        *self.waiting_since.lock() = Some(Instant::now());
        Watched { body, activity: self.clone(), is_response: false }
    }

    pub fn watch_response<B>(self: &Arc<Self>, body: B) -> Watched<B> {
        Watched { body, activity: self.clone(), is_response: true }
    }
}

/// A body that updates its connection's activity when it is done with.
pub struct Watched<B> {
    body: B,
    activity: Arc<Activity>,
    is_response: bool,
}

impl<B> Drop for Watched<B> {
    fn drop(&mut self) {
        *self.activity.waiting_since.lock() = self.is_response.then(Instant::now);
    }
}

impl<B: Body + Unpin> Body for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
