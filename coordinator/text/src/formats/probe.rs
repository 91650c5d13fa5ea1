//! What a chat template shows of itself when it renders small conversations.

use coli_image::Image;

use super::images::ImageShape;
use super::jinja::Template;
use super::messages::CallShape;
use crate::conversation::{ConversationDraft, Message, Role, Tool, ToolCall};
use crate::syntax::{Channel, Syntax};
use crate::vocabulary::{Piece, Vocabulary};

/// The content of every message, which no template writes by itself.
const CONTENT: &str = "q7z";
/// A longer line that ends with a colon is a sentence, and not a label such as `### Response:`.
const MAX_LABEL: usize = 20;
/// A GIF of one black pixel.
const DOT: &[u8] = b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";

pub(super) struct Probe<'a> {
    pub template: &'a Template,
    pub vocabulary: &'a Vocabulary,
    pub syntax: &'a Syntax,
}

/// Tells `template` how it must be given calls, images and system messages, so that it loses none.
pub(super) fn fit_messages(template: &mut Template, vocabulary: &Vocabulary, syntax: &Syntax) {
    let shapes = [CallShape::Object, CallShape::Text, CallShape::TextWithoutContent];
    let fitting = shapes.into_iter().find(|&shape| {
        template.call_shape = shape;
        Probe { template, vocabulary, syntax }.shows_calls()
    });
    template.call_shape = fitting.unwrap_or_default();
    template.drops_late_system = Probe { template, vocabulary, syntax }.drops_late_system();
    let probe = Probe { template, vocabulary, syntax };
    template.image_shape = ImageShape::fitting(vocabulary, |marker| probe.shows_images(marker));
}

impl Probe<'_> {
    fn render(&self, roles: &[Role], with_tool: bool) -> String {
        self.render_messages(
            roles.iter().map(|&role| Message::new(role, CONTENT)).collect(),
            with_tool,
        )
    }

    /// The empty text stands for a conversation that the template refuses.
    fn render_messages(&self, messages: Vec<Message>, with_tool: bool) -> String {
        let parameters = serde_json::json!({ "type": "object", "properties": {} });
        let tool = serde_json::json!({ "name": "f", "description": "", "parameters": parameters });
        let draft = ConversationDraft {
            messages,
            tools: Tool::new(tool).into_iter().filter(|_| with_tool).collect(),
            ..Default::default()
        };
        let render =
            |conversation| self.template.render(&conversation, self.vocabulary, self.syntax);
        draft.check().and_then(render).unwrap_or_default()
    }

    fn shows_calls(&self) -> bool {
        self.render_messages(Self::exchange().into(), true).contains(CONTENT)
    }

    /// Whether it writes `placeholder` both for a user's image and for a tool's.
    fn shows_images(&self, placeholder: &str) -> bool {
        let mut messages = Self::exchange();
        for message in messages.iter_mut().step_by(2) {
            message.parts.extend(Image::new(DOT.into()).map(Into::into));
        }
        self.render_messages(messages.into(), false).matches(placeholder).count() == 2
    }

    /// A question, a call and its result.
    fn exchange() -> [Message; 3] {
        let mut messages =
            [Role::User, Role::Assistant, Role::Tool].map(|role| Message::new(role, ""));
        let arguments = format!(r#"{{"a": "{CONTENT}"}}"#);
        messages[1].tool_calls = vec![ToolCall { id: "1".into(), name: "f".into(), arguments }];
        messages[2].tool_call_id = Some("1".into());
        messages
    }

    fn drops_late_system(&self) -> bool {
        let text = self.render(&[Role::User, Role::Assistant, Role::System, Role::User], false);
        text.matches(CONTENT).count() == 3
    }

    /// The marker that follows an assistant's content.
    pub fn end_of_turn(&self) -> Option<u32> {
        let text = self.render(&[Role::User, Role::Assistant, Role::User], false);
        match self.vocabulary.pieces(text.split(CONTENT).nth(2)?.trim_start()).first()? {
            // Where a reply is several messages, the end of one is not that of the turn.
            Piece::Marker { id, .. } if self.syntax.start != Channel::Framing => Some(*id),
            _ => None,
        }
    }

    /// The role markers that are plain text to the vocabulary, such as `[INST]` or `USER:`.
    pub fn plain_role_markers(&self) -> Vec<String> {
        let text = self.render(&[Role::System, Role::User, Role::Assistant, Role::User], false);
        let is_tag = |word: &&str| {
            word.starts_with(['<', '[']) && word.ends_with(['>', ']']) && !word.contains("think>")
        };
        let mut markers = Vec::new();
        for piece in text.split(CONTENT).flat_map(|between| self.vocabulary.pieces(between)) {
            let Piece::Text(plain) = piece else { continue };
            markers.extend(plain.split_whitespace().filter(is_tag));
            let last_line = plain.trim_end().lines().last().map(str::trim);
            markers.extend(last_line.filter(|line| line.ends_with(':') && line.len() <= MAX_LABEL));
        }
        markers.retain(|marker| marker.contains(char::is_alphabetic));
        markers.into_iter().map(str::to_owned).collect()
    }

    /// The sentences on how to call tools, if the template has them only in its default system
    /// prompt, as Granite's does. Without them the model writes calls that cannot be parsed.
    pub fn call_instructions(&self) -> Option<String> {
        let opener = self.syntax.call_opener();
        if self.render(&[Role::System, Role::User], true).contains(opener) {
            return None;
        }
        let [plain, with_tool] = [false, true].map(|tool| self.render(&[Role::User], tool));
        let shared = plain.bytes().zip(with_tool.bytes()).take_while(|(a, b)| a == b).count();
        let sentence = with_tool[..with_tool.floor_char_boundary(shared)].rfind(['.', '\n', '>']);
        let pieces = self.vocabulary.pieces(&with_tool[sentence.map_or(0, |at| at + 1)..]);
        let text = pieces.into_iter().map_while(|piece| match piece {
            Piece::Text(text) => Some(text),
            Piece::Marker { spelling, .. } => (spelling == opener).then_some(spelling),
        });
        Some(text.collect::<String>().trim().to_owned()).filter(|text| text.contains(opener))
    }
}
