//! `coli run`, and the parts of answering in a terminal that `coli chat` shares.

pub(super) mod interrupt;
pub(super) mod local;
pub(super) mod printer;
pub(super) mod settings;

use std::io::{IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use coli_engine::scheduler::Finish;
use coli_text::{Message, Role};
use serde_json::json;

use crate::options::EngineArgs;
use crate::output;
use local::Local;
use printer::Printer;
use settings::Settings;

const DEFAULT_NGEN: usize = 1024;
/// Several times the text that the longest context holds.
const MAX_PROMPT_BYTES: u64 = 64_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// The prompt; its words are joined. Without any, or for a last `-`, standard input is read
    prompt: Vec<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "think", "no_think", "effort"])]
    raw: bool,
    /// Go on past the model's stop tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Print one JSON object when the answer is complete
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args) -> Result<()> {
    let prompt = read_prompt(&args.prompt)?;
    let Args { settings, .. } = &args;
    let conversation = settings.conversation(vec![Message::new(Role::User, &*prompt)]).check()?;
    let trial = (!args.raw).then(|| settings.trial_conversation()).transpose()?;
    let local = Local::open(&args.engine, trial, false)?;
    let mut answer = if args.raw { local.begin_raw(&prompt) } else { local.begin(&conversation) }?;

    interrupt::install()?;
    let mut printer = Printer::new(!args.json);
    let (finish, report) =
        local.generate(&mut answer, settings, DEFAULT_NGEN, args.ignore_eos, &mut printer)?;
    printer.show(answer.parser.finish())?;
    printer.end()?;
    if args.json && finish != Finish::Cancelled {
        output::json(&json!({
            "text": printer.content,
            "reasoning": (!printer.reasoning.is_empty()).then_some(&printer.reasoning),
            "tokens": answer.generated(),
            "finish_reason": finish,
            "stats": report,
        }))?;
    }
    report.show(settings.profile);
    if finish == Finish::Cancelled {
        drop(local);
        interrupt::exit();
    }
    Ok(())
}

fn read_prompt(words: &[String]) -> Result<String> {
    let prompt = match words {
        [] if std::io::stdin().is_terminal() => {
            let message = "no prompt; give one as in: coli run \"Why is the sky blue?\"\n";
            clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, message).exit()
        }
        [] => read_stdin()?,
        [only] if only == "-" => read_stdin()?,
        [before @ .., last] if last == "-" => {
            format!("{}\n\n{}", plain_lines(&before.join(" ")), read_stdin()?)
        }
        _ => plain_lines(&words.join(" ")),
    };
    ensure!(
        !prompt.is_empty(),
        "the prompt is empty; give one as an argument or on standard input"
    );
    Ok(prompt)
}

fn read_stdin() -> Result<String> {
    let mut text = String::new();
    std::io::stdin().take(MAX_PROMPT_BYTES + 1).read_to_string(&mut text).context(
        "cannot read the prompt from standard input; it must be UTF-8 text of at most 64 MB",
    )?;
    ensure!(text.len() as u64 <= MAX_PROMPT_BYTES, "the prompt is over 64 MB; shorten it");
    let text = plain_lines(&text);
    // The line's end that `echo` and editors add is no part of the prompt.
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

/// Text without a byte order mark, and with Unix line ends.
pub(super) fn plain_lines(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}
