//! Background processes that tests can watch, signal and outlive.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{Outcome, Sandbox, bits, fixture};

pub const TOKEN: &str = "a token of thirty-two characters";
pub const TRANSPORTS: [&str; 2] = ["grpc", "quic"];
/// Makes a worker take many seconds over a tiny model, so that a test can step in mid-answer.
pub const SLOW: [&str; 4] = ["--cap", "0", "--disk-limit", "0.1"];
/// Only a test that has already failed waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Machines that share a token and a model.
pub struct Lan {
    pub sandbox: Sandbox,
    pub model: PathBuf,
    started: AtomicUsize,
}

impl Lan {
    pub fn new(model: PathBuf) -> Self {
        Self { sandbox: Sandbox::new(), model, started: AtomicUsize::new(0) }
    }

    pub fn coli<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> Command {
        let mut command = self.sandbox.coli(args);
        command.env("COLI_CLUSTER_TOKEN", TOKEN);
        command
    }

    pub fn start(&self, command: &mut Command) -> Process {
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] =
            ["out", "log"].map(|kind| self.sandbox.path(&format!("{number}.{kind}")));
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Process { child: RefCell::new(command.spawn().unwrap()), stdout, stderr }
    }

    /// `coli score`, which waits for `workers` and leaves the experts to them.
    pub fn coordinator(&self, workers: usize, engine: &[&str]) -> Coordinator<'_> {
        self.listen(
            "127.0.0.1:0",
            &["--no-local-experts", "--min-workers", &workers.to_string()],
            engine,
        )
    }

    /// The run that it is compared with has the `engine` flags alone.
    pub fn listen(&self, address: &str, cluster: &[&str], engine: &[&str]) -> Coordinator<'_> {
        self.listen_with(&self.model, address, cluster, engine)
    }

    /// As [`Self::listen`], reading `model` in place of the complete one.
    pub fn listen_with(
        &self,
        model: &Path,
        address: &str,
        cluster: &[&str],
        engine: &[&str],
    ) -> Coordinator<'_> {
        let expected = bits(&self.sandbox.logits(&self.model, engine));
        fs::remove_file(self.sandbox.path("logits.f32")).unwrap();
        let mut score = self.sandbox.score(model, &self.model.join("tokens.json"));
        score.env("COLI_CLUSTER_TOKEN", TOKEN).args([
            "--threads",
            "1",
            "--cluster-listen",
            address,
        ]);
        let process = self.start(score.args(cluster).args(engine));
        let line = process.logs("cluster listening on ");
        let address = line.rsplit(' ').next().unwrap().to_owned();
        Coordinator { lan: self, process, address, expected }
    }

    /// The records in a worker's store, in order of name.
    pub fn records(&self, worker: &str) -> Vec<PathBuf> {
        let inside = |folder: PathBuf| {
            fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path())
        };
        let mut records: Vec<_> =
            inside(self.sandbox.path(worker).join("experts-v1")).flat_map(inside).collect();
        records.retain(|path| path.extension() == Some("record".as_ref()));
        records.sort();
        records
    }
}

impl Default for Lan {
    fn default() -> Self {
        Self::new(fixture("granitemoe"))
    }
}

pub struct Coordinator<'a> {
    lan: &'a Lan,
    pub process: Process,
    pub address: String,
    expected: Vec<u32>,
}

impl Coordinator<'_> {
    /// A worker with this name, whose store is the sandbox's folder of that name.
    pub fn worker(&self, name: &str) -> Command {
        let store = name.replace('\n', "");
        self.lan.coli([
            "worker",
            "--threads",
            "1",
            "--coordinator",
            &self.address,
            "--name",
            name,
            "--store",
            &store,
        ])
    }

    pub fn status(&self) -> Value {
        self.lan.coli(["cluster", "status", "--json", "--coordinator", &self.address]).json()
    }

    /// Returns once the named worker has answered a call, and so the answer is under way.
    #[cfg(unix)]
    pub fn is_served_by(&self, name: &str) {
        eventually("a worker's first answer", || {
            let serves = |worker: &Value| worker["name"] == name && worker["expert_calls"] != 0;
            self.status()["workers"].as_array()?.iter().any(serves).then_some(())
        });
    }

    /// Waits for its end, compares it with a single process, and returns its `stats`.
    #[track_caller]
    pub fn gives_the_same_logits(mut self) -> Value {
        let stats = self.process.json()["stats"].take();
        assert!(bits(&self.lan.sandbox.written_logits()) == self.expected, "the logits differ");
        stats
    }
}

/// Killed when dropped.
pub struct Process {
    child: RefCell<Child>,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    #[cfg(unix)]
    pub fn id(&self) -> u32 {
        self.child.borrow().id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    /// Waits for a whole line with this phrase.
    #[track_caller]
    pub fn logs(&self, phrase: &str) -> String {
        eventually(phrase, || {
            let (has_ended, log) =
                (self.child.borrow_mut().try_wait().unwrap().is_some(), self.log());
            let is_it = |line: &&str| line.contains(phrase) && line.ends_with('\n');
            let found = log.split_inclusive('\n').find(is_it);
            assert!(found.is_some() || !has_ended, "it ended without saying {phrase:?}");
            found.map(|line| line.trim_end().to_owned())
        })
    }

    /// Returns its log.
    #[track_caller]
    pub fn exits_with(&mut self, code: i32) -> String {
        let status = eventually("a process to end", || self.child.get_mut().try_wait().unwrap());
        assert!(status.code() == Some(code) && !self.log().contains("panicked"), "{status}");
        self.log()
    }

    /// Waits for its success, and returns what it printed.
    #[track_caller]
    pub fn json(&mut self) -> Value {
        self.exits_with(0);
        crate::support::read_json(&self.stdout)
    }

    /// `name` is as `kill` knows it.
    #[cfg(unix)]
    pub fn signal(&self, name: &str) {
        let script = format!("kill -{name} {}", self.id());
        Command::new("sh").args(["-c", &script]).succeeds();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.get_mut().kill().ok();
        self.child.get_mut().wait().ok();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.stderr.display(), self.log());
        }
    }
}
