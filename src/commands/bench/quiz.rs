//! `coli bench hellaswag`, `arc_challenge` and `mmlu`

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use coli_engine::Draft;
use coli_engine::quiz::{self, Task};
use coli_text::TextModel;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::options::EngineArgs;
use crate::output::{self, Pace, Report};

#[derive(clap::Args)]
pub struct Args {
    /// The task's published file (JSON lines, or CSV for MMLU), or a folder that holds it
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// Ask a fixed random sample of N questions; 0 is all
    #[arg(long, default_value_t = 40, value_name = "N")]
    limit: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(task: Task, args: Args) -> Result<()> {
    let data = args.data.with_context(|| format!("coli does not ship the {task} data; download it from its authors, and name it with --data"))?;
    let mut questions = quiz::read(task, &data)?;
    if (1..questions.len()).contains(&args.limit) {
        // The files are sorted by topic, so their start is no fair sample.
        questions.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
        questions.truncate(args.limit);
    }
    let folder = args.engine.folder()?;
    let text = TextModel::open(&folder)?;
    let engine = args
        .engine
        .load_with(&folder, |options| (options.all_logits, options.draft) = (true, Draft::OFF))?;
    let start = Instant::now();
    let grades = quiz::grade(&engine, &text, &questions)?;
    let pace = Pace { tokens: grades.tokens, time: start.elapsed() };
    let report = Report::new(pace, Pace::default(), engine.stats());

    if args.json {
        let mut result = json!(grades);
        (result["task"], result["stats"]) = (json!(task.to_string()), json!(report));
        output::json(&result)?;
    } else {
        output::line(format_args!("{task}, {} questions, with 95% intervals", grades.questions))?;
        for (name, accuracy) in [("acc", grades.acc), ("acc_norm", grades.acc_norm)] {
            let [value, low, high] =
                [accuracy.value, accuracy.low, accuracy.high].map(|share| share * 100.0);
            output::line(format_args!("{name:<9}{value:5.1}%  ({low:.1} to {high:.1})"))?;
        }
    }
    report.show(false);
    Ok(())
}
