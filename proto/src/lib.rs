//! The cluster's messages, and the gRPC and QUIC transports that carry them.
//!
//! Both transports give the same [`Link`]: an ordered two-way stream of messages under mutual
//! TLS. This crate does not know what an expert is.

mod admission;
pub mod bits;
mod contact;
pub mod discovery;
mod grpc;
mod http2;
mod link;
mod listener;
mod quic;
mod reactor;
mod slices;
mod tls;
mod token;

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail};

pub use contact::{Contact, Dialer};
pub use link::{Link, PAYLOAD_BYTES, Receiver, Sender};
pub use listener::Listener;
pub use reactor::Reactor;
pub use slices::{MATMUL_BYTES, SliceBudget};
pub use tls::Credentials;
pub use token::Token;
pub use wire::frame::Message;

/// The messages of `proto/cluster.proto`.
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/coli.cluster.rs"));
}

/// Raised whenever peers of two versions could misunderstand each other.
pub const PROTOCOL_VERSION: u32 = 3;

/// How long a peer may stay silent before it is given up.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// Bytes that may be unread on one link: enough for 10 Gb/s at a 3 ms round trip.
const WINDOW_BYTES: u32 = 4 << 20;

/// A failure that retrying will not cure: a wrong token, version or model.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    #[default]
    Grpc,
    Quic,
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Grpc => "grpc",
            Self::Quic => "quic",
        })
    }
}

impl FromStr for Transport {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "grpc" => Ok(Self::Grpc),
            "quic" => Ok(Self::Quic),
            _ => bail!("the transports are grpc and quic"),
        }
    }
}

/// A peer's text, cut short and without control characters, so that it is safe to log.
pub fn printable(text: &str, max_chars: usize) -> String {
    text.chars().take(max_chars).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// The size of a message on a link, before TLS and packet headers.
pub fn wire_bytes(message: &Message) -> u64 {
    (message.encoded_len() + link::PREFIX_BYTES) as u64
}

#[cfg(test)]
mod tests;
