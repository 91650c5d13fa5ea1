//! Small model folders with each family's markers, and the tests that use them.

mod constraints;
mod gguf;
mod images;
mod prompts;
mod publishers;
mod replies;
mod schemas;
mod streaming;
mod turns;

use std::path::PathBuf;

use serde_json::{Value, json};

use super::*;
use crate::sampling::Sampler;
use crate::vocabulary::{Source, byte_alphabet};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn open(files: &[(&str, String)]) -> Result<TextModel> {
    let folder = tempfile::tempdir()?;
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap())?;
        std::fs::write(path, text)?;
    }
    TextModel::open(folder.path())
}

fn added_token(id: usize, content: &str) -> Value {
    json!({
        "id": id, "content": content, "special": content != "<|\"|>" && (content.contains("<|") || content.contains("<｜")),
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// Ids 0 to 255 are bytes and `markers` follow, the first of them being the stop token.
fn byte_model(model_type: &str, markers: &str, files: &[(&str, &str)]) -> TextModel {
    let vocab: Value = (0..=255).map(|byte| (byte_alphabet::encode(&[byte]), byte)).collect();
    let added: Value = (256..).zip(markers.split(' ')).map(|(id, m)| added_token(id, m)).collect();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let tokenizer = json!({
        "added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    });
    let config = json!({ "model_type": model_type, "eos_token_id": 256 });
    let mut all =
        vec![("tokenizer.json", tokenizer.to_string()), ("config.json", config.to_string())];
    all.extend(files.iter().map(|&(name, text)| (name, text.to_owned())));
    open(&all).unwrap()
}

fn templated(markers: &str, template: &str) -> TextModel {
    byte_model("any", markers, &[("chat_template.jinja", template)])
}

/// A model whose template shows the `sign` of a syntax and ends the prompt with `end`.
fn signed(markers: &str, sign: &str, end: &str) -> TextModel {
    templated(markers, &format!("{{{{ tools | tojson }}}}{sign}{{{{ messages[0].content }}}}{end}"))
}

const GLM_MARKERS: &str = "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> \
        <think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <arg_key> \
        </arg_key> <arg_value> </arg_value>";

fn glm() -> TextModel {
    byte_model("glm_moe_dsa", GLM_MARKERS, &[])
}

fn deepseek() -> TextModel {
    let markers = "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜> <｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜";
    let script = "\"\"\"Encoder.\"\"\"\r\nTOOLS_TEMPLATE = \"\"\"## Tools\r\n\
        {dsml_token} {thinking_start_token}{thinking_end_token}\r\n{tool_schemas}\"\"\"\r\n";
    byte_model("deepseek_v4", markers, &[("encoding/encoding_dsv4.py", script)])
}

fn kimi() -> TextModel {
    TextModel::open(&fixture("kimi-k3")).unwrap()
}

fn granite() -> TextModel {
    TextModel::open(&fixture("tiny-chat")).unwrap()
}

const DEEPSEEK_V3_MARKERS: &str = "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜> <｜User｜> <｜Assistant｜> \
    <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> \
    <｜tool▁sep｜> <｜tool▁outputs▁begin｜> <｜tool▁outputs▁end｜> <｜tool▁output▁begin｜> <｜tool▁output▁end｜>";
const KIMI_K2_MARKERS: &str = "[EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> \
    <|im_middle|> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> \
    <|tool_call_argument_begin|> <|tool_call_end|>";
const MINIMAX_MARKERS: &str =
    "[e~[ ]~!b[ ]~b] <think> </think> <minimax:tool_call> </minimax:tool_call>";
const QWEN_MARKERS: &str = "<|im_end|> <think> </think> <tool_call> </tool_call>";

/// A model, and a reply of its that thinks `thought`, says `Hi.` and calls [`weather`] twice
/// if it can.
struct Family {
    name: &'static str,
    model: TextModel,
    thought: &'static str,
    /// The reply, as: the reasoning; the start of the content; its end if calls follow; the calls.
    reply: [&'static str; 4],
    /// The end of the content if nothing follows.
    content_end: &'static str,
}

fn families() -> Vec<Family> {
    let family = |name, model, thought, reply, content_end| Family {
        name,
        model,
        thought,
        reply,
        content_end,
    };
    let inkling = "<|content_model_end_sampling|> <|message_model|> <|content_text|> \
        <|content_thinking|> <|content_invoke_tool_json|> <|end_message|>";
    vec![
        family(
            "granite",
            granite(),
            "",
            [
                "",
                "",
                "",
                r#"<|tool_call|>[{"name": "weather", "arguments": {"zip": "02134", "days": 2}}, {"name": "weather", "arguments": {"zip": "7", "at": [1.5]}}]"#,
            ],
            "",
        ),
        family(
            "mistral",
            signed("</s> [TOOL_CALLS]", "[TOOL_CALLS]", ""),
            "",
            [
                "",
                "",
                "",
                r#"[TOOL_CALLS] [{"name": "weather", "arguments": {"zip": "02134", "days": 2}}, {"name": "weather", "arguments": {"zip": "7", "at": [1.5]}}]"#,
            ],
            "",
        ),
        family(
            "qwen3",
            signed(QWEN_MARKERS, "<tool_call>", ""),
            "Hm é",
            [
                "<think>\nHm é\n</think>\n\n",
                "",
                "\n\n",
                "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"zip\": \"02134\", \"days\": 2}}\n</tool_call>\n\
             <tool_call>\n{\"name\": \"weather\", \"arguments\": {\"zip\": \"7\", \"at\": [1.5]}}\n</tool_call>",
            ],
            "",
        ),
        family(
            "qwen3.6",
            signed(QWEN_MARKERS, "<function=", "<think>\n"),
            "Hm é",
            [
                "Hm é\n</think>\n\n",
                "",
                "\n\n",
                "<tool_call>\n<function=weather>\n<parameter=zip>\n02134\n</parameter>\n<parameter=days>\n2\n\
             </parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=weather>\n<parameter=zip>\n7\n\
             </parameter>\n<parameter=at>\n[1.5]\n</parameter>\n</function>\n</tool_call>",
            ],
            "",
        ),
        family(
            "glm",
            glm(),
            "Hm é",
            [
                "Hm é</think>",
                "",
                "",
                "<tool_call>weather<arg_key>zip</arg_key><arg_value>02134</arg_value><arg_key>days</arg_key>\
             <arg_value>2</arg_value></tool_call><tool_call>weather<arg_key>zip</arg_key><arg_value>7\
             </arg_value><arg_key>at</arg_key><arg_value>[1.5]</arg_value></tool_call>",
            ],
            "",
        ),
        family(
            "deepseek",
            deepseek(),
            "Hm é",
            [
                "Hm é</think>",
                "",
                "\n\n",
                "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"weather\">\n\
             <｜DSML｜parameter name=\"zip\" string=\"true\">02134</｜DSML｜parameter>\n\
             <｜DSML｜parameter name=\"days\" string=\"false\">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
             <｜DSML｜invoke name=\"weather\">\n\
             <｜DSML｜parameter name=\"zip\" string=\"true\">7</｜DSML｜parameter>\n\
             <｜DSML｜parameter name=\"at\" string=\"false\">[1.5]</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
             </｜DSML｜tool_calls>",
            ],
            "",
        ),
        family(
            "kimi",
            kimi(),
            "Hm é",
            [
                "Hm é<|close|>think<|sep|><|open|>response<|sep|>",
                "",
                "",
                "<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool=\"weather\" index=\"1\"<|sep|>\
             <|open|>argument key=\"zip\" type=\"string\"<|sep|>02134<|close|>argument<|sep|>\
             <|open|>argument key=\"days\" type=\"number\"<|sep|>2<|close|>argument<|sep|>\
             <|close|>call<|sep|><|open|>call tool=\"weather\" index=\"2\"<|sep|>\
             <|open|>argument key=\"zip\" type=\"string\"<|sep|>7<|close|>argument<|sep|>\
             <|open|>argument key=\"at\" type=\"array\"<|sep|>[1.5]<|close|>argument<|sep|>\
             <|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
            ],
            "<|close|>response<|sep|><|close|>message<|sep|>",
        ),
        family(
            "glm-4.5",
            signed(GLM_MARKERS, "</arg_key>\n<arg_value>", ""),
            "Hm é",
            [
                "\n<think>Hm é</think>\n",
                "",
                "\n",
                "<tool_call>weather\n<arg_key>zip</arg_key>\n<arg_value>02134</arg_value>\n\
             <arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>weather\n\
             <arg_key>zip</arg_key>\n<arg_value>7</arg_value>\n<arg_key>at</arg_key>\n\
             <arg_value>[1.5]</arg_value>\n</tool_call>",
            ],
            "",
        ),
        family(
            "deepseek-r1",
            signed(DEEPSEEK_V3_MARKERS, "<｜tool▁sep｜>```json", "<think>\n"),
            "Hm é",
            [
                "Hm é\n</think>\n\n",
                "",
                "",
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n\
             {\"zip\": \"02134\", \"days\": 2}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function\
             <｜tool▁sep｜>weather\n```json\n{\"zip\": \"7\", \"at\": [1.5]}\n```<｜tool▁call▁end｜>\
             <｜tool▁calls▁end｜>",
            ],
            "",
        ),
        family(
            "deepseek-v3.1",
            signed(DEEPSEEK_V3_MARKERS, "<｜tool▁sep｜>", "<think>"),
            "Hm é",
            [
                "Hm é</think>",
                "",
                "",
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>\
             {\"zip\": \"02134\", \"days\": 2}<｜tool▁call▁end｜><｜tool▁call▁begin｜>weather\
             <｜tool▁sep｜>{\"zip\": \"7\", \"at\": [1.5]}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            ],
            "",
        ),
        family(
            "kimi-k2",
            signed(KIMI_K2_MARKERS, "", "<|im_middle|>"),
            "",
            [
                "",
                "",
                "",
                "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0\
             <|tool_call_argument_begin|>{\"zip\": \"02134\", \"days\": 2}<|tool_call_end|>\
             <|tool_call_begin|>functions.weather:1<|tool_call_argument_begin|>\
             {\"zip\":\"7\",\"at\":[1.5]}<|tool_call_end|><|tool_calls_section_end|>",
            ],
            "",
        ),
        family(
            "mimo",
            signed(QWEN_MARKERS, "{# <tool_call><function= #}", ""),
            "Hm é",
            [
                "<think>Hm é</think>",
                "",
                "",
                "<tool_call><function=weather><parameter=zip>02134</parameter>\
             <parameter=days>2</parameter></function></tool_call><tool_call><function=weather>\
             <parameter=zip>7</parameter><parameter=at>[1.5]</parameter></function></tool_call>",
            ],
            "",
        ),
        family(
            "minimax",
            signed(MINIMAX_MARKERS, "<minimax:tool_call>", "<think>\n"),
            "Hm é",
            [
                "Hm é\n</think>\n\n\n",
                "",
                "\n",
                "<minimax:tool_call>\n<invoke name=\"weather\">\n<parameter name=\"zip\">02134</parameter>\n\
             <parameter name=\"days\">2</parameter>\n</invoke>\n<invoke name=\"weather\">\n\
             <parameter name=\"zip\">7</parameter>\n<parameter name=\"at\">[1.5]</parameter>\n\
             </invoke>\n</minimax:tool_call>",
            ],
            "",
        ),
        family(
            "inkling",
            signed(inkling, "", "<|message_model|>"),
            "Hm é",
            [
                "<|content_thinking|>Hm é<|end_message|><|message_model|>",
                "<|content_text|>",
                "<|end_message|><|message_model|>",
                "weather<|content_invoke_tool_json|>{\"name\":\"weather\",\"args\":{\"zip\":\"02134\",\"days\":2}}\
             <|end_message|><|message_model|>weather<|content_invoke_tool_json|>\
             {\"name\":\"weather\",\"args\":{\"zip\":\"7\",\"at\":[1.5]}}<|end_message|>",
            ],
            "<|end_message|>",
        ),
        family(
            "deepseek-v4.1",
            turns::deepseek_v4_1(),
            "Hm é",
            [
                "Hm é</think>",
                "",
                "\n\n",
                "<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"weather\">\n\
             <｜DSML｜ parameter name=\"zip\" string=\"true\">02134</｜DSML｜ parameter>\n\
             <｜DSML｜ parameter name=\"days\" string=\"false\">2</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n\
             <｜DSML｜ invoke name=\"weather\">\n\
             <｜DSML｜ parameter name=\"zip\" string=\"true\">7</｜DSML｜ parameter>\n\
             <｜DSML｜ parameter name=\"at\" string=\"false\">[1.5]</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n\
             </｜DSML｜ calls>",
            ],
            "",
        ),
        family(
            "gemma-4",
            turns::gemma(),
            "Hm é",
            [
                "<|channel>thought\nHm é\n<channel|>",
                "",
                "",
                "<|tool_call>call:weather{days:2,zip:<|\"|>02134<|\"|>}<tool_call|>\
             <|tool_call>call:weather{at:[1.5],zip:<|\"|>7<|\"|>}<tool_call|>",
            ],
            "",
        ),
        family(
            "gpt-oss",
            turns::gpt_oss(),
            "Hm é",
            [
                "<|channel|>analysis<|message|>Hm é<|end|><|start|>assistant",
                "<|channel|>final<|message|>",
                "<|end|><|start|>assistant",
                "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>\
             {\"zip\":\"02134\",\"days\":2,\"at\":[1.5]}",
            ],
            "",
        ),
    ]
}

fn weather() -> Tool {
    let parameters = json!({
        "type": "object",
        "properties": {
            "zip": { "type": "string" },
            "days": { "anyOf": [{ "type": "integer", "maximum": 9, "minimum": 0 }, { "type": "null" }] },
            "unit": { "$ref": "#/$defs/Unit" },
            "at": { "type": "array", "items": { "type": "number" }, "maxItems": 2 },
        },
        "required": ["zip"],
        "$defs": { "Unit": { "enum": ["C", "F"] } },
    });
    Tool::new(json!({ "name": "weather", "parameters": parameters })).unwrap()
}

fn draft(messages: &[(Role, &str)]) -> ConversationDraft {
    let messages = messages.iter().map(|&(role, text)| Message::new(role, text)).collect();
    ConversationDraft { messages, ..Default::default() }
}

fn question() -> ConversationDraft {
    draft(&[(Role::User, "hi")])
}

fn with_weather() -> ConversationDraft {
    ConversationDraft { tools: vec![weather()], ..question() }
}

fn render(model: &TextModel, draft: ConversationDraft) -> Result<Prompt> {
    model.render(&draft.check()?)
}

/// All the events of a reply, gathered.
#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    content: String,
    calls: Vec<(String, Value)>,
    /// The arguments of the calls that are not whole.
    broken: Vec<String>,
}

impl Reply {
    /// Also checks what the events promise of calls.
    fn of(events: Vec<ReplyEvent>) -> Self {
        let (mut reply, mut open) = (Self::default(), None::<(String, String)>);
        for event in events {
            match (event, &mut open) {
                (ReplyEvent::Reasoning(text), None) => reply.reasoning += &text,
                (ReplyEvent::Content(text), None) => reply.content += &text,
                (ReplyEvent::CallStart { name }, None) => open = Some((name, String::new())),
                (ReplyEvent::CallArguments(piece), Some((_, text))) if !piece.is_empty() => {
                    *text += &piece
                }
                (ReplyEvent::CallEnd { whole }, Some(_)) => {
                    let (name, text) = open.take().unwrap();
                    assert!(text.starts_with('{'), "{text}");
                    match serde_json::from_str(&text) {
                        Ok(arguments) if whole => reply.calls.push((name, arguments)),
                        Err(error) if !whole && error.is_eof() => reply.broken.push(text),
                        _ => panic!("{text} is given as whole: {whole}"),
                    }
                }
                unexpected => panic!("{unexpected:?}"),
            }
        }
        assert_eq!(open, None);
        reply
    }
}

fn gather(mut parser: ReplyParser, tokens: &[u32]) -> Reply {
    let mut events: Vec<_> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
    events.extend(parser.finish());
    Reply::of(events)
}

fn parse(model: &TextModel, draft: ConversationDraft, tokens: &[u32]) -> Reply {
    let conversation = draft.check().unwrap();
    let prompt = model.render(&conversation).unwrap();
    gather(model.reply_parser(&conversation, &prompt, Vec::new()), tokens)
}

fn constrain(model: &TextModel, draft: ConversationDraft) -> Result<Constraint> {
    let conversation = draft.check()?;
    Ok(model.constraint(&conversation, &model.render(&conversation)?)?.unwrap())
}

/// Whether the constraint lets the model write `text` and stop.
fn admits(model: &TextModel, draft: ConversationDraft, text: &str) -> bool {
    follows(model, constrain(model, draft).unwrap(), text)
}

fn follows(model: &TextModel, mut constraint: Constraint, text: &str) -> bool {
    let mut tokens = model.encode(text).unwrap().into_iter().chain([model.stop_ids()[0]]);
    tokens.all(|token| constraint.mask().unwrap().allows(token) && constraint.accept(token).is_ok())
}

/// The tokens of a model that writes noise, with a `taste` for markers and for closing things.
fn babble(
    model: &TextModel,
    mut constraint: Constraint,
    seed: u64,
    taste: f32,
) -> Option<Vec<u32>> {
    let ends = |id| model.vocabulary.is_marker(id) || b"\"]},".contains(&model.token_bytes(id)[0]);
    let logits: Vec<_> =
        (0..model.vocabulary.size()).map(|id| if ends(id) { taste } else { 0.0 }).collect();
    let mut sampler =
        Sampler::new(Params { seed: Some(seed), top_p: 1.0, ..Params::default() }, &[]);
    let mut tokens = Vec::new();
    while tokens.len() < 400 {
        let token = sampler.sample(&logits, Some(&constraint.mask().unwrap())).unwrap().token;
        constraint.accept(token).unwrap();
        if model.stop_ids().contains(&token) {
            return Some(tokens);
        }
        tokens.push(token);
    }
    None
}

fn with_schema(schema: Value) -> ConversationDraft {
    ConversationDraft { response_format: ResponseFormat::JsonSchema(schema), ..question() }
}

fn refusal(model: &TextModel, draft: ConversationDraft) -> String {
    constrain(model, draft).err().unwrap().to_string()
}
