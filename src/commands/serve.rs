//! `coli serve`: the HTTP API. It listens first and loads second, so it never looks dead.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use coli_engine::Engine;
use coli_engine::scheduler::{self, Scheduler, Spill, Turn};
use coli_server::{Access, Limits, Observer, Server};
use coli_store::budget::default_ceiling;
use coli_text::TextModel;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::stop::{self, Stop};
use crate::answer::local::best_explanation;
use crate::cluster_options::Link;
use crate::options::EngineArgs;
use crate::quantity::amount;

/// How long clients get to read their last events when the server stops.
const FAREWELL: Duration = Duration::from_secs(2);
/// The lowest limit on open files that systems come with.
const FEWEST_DESCRIPTORS: u64 = 256;
/// Templates and grammars recurse as deep as a request's JSON nests.
const STACK_BYTES: usize = 16 << 20;

#[derive(Clone, clap::Args)]
#[group(id = "serve")]
pub struct Args {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    name: Option<String>,
    /// The address to listen on; one beyond loopback needs --api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The key that clients must send
    #[arg(long, env = "COLI_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Listen beyond loopback without a key
    #[arg(long, env = "COLI_ALLOW_INSECURE_BIND", value_parser = BoolishValueParser::new())]
    allow_insecure_bind: bool,
    /// A name that clients reach this server by, or *; may be repeated
    #[arg(long, env = "COLI_ALLOWED_HOSTS", value_delimiter = ',', value_name = "NAME")]
    allowed_host: Vec<String>,
    /// The origin of a web page that may call the API, or *; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "ORIGIN")]
    cors_origin: Vec<String>,
    /// The model's name in the API [default: its hub id, or the name of its folder or file]
    #[arg(long, env = "COLI_MODEL_ID", value_name = "ID")]
    model_id: Option<String>,
    /// The longest reply, in tokens
    #[arg(long, value_name = "N", default_value_t = 32768, value_parser = at_least_one())]
    ngen: usize,
    /// Replies computed together, memory permitting
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    #[arg(default_value_t = scheduler::Config::MAX_RUNNING)]
    max_running: usize,
    /// Replies that may wait beyond those; further ones get 429
    #[arg(long, env = "COLI_MAX_QUEUE", value_name = "N")]
    #[arg(default_value_t = scheduler::Config::MAX_QUEUE)]
    max_queue: usize,
    /// How long a reply may wait in the queue
    #[arg(long, env = "COLI_QUEUE_TIMEOUT", value_name = "SECONDS")]
    #[arg(default_value_t = scheduler::Config::QUEUE_TIMEOUT.as_secs())]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    queue_timeout: u64,
    /// How long open replies may go on after SIGTERM
    #[arg(long, env = "COLI_DRAIN_TIMEOUT", value_name = "SECONDS", default_value_t = 30)]
    drain_timeout: u64,
    /// Room in the state folder for this model's saved prefixes; 0 writes none
    #[arg(long, value_name = "GB", value_parser = amount)]
    #[arg(default_value_t = Spill::DEFAULT_MAX_BYTES as f64 / 1e9)]
    prefix_disk: f64,
    #[command(flatten)]
    engine: EngineArgs,
}

fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

pub fn run(args: Args) -> Result<()> {
    run_with(args, |_| {})
}

/// As [`run`], telling `listening` the address before the model starts to load.
pub fn run_with(mut args: Args, listening: impl FnOnce(SocketAddr)) -> Result<()> {
    args.engine.model.prefer(args.name.take());
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // A thread that finds work wakes another, and each wake-up takes a core from the model.
    let runtime = runtime.worker_threads(1).thread_stack_size(STACK_BYTES).enable_all().build()?;
    let outcome = runtime.block_on(serve(args, listening));
    // A load that a signal interrupted is not waited for.
    runtime.shutdown_background();
    outcome.map(drop)
}

/// Serves until a signal comes. The engine is returned to be dropped outside the runtime, since
/// a cluster has a runtime of its own.
async fn serve(args: Args, listening: impl FnOnce(SocketAddr)) -> Result<Option<Arc<Engine>>> {
    let mut signal = Box::pin(stop::signal()?);
    let drain_timeout = Duration::from_secs(args.drain_timeout);
    let config = args.server_config();
    let reserved = config.limits.reserved_bytes();
    let listener = args.listen(config.access.api_key.is_some()).await?;
    let address = listener.local_addr()?;
    tracing::info!("listening on http://{address}");
    listening(address);
    let (server, observer) = (Server::new(config), Arc::<Observer>::default());
    let (close, closing) = oneshot::channel::<()>();
    let closing = async { drop(closing.await) };
    let mut http =
        tokio::spawn(coli_server::serve(listener, server.clone(), observer.clone(), closing));

    let (finish, loading) = oneshot::channel();
    std::thread::spawn(move || finish.send(args.load(observer, reserved)).is_ok());
    let (engine, scheduler) = tokio::select! {
        loaded = loading => loaded.context("loading the model failed")??,
        _ = &mut signal => return Ok(None),
    };
    server.set_ready(scheduler.clone());
    tracing::info!("ready to serve {}", server.model_id());

    let stop = signal.await;
    drop(close);
    if stop == Stop::Gently {
        let second_signal = stop::signal()?;
        tracing::info!("open replies have {drain_timeout:?} to finish; another signal ends them");
        tokio::select! {
            _ = tokio::time::timeout(drain_timeout, &mut http) => {}
            _ = second_signal => {}
        }
    }
    tracing::info!("stopping");
    tokio::select! {
        saved = tokio::task::spawn_blocking(move || scheduler.shutdown()) => saved?,
        _ = stop::signal()? => return Ok(Some(engine)),
    }
    if !http.is_finished() {
        let _ = tokio::time::timeout(FAREWELL, http).await;
    }
    Ok(Some(engine))
}

impl Args {
    fn server_config(&self) -> coli_server::Config {
        let model = &self.engine.model.model;
        // A GGUF in the hub's cache is a link to a file that is named by its hash.
        let path = Path::new(model);
        let folder = if path.is_file() { Some(path.to_owned()) } else { path.canonicalize().ok() };
        let name = folder.and_then(|folder| Some(folder.file_name()?.to_str()?.to_owned()));
        let key = self.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty());
        let hosts = self.allowed_host.iter().chain([&self.host]);
        let ram = self.engine.options().ram;
        let ceiling = ram.unwrap_or_else(|| default_ceiling(coli_host::available_memory()));
        let descriptors = coli_host::raise_descriptor_limit().unwrap_or(FEWEST_DESCRIPTORS);
        coli_server::Config {
            limits: Limits::new(
                ceiling,
                descriptors,
                self.max_running.saturating_add(self.max_queue),
            ),
            model_id: self.model_id.clone().or(name).unwrap_or_else(|| model.clone()),
            max_tokens: self.ngen,
            state_dir: self.engine.model.state_dir(),
            access: Access {
                api_key: key.map(str::to_owned),
                hosts: hosts.map(|host| host.trim().to_owned()).collect(),
                origins: self.cors_origin.clone(),
            },
        }
    }

    async fn listen(&self, has_key: bool) -> Result<TcpListener> {
        let Self { host, port, .. } = self;
        let addresses: Vec<SocketAddr> = (host.trim_matches(['[', ']']), *port)
            .to_socket_addrs()
            .with_context(|| format!("--host {host} is not an address or a known name"))?
            .collect();
        if !has_key && !addresses.iter().all(|address| address.ip().is_loopback()) {
            ensure!(
                self.allow_insecure_bind,
                "anyone who can reach {host} could use this server; set --api-key (COLI_API_KEY), \
                 or pass --allow-insecure-bind"
            );
            tracing::warn!("there is no API key: anyone who can reach {host} can use this server");
        }
        TcpListener::bind(&addresses[..]).await.with_context(|| {
            format!("cannot listen on {host}:{port}; try another --port or --host")
        })
    }

    fn load(
        &self,
        observer: Arc<Observer>,
        reserved: u64,
    ) -> Result<(Arc<Engine>, Arc<Scheduler>)> {
        let folder = self.engine.folder()?;
        // The tokenizer comes first, because it is quick and the weights may take minutes.
        let text = TextModel::open(&folder).map_err(|error| best_explanation(&folder, error))?;
        let text = Arc::new(text);
        let watch = |link: &Link| link.cluster.iter().for_each(|c| observer.watch_cluster(c));
        let engine =
            self.engine.load_watched(&folder, |options| options.reserved = reserved, watch)?;
        observer.watch_engine(&engine);
        let max_bytes = (self.prefix_disk * 1e9) as u64;
        let config = scheduler::Config {
            max_running: self.max_running,
            max_queue: self.max_queue,
            queue_timeout: Duration::from_secs(self.queue_timeout),
            state_bytes: None,
            spill: Some(Spill { state_dir: self.engine.model.state_dir(), max_bytes }),
            on_turn: Some(Box::new(move |turn| {
                observer.record(turn);
                log_turn(turn);
            })),
        };
        let scheduler = Scheduler::start(engine.clone(), text, config)?;
        Ok((engine, Arc::new(scheduler)))
    }
}

fn log_turn(turn: &Turn) {
    tracing::info!(
        "{:?}: prompt {} tok ({} cached) in {:.2?} after {:.2?} queued, reply {} tok at {:.2} tok/s",
        turn.finish,
        turn.prompt_tokens,
        turn.cached_tokens,
        turn.prefill,
        turn.queue,
        turn.generated_tokens,
        turn.decode_tok_s().unwrap_or_default(),
    );
}
