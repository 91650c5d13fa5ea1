//! The channel between a job and its reader: events go one way, and cancellation the other.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use anyhow::{Result, anyhow};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::job::{Event, Finish, Rejected};

/// Once all jobs' unread events take this much memory, the jobs with slow readers stall.
pub const MAX_UNREAD_BYTES: usize = 16 << 20;
/// A reader that is at most this many events behind is not slow.
const MAX_LAG: usize = 64;

/// Opens a job's channel. `unread_bytes` is shared by all jobs, and `wake` makes the scheduler
/// look at its jobs again.
pub fn open(
    unread_bytes: Arc<AtomicUsize>,
    wake: impl Fn() + Send + Sync + 'static,
) -> (EventSender, Generation) {
    let (sender, events) = unbounded_channel();
    let (verdict, unread_events) = Default::default();
    let state =
        Arc::new(ChannelState { verdict, unread_events, unread_bytes, wake: Box::new(wake) });
    let (_alive, closed) = oneshot::channel();
    let generation =
        Generation { events, closed, canceller: Canceller(state.clone()), ended: false };
    (EventSender { sender, state, _alive }, generation)
}

struct ChannelState {
    /// How the reader wants the job to end.
    verdict: OnceLock<Finish>,
    unread_events: AtomicUsize,
    unread_bytes: Arc<AtomicUsize>,
    wake: Box<dyn Fn() + Send + Sync>,
}

/// Counts an event as unread until it is received, or dropped with its channel.
struct Unread {
    state: Arc<ChannelState>,
    bytes: usize,
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.state.unread_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        if self.state.unread_events.fetch_sub(1, Ordering::Relaxed) == MAX_LAG + 1 {
            (self.state.wake)();
        }
    }
}

struct Queued {
    event: Result<Event>,
    _unread: Unread,
}

/// The scheduler's end of a job's channel.
pub struct EventSender {
    sender: UnboundedSender<Queued>,
    state: Arc<ChannelState>,
    _alive: oneshot::Sender<()>,
}

impl EventSender {
    pub fn send(&self, event: Result<Event>) {
        let logprobs = match &event {
            Ok(Event::Token(choice) | Event::Prompt(choice)) => choice.logprobs.as_ref(),
            _ => None,
        };
        let top_bytes = logprobs.map_or(0, |each| each.top.capacity() * size_of::<(u32, f32)>());
        let bytes = size_of::<Queued>() + top_bytes;
        self.state.unread_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.state.unread_events.fetch_add(1, Ordering::Relaxed);
        let _unread = Unread { state: self.state.clone(), bytes };
        // A reader that has gone has also cancelled the job.
        let _ = self.sender.send(Queued { event, _unread });
    }

    /// How the reader wants the job to end, if it does.
    pub fn verdict(&self) -> Option<Finish> {
        self.state.verdict.get().copied()
    }

    /// Whether the job must wait for its reader. The scheduler is woken when that catches up.
    pub fn is_stalled(&self) -> bool {
        self.state.unread_events.load(Ordering::Relaxed) > MAX_LAG
            && self.state.unread_bytes.load(Ordering::Relaxed) > MAX_UNREAD_BYTES
    }
}

/// Ends a job from any thread. It takes effect within a layer.
#[derive(Clone)]
pub struct Canceller(Arc<ChannelState>);

impl Canceller {
    pub fn cancel(&self) {
        self.end(Finish::Cancelled);
    }

    fn end(&self, finish: Finish) {
        if self.0.verdict.set(finish).is_ok() {
            (self.0.wake)();
        }
    }
}

/// A submitted job. Iterating blocks for its events, of which the last is [`Event::Finished`] or
/// an error. Dropping it cancels the job. A slow reader holds up no job but its own.
pub struct Generation {
    events: UnboundedReceiver<Queued>,
    closed: oneshot::Receiver<()>,
    canceller: Canceller,
    ended: bool,
}

impl Generation {
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Ends the job as a success, as after a stop string. Tokens already on their way still arrive.
    pub fn stop(&self) {
        self.canceller.end(Finish::Stop);
    }

    /// The next event, for asynchronous readers.
    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        self.events.poll_recv(context).map(|queued| self.receive(queued))
    }

    /// Whether the last event has been sent. If not, only that one wakes `context`.
    pub fn poll_closed(&mut self, context: &mut Context<'_>) -> bool {
        self.closed.is_terminated() || Pin::new(&mut self.closed).poll(context).is_ready()
    }

    /// A channel that closes before its last event means that the scheduler is gone.
    fn receive(&mut self, queued: Option<Queued>) -> Option<Result<Event>> {
        if self.ended {
            return None;
        }
        let event = queued.map_or_else(|| Err(anyhow!(Rejected::Stopped)), |queued| queued.event);
        self.ended = matches!(event, Ok(Event::Finished(_)) | Err(_));
        Some(event)
    }
}

impl Iterator for Generation {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        let queued = self.events.blocking_recv();
        self.receive(queued)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
