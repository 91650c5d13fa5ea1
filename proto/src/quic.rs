//! Links as QUIC streams.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ConnectionError, Endpoint, RecvStream, SendStream, TransportErrorCode};
use ring::hmac;

use crate::admission::Admission;
use crate::link::{Incoming, Outgoing};
use crate::tls::{CERTIFICATE_ALERTS, PEER_NAME, wrong_token};
use crate::{Credentials, Link, SILENCE_LIMIT, WINDOW_BYTES};

const ALPN: &[u8] = b"coli";
/// What fits a jumbo Ethernet frame. Each path is probed for how much of it gets through.
const MAX_DATAGRAM: u16 = 8952;

pub(crate) async fn dial(peer: SocketAddr, credentials: &Credentials) -> Result<Link> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let endpoint = endpoint(UdpSocket::bind((any, 0))?, quinn::EndpointConfig::default(), None)?;
    let crypto = QuicClientConfig::try_from(credentials.client(ALPN))?;
    let mut config = quinn::ClientConfig::new(Arc::new(crypto));
    config.transport_config(lan_settings()?);
    let connection = endpoint.connect_with(config, peer, PEER_NAME)?.await.map_err(explain)?;
    Ok(link(connection.open_bi().await?, peer))
}

pub(crate) fn listen(socket: UdpSocket, credentials: &Credentials) -> Result<Endpoint> {
    let crypto = QuicServerConfig::try_from(credentials.server(ALPN))?;
    let mut server = quinn::ServerConfig::with_crypto(Arc::new(crypto));
    server.transport_config(lan_settings()?);
    let reset_key = hmac::Key::new(hmac::HMAC_SHA256, &credentials.quic_reset_key);
    let mut config = quinn::EndpointConfig::new(Arc::new(reset_key));
    // The default generator ignores ids issued before a restart, which would then get no reset.
    config.cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)));
    endpoint(socket, config, Some(server))
}

pub(crate) async fn serve(endpoint: Endpoint, admission: Admission) {
    while let Some(incoming) = endpoint.accept().await {
        let (peer, inner) = (incoming.remote_address(), admission.clone());
        admission.admit(peer, async move {
            let connection = incoming.await.map_err(explain)?;
            inner.enter(link(connection.accept_bi().await?, peer)).await;
            Ok(())
        });
    }
}

fn endpoint(
    socket: UdpSocket,
    mut config: quinn::EndpointConfig,
    server: Option<quinn::ServerConfig>,
) -> Result<Endpoint> {
    // A system may grant less, or refuse; that only costs speed.
    let buffers = socket2::SockRef::from(&socket);
    buffers.set_recv_buffer_size(WINDOW_BYTES as usize).ok();
    buffers.set_send_buffer_size(WINDOW_BYTES as usize).ok();
    config.max_udp_payload_size(MAX_DATAGRAM)?;
    Ok(Endpoint::new(config, server, socket, Arc::new(quinn::TokioRuntime))?)
}

fn lan_settings() -> Result<Arc<quinn::TransportConfig>> {
    let mut discovery = quinn::MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_DATAGRAM);
    // The last packet of a call has no successor to reveal its loss, only the timer, and that
    // waits out the peer's acknowledgement delay.
    let mut acknowledgements = quinn::AckFrequencyConfig::default();
    acknowledgements.max_ack_delay(Some(Duration::from_millis(2)));
    acknowledgements.ack_eliciting_threshold(10u32.into());
    let mut config = quinn::TransportConfig::default();
    config
        .initial_rtt(Duration::from_millis(10))
        .keep_alive_interval(Some(Duration::from_secs(1)))
        .max_idle_timeout(Some((2 * SILENCE_LIMIT).try_into()?))
        .stream_receive_window(WINDOW_BYTES.into())
        .send_window(WINDOW_BYTES.into())
        .max_concurrent_bidi_streams(1u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .ack_frequency_config(Some(acknowledgements))
        .mtu_discovery_config(Some(discovery));
    Ok(Arc::new(config))
}

fn link((send, recv): (SendStream, RecvStream), peer: SocketAddr) -> Link {
    // Closing a connection may send nothing while its congestion window is full. This keeps it open
    // until the peer has the end of the stream.
    tokio::spawn(send.stopped());
    Link::new(Outgoing::Quic(send), Incoming::Quic(recv), peer)
}

fn explain(error: ConnectionError) -> anyhow::Error {
    let code = match &error {
        ConnectionError::TransportError(local) => local.code,
        ConnectionError::ConnectionClosed(remote) => remote.error_code,
        _ => return error.into(),
    };
    let rejected = |&alert| TransportErrorCode::crypto(u8::from(alert)) == code;
    if CERTIFICATE_ALERTS.iter().any(rejected) { wrong_token() } else { error.into() }
}
