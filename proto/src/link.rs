//! Messages of any size over a transport's stream of bytes, with backpressure.
//!
//! A message is encoded once and handed to the transport by the task that sends it. One that arrives
//! in a single chunk is decoded where it lies.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message as _;

use crate::wire::{Frame, Refusal};
use crate::{Message, Refused, SILENCE_LIMIT, Transport, printable};

/// Bulk data is cut into messages of this size, so that it can be paced and used as it arrives.
pub const PAYLOAD_BYTES: usize = 256 << 10;
/// gRPC's prefix: a zero for "not compressed", and the length as a big-endian u32.
pub(crate) const PREFIX_BYTES: usize = 5;
const DEFAULT_MESSAGE_BYTES: usize = 16 << 20;

/// One connection to a peer that has proved to know the token. Dropping it closes it.
pub struct Link {
    pub sender: Sender,
    pub receiver: Receiver,
    pub peer: SocketAddr,
    pub transport: Transport,
}

pub struct Sender(Outgoing);

pub struct Receiver {
    incoming: Incoming,
    framing: Framing,
}

pub(crate) enum Outgoing {
    Grpc(crate::http2::Outgoing),
    Quic(quinn::SendStream),
}

pub(crate) enum Incoming {
    Grpc(crate::http2::Incoming),
    Quic(quinn::RecvStream),
}

/// Cuts chunks of bytes into messages.
struct Framing {
    /// What is left of the latest chunk.
    chunk: Bytes,
    /// The start of a message that began in an earlier chunk, with its prefix.
    partial: BytesMut,
    limit: usize,
}

impl Link {
    pub(crate) fn new(outgoing: Outgoing, incoming: Incoming, peer: SocketAddr) -> Self {
        let transport = match outgoing {
            Outgoing::Grpc(_) => Transport::Grpc,
            Outgoing::Quic(_) => Transport::Quic,
        };
        let receiver = Receiver { incoming, framing: Framing::new(DEFAULT_MESSAGE_BYTES) };
        Self { sender: Sender(outgoing), receiver, peer, transport }
    }

    /// Tells the peer why it is turned away, and gives it time to read that.
    pub async fn refuse(mut self, reason: &str) {
        let refusal = Message::Refusal(Refusal { reason: reason.into() });
        if self.sender.send(refusal).await.is_ok() {
            self.receiver.until_closed().await;
        }
    }
}

fn encode(message: Message) -> Result<Bytes> {
    let len = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + len);
    bytes.put_u8(0);
    bytes.put_u32(len.try_into()?);
    message.encode(&mut bytes);
    Ok(bytes.into())
}

impl Sender {
    /// Waits while the peer is not reading. The link is useless if the future is dropped.
    pub async fn send(&mut self, message: Message) -> Result<()> {
        let bytes = encode(message)?;
        let is_sent = match &mut self.0 {
            Outgoing::Grpc(stream) => stream.send(bytes).await,
            Outgoing::Quic(stream) => stream.write_chunk(bytes).await.is_ok(),
        };
        ensure!(is_sent, "the connection closed");
        Ok(())
    }
}

impl Framing {
    fn new(limit: usize) -> Self {
        Self { chunk: Bytes::new(), partial: BytesMut::new(), limit }
    }

    /// The size, with its prefix, of the message that `bytes` begin, once they tell it.
    fn size(&self, mut bytes: &[u8]) -> Result<Option<usize>> {
        if bytes.len() < PREFIX_BYTES {
            return Ok(None);
        }
        ensure!(bytes.get_u8() == 0, "the peer sent a compressed message");
        let (len, limit) = (bytes.get_u32() as usize, self.limit);
        ensure!(len <= limit, "a message is over {limit} bytes");
        Ok(Some(PREFIX_BYTES + len))
    }

    /// The next message with its prefix, or `None` once the chunk is used up.
    fn next(&mut self) -> Result<Option<Bytes>> {
        if self.partial.is_empty()
            && let Some(size) = self.size(&self.chunk)?.filter(|&size| size <= self.chunk.len())
        {
            return Ok(Some(self.chunk.split_to(size)));
        }
        while !self.chunk.is_empty() {
            let missing = self.size(&self.partial)?.unwrap_or(PREFIX_BYTES) - self.partial.len();
            self.partial.reserve(missing);
            self.partial.extend_from_slice(&self.chunk.split_to(missing.min(self.chunk.len())));
            if self.size(&self.partial)? == Some(self.partial.len()) {
                return Ok(Some(std::mem::take(&mut self.partial).freeze()));
            }
        }
        Ok(None)
    }
}

impl Receiver {
    /// Sets the size past which a message is an error.
    pub fn set_limit(&mut self, bytes: usize) {
        self.framing.limit = bytes;
    }

    /// The next message. A closed link is an error, and so is the peer's refusal ([`Refused`]).
    ///
    /// Nothing is lost if the future is dropped.
    pub async fn recv(&mut self) -> Result<Message> {
        loop {
            if let Some(mut bytes) = self.framing.next()? {
                bytes.advance(PREFIX_BYTES);
                return match Frame::decode(bytes)?.message {
                    Some(Message::Refusal(refusal)) => {
                        bail!(Refused(printable(&refusal.reason, 500)))
                    }
                    None => bail!("the peer sent an unknown message"),
                    Some(message) => Ok(message),
                };
            }
            let chunk = match &mut self.incoming {
                Incoming::Grpc(stream) => stream.next().await,
                Incoming::Quic(stream) => stream
                    .read_chunk(usize::MAX, true)
                    .await
                    .ok()
                    .flatten()
                    .map(|chunk| chunk.bytes),
            };
            self.framing.chunk = chunk.ok_or_else(|| anyhow!("the connection closed"))?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_whole_wherever_the_chunks_are_cut() {
        let messages: [&[u8]; 3] = [b"\0\0\0\0\x03abc", b"\0\0\0\0\0", b"\0\0\0\0\x0812345678"];
        let stream = messages.concat();
        for size in 1..=stream.len() {
            let (mut framing, mut found) = (Framing::new(8), Vec::new());
            for chunk in stream.chunks(size) {
                framing.chunk = Bytes::copy_from_slice(chunk);
                found.extend(std::iter::from_fn(|| framing.next().unwrap()));
            }
            assert_eq!(found, messages, "chunks of {size}");
        }
    }
}
