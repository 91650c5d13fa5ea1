//! Reaching a coordinator, at a given address or wherever it is announced.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use crate::tls::is_wrong_token;
use crate::{
    Credentials, Link, Message, PROTOCOL_VERSION, Refused, Transport, discovery, grpc, quic, wire,
};

const DIAL_TIMEOUT: Duration = Duration::from_secs(4);

/// A [`Dialer`] whose address may have yet to be found.
pub struct Contact {
    pub address: Option<String>,
    pub transport: Transport,
    pub credentials: Credentials,
    pub numerics: u32,
}

impl Contact {
    pub fn at(&self, address: String) -> Dialer {
        let (transport, numerics) = (self.transport, self.numerics);
        Dialer { address, transport, credentials: self.credentials.clone(), numerics }
    }

    /// Opens a first link, and returns it with the way to open more. Without an address, it goes to
    /// the first announced coordinator that proves the token.
    pub async fn dial(&self, purpose: wire::Purpose) -> Result<(Dialer, Link)> {
        let dial = async |address: String| {
            let dialer = self.at(address);
            dialer.dial(purpose, 0).await.map(|link| (dialer, link))
        };
        if let Some(address) = &self.address {
            return dial(address.clone()).await;
        }
        let mut failures = Vec::new();
        for address in discovery::search(&self.credentials).await? {
            match dial(address.to_string()).await {
                Ok(opened) => return Ok(opened),
                // Anyone can repeat an announcement, so this is no reason to give up.
                Err(error) if is_wrong_token(&error) => {
                    failures.push(format!("{address} has another token"))
                }
                Err(error) => failures.push(format!("{address}: {error:#}")),
            }
        }
        Err(anyhow!("one was announced by mDNS, but {}", failures.join(", and ")))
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
                Ok(Ok(mut link)) => {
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
