//! One port number that accepts both transports: TCP for gRPC and UDP for QUIC.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::admission::Admission;
use crate::{Credentials, Link, grpc, quic};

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
        let (admission, links) = Admission::new();
        let mut servers = JoinSet::new();
        servers.spawn(grpc::serve(tcp, credentials.clone(), admission.clone()));
        servers.spawn(quic::serve(endpoint.clone(), admission));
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
