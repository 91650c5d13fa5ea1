//! The conversation in the state folder, so that chat reopens where it left off.

use std::fs::DirBuilder;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coli_host::json;
use coli_text::{Message, Role};
use serde::{Deserialize, Serialize};

use crate::commands::run::settings::Settings;

const VERSION: u32 = 1;

#[derive(Default)]
pub struct Transcript {
    pub messages: Vec<Message>,
    /// The last answer did not reach its end.
    pub cut: bool,
}

impl Transcript {
    /// Whether it can go on under these flags; another system prompt makes another conversation.
    pub fn fits(&self, settings: &Settings) -> bool {
        let asked = settings.conversation(Vec::new()).messages;
        self.messages.starts_with(&asked)
    }

    pub fn summary(&self) -> Option<String> {
        let questions = self.messages.iter().filter(|message| message.role == Role::User);
        let last = questions.clone().next_back()?.text();
        let last: String = last.chars().take(60).collect();
        let turn = questions.count();
        Some(format!(
            "reopened the last conversation after turn {turn}, {last:?}; :reset starts over"
        ))
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(default)]
    cut: bool,
    #[serde(default)]
    messages: Vec<WireMessage>,
}

/// A message in the shape of OpenAI's API.
#[derive(Serialize, Deserialize)]
pub struct WireMessage {
    role: String,
    content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
}

impl From<&Message> for WireMessage {
    fn from(message: &Message) -> Self {
        Self {
            role: message.role.as_str().into(),
            content: message.text(),
            reasoning_content: message.reasoning.clone(),
        }
    }
}

/// One model's place among the saved chats. Trouble with it is a warning, never the end of a chat.
pub struct Folder {
    transcript: PathBuf,
}

impl Folder {
    pub fn open(state_dir: &Path, key: &str) -> Option<Self> {
        let folder = state_dir.join("chats");
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let created = builder.recursive(true).create(&folder);
        let warn = |error: &_| tracing::warn!("cannot save chats in {}: {error}", folder.display());
        created.inspect_err(warn).ok()?;
        Some(Self { transcript: folder.join(format!("{key}.json")) })
    }

    pub fn history(&self) -> PathBuf {
        self.transcript.with_file_name("history")
    }

    pub fn load(&self) -> Option<Transcript> {
        let set_aside = |error: &anyhow::Error| {
            let kept = self.transcript.with_extension("unreadable");
            let _ = std::fs::rename(&self.transcript, &kept);
            tracing::warn!("not reopening the last chat, now {}: {error:#}", kept.display());
        };
        self.transcript.exists().then(|| self.read().inspect_err(set_aside).ok())?
    }

    fn read(&self) -> Result<Transcript> {
        let Stored { version, cut, messages } = json::read(&self.transcript)?;
        ensure!(version == VERSION, "it has version {version}, and this coli reads {VERSION}");
        let messages = messages.into_iter().map(|stored| {
            let message = Message::new(stored.role.parse()?, stored.content);
            Ok(Message { reasoning: stored.reasoning_content, ..message })
        });
        Ok(Transcript { messages: messages.collect::<Result<_>>()?, cut })
    }

    pub fn save(&self, transcript: &Transcript) {
        let messages = transcript.messages.iter().map(WireMessage::from).collect();
        let stored = Stored { version: VERSION, cut: transcript.cut, messages };
        let write =
            || coli_host::write_atomic(&self.transcript, &serde_json::to_vec_pretty(&stored)?);
        if let Err(error) = write() {
            tracing::warn!("the conversation is not saved: {error:#}");
        }
    }
}
