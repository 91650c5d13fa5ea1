//! A hub on loopback that serves one model and misbehaves on request.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use ring::digest;
use serde_json::json;

use crate::Settings;
use crate::download::{git_blob_hash, hex};

/// The one model that a mock hub has.
pub const MODEL: &str = "test/model";
const PAGE_LEN: usize = 3;

/// What goes wrong with one request for weights.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Nothing, so that a later request can be the one that fails.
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
    /// The token that the hub demands, if any.
    pub token: Option<String>,
    pub faults: VecDeque<Fault>,
    /// Sizes to list in place of the true ones.
    pub claimed_sizes: BTreeMap<String, u64>,
    pub requests: usize,
    /// Body bytes of `.safetensors` files sent so far.
    pub weight_bytes: usize,
    pub storage_saw_token: bool,
}

/// Like the real hub, it redirects requests for weights to a second server.
pub struct MockHub {
    endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> io::Result<Self> {
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let storage = listen(&state, storage_reply)?;
        let endpoint = listen(&state, move |state, request| hub_reply(state, request, &storage))?;
        Ok(Self { endpoint, state })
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

    /// Settings for a client of this hub that retries without delay.
    pub fn settings(&self, cache: &Path) -> Settings {
        Settings {
            endpoint: self.endpoint.clone(),
            token: None,
            cache: cache.to_owned(),
            offline: false,
            timeout: Duration::from_secs(30),
            backoff: Duration::from_millis(1),
        }
    }
}

struct Request {
    path: String,
    query: String,
    headers: BTreeMap<String, String>,
}

struct Reply {
    status: u16,
    header: String,
    body: Vec<u8>,
    fault: Fault,
}

impl Reply {
    fn new(status: u16, header: String, body: impl Into<Vec<u8>>) -> Self {
        Self { status, header, body: body.into(), fault: Fault::None }
    }

    fn sent_len(&self) -> usize {
        match self.fault {
            Fault::Cut(len) | Fault::Stall(len) => len.min(self.body.len()),
            _ => self.body.len(),
        }
    }
}

fn listen(
    state: &Arc<Mutex<State>>,
    reply: impl Fn(&mut State, &Request) -> Reply + Clone + Send + 'static,
) -> io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = format!("http://{}", listener.local_addr()?);
    let state = state.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (state, reply) = (state.clone(), reply.clone());
            std::thread::spawn(move || serve(stream, |request| reply(&mut state.lock(), request)));
        }
    });
    Ok(address)
}

fn serve(mut stream: TcpStream, reply: impl Fn(&Request) -> Reply) -> io::Result<()> {
    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let first = lines.next().unwrap_or_default();
    let target = first.split(' ').nth(1).unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let headers = lines
        .map_while(|line| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.to_owned())))
        .collect();
    let reply = reply(&Request { path: path.to_owned(), query: query.to_owned(), headers });
    let (status, header, len) = (reply.status, &reply.header, reply.body.len());
    let head =
        format!("HTTP/1.1 {status} \r\n{header}connection: close\r\ncontent-length: {len}\r\n\r\n");
    stream.write_all(&[head.as_bytes(), &reply.body[..reply.sent_len()]].concat())?;
    if let Fault::Stall(_) = reply.fault {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors")
}

fn git_hash(bytes: &[u8]) -> String {
    let mut hash = git_blob_hash(bytes.len() as u64);
    hash.update(bytes);
    hex(hash.finish())
}

fn hub_reply(state: &mut State, request: &Request, storage: &str) -> Reply {
    state.requests += 1;
    let expected = state.token.as_ref().map(|token| format!("Bearer {token}"));
    if expected.is_some() && request.headers.get("authorization") != expected.as_ref() {
        return Reply::new(401, "x-error-code: GatedRepo\r\n".into(), "");
    }
    let route = request.path.split_once(MODEL).map_or("", |(_, route)| route);
    match route.splitn(4, '/').collect::<Vec<_>>()[..] {
        ["", "revision", _] => {
            let hashes: String = state.files.values().map(|bytes| git_hash(bytes)).collect();
            let commit = git_hash(hashes.as_bytes());
            Reply::new(200, String::new(), json!({ "sha": commit }).to_string())
        }
        ["", "tree", _] => tree_page(state, &request.query),
        ["", "resolve", _, name] if is_weights(name) => {
            Reply::new(302, format!("location: {storage}/{name}\r\n"), "")
        }
        ["", "resolve", _, name] => file_reply(state, name, request.headers.get("range")),
        _ => Reply::new(404, "x-error-code: RepoNotFound\r\n".into(), ""),
    }
}

fn tree_page(state: &State, query: &str) -> Reply {
    let start = query.strip_prefix("cursor=").and_then(|text| text.parse().ok()).unwrap_or(0);
    let item = |(name, bytes): (&String, &Vec<u8>)| {
        let size = state.claimed_sizes.get(name).copied().unwrap_or(bytes.len() as u64);
        let sha256 = || json!({ "oid": hex(digest::digest(&digest::SHA256, bytes)) });
        let lfs = is_weights(name).then(sha256);
        json!({ "type": "file", "path": name, "size": size, "oid": git_hash(bytes), "lfs": lfs })
    };
    let items: Vec<_> = state.files.iter().skip(start).take(PAGE_LEN).map(item).collect();
    let next = start + PAGE_LEN;
    let link =
        (next < state.files.len()).then(|| format!("link: <?cursor={next}>; rel=\"next\"\r\n"));
    Reply::new(200, link.unwrap_or_default(), json!(items).to_string())
}

fn storage_reply(state: &mut State, request: &Request) -> Reply {
    state.storage_saw_token |= request.headers.contains_key("authorization");
    let fault = state.faults.pop_front().unwrap_or(Fault::None);
    let range = request.headers.get("range").filter(|_| !matches!(fault, Fault::IgnoreRange));
    let mut reply = Reply { fault, ..file_reply(state, &request.path[1..], range) };
    match fault {
        Fault::Status(status) => return Reply::new(status, "retry-after: 0\r\n".into(), ""),
        Fault::FlipBit => reply.body[0] ^= 1,
        _ => {}
    }
    state.weight_bytes += reply.sent_len();
    reply
}

fn file_reply(state: &State, name: &str, range: Option<&String>) -> Reply {
    let Some(bytes) = state.files.get(name) else {
        return Reply::new(404, String::new(), "");
    };
    let bounds = range.and_then(|range| {
        let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
        Some((first.parse::<usize>().ok()?, last.parse::<usize>().ok()?))
    });
    match bounds {
        Some((first, last)) => {
            let header = format!("content-range: bytes {first}-{last}/{}\r\n", bytes.len());
            Reply::new(206, header, &bytes[first..=last])
        }
        None => Reply::new(200, String::new(), &bytes[..]),
    }
}
