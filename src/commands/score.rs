//! `coli score`

use std::fs::File;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use coli_convert::source;
use coli_engine::score::{self, Score, Tokens, Windows};
use coli_engine::{Draft, Engine, Options, Weights};
use coli_kernels::Rows;
use coli_store::budget;
use coli_text::TextModel;
use serde_json::json;

use crate::download;
use crate::image_options::ImageArgs;
use crate::options::EngineArgs;
use crate::output::{self, Pace, Report};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("input").required(true).args(["tokens", "text"])))]
pub struct Args {
    /// A JSON list of token ids; needs no tokenizer
    #[arg(long, value_name = "IDS.json")]
    tokens: Option<PathBuf>,
    /// A text file
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    #[command(flatten)]
    images: ImageArgs,
    /// Write every position's logits, as little-endian f32
    #[arg(long, value_name = "OUT.f32")]
    logits: Option<PathBuf>,
    /// Also give the KL divergence from this model, run as stored, and how often both agree
    #[arg(long, value_name = "MODEL")]
    against: Option<String>,
    /// Score each N tokens as a text of their own
    #[arg(long, value_name = "N")]
    window: Option<NonZeroUsize>,
    /// Leave out the predictions of each window's first N positions
    #[arg(long, default_value_t = 0, value_name = "N")]
    skip: usize,
    /// Split the time by phase
    #[arg(long)]
    profile: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

impl Args {
    fn input(&self, model: &Path) -> Result<Tokens> {
        let path =
            self.tokens.as_ref().or(self.text.as_ref()).context("give --tokens or --text")?;
        let tokens = match self.tokens {
            Some(_) => Tokens::from_json(path)?,
            None => Tokens::from_text(path, TextModel::open(model)?)?,
        };
        ensure!(tokens.count() > 0, "{} holds no tokens; give it at least one", path.display());
        Ok(tokens)
    }

    fn summary(&self, score: &Score) -> String {
        let Some(perplexity) = score.perplexity() else {
            return "no perplexity: there was no token to predict".into();
        };
        let mut summary = format!("perplexity {perplexity:.4} over {} tokens", score.predictions);
        if let Some(against) = &self.against {
            let [theirs, divergence, agreement] =
                [score.reference_perplexity(), score.kl_divergence(), score.top_agreement()]
                    .map(Option::unwrap_or_default);
            let agreement = agreement * 100.0;
            summary += &format!(
                "\nagainst {against}: perplexity {theirs:.4}, KL divergence {divergence:.5}, same top token {agreement:.1}%"
            );
        }
        summary
    }
}

/// Writes logits to `path`, which is created with the first of them, so that a run that fails
/// earlier leaves an older file alone.
fn logits_writer(path: Option<&Path>) -> impl FnMut(&Rows) -> Result<()> {
    let mut file: Option<File> = None;
    move |logits| {
        let Some(path) = path else { return Ok(()) };
        let mut write = || {
            let open = file.take().map_or_else(|| File::create(path), Ok)?;
            file.insert(open).write_all(bytemuck::cast_slice(logits.values()))
        };
        write().with_context(|| {
            format!("cannot write {}; check its folder and the free space", path.display())
        })
    }
}

pub fn run(mut args: Args) -> Result<()> {
    let images = args.images.read()?;
    args.engine.must_see = !images.is_empty();
    let folder = args.engine.folder()?;
    let tokens = args.input(&folder)?.with_images(images);
    let available = budget::default_ceiling(coli_host::available_memory());
    let adjust = |options: &mut Options| {
        options.all_logits = true;
        options.draft = Draft::OFF;
        // The tokens of images cannot be counted until the model is open.
        if !args.engine.must_see {
            options.chunk = options.chunk.map(|chunk| chunk.min(tokens.count()));
        }
        if args.against.is_some() {
            options.ram = Some(options.ram.unwrap_or(available) / 2);
        }
    };
    let engine = args.engine.load_with(&folder, adjust)?;
    let open_reference = |model: &str| {
        let mut options = args.engine.options();
        adjust(&mut options);
        options.store.mirrors.clear();
        options.shortcuts = Default::default();
        let (mut weights, ours) =
            (Weights::open(&source::resolve(model, &download::ask_if_large)?)?, &args.engine.model);
        weights.dense =
            source::with_indexer(&weights.dense, ours.indexer_from.as_deref(), &ours.state_dir())?;
        Engine::open(weights, options)
    };
    let reference = args.against.as_deref().map(open_reference).transpose()?;

    let start = Instant::now();
    let windows = Windows { length: args.window.map(NonZeroUsize::get), skip: args.skip };
    let score = score::score(
        &engine,
        reference.as_ref(),
        tokens,
        windows,
        logits_writer(args.logits.as_deref()),
    )?;
    let pace = Pace { tokens: score.tokens, time: start.elapsed() };
    let (prefill, decode) =
        if engine.chunk() == 1 { (Pace::default(), pace) } else { (pace, Pace::default()) };
    let report = Report::new(prefill, decode, engine.stats());

    if args.json {
        let mut result = json!({ "perplexity": score.perplexity(), "predictions": score.predictions, "stats": report });
        if reference.is_some() {
            result["reference_perplexity"] = json!(score.reference_perplexity());
            result["kl_divergence"] = json!(score.kl_divergence());
            result["top_agreement"] = json!(score.top_agreement());
        }
        output::json(&result)?;
    } else {
        output::line(args.summary(&score))?;
    }
    report.show(args.profile);
    Ok(())
}
