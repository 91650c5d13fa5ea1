//! Images in the content of a message, for a chat template.

use serde_json::{Value, json};

use crate::conversation::Part;
use crate::vocabulary::Vocabulary;

/// Each family's markers for an image: its start, its placeholder and its end.
const MARKERS: [[&str; 3]; 2] = [
    ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"],
];

/// How a template must be given images.
#[derive(Clone, Copy, Default)]
pub(super) enum ImageShape {
    /// The content is a list of parts, and the template writes the markers.
    #[default]
    Parts,
    /// The content is text with these markers in it. Some uploads of a model that can see have a
    /// template for text alone.
    Markers([&'static str; 3]),
}

impl ImageShape {
    /// The shape for a template whose prompt with [`Self::Parts`] passes `has_placeholders` or not.
    pub fn fitting(vocabulary: &Vocabulary, has_placeholders: impl Fn(&str) -> bool) -> Self {
        let is_known = |markers: &[&str; 3]| markers.iter().all(|m| vocabulary.marker(m).is_some());
        match MARKERS.into_iter().find(is_known) {
            Some(markers) if !has_placeholders(markers[1]) => Self::Markers(markers),
            _ => Self::Parts,
        }
    }

    /// The content of a message with images, with the client's text quoted.
    pub fn content(self, parts: &[Part], vocabulary: &Vocabulary) -> Value {
        // Neighbouring texts are quoted as one, or a marker could be spelled across them.
        let runs = parts.chunk_by(|a, b| a.text().is_some() && b.text().is_some());
        let texts = runs.map(|run| {
            let text: Option<String> = run.iter().map(Part::text).collect();
            text.map(|text| vocabulary.quote(&text))
        });
        match self {
            Self::Parts => {
                let part = |text| json!({ "type": "text", "text": text });
                texts.map(|text| text.map_or_else(|| json!({ "type": "image" }), part)).collect()
            }
            Self::Markers(markers) => {
                let pieces = texts.map(|text| text.unwrap_or_else(|| markers.concat()));
                pieces.collect::<String>().into()
            }
        }
    }
}
