//! A running server, and a client for it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::support::Sandbox;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
pub const OLLAMA_CHAT: &str = "/api/chat";
pub const CLUSTER_TOKEN: &str = "a token for tests, of 32 characters or more";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if let Some(found) = attempt() {
            return found;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("never saw {what}")
}

/// A process in the background. Dropping it is `kill -9`.
pub struct Daemon {
    pub child: Child,
    log: Arc<Mutex<String>>,
}

impl Daemon {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (stderr, log) = (child.stderr.take().unwrap(), Arc::<Mutex<String>>::default());
        let shared = log.clone();
        std::thread::spawn(move || {
            for line in BufReader::new(stderr).lines().map_while(Result::ok) {
                *shared.lock().unwrap() += &(line + "\n");
            }
        });
        Self { child, log }
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits for `phrase` in the log, and returns the word after it.
    pub fn logged_after(&self, phrase: &str) -> String {
        eventually(phrase, || {
            let log = self.log();
            assert!(!log.lines().any(|line| line.starts_with("error:")), "{log}");
            // In a JSON log, a quote ends the last word.
            Some(log.split_once(phrase)?.1.split_whitespace().next()?.split('"').next()?.to_owned())
        })
    }

    /// The bytes under a heading of the process's status, where the system has one.
    pub fn memory(&self, heading: &str) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        Some(status.split_once(heading)?.1.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    }

    #[cfg(unix)]
    pub fn send_sigterm(&self) {
        assert!(Command::new("kill").arg(self.child.id().to_string()).status().unwrap().success());
    }

    #[cfg(unix)]
    pub fn terminate(&mut self) -> ExitStatus {
        self.send_sigterm();
        eventually("the process end", || self.child.try_wait().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("{}", &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]);
        }
    }
}

pub struct Server {
    pub daemon: Daemon,
    pub url: String,
    pub client: Client,
}

impl Server {
    /// Serves the sandbox's `tiny` folder, which is made if it is missing, and waits until ready.
    pub fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        let server = Self::launch(sandbox, flags);
        server.daemon.logged_after("ready to serve");
        server
    }

    /// As [`Self::start`], but it waits only until the server listens.
    pub fn launch(sandbox: &Sandbox, flags: &[&str]) -> Self {
        Self::spawn(Self::command(sandbox, "serve").args(flags))
    }

    /// `coli serve` or `coli web` on the `tiny` folder, for [`Self::spawn`].
    pub fn command(sandbox: &Sandbox, verb: &str) -> Command {
        if !sandbox.path("tiny").exists() {
            sandbox.copy(&["granitemoe", "tiny-chat"], "tiny");
        }
        let mut command = sandbox.coli([verb, "--model", "tiny", "--port", "0", "--threads", "1"]);
        command.env("COLI_CLUSTER_TOKEN", CLUSTER_TOKEN);
        command
    }

    pub fn spawn(command: &mut Command) -> Self {
        let daemon = Daemon::start(command);
        let url = format!("http://{}", daemon.logged_after("listening on http://"));
        #[allow(deprecated, reason = "the other provider needs cmake to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Self {
            daemon,
            url,
            client: Client::builder().no_proxy().timeout(PATIENCE).build().unwrap(),
        }
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.url))
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    /// The plain reply to a request that must succeed.
    #[track_caller]
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        self.post(path).json(body).answers(200)
    }

    /// Sends a request as a streamed one, and returns once its headers are in.
    #[track_caller]
    pub fn open(&self, path: &str, body: &Value) -> Response {
        let extra = json!({ "stream": true, "stream_options": { "include_usage": true } });
        let response = self.post(path).json(&with(body, extra)).send().unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text());
        response
    }

    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        events(self.open(path, body)).collect()
    }

    pub fn scheduler(&self) -> Value {
        self.get("/health").answers(200)["scheduler"].take()
    }

    pub fn wait_until_idle(&self) {
        eventually("an idle scheduler", || {
            let status = self.scheduler();
            (status["queued"] == 0 && status["running"] == json!([])).then_some(())
        });
    }
}

pub trait Answer {
    fn answers(self, status: u16) -> Value;
}

impl Answer for RequestBuilder {
    #[track_caller]
    fn answers(self, status: u16) -> Value {
        let response = self.send().unwrap();
        let (actual, body) = (response.status(), response.text().unwrap());
        assert_eq!(actual, status, "{body}");
        serde_json::from_str(&body).unwrap()
    }
}

/// The data of each server-sent event, or each of Ollama's lines. OpenAI's closing `[DONE]` comes
/// as a string.
pub fn events(response: Response) -> impl Iterator<Item = Value> {
    let prefix = if response.url().path().starts_with("/api/") { "" } else { "data: " };
    BufReader::new(response).lines().filter_map(move |line| {
        match line.unwrap().strip_prefix(prefix)? {
            "[DONE]" => Some("[DONE]".into()),
            data => Some(serde_json::from_str(data).unwrap()),
        }
    })
}

/// The strings at `pointer` in each event, joined.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

pub fn with(body: &Value, fields: Value) -> Value {
    let mut body = body.as_object().unwrap().clone();
    body.extend(fields.as_object().unwrap().clone());
    body.into()
}

/// A seeded request of one message, which every protocol accepts.
pub fn saying(text: &str) -> Value {
    json!({
        "model": "whichever", "messages": [{ "role": "user", "content": text }], "input": text,
        "max_tokens": 12, "temperature": 1.5, "seed": 3, "ignore_eos": true,
    })
}

/// A schema with one instance, which makes even a random model say something known.
pub fn only(key: &str, value: &str) -> Value {
    let properties = json!({ key: { "const": value } });
    json!({ "type": "object", "properties": properties, "required": [key], "additionalProperties": false })
}

/// Lets a reply under a grammar reach its end, which random whitespace or thinking would put off.
pub fn to_the_end(body: &Value) -> Value {
    let whitespace = json!({ "6": -100, "7": -100, "8": -100 });
    with(
        body,
        json!({ "max_tokens": 200, "ignore_eos": false, "enable_thinking": false, "logit_bias": whitespace }),
    )
}
