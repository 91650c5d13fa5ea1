//! `coli worker`: lends this machine to a coordinator.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use coli_checkpoint::expert::Catalog;
use coli_convert::source;
use coli_device::gpu::{RamChange, Settings};
use coli_kernels::ThreadPool;
use coli_kernels::simd::Kernel;
use coli_service::{Config, Folder, ModelCopy};
use coli_store::{StoreOptions, budget};
use indicatif::DecimalBytes;

use super::stop;
use crate::cluster_options::DialArgs;
use crate::gpu_options;
use crate::options::ResourceArgs;
use crate::quantity::amount;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    dial: DialArgs,
    /// Read experts from this whole or partial copy, or fetch them from this hub id
    /// [default: fetch them from the coordinator]
    #[arg(long, value_name = "DIR|ID")]
    model: Option<String>,
    /// Where fetched experts are kept [default: a folder of its own in the state folder]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// The most that fetched experts may take [default: 90% of the free space]
    #[arg(long, value_name = "GB", value_parser = amount)]
    store_gb: Option<f64>,
    /// [default: the user's cache folder]
    #[arg(long, env = "COLI_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// What logs and `coli cluster status` call this worker [default: from the host's name]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    resources: ResourceArgs,
}

pub fn run(args: Args) -> Result<()> {
    let contact = args.dial.contact()?;
    Kernel::from_env()?;
    let state_dir = args.state_dir.unwrap_or_else(coli_host::default_state_dir);
    let gpu = args.resources.gpu.settings(state_dir.clone());
    // A wrong name is an error before any coordinator is waited for.
    gpu.device()?;
    let folder = match &args.store {
        Some(path) => Folder::open(path)?,
        None => Folder::first_free(&state_dir.join("workers"))?,
    };
    let copy = args.model.as_deref().map(open_copy).transpose()?;
    let resources = args.resources;
    ensure!(
        resources.mirror.is_empty() || matches!(copy, Some(ModelCopy::Local(_))),
        "--mirror needs --model with the folder that it is a copy of"
    );
    let thread_pool =
        ThreadPool::new(resources.threads().unwrap_or_else(coli_host::default_threads));
    let thread_pool = Arc::new(thread_pool.with_compute_limit(resources.compute_limit()));
    let ceiling = resources
        .ram_bytes()
        .unwrap_or_else(|| budget::default_ceiling(coli_host::available_memory()));
    let name = args.name.unwrap_or_else(|| folder.default_name());
    tracing::info!(
        "worker {name}: {thread_pool} ({}), RAM ceiling {}, store {}",
        Kernel::selected().name(),
        DecimalBytes(ceiling),
        folder.path().display()
    );
    let config = Config {
        contact,
        name,
        folder,
        store_bytes: args.store_gb.map(|gigabytes| (gigabytes * 1e9) as u64),
        copy,
        thread_pool: Arc::clone(&thread_pool),
        sizing: Box::new(move |catalog| {
            size_store(catalog, ceiling, &gpu, &thread_pool, resources.store_options())
        }),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let signal = stop::signal()?;
        coli_service::run(config, async { _ = signal.await }).await
    });
    // A download in progress is not worth waiting for: records appear atomically.
    runtime.shutdown_background();
    outcome
}

fn open_copy(model: &str) -> Result<ModelCopy> {
    let checkpoint = Arc::new(source::inspect(model)?);
    // Hashing a large copy for the first time takes longer than a coordinator waits.
    checkpoint.digests()?;
    let is_on_disk = (0..checkpoint.files().len()).all(|file| checkpoint.path(file).is_file());
    Ok(if is_on_disk { ModelCopy::Local(checkpoint) } else { ModelCopy::Remote(checkpoint) })
}

/// Starts any card, and gives the cache what the ceiling leaves over.
fn size_store(
    catalog: &Catalog,
    ceiling: u64,
    gpu: &Settings,
    threads: &Arc<ThreadPool>,
    options: StoreOptions,
) -> Result<StoreOptions> {
    let workload = coli_service::worker_workload(catalog);
    let gpu = gpu.start(&workload, threads, |card| {
        coli_service::worker_budget(catalog, ceiling, card).is_ok()
    })?;
    gpu.iter()
        .for_each(|gpu| tracing::info!("{}", gpu_options::summary(gpu, catalog.resident_bytes())));
    let card = gpu.as_ref().map_or_else(RamChange::default, |gpu| {
        workload.ram_change(gpu.placement(), gpu.description().is_unified())
    });
    let budget = coli_service::worker_budget(catalog, ceiling, card).map_err(|refusal| {
        let (needed, ceiling) = (DecimalBytes(refusal.needed), DecimalBytes(ceiling));
        anyhow!("a worker for this model needs {needed} of RAM but has {ceiling}; raise its --ram")
    })?;
    Ok(StoreOptions {
        cache_bytes: budget.cache_bytes(0, 0),
        reads_in_flight: budget.reads_in_flight,
        gpu,
        ..options
    })
}
