//! A hub on loopback that serves one model and misbehaves on request.
//!
//! Like the real hub, it redirects requests for weights to a storage server, signs that address
//! for just the range that was asked for, and lists a gated model's hashes as asterisks.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Query;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

/// The one model that a mock hub has.
pub const MODEL: &str = "test/model";
/// An earlier name of that model, which redirects to it.
const RENAMED: &str = "test/renamed";
const PAGE_LEN: usize = 3;

/// What goes wrong with one request for weights.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Nothing goes wrong, so that a later request can be the one that fails.
    None,
    Status(u16),
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// The connection goes silent after this many bytes of the body.
    Stall(usize),
    FlipBit,
    IgnoreRange,
}

/// What the hub holds and what it has seen. Tests change it as they go.
#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// If this is set, the model is gated, and any other token has expired.
    pub token: Option<String>,
    pub faults: VecDeque<Fault>,
    /// Sizes to list in place of the true ones.
    pub claimed_sizes: BTreeMap<String, u64>,
    /// Changing this makes every storage address expire.
    pub signing_key: usize,
    /// After this many more resolves, the hub refuses all for one second.
    pub resolves_left: Option<usize>,
    limit_ends: Option<Instant>,
    /// Requests to the hub, not counting the storage server.
    pub requests: usize,
    pub resolves: usize,
    /// Resolves that the rate limit refused.
    pub over_limit: usize,
    /// Body bytes of files of weights sent so far.
    pub weight_bytes: usize,
    pub storage_saw_token: bool,
}

/// The hub and its storage server. Both stop when this is dropped.
pub struct MockHub {
    endpoint: String,
    state: Arc<Mutex<State>>,
    _runtime: Runtime,
}

impl MockHub {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let storage = runtime.block_on(serve(state.clone(), State::storage_reply))?;
        let reply = move |state: &mut State, request: &Request| state.hub_reply(request, &storage);
        let endpoint = runtime.block_on(serve(state.clone(), reply))?;
        Ok(Self { endpoint, state, _runtime: runtime })
    }

    /// Serves the files at the top of a folder.
    pub fn of_folder(folder: &Path) -> io::Result<Self> {
        let mut files = BTreeMap::new();
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            if entry.path().is_file() {
                let name = entry.file_name().to_string_lossy().into_owned();
                files.insert(name, std::fs::read(entry.path())?);
            }
        }
        Self::start(files)
    }

    /// The value for `HF_ENDPOINT`.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

struct Request {
    uri: Uri,
    query: BTreeMap<String, String>,
    headers: HeaderMap,
}

impl Request {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

/// Starts a server on a free port, and returns its address.
async fn serve(
    state: Arc<Mutex<State>>,
    reply: impl Fn(&mut State, &Request) -> Response + Clone + Send + Sync + 'static,
) -> io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = format!("http://{}", listener.local_addr()?);
    let handler = move |uri: Uri, Query(query), headers: HeaderMap| async move {
        reply(&mut state.lock(), &Request { uri, query, headers })
    };
    tokio::spawn(axum::serve(listener, Router::new().fallback(handler)).into_future());
    Ok(address)
}

impl State {
    fn hub_reply(&mut self, request: &Request, storage: &str) -> Response {
        self.requests += 1;
        if request.uri.path().contains(RENAMED) {
            let target = request.uri.to_string().replace(RENAMED, MODEL);
            return Redirect::temporary(&target).into_response();
        }
        let token = request.header("authorization").and_then(|text| text.strip_prefix("Bearer "));
        let has_access = self.token.is_none() || token == self.token.as_deref();
        if !has_access && token.is_some() {
            let message = [("x-error-message", "Invalid credentials in Authorization header")];
            return (StatusCode::UNAUTHORIZED, message).into_response();
        }
        let refusal = |status: StatusCode, code| (status, [("x-error-code", code)]).into_response();
        let route = request.uri.path().split_once(MODEL).map_or("", |(_, route)| route);
        match route.splitn(4, '/').collect::<Vec<_>>()[..] {
            ["", "revision", _] => {
                let hashes: String = self.files.values().map(|bytes| git_hash(bytes)).collect();
                Json(json!({ "sha": git_hash(hashes.as_bytes()) })).into_response()
            }
            ["", "tree", _] => self.tree_page(request, has_access),
            ["", "resolve", ..] if !has_access => refusal(StatusCode::UNAUTHORIZED, "GatedRepo"),
            ["", "resolve", _, name] => self.resolve(request, name, storage),
            _ => refusal(StatusCode::NOT_FOUND, "RepoNotFound"),
        }
    }

    fn tree_page(&self, request: &Request, has_access: bool) -> Response {
        let start = request.query.get("cursor").map_or(0, |cursor| cursor.parse().unwrap());
        let item = |(name, bytes): (&String, &Vec<u8>)| {
            let size = self.claimed_sizes.get(name).copied().unwrap_or(bytes.len() as u64);
            let sha256 = || if has_access { hex_digest(&SHA256, bytes) } else { "*".repeat(64) };
            let lfs = is_weights(name).then(|| json!({ "oid": sha256() }));
            json!({ "type": "file", "path": name, "size": size, "oid": git_hash(bytes), "lfs": lfs })
        };
        let items: Vec<_> = self.files.iter().skip(start).take(PAGE_LEN).map(item).collect();
        let next = start + PAGE_LEN;
        let link = [("link", format!("<?cursor={next}>; rel=\"next\""))];
        ((next < self.files.len()).then_some(link), Json(items)).into_response()
    }

    fn resolve(&mut self, request: &Request, name: &str, storage: &str) -> Response {
        const USED_UP: [(&str, &str); 1] = [("ratelimit", r#""resolvers";r=0;t=1"#)];
        self.resolves += 1;
        let now = Instant::now();
        let was_last = self.resolves_left == Some(1);
        if self.resolves_left.is_some_and(|left| left <= 1) {
            self.limit_ends = Some(now + Duration::from_secs(1));
        }
        self.resolves_left = self.resolves_left.filter(|&left| left > 1).map(|left| left - 1);
        if !was_last && self.limit_ends.is_some_and(|end| now < end) {
            self.over_limit += 1;
            return (StatusCode::TOO_MANY_REQUESTS, USED_UP).into_response();
        }
        let (key, range) = (self.signing_key, request.header("range"));
        let reply = if is_weights(name) {
            let signed = format!("{storage}/{name}?key={key}&range={}", range.unwrap_or("any"));
            Redirect::temporary(&signed).into_response()
        } else {
            self.file_reply(name, range, Fault::None)
        };
        (was_last.then_some(USED_UP), reply).into_response()
    }

    fn storage_reply(&mut self, request: &Request) -> Response {
        self.storage_saw_token |= request.header("authorization").is_some();
        let (range, signed) = (request.header("range"), &*request.query["range"]);
        if request.query["key"] != self.signing_key.to_string()
            || (signed != "any" && Some(signed) != range)
        {
            return StatusCode::FORBIDDEN.into_response();
        }
        match self.faults.pop_front().unwrap_or(Fault::None) {
            Fault::Status(status) => StatusCode::from_u16(status).unwrap().into_response(),
            fault => self.file_reply(&request.uri.path()[1..], range, fault),
        }
    }

    fn file_reply(&mut self, name: &str, range: Option<&str>, fault: Fault) -> Response {
        let Some(file) = self.files.get(name) else { return StatusCode::NOT_FOUND.into_response() };
        let bounds = range.filter(|_| !matches!(fault, Fault::IgnoreRange)).and_then(|range| {
            let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
            Some((first.parse::<usize>().ok()?, last.parse::<usize>().ok()?))
        });
        let (mut reply, mut bytes) = (Response::builder(), &file[..]);
        if let Some((first, last)) = bounds {
            let range = format!("bytes {first}-{last}/{}", file.len());
            reply = reply.status(StatusCode::PARTIAL_CONTENT).header("content-range", range);
            bytes = &file[first..=last];
        }
        let mut sent = bytes.to_vec();
        match fault {
            Fault::Cut(len) | Fault::Stall(len) => sent.truncate(len),
            Fault::FlipBit => sent[0] ^= 1,
            _ => {}
        }
        self.weight_bytes += if is_weights(name) { sent.len() } else { 0 };
        let body = if sent.len() < bytes.len() { broken_body(sent, fault) } else { sent.into() };
        reply.header("content-length", bytes.len()).body(body).unwrap()
    }
}

fn broken_body(start: Vec<u8>, fault: Fault) -> Body {
    let ending = async move {
        if let Fault::Stall(_) = fault {
            std::future::pending::<()>().await;
        }
        // The server sends what it has only while the body is waiting.
        tokio::task::yield_now().await;
        Err(io::Error::other("the connection is cut"))
    };
    Body::from_stream(stream::iter([Ok(start)]).chain(stream::once(ending)))
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

fn git_hash(bytes: &[u8]) -> String {
    let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    hex_digest(&SHA1_FOR_LEGACY_USE_ONLY, &object)
}

fn hex_digest(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
