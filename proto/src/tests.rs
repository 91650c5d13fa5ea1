//! Both transports, through real sockets on loopback.

use bytes::Bytes;

use super::*;
use crate::wire::{Call, Hello, Ping, Purpose};

const TRANSPORTS: [Transport; 2] = [Transport::Grpc, Transport::Quic];

fn token(letter: &str) -> Token {
    Token::new(&letter.repeat(32)).unwrap()
}

async fn listener_and_dialer(transport: Transport) -> (Listener, Dialer) {
    let credentials = || Credentials::new(&token("a")).unwrap();
    let listener = Listener::bind("127.0.0.1:0", &credentials()).await.unwrap();
    let address = listener.address().to_string();
    (listener, Dialer { address, transport, credentials: credentials(), numerics: 3 })
}

/// The listener, then the dialling and the accepted end.
async fn connected(transport: Transport) -> (Listener, Link, Link) {
    let (mut listener, dialer) = listener_and_dialer(transport).await;
    let hello = Hello {
        protocol: PROTOCOL_VERSION,
        numerics: 3,
        purpose: Purpose::Calls.into(),
        session: 7,
    };
    let near = dialer.dial(Purpose::Calls, 7).await.unwrap();
    let mut far = listener.accept().await.unwrap();
    assert_eq!(far.receiver.recv().await.unwrap(), Message::Hello(hello));
    assert_eq!(far.transport, transport);
    (listener, near, far)
}

fn call_of(bytes: usize) -> Message {
    let input: Bytes = (0..bytes).map(|index| (index % 251) as u8).collect();
    Message::Call(Call { id: bytes as u64, input, ..Call::default() })
}

#[tokio::test]
async fn messages_of_any_size_arrive_whole_and_in_order() {
    for transport in TRANSPORTS {
        let (_listener, mut near, mut far) = connected(transport).await;
        let sizes = [0, PAYLOAD_BYTES, PAYLOAD_BYTES + 20_000, 6 << 20, 1];
        let send = async {
            for size in sizes {
                far.sender.send(call_of(size)).await.unwrap();
            }
        };
        let receive = async {
            for size in sizes {
                assert!(near.receiver.recv().await.unwrap() == call_of(size), "{transport} {size}");
            }
        };
        tokio::join!(send, receive);
    }
}

#[tokio::test]
async fn a_sender_waits_for_a_peer_that_does_not_read() {
    for transport in TRANSPORTS {
        let (_listener, mut near, _far) = connected(transport).await;
        let (message, mut sent) = (call_of(1 << 20), 0);
        let pause = Duration::from_millis(100);
        while tokio::time::timeout(pause, near.sender.send(message.clone())).await.is_ok() {
            sent += 1;
            assert!(sent < 12, "{transport}");
        }
    }
}

#[tokio::test]
async fn a_grpc_library_can_open_a_link() {
    let (mut listener, dialer) = listener_and_dialer(Transport::Grpc).await;
    let (address, tls) = (listener.address(), dialer.credentials.client(grpc::ALPN));
    let connect = tower::service_fn(move |_| {
        let connector = tokio_rustls::TlsConnector::from(tls.clone());
        async move {
            let socket = tokio::net::TcpStream::connect(address).await?;
            let stream = connector.connect(tls::PEER_NAME.try_into().unwrap(), socket).await;
            stream.map(hyper_util::rt::TokioIo::new)
        }
    });
    let endpoint = tonic::transport::Endpoint::from_static("http://cluster.coli.invalid");
    let mut client =
        tonic::client::Grpc::new(endpoint.connect_with_connector(connect).await.unwrap());
    client.ready().await.unwrap();
    let frame = wire::Frame { message: Some(call_of(100_000)) };
    let request = tonic::Request::new(tokio_stream::iter([frame.clone()]));
    let codec = tonic_prost::ProstCodec::<wire::Frame, wire::Frame>::default();
    let mut replies =
        client.streaming(request, grpc::METHOD.parse().unwrap(), codec).await.unwrap();
    let mut far = listener.accept().await.unwrap();
    let message = far.receiver.recv().await.unwrap();
    far.sender.send(message).await.unwrap();
    assert!(replies.get_mut().message().await.unwrap() == Some(frame));
}

#[tokio::test]
async fn a_message_over_the_limit_is_an_error() {
    for transport in TRANSPORTS {
        let (_listener, mut near, mut far) = connected(transport).await;
        far.receiver.set_limit(300_000);
        near.sender.send(call_of(600_000)).await.unwrap();
        let error = far.receiver.recv().await.unwrap_err();
        assert!(error.to_string().contains("over 300000 bytes"), "{error}");
    }
}

#[tokio::test]
async fn another_token_is_refused_by_name() {
    for transport in TRANSPORTS {
        let (_listener, mut dialer) = listener_and_dialer(transport).await;
        dialer.credentials = Credentials::new(&token("b")).unwrap();
        let error = dialer.dial(Purpose::Control, 0).await.err().unwrap();
        assert!(error.is::<Refused>() && error.to_string().contains("token"), "{error:#}");
    }
}

#[tokio::test]
async fn a_peer_without_a_certificate_gets_no_link() {
    for transport in TRANSPORTS {
        let (mut listener, mut dialer) = listener_and_dialer(transport).await;
        dialer.credentials = Credentials::anonymous(&token("a"));
        let attempt = async { dialer.dial(Purpose::Control, 0).await?.receiver.recv().await };
        tokio::select! {
            outcome = attempt => assert!(outcome.is_err()),
            _ = listener.accept() => panic!("{transport} let a stranger in"),
        }
    }
}

#[tokio::test]
async fn a_refusal_reaches_the_peer_as_printable_text() {
    for transport in TRANSPORTS {
        let (_listener, mut near, far) = connected(transport).await;
        let hear = async move {
            let error = near.receiver.recv().await.unwrap_err();
            drop(near);
            error
        };
        let ((), error) = tokio::join!(far.refuse("wrong\n\x1bmodel"), hear);
        assert_eq!(error.downcast::<Refused>().unwrap().0, "wrong  model");
    }
}

#[test]
fn tasks_run_while_the_reactors_owner_is_away() {
    for transport in TRANSPORTS {
        let reactor = Reactor::new().unwrap();
        let (_listener, mut near, mut far) = reactor.block_on(connected(transport));
        let (echoed, has_echoed) = std::sync::mpsc::channel();
        reactor.handle().spawn(async move {
            while let Ok(message) = far.receiver.recv().await {
                far.sender.send(message).await.unwrap();
                echoed.send(()).unwrap();
            }
        });
        for stamp in 0..20 {
            let ping = Message::Ping(Ping { stamp, ..Ping::default() });
            reactor.block_on(near.sender.send(ping.clone())).unwrap();
            if stamp % 2 == 0 {
                has_echoed.recv().unwrap();
            }
            assert_eq!(reactor.block_on(near.receiver.recv()).unwrap(), ping);
            has_echoed.try_recv().ok();
        }
    }
}
