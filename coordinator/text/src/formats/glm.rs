//! GLM-5.2's format, for the downloads that come without its template.

use serde_json::Value;

use crate::conversation::{Conversation, Effort, Message, Role, Tool};
use crate::python_json;
use crate::syntax::glm::SYNTAX;
use crate::vocabulary::Vocabulary;

const BEFORE_TOOLS: &str = "<|system|>\n# Tools\n\nYou may call one or more functions to assist \
    with the user query.\n\nYou are provided with function signatures within <tools></tools> XML \
    tags:\n<tools>\n";
const AFTER_TOOLS: &str = "</tools>\n\nFor each function call, output the function name and \
    arguments within the following XML format:\n<tool_call>{function-name}<arg_key>{arg-key-1}\
    </arg_key><arg_value>{arg-value-1}</arg_value><arg_key>{arg-key-2}</arg_key><arg_value>\
    {arg-value-2}</arg_value>...</tool_call>";

pub(super) fn render(conversation: &Conversation, vocabulary: &Vocabulary) -> String {
    let mut out = String::from("[gMASK]<sop>");
    if SYNTAX.thinks(conversation) {
        let is_max = conversation.effort.is_none_or(|effort| effort == Effort::Max);
        let effort = if is_max { "Max" } else { "High" };
        out += &format!("<|system|>Reasoning Effort: {effort}");
    }
    let tools = conversation.offered_tools();
    if !tools.is_empty() {
        let lines: String = tools.iter().filter_map(signature).collect();
        out += &format!("{BEFORE_TOOLS}{}{AFTER_TOOLS}", vocabulary.quote(&lines));
    }
    // Reasoning is kept only after this message.
    let last_user =
        conversation.last_user_index().filter(|_| !conversation.turns_off("clear_thinking"));
    let mut previous = None;
    for (index, message) in conversation.messages.iter().enumerate() {
        let text = vocabulary.quote(&message.text());
        match message.role {
            Role::System | Role::User => out += &format!("<|{}|>{text}", message.role.as_str()),
            Role::Assistant => {
                let reasoning = message.reasoning.as_deref().filter(|_| Some(index) > last_user);
                let reasoning = vocabulary.quote(reasoning.unwrap_or_default());
                out += &format!("<|assistant|><think>{reasoning}</think>{}", text.trim());
                write_calls(message, vocabulary, &mut out);
            }
            Role::Tool => {
                if previous != Some(Role::Tool) {
                    out += "<|observation|>";
                }
                out += &format!("<tool_response>{text}</tool_response>");
            }
        }
        previous = Some(message.role);
    }
    out + "<|assistant|><think>"
}

fn signature(tool: &Tool) -> Option<String> {
    let mut function = tool.function().as_object()?.clone();
    function.shift_remove("strict");
    let deferred = function.shift_remove("defer_loading") == Some(Value::Bool(true));
    (!deferred).then(|| python_json::dumps(&function.into()) + "\n")
}

fn write_calls(message: &Message, vocabulary: &Vocabulary, out: &mut String) {
    for call in &message.tool_calls {
        *out += &format!("<tool_call>{}", vocabulary.quote(&call.name));
        for (key, value) in call.argument_map() {
            let (key, value) =
                (vocabulary.quote(&key), vocabulary.quote(&python_json::bare(&value)));
            *out += &format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>");
        }
        *out += "</tool_call>";
    }
}
