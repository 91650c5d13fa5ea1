//! The cluster's messages, and the gRPC and QUIC transports that carry them.
//!
//! Both transports give the same [`Link`]: an ordered two-way stream of messages under mutual
//! TLS. This crate does not know what an expert is.

mod admission;
pub mod bits;
mod grpc;
mod link;
mod listener;
mod quic;
mod reactor;
mod socket;
mod tls;
mod token;

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

pub use link::{Link, PAYLOAD_BYTES, Receiver, Sender};
pub use listener::Listener;
pub use reactor::Reactor;
pub use tls::Credentials;
pub use token::Token;
pub use wire::frame::Message;

/// The messages of `proto/cluster.proto`.
pub mod wire {
    tonic::include_proto!("coli.cluster");
}

/// Raised whenever peers of two versions could misunderstand each other.
pub const PROTOCOL_VERSION: u32 = 2;

/// How long a peer may stay silent before it is given up.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(10);

const DIAL_TIMEOUT: Duration = Duration::from_secs(4);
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

/// Everything needed to reach a coordinator.
#[derive(Clone)]
pub struct Dialer {
    /// `HOST:PORT`, resolved anew on every attempt.
    pub address: String,
    pub transport: Transport,
    pub credentials: Credentials,
    /// The version of this program's arithmetic, which the coordinator must share.
    pub numerics: u32,
}

impl Dialer {
    /// Opens a link on a connection of its own and says hello.
    ///
    /// A coordinator with another token gives [`Refused`].
    pub async fn dial(&self, purpose: wire::Purpose, session: u64) -> Result<Link> {
        let (protocol, numerics) = (PROTOCOL_VERSION, self.numerics);
        let hello = wire::Hello { protocol, numerics, purpose: purpose.into(), session };
        let resolved = tokio::net::lookup_host(&self.address)
            .await
            .with_context(|| format!("cannot resolve {}", self.address))?;
        let mut addresses: Vec<SocketAddr> = resolved.collect();
        // Coordinators mostly listen on IPv4, and QUIC learns of a closed port only by waiting.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let mut failure = anyhow!("{} has no address", self.address);
        for address in addresses {
            match tokio::time::timeout(DIAL_TIMEOUT, self.connect(address)).await {
                Ok(Ok(link)) => {
                    link.sender.send(Message::Hello(hello)).await?;
                    return Ok(link);
                }
                Ok(Err(error)) if error.is::<Refused>() => return Err(error),
                Ok(Err(error)) => failure = error,
                Err(_) => failure = anyhow!("no answer from {address}"),
            }
        }
        Err(failure)
    }

    async fn connect(&self, address: SocketAddr) -> Result<Link> {
        match self.transport {
            Transport::Grpc => grpc::dial(address, &self.credentials).await,
            Transport::Quic => quic::dial(address, &self.credentials).await,
        }
    }
}

/// A peer's text, cut short and without control characters, so that it is safe to log.
pub fn printable(text: &str, max_chars: usize) -> String {
    text.chars().take(max_chars).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// The size of a message on a link, before TLS and packet headers.
pub fn wire_bytes(message: &Message) -> u64 {
    const FRAMING: u64 = 5;
    message.encoded_len() as u64 + FRAMING
}

#[cfg(test)]
mod tests;
