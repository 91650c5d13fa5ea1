//! Messages of any size over bounded frames, with backpressure.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use prost::Message as _;
use tokio::sync::mpsc;

use crate::wire::{Fragment, Frame, Refusal};
use crate::{Message, Refused, SILENCE_LIMIT, Transport, printable};

/// The most bulk data to put in one message; such a message is never fragmented.
pub const PAYLOAD_BYTES: usize = 256 << 10;
/// The largest frame that a transport accepts.
pub(crate) const FRAME_BYTES: usize = PAYLOAD_BYTES + (16 << 10);
const DEFAULT_MESSAGE_BYTES: usize = 16 << 20;
const QUEUED_FRAMES: usize = 4;

/// One connection to a peer that has proved to know the token. Dropping it closes it.
pub struct Link {
    pub sender: Sender,
    pub receiver: Receiver,
    pub peer: SocketAddr,
    pub transport: Transport,
}

pub struct Sender(mpsc::Sender<Frame>);

pub struct Receiver {
    frames: BoxStream<'static, Result<Frame>>,
    fragments: BytesMut,
    limit: usize,
}

/// A link's sender, and the queue that its transport drains.
pub(crate) fn outbox() -> (Sender, mpsc::Receiver<Frame>) {
    let (sender, queue) = mpsc::channel(QUEUED_FRAMES);
    (Sender(sender), queue)
}

impl Link {
    /// Tells the peer why it is turned away, and gives it time to read that.
    pub async fn refuse(mut self, reason: &str) {
        let refusal = Message::Refusal(Refusal { reason: reason.into() });
        if self.sender.send(refusal).await.is_ok() {
            self.receiver.until_closed().await;
        }
    }
}

impl Sender {
    /// Waits while the peer is not reading. Two sends must not overlap.
    pub async fn send(&self, message: Message) -> Result<()> {
        let frame = Frame { message: Some(message) };
        if frame.encoded_len() <= FRAME_BYTES {
            return self.push(frame).await;
        }
        let mut rest = Bytes::from(frame.encode_to_vec());
        drop(frame);
        while !rest.is_empty() {
            let data = rest.split_to(rest.len().min(PAYLOAD_BYTES));
            let fragment = Message::Fragment(Fragment { data, last: rest.is_empty() });
            self.push(Frame { message: Some(fragment) }).await?;
        }
        Ok(())
    }

    async fn push(&self, frame: Frame) -> Result<()> {
        self.0.send(frame).await.map_err(|_| anyhow!("the connection closed"))
    }
}

impl Receiver {
    pub(crate) fn new(frames: BoxStream<'static, Result<Frame>>) -> Self {
        Self { frames, fragments: BytesMut::new(), limit: DEFAULT_MESSAGE_BYTES }
    }

    /// Sets the size past which a message is an error.
    pub fn set_limit(&mut self, bytes: usize) {
        self.limit = bytes;
    }

    /// The next message. A closed link is an error, and so is the peer's refusal ([`Refused`]).
    ///
    /// Nothing is lost if the future is dropped.
    pub async fn recv(&mut self) -> Result<Message> {
        loop {
            let mut frame = self.frames.next().await.context("the connection closed")??;
            if let Some(Message::Fragment(Fragment { data, last })) = frame.message {
                let limit = self.limit;
                ensure!(
                    self.fragments.len() + data.len() <= limit,
                    "a message is over {limit} bytes"
                );
                self.fragments.extend_from_slice(&data);
                if !last {
                    continue;
                }
                frame = Frame::decode(std::mem::take(&mut self.fragments).freeze())?;
            }
            return match frame.message {
                Some(Message::Refusal(refusal)) => bail!(Refused(printable(&refusal.reason, 500))),
                Some(Message::Fragment(_)) | None => bail!("the peer sent an unknown message"),
                Some(message) => Ok(message),
            };
        }
    }

    /// As [`Self::recv`], with a deadline.
    pub async fn recv_within(&mut self, limit: Duration) -> Result<Message> {
        let received = tokio::time::timeout(limit, self.recv()).await;
        received.map_err(|_| anyhow!("nothing was heard for {} s", limit.as_secs()))?
    }

    /// Waits for the peer to hang up, since closing first could discard our last message.
    pub async fn until_closed(&mut self) {
        let drain = async { while self.recv().await.is_ok() {} };
        tokio::time::timeout(SILENCE_LIMIT, drain).await.ok();
    }
}
