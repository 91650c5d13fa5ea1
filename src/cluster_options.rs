//! The flags that make a command coordinate a cluster, and those that its members share.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use coli_cluster::{Cluster, Config};
use coli_engine::Local;
use coli_host::text;
use coli_kernels::{MatmulRate, NUMERICS_VERSION};
use coli_proto::{Contact, Credentials, Token, Transport};
use coli_store::{Experts, StoreOptions};

use crate::quantity::amount;

/// There is no flag for the token itself, since command lines are visible to every user.
const TOKEN_VARIABLE: &str = "COLI_CLUSTER_TOKEN";

#[derive(Clone, clap::Args)]
#[group(id = "cluster")]
#[command(next_help_heading = "Cluster")]
pub struct Args {
    /// Accept workers on this address, over TCP and UDP; needs COLI_CLUSTER_TOKEN
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    cluster_listen: Option<String>,
    /// Start once this many workers hold their shares
    #[arg(long, value_name = "N", default_value_t = 0, requires = "cluster_listen")]
    min_workers: usize,
    /// Copies of each expert among the workers
    #[arg(
        long,
        value_name = "N",
        default_value_t = 1,
        requires = "cluster_listen",
        value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024)
    )]
    replicas: usize,
    /// Compute an expert here only if no worker can
    #[arg(long, requires = "cluster_listen")]
    no_local_experts: bool,
    #[command(flatten)]
    slices: SliceArgs,
    /// Do not let workers find this coordinator by mDNS
    #[arg(long, requires = "cluster_listen")]
    no_announce: bool,
    /// Give up when workers are still missing and none has made progress for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0, value_parser = amount)]
    join_timeout: f64,
    #[command(flatten)]
    token: TokenArgs,
}

#[derive(Clone, clap::Args)]
pub struct SliceArgs {
    /// Whether workers take rows of the large dense matrices; the answer is the same
    #[arg(long, value_name = "MODE", default_value = "auto")]
    dense_slices: DenseSlices,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DenseSlices {
    /// Wherever that is faster
    Auto,
    /// Never
    Off,
}

impl SliceArgs {
    pub fn are_allowed(&self) -> bool {
        self.dense_slices == DenseSlices::Auto
    }
}

#[derive(Clone, clap::Args)]
struct TokenArgs {
    /// Read the cluster token from this file, in place of COLI_CLUSTER_TOKEN
    #[arg(long, env = "COLI_CLUSTER_TOKEN_FILE", value_name = "FILE")]
    cluster_token_file: Option<PathBuf>,
    /// Deriving keys is slow on purpose, so it is done once.
    #[arg(skip)]
    derived: Arc<OnceLock<Credentials>>,
}

/// How to reach a coordinator.
#[derive(Clone, clap::Args)]
pub struct DialArgs {
    /// The coordinator's --cluster-listen address [default: find it by mDNS]
    #[arg(long, env = "COLI_COORDINATOR", value_name = "HOST:PORT", value_parser = address)]
    coordinator: Option<String>,
    /// grpc (TCP) or quic (UDP)
    #[arg(long, value_name = "NAME", default_value_t = Transport::default())]
    transport: Transport,
    #[command(flatten)]
    token: TokenArgs,
}

/// The experts that an engine will use.
pub struct Link {
    pub experts: Arc<dyn Experts>,
    pub cluster: Option<Arc<Cluster>>,
    join_timeout: Duration,
}

fn address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.into())
        }
        _ => Err("use a host and a port, such as box1:9100, 0.0.0.0:9100 or [::1]:9100"),
    }
}

impl TokenArgs {
    fn credentials(&self) -> Result<Credentials> {
        if let Some(credentials) = self.derived.get() {
            return Ok(credentials.clone());
        }
        let text = match &self.cluster_token_file {
            Some(path) => text::read(path)?,
            None => std::env::var(TOKEN_VARIABLE).ok().with_context(|| {
                format!(
                    "a cluster needs a token: make one with `coli cluster token`, and set \
                     {TOKEN_VARIABLE} to it on every machine"
                )
            })?,
        };
        let credentials = Credentials::new(&Token::new(&text)?)?;
        Ok(self.derived.get_or_init(|| credentials).clone())
    }
}

impl DialArgs {
    pub fn contact(&self) -> Result<Contact> {
        let credentials = self.token.credentials()?;
        Ok(Contact {
            address: self.coordinator.clone(),
            transport: self.transport,
            credentials,
            numerics: NUMERICS_VERSION,
        })
    }
}

impl Args {
    /// Adjusts the local store before it opens, and checks the token before the model loads.
    pub fn prepare(&self, store: &mut StoreOptions) -> Result<()> {
        if self.cluster_listen.is_some() {
            self.token.credentials()?;
        }
        if self.no_local_experts {
            store.cache_only = Some(Vec::new());
        }
        Ok(())
    }

    /// Starts listening for workers, if asked to.
    pub fn listen(&self, local: &mut Local, state_dir: PathBuf) -> Result<Link> {
        let join_timeout = Duration::try_from_secs_f64(self.join_timeout).unwrap_or(Duration::MAX);
        let Some(listen) = self.cluster_listen.clone() else {
            return Ok(Link { experts: local.store.clone(), cluster: None, join_timeout });
        };
        // The expert cache is filling by now, but the dense weights have yet to take their RAM.
        let (model_bytes, spare_bytes) =
            (local.catalog.resident_bytes(), local.blueprint.dense_bytes(None));
        let measure = || MatmulRate::measure(&local.thread_pool, model_bytes, spare_bytes);
        let config = Config {
            listen,
            credentials: self.token.credentials()?,
            min_workers: self.min_workers,
            replicas: self.replicas,
            local_experts: !self.no_local_experts,
            matmul_rate: self.slices.are_allowed().then(measure),
            announce: !self.no_announce,
            state_dir,
        };
        let cluster = Cluster::start(config, local.store.clone(), &local.weights.experts)?;
        if self.slices.are_allowed() {
            local.offload = Some(cluster.clone());
        }
        Ok(Link { experts: cluster.clone(), cluster: Some(cluster), join_timeout })
    }
}

impl Link {
    /// Returns once work may start.
    pub fn wait_for_workers(&self) -> Result<()> {
        self.cluster.iter().try_for_each(|cluster| cluster.wait_for_workers(self.join_timeout))
    }
}
