//! One conversation, in the form in which it is saved. `docs/formats.md` describes the file.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use coli_image::Image;
use coli_text::{Message, Role};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::answer::settings::Settings;

pub const VERSION: u32 = 2;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Transcript {
    /// The file's stem. It says nothing about the model, so no change to one loses a conversation.
    #[serde(skip)]
    pub name: String,
    pub version: u32,
    /// A conversation from version 1 has none until its model is next loaded.
    pub partner: Option<PartnerName>,
    /// The engine's state key at the last turn, by which a model is known after it has moved.
    pub state_key: Option<String>,
    /// The file's stem in version 1, which also named the folder of its prefixes.
    pub release_key: Option<String>,
    /// The addresses of the servers that may hold its prefixes.
    pub servers: BTreeSet<String>,
    /// Milliseconds since 1970.
    pub saved_at_ms: i64,
    /// Whether it was left with `:reset`, and so is reopened only by name.
    pub closed: bool,
    /// Whether the last answer did not reach its end.
    pub cut: bool,
    pub messages: Vec<SavedMessage>,
    /// Messages that got no answer. The model does not see them, but the input history has them.
    pub unanswered: Vec<String>,
}

/// Whom a conversation is held with.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PartnerName {
    /// A hub id or an absolute path.
    Local(String),
    /// The id under which a server offers its model.
    Attached(String),
}

impl fmt::Display for PartnerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, suffix) = match self {
            Self::Local(name) => (name, ""),
            Self::Attached(name) => (name, " (attached)"),
        };
        write!(f, "{}{suffix}", name.replace(char::is_control, " "))
    }
}

impl Transcript {
    /// A conversation that holds only the system prompt of `settings`, if there is one.
    pub fn new(settings: &Settings) -> Self {
        Self {
            name: name_from(rand::random()),
            version: VERSION,
            messages: opening(settings),
            ..Self::default()
        }
    }

    /// Whether it can go on under these flags. Another system prompt makes another conversation.
    pub fn fits(&self, settings: &Settings) -> bool {
        self.messages.starts_with(&opening(settings))
    }

    /// The user's messages that were answered.
    pub fn questions(&self) -> impl Iterator<Item = String> {
        let asked = self.messages.iter().filter(|message| message.role == Role::User);
        asked.map(|message| message.content.clone())
    }

    /// The names of the images in its messages.
    pub fn images(&self) -> BTreeSet<&str> {
        self.messages.iter().flat_map(|message| &message.images).map(String::as_str).collect()
    }

    /// Everything that the user has said.
    pub fn typed(&self) -> impl Iterator<Item = String> {
        self.questions().chain(self.unanswered.iter().cloned())
    }
}

/// Ten hex digits, which are few enough to type and too many to be drawn twice.
pub fn name_from(bits: u64) -> String {
    format!("{:010x}", bits >> 24)
}

/// The beginning of a message, on one line and unable to drive the terminal.
pub fn excerpt(text: &str) -> String {
    text.chars().take(60).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// A message in the shape of OpenAI's API, with the names of its images' files beside its text.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SavedMessage {
    #[serde(serialize_with = "write_role", deserialize_with = "read_role")]
    role: Role,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
}

impl SavedMessage {
    pub fn new(role: Role, content: &str) -> Self {
        Self { role, content: content.into(), reasoning_content: None, images: Vec::new() }
    }

    /// The message as the model is given it, with those of its images that are in `album`.
    pub fn restore(&self, album: &Album) -> Message {
        let mut message = Message::new(self.role, &*self.content);
        let images = self.images.iter().filter_map(|name| album.get(name));
        message.parts.splice(..0, images.cloned().map(Into::into));
        Message { reasoning: self.reasoning_content.clone(), ..message }
    }
}

/// A conversation's images, by the names of their files.
pub type Album = HashMap<String, Image>;

/// The name follows from the bytes, so an image that is shown twice is kept once.
pub fn image_name(image: &Image) -> String {
    format!("{:032x}.{}", image.digest(), image.extension())
}

/// The system prompt of `settings`, if there is one.
fn opening(settings: &Settings) -> Vec<SavedMessage> {
    let messages = settings.conversation(Vec::new()).messages;
    messages.iter().map(|message| SavedMessage::new(message.role, &message.text())).collect()
}

fn write_role<S: Serializer>(role: &Role, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(role.as_str())
}

fn read_role<'de, D: Deserializer<'de>>(from: D) -> Result<Role, D::Error> {
    String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
}
