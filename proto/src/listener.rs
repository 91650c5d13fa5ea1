//! One port number that accepts both transports: TCP for gRPC and UDP for QUIC.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use crate::{Credentials, Link, Refused, SILENCE_LIMIT, grpc, quic};

/// Bounds what strangers can make the coordinator hold.
const MAX_HANDSHAKES: usize = 256;
/// A free TCP port's UDP twin may be taken.
const FREE_PORT_ATTEMPTS: usize = 16;

pub struct Listener {
    address: SocketAddr,
    links: mpsc::Receiver<Link>,
    endpoint: quinn::Endpoint,
    _servers: JoinSet<()>,
}

impl Listener {
    /// Port 0 picks a number that is free for both transports.
    pub async fn bind(address: &str, credentials: &Credentials) -> Result<Self> {
        let (tcp, udp) = bind_both(address).await.with_context(|| {
            format!("cannot listen on {address}; give a free HOST:PORT such as 0.0.0.0:9100")
        })?;
        let address = tcp.local_addr()?;
        let endpoint = quic::listen(udp, credentials)?;
        let (entered, links) = mpsc::channel(MAX_HANDSHAKES);
        let door = Door { entered, handshakes: Arc::new(Semaphore::new(MAX_HANDSHAKES)) };
        let mut servers = JoinSet::new();
        servers.spawn(grpc::serve(tcp, credentials.clone(), door.clone()));
        servers.spawn(quic::serve(endpoint.clone(), door));
        Ok(Self { address, links, endpoint, _servers: servers })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next peer that has proved to know the token.
    pub async fn accept(&mut self) -> Option<Link> {
        self.links.recv().await
    }

    /// Tells QUIC peers that we are going, which the system does for TCP.
    pub async fn close(self) {
        self.endpoint.close(0u32.into(), b"");
        tokio::time::timeout(Duration::from_millis(50), self.endpoint.wait_idle()).await.ok();
    }
}

async fn bind_both(address: &str) -> std::io::Result<(TcpListener, UdpSocket)> {
    let mut attempts = if address.ends_with(":0") { FREE_PORT_ATTEMPTS } else { 1 };
    loop {
        let tcp = TcpListener::bind(address).await?;
        match UdpSocket::bind(tcp.local_addr()?) {
            Ok(udp) => return Ok((tcp, udp)),
            Err(error) if attempts == 1 => return Err(error),
            Err(_) => attempts -= 1,
        }
    }
}

/// Where both transports bring their new connections.
#[derive(Clone)]
pub(crate) struct Door {
    entered: mpsc::Sender<Link>,
    handshakes: Arc<Semaphore>,
}

impl Door {
    /// Runs a handshake in the background, bounded in time and number, and logs its failure.
    pub(crate) fn admit(
        &self,
        peer: SocketAddr,
        handshake: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let Ok(permit) = self.handshakes.clone().try_acquire_owned() else { return };
        tokio::spawn(async move {
            match tokio::time::timeout(SILENCE_LIMIT, handshake).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if error.is::<Refused>() => {
                    tracing::warn!("refused {peer}: {error}")
                }
                Ok(Err(error)) => tracing::debug!("no handshake with {peer}: {error:#}"),
                Err(_) => tracing::debug!("no handshake with {peer} in time"),
            }
            drop(permit);
        });
    }

    pub(crate) async fn enter(&self, link: Link) {
        // Fails only when the listener is gone, and then closing the link is right.
        self.entered.send(link).await.ok();
    }
}
