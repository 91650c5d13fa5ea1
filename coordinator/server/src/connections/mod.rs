//! Accepts connections, up to a cap, and closes those whose clients stall.
//!
//! Only time spent waiting for the client counts, so a slow model's reply is never cut.

mod activity;
mod socket;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::limits::{BUFFER_BYTES, Limits};
use activity::Activity;
use socket::Socket;

/// A connection that has had less time than this to send its request is not closed to make room.
const GRACE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(20);

struct Connection {
    task: JoinHandle<()>,
    activity: Arc<Activity>,
}

/// Serves `router` until `shutdown` completes and the open replies have ended.
pub async fn serve(
    mut listener: TcpListener,
    router: Router,
    limits: Limits,
    shutdown: impl Future<Output = ()>,
) {
    let (stop, stopping) = watch::channel(());
    let accepting = async move {
        let mut open = Vec::new();
        loop {
            // Unlike the listener's own method, this one waits out errors.
            let (stream, _) = Listener::accept(&mut listener).await;
            make_room(&mut open, limits.connections).await;
            let activity = Activity::new();
            let served = run(stream, router.clone(), limits, activity.clone(), stopping.clone());
            open.push(Connection { task: tokio::spawn(served), activity });
        }
    };
    tokio::select! {
        () = shutdown => {}
        () = accepting => {}
    }
    stop.send_replace(());
    stop.closed().await;
}

/// Waits until fewer than `cap` connections are open. The one that has longest kept the server
/// waiting is closed if need be, so that idle sockets cannot lock others out.
async fn make_room(open: &mut Vec<Connection>, cap: usize) {
    loop {
        open.retain(|connection| !connection.task.is_finished());
        if open.len() < cap {
            return;
        }
        let waits = open.iter().map(|connection| connection.activity.waited()).enumerate();
        match waits.max_by_key(|&(_, waited)| waited) {
            Some((index, waited)) if waited > GRACE => open.swap_remove(index).task.abort(),
            _ => tokio::time::sleep(RETRY).await,
        }
    }
}

async fn run(
    stream: TcpStream,
    router: Router,
    limits: Limits,
    activity: Arc<Activity>,
    mut stopping: watch::Receiver<()>,
) {
    // Each token is a small write, which Nagle's algorithm would hold back.
    let _ = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |request: Request<Incoming>| {
        let response = router.call(request.map(|body| activity.watch_request(body)));
        let activity = activity.clone();
        async move { response.await.map(|sent| sent.map(|body| activity.watch_response(body))) }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(limits.idle_timeout)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(Socket::new(stream, limits.write_timeout)), service);
    let mut connection = std::pin::pin!(connection);
    // An error here is the client's doing, and ends only its own connection.
    tokio::select! {
        _ = &mut connection => return,
        _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

#[cfg(test)]
mod tests {
    use std::io;

    use axum::body::Body;
    use axum::routing::get;
    use futures_util::{StreamExt, stream};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::mpsc;

    use super::*;

    const SHORT: Duration = Duration::from_millis(200);
    const NEVER: Duration = Duration::from_secs(3600);

    fn limits(connections: usize, timeout: Duration) -> Limits {
        Limits {
            connections,
            idle_timeout: timeout,
            write_timeout: timeout,
            ..Limits::new(0, 0, 0)
        }
    }

    /// Starts a server, and returns a function that connects to it and sends some text.
    async fn start(router: Router, limits: Limits) -> impl AsyncFn(&str) -> TcpStream {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, router, limits, std::future::pending()));
        async move |text: &str| {
            let mut socket = TcpStream::connect(address).await.unwrap();
            socket.write_all(text.as_bytes()).await.unwrap();
            socket
        }
    }

    /// What comes before the server closes the connection.
    async fn until_closed(mut socket: TcpStream) -> String {
        let mut text = String::new();
        let read = tokio::time::timeout(Duration::from_secs(60), socket.read_to_string(&mut text));
        drop(read.await.expect("the connection was left open"));
        text
    }

    #[tokio::test]
    async fn silent_sockets_are_closed_but_a_slow_reply_is_not() {
        let slow = get(async || {
            tokio::time::sleep(3 * SHORT).await;
            "at last"
        });
        let connect = start(Router::new().route("/", slow), limits(8, SHORT)).await;
        assert_eq!(until_closed(connect("").await).await, "");
        assert!(!until_closed(connect("GET / HTTP/1.1\r\nHo").await).await.contains("200"));
        assert!(until_closed(connect("GET / HTTP/1.1\r\n\r\n").await).await.ends_with("at last"));
    }

    #[tokio::test]
    async fn a_reply_that_nobody_reads_is_dropped() {
        let (alive, mut dropped) = mpsc::channel::<()>(1);
        let alive = Arc::new(parking_lot::Mutex::new(Some(alive)));
        let endless = get(async move || {
            let parts = stream::repeat(alive.lock().take());
            Body::from_stream(parts.map(|_| io::Result::Ok(vec![0; BUFFER_BYTES])))
        });
        let connect = start(Router::new().route("/", endless), limits(8, SHORT)).await;
        let _unread = connect("GET / HTTP/1.1\r\n\r\n").await;
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), dropped.recv()).await, Ok(None));
    }

    #[tokio::test]
    async fn at_the_cap_an_idle_socket_gives_way_and_a_busy_one_does_not() {
        let release = Arc::new(tokio::sync::Notify::new());
        let released = release.clone();
        let router = Router::new()
            .route("/wait", get(async move || released.notified().await))
            .route("/release", get(async move || release.notify_one()));
        let connect = start(router, limits(2, NEVER)).await;
        let busy = connect("GET /wait HTTP/1.0\r\n\r\n").await;
        let idle = connect("").await;
        assert!(until_closed(connect("GET /release HTTP/1.0\r\n\r\n").await).await.contains("200"));
        assert_eq!(until_closed(idle).await, "");
        assert!(until_closed(busy).await.contains("200"));
    }
}
