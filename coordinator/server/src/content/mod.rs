//! A message's content, in the forms that the protocols give it.
//!
//! A client replays its history with every turn, so a refusal of one block would end the
//! conversation for good. What the model cannot take therefore becomes a note that says why. It is
//! refused only where a person has just attached it, and can take it back.

mod image;
mod text;

use anyhow::{Result, anyhow, bail};
use coli_engine::Engine;
use coli_engine::scheduler::Scheduler;
use coli_image::Image;
use coli_text::{Message, Part, Role};
use serde_json::Value;

pub use text::{blocks, optional_string, string, text_parts};

/// Reads the content of one request's messages.
#[derive(Default)]
pub struct ContentReader {
    /// Why the model cannot see, if it cannot.
    blindness: Option<String>,
    /// An agent keeps even a refused message in its history, and puts its tools' images in user
    /// messages.
    is_agent: bool,
}

/// The message that a block stands in.
#[derive(Clone, Copy)]
pub struct Place {
    pub role: Role,
    pub is_last: bool,
}

impl Place {
    pub const TOOL_RESULT: Self = Self { role: Role::Tool, is_last: false };
}

impl ContentReader {
    pub fn new(engine: &Engine, is_agent: bool) -> Self {
        Self { blindness: engine.sees().err().map(|cause| format!("{cause:#}")), is_agent }
    }

    /// Reads content that is null, one block or an array of blocks.
    pub fn parts(&self, content: &Value, place: Place) -> Result<Vec<Part>> {
        blocks(content).iter().map(|block| self.part(block, place)).collect()
    }

    pub fn part(&self, block: &Value, place: Place) -> Result<Part> {
        match text::of(block) {
            Ok(Some(text)) => Ok(text.into()),
            Ok(None) if image::is_image(block) => self.image(image::source(block), place),
            Ok(None) => {
                let kind = block["type"].as_str().unwrap_or_default();
                let cause = anyhow!(
                    "this server cannot read content of type {:?}; send it as text or as an image",
                    &kind[..kind.floor_char_boundary(64)]
                );
                self.leave_out(cause, place)
            }
            // A tool may return any JSON.
            Err(_) if place.role == Role::Tool => Ok(block.to_string().into()),
            Err(error) => Err(error),
        }
    }

    /// Reads an image from its data URL or its base64.
    pub fn image(&self, source: Option<&str>, place: Place) -> Result<Part> {
        let read = || match (&self.blindness, source) {
            (_, None) => bail!("an image has no data; send it as base64 or as a data URL"),
            (Some(blindness), _) => bail!("{blindness}"),
            _ if !matches!(place.role, Role::User | Role::Tool) => {
                bail!("only a user or a tool can show an image")
            }
            (None, Some(source)) => Image::from_base64(source),
        };
        read().map(Part::Image).or_else(|cause| self.leave_out(cause, place))
    }

    /// A tool's result, with a line break between its blocks.
    pub fn result(&self, prefix: &str, content: &Value) -> Result<Vec<Part>> {
        let mut joined = vec![Part::from(prefix)];
        for (at, part) in self.parts(content, Place::TOOL_RESULT)?.into_iter().enumerate() {
            match (joined.last_mut(), part) {
                (Some(Part::Text(text)), Part::Text(more)) => {
                    text.extend([if at > 0 { "\n" } else { "" }, &more])
                }
                (_, part) => joined.push(part),
            }
        }
        Ok(joined)
    }

    /// Puts notes in place of the replayed images that the engine would refuse.
    pub fn screen_images(&self, messages: &mut [Message], scheduler: &Scheduler) {
        let is_new = |last: &Message| self.is_new(Place { role: last.role, is_last: true });
        let replayed = messages.len() - usize::from(messages.last().is_some_and(is_new));
        let images: Vec<_> = messages.iter().flat_map(Message::images).cloned().collect();
        let surplus = image::surplus(&images);
        let parts = messages[..replayed].iter_mut().flat_map(|message| &mut message.parts);
        for (at, part) in parts.filter(|part| matches!(part, Part::Image(_))).enumerate() {
            if at < surplus {
                *part = note("the conversation has too many images to show the oldest");
            } else if let Err(cause) = scheduler.check_image(&images[at]) {
                *part = note(cause);
            }
        }
    }

    fn is_new(&self, place: Place) -> bool {
        place.is_last && place.role == Role::User && !self.is_agent
    }

    fn leave_out(&self, cause: anyhow::Error, place: Place) -> Result<Part> {
        match place.role {
            _ if self.is_new(place) => Err(cause),
            // The model would learn to write such notes itself.
            Role::Assistant => Ok("".into()),
            _ => Ok(note(cause)),
        }
    }
}

fn note(cause: impl std::fmt::Display) -> Part {
    format!("[An attachment is left out: {cause:#}]\n").into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NEW: Place = Place { role: Role::User, is_last: true };
    const OLD: Place = Place { role: Role::User, is_last: false };
    /// A GIF of one pixel.
    const PIXEL: &str = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7";

    fn text(part: Result<Part>) -> String {
        Message { parts: vec![part.unwrap()], ..Message::new(Role::User, "") }.text()
    }

    #[test]
    fn every_protocols_form_of_an_image_is_read() {
        let url = format!("data:image/gif;base64,{PIXEL}");
        let expected = Part::Image(Image::from_base64(PIXEL).unwrap());
        for block in [
            json!({ "type": "image_url", "image_url": { "url": url, "detail": "low" } }),
            json!({ "type": "image_url", "image_url": url }),
            json!({ "type": "input_image", "image_url": url }),
            json!({ "type": "input_file", "file_data": url }),
            json!({ "type": "image", "source": { "type": "base64", "data": PIXEL } }),
            json!({ "type": "image", "source": { "type": "url", "url": url } }),
            json!({ "type": "image", "data": PIXEL, "mimeType": "image/gif" }),
        ] {
            for place in [NEW, Place::TOOL_RESULT] {
                assert_eq!(ContentReader::default().part(&block, place).unwrap(), expected);
            }
        }
    }

    #[test]
    fn only_what_a_person_has_just_attached_is_refused() {
        let reader = |is_agent| ContentReader { blindness: Some("it is blind".into()), is_agent };
        for (block, cause) in [
            (json!({ "type": "image", "data": PIXEL }), "it is blind"),
            (json!({ "type": "document", "source": { "type": "base64" } }), "\"document\""),
            (json!({ "type": "hologram" }), "\"hologram\""),
        ] {
            assert!(reader(false).part(&block, NEW).unwrap_err().to_string().contains(cause));
            let note = text(reader(false).part(&block, OLD));
            assert!(note.starts_with('[') && note.contains(cause), "{note}");
            // A note that changed from turn to turn would spoil the cached prefix.
            assert_eq!(text(reader(true).part(&block, NEW)), note);
            assert_eq!(text(reader(false).part(&block, Place::TOOL_RESULT)), note);
        }
    }

    #[test]
    fn a_result_keeps_whatever_is_text() {
        let content = json!([
            { "type": "resource", "resource": { "uri": "a", "text": "one" } },
            { "type": "input_file", "filename": "b.txt", "file_data": "data:text/plain;base64,dHdv" },
            { "rows": 3 },
            4,
        ]);
        let parts = ContentReader::default().result("Error: ", &content).unwrap();
        assert_eq!(parts, ["Error: one\nb.txt\ntwo\n\n{\"rows\":3}\n4".into()]);
    }

    #[test]
    fn the_oldest_images_give_way_in_steps() {
        let surplus = |count| image::surplus(&vec![Image::from_base64(PIXEL).unwrap(); count]);
        let most = coli_image::MAX_IMAGES;
        assert_eq!([most, most + 1, most + 16, most + 17].map(surplus), [0, 16, 16, 32]);
    }
}
