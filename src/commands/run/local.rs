//! Answers from a model in this process.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use coli_engine::scheduler::{Config, Event, Finish, Job, Scheduler, Spill, Turn};
use coli_engine::{Engine, Stats, Weights};
use coli_host::progress::Progress;
use coli_text::{Conversation, ReplyParser, TextModel};

use super::interrupt::Armed;
use super::printer::Printer;
use super::settings::Settings;
use crate::options::EngineArgs;
use crate::output::{Pace, Report};

pub struct Local {
    scheduler: Scheduler,
}

/// An answer that has been begun, and can be taken further for as long as it is kept.
pub struct Answer {
    /// The prompt, then what has been generated.
    tokens: Vec<u32>,
    prompt_length: usize,
    turn_start: usize,
    pub parser: ReplyParser,
}

impl Answer {
    fn new(tokens: Vec<u32>, turn_start: usize, parser: ReplyParser) -> Self {
        Self { prompt_length: tokens.len(), tokens, turn_start, parser }
    }

    pub fn generated(&self) -> &[u32] {
        &self.tokens[self.prompt_length..]
    }
}

impl Local {
    /// Loads the model. If it cannot render `trial`, that is said before any long wait for weights.
    pub fn open(args: &EngineArgs, trial: Option<Conversation>, save: bool) -> Result<Self> {
        let (text, engine) = load_both(args, trial)?;
        let spill = save.then(|| Spill::new(args.model.state_dir()));
        let config = Config { spill, ..Config::default() };
        Ok(Self { scheduler: Scheduler::start(engine, Arc::new(text), config)? })
    }

    /// A file name for what is saved of this model.
    pub fn state_key(&self) -> &str {
        self.scheduler.engine().state_key()
    }

    pub fn begin(&self, conversation: &Conversation) -> Result<Answer> {
        self.refuse_huge(&conversation.texts())?;
        let text = self.scheduler.text();
        let prompt = text.render(conversation)?;
        let parser = text.reply_parser(conversation, &prompt, Vec::new());
        Ok(Answer::new(prompt.tokens, prompt.assistant_start, parser))
    }

    pub fn begin_raw(&self, prompt: &str) -> Result<Answer> {
        self.refuse_huge(&[prompt])?;
        let text = self.scheduler.text();
        let tokens = text.encode(prompt)?;
        let turn_start = tokens.len();
        Ok(Answer::new(tokens, turn_start, text.raw_parser(Vec::new())))
    }

    fn refuse_huge(&self, texts: &[&str]) -> Result<()> {
        let context = self.scheduler.engine().context();
        if let Some(tokens) = self.scheduler.text().far_too_long(texts, context) {
            bail!(
                "the prompt has about {tokens} tokens, but the context holds {context}; \
                 shorten it or raise --ctx"
            );
        }
        Ok(())
    }

    /// Takes `answer` further, until it ends, reaches its limit or is interrupted.
    pub fn generate(
        &self,
        answer: &mut Answer,
        settings: &Settings,
        default_ngen: usize,
        ignore_eos: bool,
        printer: &mut Printer,
    ) -> Result<(Finish, Report)> {
        let before = self.scheduler.engine().stats();
        let generation = self.scheduler.submit(Job {
            prompt: answer.tokens.clone(),
            turn_start: answer.turn_start,
            params: settings.sampling.over(self.scheduler.text().sampling_defaults()),
            constraint: None,
            max_tokens: settings.ngen.map_or(default_ngen, usize::from),
            ignore_eos,
        })?;
        let canceller = generation.canceller();
        let _armed = Armed::new(move || canceller.cancel());
        let mut prefill: Option<(Progress, usize)> = None;
        for event in generation {
            match event? {
                Event::Prefill { done, total } => {
                    let start = || (Progress::items("prefill", (total - done) as u64), done);
                    let (progress, shown) = prefill.get_or_insert_with(start);
                    progress.add(done.saturating_sub(std::mem::replace(shown, done)) as u64);
                }
                Event::Token(choice) => {
                    prefill = None;
                    answer.tokens.push(choice.token);
                    printer.show(answer.parser.push(choice.token))?;
                }
                Event::Finished(turn) => return Ok((turn.finish, self.report(&turn, &before))),
            }
        }
        Err(anyhow!("the engine stopped without finishing the answer"))
    }

    fn report(&self, turn: &Turn, before: &Stats) -> Report {
        let computed = turn.prefill_tok_s().map_or(0, |_| turn.prompt_tokens - turn.cached_tokens);
        let prefill = Pace { tokens: computed, time: turn.prefill };
        let decode = Pace { tokens: turn.generated_tokens, time: turn.decode };
        let mut report =
            Report::new(prefill, decode, self.scheduler.engine().stats().since(before));
        // The first token comes with the prefill, so it counts as a token but not toward the speed.
        report.decode_tok_s = turn.decode_tok_s();
        report
    }
}

/// Loads the tokenizer and the weights side by side. A fault of the first does not wait for the second.
fn load_both(args: &EngineArgs, trial: Option<Conversation>) -> Result<(TextModel, Arc<Engine>)> {
    let folder = args.model.folder()?;
    // A folder that is no model at all is best described by what reads its weights.
    let explain = |error| Weights::open(&folder).err().unwrap_or(error);
    let weights = {
        let (args, folder) = (args.clone(), folder.clone());
        std::thread::spawn(move || args.load(&folder))
    };
    let text = TextModel::open(&folder).map_err(explain)?;
    trial.map(|conversation| text.render(&conversation)).transpose().map_err(explain)?;
    let engine = weights.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok((text, engine))
}
