//! `coli chat`

mod attached;
mod input;
mod saved;

use anyhow::Result;
use coli_engine::scheduler::Finish;
use coli_text::{Conversation, Message, Role};

use super::run::interrupt;
use super::run::local::{Answer, Local};
use super::run::printer::{Printer, note};
use super::run::settings::Settings;
use crate::options::EngineArgs;
use attached::Attached;
use input::Input;
use saved::{Folder, Transcript};

const DEFAULT_NGEN: usize = 16384;
const HELP: &str = ":reset starts over · :more continues a cut answer · :q quits · \
    Ctrl-C stops an answer · Alt-Enter adds a line";

#[derive(clap::Args)]
pub struct Args {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    name: Option<String>,
    /// Talk to a running `coli serve` instead of loading the model
    #[arg(long, value_name = "URL", num_args = 0..=1, default_missing_value = "127.0.0.1:8000")]
    attach: Option<String>,
    /// Accepted from colibri's users; chat attaches only when asked to
    #[arg(long, hide = true, conflicts_with = "attach")]
    no_attach: bool,
    /// The key of the server given by --attach
    #[arg(long, env = "COLI_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Start a new conversation instead of reopening the last one
    #[arg(long)]
    new: bool,
    /// Neither read nor write the conversation, its prefill or the input history
    #[arg(long)]
    no_save: bool,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    engine: EngineArgs,
}

/// What answers.
enum Partner {
    /// With its last answer, which `:more` takes further token for token.
    Local(Box<Local>, Option<Box<Answer>>),
    Attached(Box<Attached>),
}

impl Partner {
    /// Prints an answer and its footer.
    fn answer(
        &mut self,
        conversation: &Conversation,
        settings: &Settings,
        printer: &mut Printer,
    ) -> Result<Finish> {
        let (local, last) = match self {
            Self::Attached(server) => return server.answer(conversation, settings, printer),
            Self::Local(local, last) => (local, last),
        };
        let mut answer = match last.take().filter(|_| conversation.continue_last) {
            Some(answer) => answer,
            None => Box::new(local.begin(conversation)?),
        };
        let (finish, report) =
            local.generate(&mut answer, settings, DEFAULT_NGEN, false, printer)?;
        if finish == Finish::Stop {
            printer.show(answer.parser.finish())?;
        }
        printer.end()?;
        report.show(settings.profile);
        let dropped =
            finish == Finish::Cancelled && printer.is_empty() && !conversation.continue_last;
        *last = (!dropped).then_some(answer);
        Ok(finish)
    }
}

struct Chat {
    partner: Partner,
    settings: Settings,
    transcript: Transcript,
}

impl Chat {
    /// Answers `question`, or without one goes on with the last answer.
    /// The transcript changes only if some of the answer came.
    fn turn(&mut self, question: Option<&str>) -> Result<()> {
        let mut messages = self.transcript.messages.clone();
        messages.extend(question.map(|text| Message::new(Role::User, text)));
        let mut draft = self.settings.conversation(messages);
        let mut messages = draft.messages.clone();
        draft.continue_last = question.is_none();

        let mut printer = Printer::new(true);
        let finish = self.partner.answer(&draft.check()?, &self.settings, &mut printer);
        let complete = matches!(finish, Ok(Finish::Stop));
        let heard = !printer.is_empty();
        if finish.is_err() && heard {
            printer.end()?;
        }
        if heard || matches!(finish, Ok(Finish::Stop | Finish::Length)) {
            messages.extend(question.map(|_| Message::new(Role::Assistant, "")));
            if let Some(answer) = messages.last_mut() {
                answer.parts = vec![answer.text() + &printer.content];
                let reasoning = answer.reasoning.take().unwrap_or_default() + &printer.reasoning;
                answer.reasoning = Some(reasoning).filter(|text| !text.is_empty());
            }
            self.transcript = Transcript { messages, cut: !complete };
            if !complete {
                note("the answer was cut short; :more continues it");
            }
        }
        finish.map(drop)
    }
}

pub fn run(args: Args) -> Result<()> {
    let Args { settings, mut engine, .. } = args;
    engine.model.prefer(args.name);
    let (partner, key) = match &args.attach {
        Some(url) => {
            let server = Attached::connect(url, args.api_key)?;
            let key = server.state_key();
            (Partner::Attached(Box::new(server)), key)
        }
        None => {
            let local = Local::open(&engine, Some(settings.trial_conversation()?), !args.no_save)?;
            let key = local.state_key().to_owned();
            (Partner::Local(Box::new(local), None), key)
        }
    };
    let folder = if args.no_save { None } else { Folder::open(&engine.model.state_dir(), &key) };
    let reopened = folder.as_ref().filter(|_| !args.new).and_then(Folder::load);
    let transcript = reopened.filter(|saved| saved.fits(&settings)).unwrap_or_default();
    let mut chat = Chat { partner, settings, transcript };

    interrupt::install()?;
    let mut input = Input::new(folder.as_ref().map(Folder::history))?;
    if input.is_interactive() {
        note(HELP);
    }
    if let Some(summary) = chat.transcript.summary() {
        note(summary);
    }
    while let Some(line) = input.next()? {
        let outcome = match line.trim() {
            "" => continue,
            ":q" | ":quit" | ":exit" | "exit" => break,
            ":reset" => {
                chat.transcript = Transcript::default();
                note("a new conversation begins");
                Ok(())
            }
            ":more" if chat.transcript.cut => chat.turn(None),
            ":more" => {
                note("there is no cut answer to continue");
                continue;
            }
            word if is_command(word) => {
                note(HELP);
                continue;
            }
            _ => chat.turn(Some(&line)),
        };
        if let Some(folder) = &folder {
            folder.save(&chat.transcript);
        }
        match outcome {
            Ok(()) => {}
            // A person can shorten the message or start over; a script must know that it failed.
            Err(error) if input.is_interactive() && !error.is::<std::io::Error>() => {
                note(format_args!(
                    "error: {error:#}\nthe conversation is kept; :reset starts over"
                ));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Whether a line is a colon and a word, so that a mistyped command is not sent to the model.
fn is_command(line: &str) -> bool {
    line.strip_prefix(':')
        .is_some_and(|word| word.len() > 1 && word.chars().all(char::is_alphabetic))
}
