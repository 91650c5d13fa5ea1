//! Links as streaming gRPC calls, over TLS and TCP.

use std::io;
use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

use crate::admission::Admission;
use crate::link::{FRAME_BYTES, outbox};
use crate::socket::Socket;
use crate::tls::{CERTIFICATE_ALERTS, PEER_NAME, wrong_token};
use crate::wire::Frame;
use crate::wire::cluster_client::ClusterClient;
use crate::wire::cluster_server::{Cluster, ClusterServer};
use crate::{Credentials, Link, Receiver, SILENCE_LIMIT, Transport, WINDOW_BYTES};

const ALPN: &[u8] = b"h2";

pub(crate) async fn dial(peer: SocketAddr, credentials: &Credentials) -> Result<Link> {
    let socket = Socket::new(TcpStream::connect(peer).await?)?;
    let connector = TlsConnector::from(credentials.client(ALPN));
    let mut stream = Some(connector.connect(PEER_NAME.try_into()?, socket).await.map_err(explain)?);
    // The handshake is ours, so that its failure can be told apart; tonic gets the result once.
    let connected = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).context("the connection closed"))
    });
    let channel = Endpoint::from_shared(format!("http://{PEER_NAME}"))?
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES as u32)
        .http2_keep_alive_interval(SILENCE_LIMIT)
        .keep_alive_timeout(SILENCE_LIMIT)
        .connect_with_connector(connected)
        .await?;
    let (sender, queue) = outbox();
    let mut client = ClusterClient::new(channel).max_decoding_message_size(FRAME_BYTES);
    let frames = client.open(ReceiverStream::new(queue)).await.map_err(broken)?.into_inner();
    Ok(Link { sender, receiver: receiver(frames), peer, transport: Transport::Grpc })
}

pub(crate) async fn serve(listener: TcpListener, credentials: Credentials, admission: Admission) {
    let acceptor = TlsAcceptor::from(credentials.server(ALPN));
    let (secured, streams) = mpsc::channel(1);
    let accept = async {
        loop {
            let Ok((socket, peer)) = listener.accept().await else {
                // Out of descriptors, most likely; spinning would not free any.
                tokio::time::sleep(SILENCE_LIMIT / 100).await;
                continue;
            };
            let (acceptor, secured) = (acceptor.clone(), secured.clone());
            admission.admit(peer, async move {
                let stream = acceptor.accept(Socket::new(socket)?).await.map_err(explain)?;
                secured.send(io::Result::Ok(stream)).await.map_err(|_| anyhow!("shutting down"))
            });
            // Lets a dropped handshake close its socket, and a worker's go on, during a burst.
            tokio::task::yield_now().await;
        }
    };
    let service =
        ClusterServer::new(Service(admission.clone())).max_decoding_message_size(FRAME_BYTES);
    let server = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES as u32)
        .max_concurrent_streams(1)
        .http2_keepalive_interval(Some(SILENCE_LIMIT))
        .http2_keepalive_timeout(Some(SILENCE_LIMIT))
        .serve_with_incoming(service, ReceiverStream::new(streams));
    tokio::select! {
        () = accept => {}
        Err(error) = server => tracing::error!("the cluster's gRPC server stopped: {error}"),
    }
}

struct Service(Admission);

#[tonic::async_trait]
impl Cluster for Service {
    type OpenStream = BoxStream<'static, Result<Frame, Status>>;

    async fn open(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Self::OpenStream>, Status> {
        let peer = request.remote_addr().ok_or_else(|| Status::aborted("the connection closed"))?;
        let (sender, queue) = outbox();
        let receiver = receiver(request.into_inner());
        self.0.enter(Link { sender, receiver, peer, transport: Transport::Grpc }).await;
        Ok(Response::new(ReceiverStream::new(queue).map(Ok).boxed()))
    }
}

fn receiver(frames: Streaming<Frame>) -> Receiver {
    Receiver::new(frames.map(|frame| frame.map_err(broken)).boxed())
}

fn broken(status: Status) -> anyhow::Error {
    tracing::debug!("gRPC stream ended: {status:?}");
    match status.code() {
        tonic::Code::OutOfRange => anyhow!("the peer sent a frame over {FRAME_BYTES} bytes"),
        _ => anyhow!("the connection broke"),
    }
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
