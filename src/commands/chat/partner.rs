//! What answers in a chat: a model in this process, or a server.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coli_checkpoint::Checkpoint;
use coli_convert::source::Source;
use coli_engine::generate::{Input, PartialReply};
use coli_engine::scheduler::Finish;
use coli_text::Conversation;

use super::DEFAULT_NGEN;
use super::attached::Attached;
use super::transcript::{PartnerName, Transcript};
use crate::answer::local::LocalModel;
use crate::answer::printer::Printer;
use crate::answer::settings::Settings;
use crate::options::EngineArgs;

pub struct Partner {
    name: PartnerName,
    backend: Backend,
}

enum Backend {
    Local(Box<Loaded>),
    Attached(Box<Attached>),
}

struct Loaded {
    model: LocalModel,
    folder: PathBuf,
    state_dir: PathBuf,
    /// The last answer if it was cut, which `:more` takes further token for token.
    partial: Option<Box<PartialReply>>,
}

impl Partner {
    pub fn load(args: &EngineArgs, settings: &Settings, saves_prefixes: bool) -> Result<Self> {
        let name = match Source::parse(&args.model.model)? {
            Source::Local(path) => coli_host::canonical(&path)?.display().to_string(),
            Source::Hub(id) => id.to_string(),
        };
        let (folder, trial) = (args.folder()?, settings.trial_conversation()?);
        let model = LocalModel::open(args, &folder, Some(trial), saves_prefixes)?;
        let loaded = Loaded { model, folder, state_dir: args.model.state_dir(), partial: None };
        Ok(Self { name: PartnerName::Local(name), backend: Backend::Local(Box::new(loaded)) })
    }

    /// Fails if the server has another model than the one `wanted`.
    pub fn attach(url: &str, api_key: Option<String>, wanted: Option<&str>) -> Result<Self> {
        let server = Attached::connect(url, api_key)?;
        let id = server.model().to_owned();
        // A server names a model after the last part of its folder's path.
        ensure!(
            wanted.is_none_or(|wanted| Path::new(wanted).ends_with(&id)),
            "the server at {url} has the model {id}; leave out the model's name or --attach"
        );
        Ok(Self { name: PartnerName::Attached(id), backend: Backend::Attached(Box::new(server)) })
    }

    pub fn name(&self) -> &PartnerName {
        &self.name
    }

    pub fn save_prefixes_if_console_closes(&self) {
        if let Backend::Local(loaded) = &self.backend {
            coli_host::before_console_closes(loaded.model.stopper());
        }
    }

    pub fn state_key(&self) -> Option<&str> {
        match &self.backend {
            Backend::Local(loaded) => Some(loaded.model.engine().state_key()),
            Backend::Attached(_) => None,
        }
    }

    pub fn server(&self) -> Option<&Attached> {
        match &self.backend {
            Backend::Local(_) => None,
            Backend::Attached(server) => Some(server),
        }
    }

    /// Says why it cannot be shown images, if so.
    pub fn sees(&self) -> Result<()> {
        match &self.backend {
            Backend::Local(loaded) => loaded.model.engine().sees(),
            Backend::Attached(server) => server.sees(),
        }
    }

    pub fn has_held(&self, transcript: &Transcript) -> bool {
        transcript.partner.as_ref() == Some(&self.name)
            || self.state_key().is_some_and(|key| transcript.state_key.as_deref() == Some(key))
    }

    /// A test of whether version 1 would have saved a chat with this model under a file name.
    pub fn is_release_key(&self) -> impl Fn(&str) -> bool + use<> {
        // The name was a sampled fingerprint followed by the numerics, or came from a server's id.
        let (fingerprints, whole_name) = match &self.backend {
            Backend::Local(loaded) => (loaded.sampled_fingerprints(), None),
            Backend::Attached(server) => {
                let safe = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
                let name = format!("attached-{}", server.model());
                (Vec::new(), Some(name.chars().map(safe).take(120).collect::<String>()))
            }
        };
        move |key| {
            whole_name.as_deref() == Some(key)
                || fingerprints.iter().any(|fingerprint| key.starts_with(fingerprint))
        }
    }

    /// Prints an answer and its footer. `label` marks the prefixes that it leaves.
    pub fn answer(
        &mut self,
        conversation: Conversation,
        label: &str,
        settings: &Settings,
        printer: &mut Printer,
    ) -> Result<Finish> {
        let Loaded { model, partial, .. } = match &mut self.backend {
            Backend::Attached(server) => {
                return server.answer(&conversation, label, settings, printer);
            }
            Backend::Local(loaded) => &mut **loaded,
        };
        let continues = conversation.continue_last;
        let input = match partial.take().filter(|_| continues) {
            Some(partial) => Input::Resume(partial),
            None => Input::Chat(Box::new(conversation)),
        };
        let mut request = model.request(input, settings, DEFAULT_NGEN);
        request.resumable = true;
        request.caching.conversation = Some(label.to_owned());
        let answer = model.answer(request, printer)?;
        answer.report.show(settings.profile);
        // A question that was stopped before any answer does not join the conversation.
        let is_withdrawn = answer.finish == Finish::Cancelled && printer.is_empty() && !continues;
        *partial = answer.partial.filter(|_| !is_withdrawn);
        Ok(answer.finish)
    }
}

impl Loaded {
    /// The sampled fingerprints of the model and of the `--quant` copies that version 1 made of it.
    fn sampled_fingerprints(&self) -> Vec<String> {
        let sampled = |folder: &Path| Checkpoint::open(folder).ok()?.sampled_fingerprint().ok();
        let Some(own) = sampled(&self.folder) else { return Vec::new() };
        let copies = self.state_dir.join("converted").read_dir().into_iter().flatten().flatten();
        let copies = copies.filter(|copy| copy.file_name().to_string_lossy().contains(&own));
        copies.filter_map(|copy| sampled(&copy.path())).chain([own.clone()]).collect()
    }
}
