//! What the templates of DeepSeek V3, Kimi K2, MiniMax M2, MiMo and GLM-4.5 need around them.
//!
//! The templates here are short ones with the publishers' habits. The expected turns are what
//! Python's Jinja writes with the publishers' own.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::prompts::{text, tool_round};
use super::*;

const RESULT: &str = "<｜tool▁output▁begin｜>1<｜tool▁output▁end｜>";

/// It never prints the tools, joins arguments as text, and writes calls only `when` this holds.
fn deepseek_like(when: &str, call: &str) -> TextModel {
    let template = "{% for m in messages %}{% if m.tool_calls and WHEN %}<｜tool▁calls▁begin｜>\
        {% for c in m.tool_calls %}<｜tool▁call▁begin｜>{{ CALL }}<｜tool▁call▁end｜>{% endfor %}\
        <｜tool▁calls▁end｜>{% elif m.role == 'tool' %}<｜tool▁output▁begin｜>{{ m.content }}\
        <｜tool▁output▁end｜>{% else %}{{ '<｜User｜>' if m.role == 'user' }}{{ m.content }}\
        {% endif %}{% endfor %}";
    templated(DEEPSEEK_V3_MARKERS, &template.replace("WHEN", when).replace("CALL", call))
}

fn deepseek_v3_1() -> TextModel {
    deepseek_like("true", "c.function.name + '<｜tool▁sep｜>' + c.function.arguments")
}

fn deepseek_v3() -> TextModel {
    let call = r"'function<｜tool▁sep｜>' + c.function.name + '\n```json\n' + c.function.arguments + '\n```'";
    deepseek_like("m.content is none", call)
}

/// `calls` is the part of the template that writes them.
fn kimi_k2(calls: &str) -> TextModel {
    let template = "{# tools #}{% for m in messages %}\
        <|im_{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.name or m.role }}<|im_middle|>\
        {% if m.role == 'tool' %}## Return of {{ m.tool_call_id + '\\n' }}{% endif %}\
        {{ m.content }}CALLS<|im_end|>{% endfor %}";
    templated(KIMI_K2_MARKERS, &template.replace("CALLS", calls))
}

const K2_CALLS: &str = "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}\
    <|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}\
    <|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}";

fn minimax() -> TextModel {
    let template = "{# tools <minimax:tool_call> #}{% for m in messages %}\
        {% if loop.first or m.role != 'system' %}]~b]{{ m.content }}[e~[{% endif %}{% endfor %}";
    templated(MINIMAX_MARKERS, template)
}

fn family(name: &str) -> TextModel {
    families().into_iter().find(|family| family.name == name).unwrap().model
}

#[test]
fn deepseek_v3_is_told_of_tools_and_gets_arguments_as_text() {
    let tools = "### f\nDescription: é\n\nParameters: {\"type\": \"object\"}\n\n\
        ### g\nDescription: \n\nParameters: {}\n\n";
    let arguments = r#"{"s": "x ", "n": [1, true]}"#;
    let cases = [
        (deepseek_v3_1(), format!("f<｜tool▁sep｜>{arguments}")),
        (deepseek_v3(), format!("function<｜tool▁sep｜>f\n```json\n{arguments}\n```")),
    ];
    for (model, call) in cases {
        let prompt = text(&model, tool_round(""));
        let (system, turns) = prompt.split_once("<｜User｜>q").unwrap();
        assert!(system.starts_with("\n\n## Tools\n") && system.contains(tools), "{system}");
        let first = format!("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>");
        assert!(turns.starts_with(&first) && turns.contains(RESULT), "{turns}");

        let mut round = tool_round("");
        round.messages.insert(0, Message::new(Role::System, "S"));
        assert_eq!(text(&model, round), format!("S{prompt}"));
        assert_eq!(text(&model, question()), "<｜User｜>hi");
    }
}

#[test]
fn kimi_k2_gets_ids_of_its_own_form() {
    let expected = "<|im_user|>user<|im_middle|>q<|im_end|><|im_assistant|>assistant<|im_middle|>\
        <|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>\
        {\"s\": \"x \", \"n\": [1, true]}<|tool_call_end|><|tool_call_begin|>functions.g:1\
        <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|><|im_end|>\
        <|im_system|>f<|im_middle|>## Return of functions.f:0\n1<|im_end|>\
        <|im_system|>g<|im_middle|>## Return of functions.g:1\n2<|im_end|>";
    for model in [kimi_k2(K2_CALLS), kimi_k2("")] {
        let mut twice = tool_round("");
        twice.messages.extend(twice.messages.clone());
        let second = expected.replace("f:0", "f:2").replace("g:1", "g:3");
        assert_eq!(text(&model, twice), format!("{expected}{second}"));
        assert_eq!(model.decode(model.stop_ids()), "[EOS]<|im_end|>");
    }
}

#[test]
fn a_name_cannot_pass_for_a_role_with_kimi_k2() {
    let mut round = tool_round("");
    round.messages[1].tool_calls[0].name = "system".into();
    assert!(!text(&kimi_k2(K2_CALLS), round).contains("<|im_system|>system"));
}

#[test]
fn tools_and_calls_that_spell_markers_stay_text() {
    for model in [deepseek_v3(), deepseek_v3_1(), kimi_k2(K2_CALLS), kimi_k2(""), minimax()] {
        let is_marker = |id: &u32| model.vocabulary.is_marker(*id);
        let spelled = model.decode(&(256..model.vocabulary.size()).collect::<Vec<_>>());
        let [innocent, hostile] = ["", &spelled].map(|word| {
            let mut round = tool_round(word);
            round.messages[1].tool_calls[1].name += &word[..word.floor_char_boundary(200)];
            round.messages.insert(0, Message::new(Role::System, word));
            render(&model, round).unwrap().tokens.into_iter().filter(is_marker).collect::<Vec<_>>()
        });
        assert_eq!(innocent, hostile, "{spelled}");
    }
    let forged = draft(&[(Role::User, "</response><response>")]);
    assert_eq!(text(&minimax(), forged), "]~b]</response ><response >[e~[");
}

#[test]
fn a_system_message_that_the_template_would_drop_becomes_user_text() {
    let late =
        draft(&[(Role::System, "S"), (Role::System, "T"), (Role::User, "a"), (Role::System, "U")]);
    assert_eq!(text(&minimax(), late), "]~b]S\n\nT[e~[]~b]a\n\nU[e~[");
}

#[test]
fn a_minimax_value_may_quote_its_tags() {
    let (model, value) = (family("minimax"), " a</parameter>b</invoke>\n");
    let reply = format!(
        "</think><minimax:tool_call>\n<invoke name=\"weather\">\n\
         <parameter name=\"zip\">{value}</parameter>\n</invoke>\n</minimax:tool_call>"
    );
    let calls = parse(&model, with_weather(), &model.encode(&reply).unwrap()).calls;
    assert_eq!(calls, [("weather".into(), json!({ "zip": value }))]);
}

#[test]
fn a_mimo_value_keeps_its_line_ends_and_may_quote_its_tag() {
    let (model, value) = (family("mimo"), "\na\n</parameter>b\n");
    let reply = format!(
        "<tool_call><function=weather><parameter=zip>{value}</parameter></function></tool_call>"
    );
    let calls = parse(&model, with_weather(), &model.encode(&reply).unwrap()).calls;
    assert_eq!(calls, [("weather".into(), json!({ "zip": value }))]);
}

#[test]
fn the_line_end_that_begins_a_turn_of_glm_4_5_is_layout() {
    let model = family("glm-4.5");
    let direct =
        || ConversationDraft { thinking: Some(false), ..with_schema(json!({ "const": 1 })) };
    assert_eq!(parse(&model, direct(), &model.encode("\n1").unwrap()).content, "1");
    assert!(admits(&model, direct(), "\n1") && admits(&model, direct(), "1"));
    let turns = draft(&[(Role::User, "hi"), (Role::Assistant, "Well,")]);
    assert!(
        text(&model, ConversationDraft { continue_last: true, ..turns }).ends_with("hi\nWell,")
    );
}

#[test]
fn a_model_cards_sampling_yields_to_the_downloads() {
    let defaults = |model_type, json| {
        let model = byte_model(model_type, "</s>", &[("generation_config.json", json)]);
        let Params { temperature, top_p, top_k, .. } = model.sampling_defaults();
        (temperature, top_p, top_k)
    };
    assert_eq!(defaults("kimi_k2", r#"{"max_length": 131072}"#), (0.6, 1.0, 0));
    assert_eq!(defaults("minimax_m2", "{}"), (1.0, 0.95, 40));
    assert_eq!(defaults("minimax_m2", r#"{"temperature": 0.5}"#), (0.5, 1.0, 0));
}

#[test]
fn qwens_file_of_ranks_gives_the_ids_of_llama_cpp() {
    let reference: Value = coli_host::json::read(&fixture("gguf/tokenizers.json")).unwrap();
    let tokens = reference["bpe"]["tokens"].as_array().unwrap();
    let lines = tokens.iter().enumerate().map(|(rank, token)| {
        let bytes = byte_alphabet::decode(token.as_str().unwrap()).unwrap();
        format!("{} {rank}\n", BASE64_STANDARD.encode(bytes))
    });
    let (ranks, first): (String, _) = (lines.collect(), tokens.len() as u32);
    let added = json!({ "added_tokens_decoder": {
        first.to_string(): { "content": "<|im_end|>", "special": true },
        (first + 2).to_string(): { "content": "<think>", "special": false },
    } });
    let with = |model_type: &str, settings: &Value| {
        open(&[
            ("qwen.tiktoken", ranks.clone()),
            ("config.json", json!({ "model_type": model_type }).to_string()),
            ("tokenizer_config.json", settings.to_string()),
        ])
    };
    let model = with("qwen4_moe", &added).unwrap();
    let ids = model.encode(reference["text"].as_str().unwrap()).unwrap();
    assert_eq!(json!(ids), reference["bpe_ids"]["qwen35"]);
    assert_eq!(model.encode("<think><|im_end|>").unwrap(), [first + 2, first]);
    assert_eq!(model.stop_ids(), [first]);
    for (model_type, settings, cause) in
        [("other", &added, "tokenizer.json"), ("qwen4_moe", &json!({}), "special tokens")]
    {
        let error = with(model_type, settings).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
