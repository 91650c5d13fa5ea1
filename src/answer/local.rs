//! Answers from a model in this process.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coli_engine::generate::{Input, PartialReply, Request, generate};
use coli_engine::scheduler::{Config, Finish, Scheduler, Spill, Turn};
use coli_engine::{Engine, Stats, Weights};
use coli_models::Blueprint;
use coli_text::{Conversation, TextModel};

use super::interrupt::Armed;
use super::printer::Printer;
use super::settings::Settings;
use crate::options::EngineArgs;
use crate::output::{Pace, Report};

pub struct LocalModel {
    scheduler: Arc<Scheduler>,
}

/// What there is to know of an answer besides its text.
pub struct Answer {
    pub finish: Finish,
    /// The generated tokens, with the stop token if one came.
    pub tokens: Vec<u32>,
    pub report: Report,
    /// What a resumable answer that was cut goes on from.
    pub partial: Option<Box<PartialReply>>,
}

impl LocalModel {
    /// Loads the model in `folder`. If it cannot render `trial`, that is said before any long wait
    /// for weights.
    pub fn open(
        args: &EngineArgs,
        folder: &Path,
        trial: Option<Conversation>,
        saves_prefixes: bool,
    ) -> Result<Self> {
        let explain = |error| best_explanation(folder, error);
        let loading = {
            let (args, folder) = (args.clone(), folder.to_owned());
            std::thread::spawn(move || args.load(&folder))
        };
        let text = TextModel::open(folder).map_err(explain)?;
        trial.map(|conversation| text.render(&conversation)).transpose().map_err(explain)?;
        let engine = loading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;

        let spill = saves_prefixes.then(|| Spill::new(args.model.state_dir()));
        let config = Config { spill, ..Config::default() };
        Ok(Self { scheduler: Arc::new(Scheduler::start(engine, Arc::new(text), config)?) })
    }

    pub fn engine(&self) -> &Engine {
        self.scheduler.engine()
    }

    /// What another thread calls to end any answer and save the prefixes, as dropping this does.
    pub fn stopper(&self) -> impl FnOnce() + Send + use<> {
        let scheduler = Arc::downgrade(&self.scheduler);
        move || scheduler.upgrade().iter().for_each(|scheduler| scheduler.shutdown())
    }

    pub fn request(&self, input: Input, settings: &Settings, default_ngen: usize) -> Request {
        let params = settings.sampling.over(self.scheduler.text().sampling_defaults());
        Request::new(input, params, settings.ngen.map_or(default_ngen, usize::from))
    }

    /// Prints an answer until it ends, reaches its limit or is interrupted.
    pub fn answer(&self, request: Request, printer: &mut Printer) -> Result<Answer> {
        let before = self.engine().stats();
        let mut replies = generate(&self.scheduler, request)?;
        let _armed = Armed::new(replies.canceller());
        let (mut tokens, mut end) = (Vec::new(), None);
        while let Some((_, update)) = replies.blocking_next()? {
            printer.show(update.events)?;
            tokens.extend(update.tokens);
            end = update.end;
        }
        printer.end()?;
        let turn = end.context("the engine stopped without finishing the answer")?.turn;
        let report = report(&turn, self.engine().stats().since(&before));
        Ok(Answer { finish: turn.finish, tokens, report, partial: replies.into_partial() })
    }
}

/// What is no model at all, or a GGUF of another architecture, is best described by what reads its
/// weights, and not by the `error` of its tokenizer.
pub fn best_explanation(folder: &Path, error: anyhow::Error) -> anyhow::Error {
    match Weights::open(folder) {
        Ok(Weights { dense, .. }) if dense.is_gguf() => {
            Blueprint::new(&dense).err().unwrap_or(error)
        }
        opened => opened.err().unwrap_or(error),
    }
}

fn report(turn: &Turn, work: Stats) -> Report {
    let computed = turn.prefill_tok_s().map_or(0, |_| turn.prompt_tokens - turn.cached_tokens);
    let prefill = Pace { tokens: computed, time: turn.prefill };
    let decode = Pace { tokens: turn.generated_tokens, time: turn.decode };
    let mut report = Report::new(prefill, decode, work);
    // The first token comes with the prefill, so it counts as a token but not toward the speed.
    report.decode_tok_s = turn.decode_tok_s();
    report
}
