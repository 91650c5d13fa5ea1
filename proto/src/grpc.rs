//! Links as streaming gRPC calls, over TLS and TCP.
//!
//! A link is the only call on its connection, so it sits directly on HTTP/2. A gRPC library would
//! add two tasks and a copy to every message, in every layer of a token.

use std::io;
use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow, ensure};
use http::header::{CONTENT_TYPE, TE};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::admission::Admission;
use crate::http2::{self, Driver};
use crate::link::{Incoming, Outgoing};
use crate::tls::{CERTIFICATE_ALERTS, PEER_NAME, wrong_token};
use crate::{Credentials, Link, PAYLOAD_BYTES, SILENCE_LIMIT, WINDOW_BYTES};

pub(crate) const ALPN: &[u8] = b"h2";
pub(crate) const METHOD: &str = "/coli.cluster.Cluster/Open";
const GRPC: &str = "application/grpc";
/// A message of bulk data fits one frame, and so is not copied together from several.
const FRAME_BYTES: u32 = PAYLOAD_BYTES as u32 + (16 << 10);
/// TLS asks for only 4 KiB at a time.
const READ_BYTES: usize = 64 << 10;

fn prepare(socket: TcpStream) -> io::Result<BufReader<TcpStream>> {
    socket.set_nodelay(true)?;
    // Only the control link has heartbeats, and the others must not outlive a peer that is cut off.
    let probes = TcpKeepalive::new().with_time(SILENCE_LIMIT).with_interval(SILENCE_LIMIT / 5);
    SockRef::from(&socket).set_tcp_keepalive(&probes)?;
    Ok(BufReader::with_capacity(READ_BYTES, socket))
}

fn link((outgoing, incoming): (http2::Outgoing, http2::Incoming), peer: SocketAddr) -> Link {
    Link::new(Outgoing::Grpc(outgoing), Incoming::Grpc(incoming), peer)
}

pub(crate) async fn dial(peer: SocketAddr, credentials: &Credentials) -> Result<Link> {
    let socket = prepare(TcpStream::connect(peer).await?)?;
    let connector = TlsConnector::from(credentials.client(ALPN));
    let stream = connector.connect(PEER_NAME.try_into()?, socket).await.map_err(explain)?;
    let (client, connection) = h2::client::Builder::new()
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .handshake(stream)
        .await?;
    let driver = Driver::spawn(connection);
    let request = http::Request::post(format!("https://{PEER_NAME}{METHOD}"));
    let request = request.header(CONTENT_TYPE, GRPC).header(TE, "trailers").body(())?;
    let (response, send) = client.ready().await?.send_request(request, false)?;
    let response = response.await.context("the connection broke")?;
    Ok(link(driver.share(send, response.into_body()), peer))
}

pub(crate) async fn serve(listener: TcpListener, credentials: Credentials, admission: Admission) {
    let acceptor = TlsAcceptor::from(credentials.server(ALPN));
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            // Out of descriptors, most likely; spinning would not free any.
            tokio::time::sleep(SILENCE_LIMIT / 100).await;
            continue;
        };
        let (acceptor, inner) = (acceptor.clone(), admission.clone());
        admission.admit(peer, async move {
            inner.enter(accept(&acceptor, socket, peer).await?).await;
            Ok(())
        });
        // Lets a dropped handshake close its socket, and a worker's go on, during a burst.
        tokio::task::yield_now().await;
    }
}

async fn accept(acceptor: &TlsAcceptor, socket: TcpStream, peer: SocketAddr) -> Result<Link> {
    let stream = acceptor.accept(prepare(socket)?).await.map_err(explain)?;
    let mut connection = h2::server::Builder::new()
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(1)
        .handshake(stream)
        .await?;
    let (request, mut responder) = connection.accept().await.context("no call was made")??;
    ensure!(request.uri().path() == METHOD, "an unknown method was called");
    let send = responder
        .send_response(http::Response::builder().header(CONTENT_TYPE, GRPC).body(())?, false)?;
    let driver = Driver::spawn(async move { while let Some(Ok(_)) = connection.accept().await {} });
    Ok(link(driver.share(send, request.into_body()), peer))
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => wrong_token(),
        Some(rustls::Error::AlertReceived(alert)) if CERTIFICATE_ALERTS.contains(alert) => {
            wrong_token()
        }
        _ => anyhow!(error).context("the TLS handshake failed; is that a cluster port?"),
    }
}
