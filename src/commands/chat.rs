//! `coli chat`: its flags, and the choice of the conversation to hold.

mod attached;
mod folder;
mod input;
mod partner;
mod paths;
mod session;
mod transcript;

use anyhow::{Context, Result, bail, ensure};
use chrono::{DateTime, Local};

use crate::answer::settings::Settings;
use crate::options::EngineArgs;
use crate::output::{self, note};
use attached::Attached;
use folder::ChatFolder;
use partner::Partner;
use session::Session;
use transcript::{PartnerName, Transcript};

const DEFAULT_NGEN: usize = 16384;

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
    /// The key of the server given by --attach, or of the one that held a chat given to --delete
    #[arg(long, env = "COLI_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Start a new conversation instead of reopening the last one, which is kept
    #[arg(long)]
    new: bool,
    /// Neither read nor write conversations, their prefixes or the input history
    #[arg(long)]
    no_save: bool,
    /// List the saved conversations
    #[arg(long, group = "saved")]
    list: bool,
    /// Go on with a saved conversation, with its own model unless another is named
    #[arg(long, group = "saved", value_name = "NAME", conflicts_with_all = ["new", "no_save"])]
    resume: Option<String>,
    /// Delete saved conversations, with their prefixes and their lines of history
    #[arg(long, group = "saved", value_name = "NAME", num_args = 1..)]
    delete: Vec<String>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(mut args: Args, has_model_flag: bool) -> Result<()> {
    let open_folder = || ChatFolder::open(args.engine.model.state_dir());
    if args.list {
        return list(&open_folder()?.all());
    }
    if !args.delete.is_empty() {
        let mut folder = open_folder()?;
        return args.delete.iter().try_for_each(|name| {
            folder.delete(name, |url| Attached::new(url, args.api_key.clone())?.forget(name))
        });
    }
    if let Some(name) = args.resume.clone() {
        let folder = open_folder()?;
        return resume(args, has_model_flag, folder, &name);
    }

    let warn = |error: &anyhow::Error| tracing::warn!("this chat will not be saved: {error:#}");
    let mut folder = (!args.no_save).then(|| open_folder().inspect_err(warn).ok()).flatten();
    let partner = args.connect()?;
    let mut reopened = None;
    if let Some(folder) = &mut folder {
        folder.adopt(partner.name(), || partner.is_release_key());
        reopened = (!args.new).then(|| reopen_last(folder, &partner, &args.settings)).flatten();
    }
    Session::new(partner, args.settings, folder, reopened).run()
}

impl Args {
    fn connect(&mut self) -> Result<Partner> {
        self.engine.model.prefer(self.name.clone());
        match &self.attach {
            Some(url) => Partner::attach(url, self.api_key.clone(), self.name.as_deref()),
            None => Partner::load(&self.engine, &self.settings, !self.no_save),
        }
    }
}

/// The latest conversation with this model and system prompt, unless it was left with `:reset`.
fn reopen_last(
    folder: &mut ChatFolder,
    partner: &Partner,
    settings: &Settings,
) -> Option<Transcript> {
    let mut saved = folder.all().into_iter();
    let last = saved.rfind(|saved| partner.has_held(saved) && saved.fits(settings))?;
    let explain = |error: &anyhow::Error| note(format_args!("{error:#}; a new one begins"));
    (!last.closed).then(|| folder.take(&last.name).inspect_err(explain).ok())?
}

fn resume(mut args: Args, has_model_flag: bool, mut folder: ChatFolder, name: &str) -> Result<()> {
    let transcript = folder.take(name)?;
    ensure!(
        transcript.fits(&args.settings),
        "conversation {name} has another system prompt; leave out --system or --resume"
    );
    let is_chosen = has_model_flag || args.name.is_some() || args.attach.is_some();
    let remedy = || format!("name the model to go on with, as in: coli chat MODEL --resume {name}");
    if let Some(held_with) = transcript.partner.as_ref().filter(|_| !is_chosen) {
        let PartnerName::Local(model) = held_with else {
            bail!("conversation {name} was held with a server; add --attach, or {}", remedy());
        };
        args.name = Some(model.clone());
    }
    let partner = args.connect().with_context(|| format!("cannot resume {name}"))?;
    // The release recorded no model's name, so the default model may be the wrong one.
    ensure!(
        is_chosen
            || transcript.partner.is_some()
            || transcript.release_key.as_deref().is_some_and(partner.is_release_key()),
        "conversation {name} does not say which model it was held with; {}",
        remedy()
    );
    Session::new(partner, args.settings, Some(folder), Some(transcript)).run()
}

fn list(saved: &[Transcript]) -> Result<()> {
    if saved.is_empty() {
        note("there are no saved conversations");
        return Ok(());
    }
    let heading = ["name", "last used", "turns", "model", "first message"].map(String::from);
    let rows = saved.iter().rev().map(|transcript| {
        let time = DateTime::from_timestamp_millis(transcript.saved_at_ms).unwrap_or_default();
        [
            transcript.name.clone(),
            time.with_timezone(&Local).format("%Y-%m-%d %H:%M").to_string(),
            transcript.questions().count().to_string(),
            transcript.partner.as_ref().map_or("unknown".into(), PartnerName::to_string),
            transcript::excerpt(&transcript.typed().next().unwrap_or_default()),
        ]
    });
    output::line(output::table([heading].into_iter().chain(rows)))
}
