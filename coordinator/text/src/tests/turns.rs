//! What the formats of gpt-oss, Gemma 4 and DeepSeek V4.1 need around them.
//!
//! The templates here are short ones with the publishers' habits. The expected turns are what
//! Python's Jinja writes with the publishers' own, and what DeepSeek's encoder writes.

use super::prompts::{text, tool_round};
use super::*;

pub(super) fn gpt_oss() -> TextModel {
    let markers = "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>";
    let template = "{{ reasoning_effort or 'medium' }}{% for t in tools or [] %}\
        {{ '//' + t.function.description }}{% for k, p in (t.function.parameters or {}).get('properties', {}).items() \
        if p.default %}{{ ' default: ' + p.default }}{% endfor %}{% endfor %}{% set last = namespace() %}\
        {% for m in messages %}<|start|>{% if m.tool_calls %}{% set last.call = m.tool_calls[0].function %}\
        {% if m.content %}assistant<|channel|>analysis<|message|>{{ m.content }}<|end|><|start|>{% endif %}\
        assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>\
        {{ last.call.arguments | tojson }}<|call|>{% elif m.role == 'tool' %}functions.{{ last.call.name }} \
        to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>{% else %}{{ m.role }}\
        {{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}\
        {% endfor %}<|start|>assistant";
    byte_model("gpt_oss", markers, &[("chat_template.jinja", template)])
}

pub(super) fn gemma() -> TextModel {
    let markers = "<eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> \
        <|tool_response> <tool_response|> <|\"|>";
    let template = "{# tools #}{% for m in messages %}{% if m.role == 'tool' %}<|tool_response>{{ m.content }}\
        <tool_response|>{% elif m.tool_calls %}{% for c in m.tool_calls %}<|tool_call>call:\
        {{ c.function.name }}{{ c.function.arguments | tojson }}<tool_call|>{% endfor %}{{ m.content }}\
        {% else %}<|turn>{{ m.content }}<turn|>{{ '\\n' }}{% endif %}{% endfor %}\
        {{ '<|channel>thought\\n<channel|>' if enable_thinking == false }}\
        {{ '<|channel>thought\\n' if enable_thinking }}";
    byte_model("gemma4", markers, &[("chat_template.jinja", template)])
}

pub(super) fn deepseek_v4_1() -> TextModel {
    let markers = "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜> <｜System｜> <｜User｜> <｜Assistant｜> \
        <think> </think> ｜DSML｜";
    let script = "TOOLS_TEMPLATE = \"\"\"## Tools<{dsml_token}{tc_block_name}>\
        {tool_call_tag_name}{tool_parameter_tag_name}\n{tool_schemas}\"\"\"\n";
    byte_model("deepseek_v41", markers, &[("encoding/encoding.py", script)])
}

fn with_talk() -> ConversationDraft {
    let mut round = tool_round("");
    round.messages[1].parts = vec!["Hi.".into()];
    round
}

#[test]
fn gpt_oss_gets_one_call_a_message_with_its_result() {
    let expected = "medium//é//<|start|>user<|message|>q<|end|>\
        <|start|>assistant<|channel|>analysis<|message|>r\n\nHi.<|end|>\
        <|start|>assistant to=functions.f<|channel|>commentary json<|message|>{\"s\": \"x \", \"n\": [1, true]}<|call|>\
        <|start|>functions.f to=assistant<|channel|>commentary<|message|>\"1\"<|end|>\
        <|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}<|call|>\
        <|start|>functions.g to=assistant<|channel|>commentary<|message|>\"2\"<|end|><|start|>assistant";
    let model = gpt_oss();
    assert_eq!(text(&model, with_talk()), expected);
    assert!(text(&model, draft(&[(Role::Tool, "1")])).contains("<|start|>user<|message|>1<|end|>"));
    let prompt = render(&model, question()).unwrap();
    assert_eq!(prompt.assistant_start, prompt.tokens.len());
    assert_eq!(model.decode(model.stop_ids()), "<|return|><|call|>");
}

#[test]
fn a_tool_that_the_template_cannot_print_is_made_plainer() {
    let parameters = json!({ "properties": { "n": { "enum": [1, 2], "default": 1 } } });
    let tools = vec![Tool::new(json!({ "name": "f", "parameters": parameters })).unwrap()];
    let prompt = text(&gpt_oss(), ConversationDraft { tools, ..question() });
    assert!(prompt.starts_with("medium// default: 1<|start|>"), "{prompt}");
}

#[test]
fn gpt_oss_has_three_efforts() {
    for (effort, word) in
        [("none", "low"), ("minimal", "low"), ("medium", "medium"), ("max", "high")]
    {
        let draft = ConversationDraft { effort: Some(effort.parse().unwrap()), ..question() };
        assert!(text(&gpt_oss(), draft).starts_with(&format!("{word}<|start|>")), "{effort}");
    }
}

#[test]
fn a_harmony_recipient_stands_before_or_after_the_channel() {
    let model = gpt_oss();
    let forced = || ConversationDraft { tool_choice: ToolChoice::Required, ..with_weather() };
    for header in [
        " to=functions.weather<|channel|>commentary json",
        " to=functions.weather<|channel|>commentary",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>commentary to=functions.weather",
        "<|channel|>analysis to=functions.weather code",
    ] {
        let call = format!("{header}<|message|>{{\"zip\": \"to=\"}}");
        let reply = parse(&model, with_weather(), &model.encode(&call).unwrap());
        assert_eq!(reply.calls, [("weather".into(), json!({ "zip": "to=" }))], "{header}");
        assert_eq!(admits(&model, forced(), &call), header.contains("commentary"), "{header}");
        assert!(!admits(&model, forced(), &call.repeat(2)));
    }
    let json = model.encode("<|channel|>final <|constrain|>json<|message|>{}").unwrap();
    assert_eq!(parse(&model, question(), &json).content, "{}");
}

#[test]
fn gemma_gets_what_it_said_before_its_calls() {
    let model = gemma();
    let prompt = text(&model, with_talk());
    assert!(prompt.starts_with("<|turn>q<turn|>\n<|turn>Hi.<|tool_call>call:f{"), "{prompt}");
    assert!(prompt.ends_with(
        "<tool_call|><|tool_response>1<tool_response|><|tool_response>2<tool_response|>"
    ));
    assert_eq!(model.decode(model.stop_ids()), "<eos><turn|><|tool_response>");
}

#[test]
fn gemmas_prompt_may_open_or_close_its_reasoning() {
    let model = gemma();
    for (thinking, turn) in
        [(true, "<|channel>thought\n"), (false, "<|channel>thought\n<channel|>")]
    {
        let draft = || ConversationDraft { thinking: Some(thinking), ..question() };
        let prompt = render(&model, draft()).unwrap();
        assert_eq!(model.decode(&prompt.tokens[prompt.assistant_start..]), turn);
        assert_eq!(parse(&model, draft(), &[97]).reasoning == "a", thinking);
    }
}

#[test]
fn gemmas_values_nest_and_have_no_escapes() {
    let node = json!({
        "type": "object", "required": ["name"],
        "properties": {
            "name": { "type": "string", "maxLength": 6 }, "kids": { "items": { "$ref": "#" }, "type": "array" },
            "Extra": { "type": "object" }, "a:b": { "const": { "y": [1], "x": "z" } },
        },
    });
    let tools = vec![Tool::new(json!({ "name": "f", "parameters": node })).unwrap()];
    let draft = || ConversationDraft {
        tools: tools.clone(),
        tool_choice: ToolChoice::Required,
        ..question()
    };
    let call = "<|tool_call>call:f{'a:b':{x:'z',y:[1]},Extra:{k 1:[null,-2.5,{}],l:true},\
        kids:[{name:''},{kids:[],name:'b'}],name:'\"\\n\n},'}<tool_call|>";
    let (model, call) = (gemma(), call.replace('\'', "<|\"|>"));
    let expected = json!({
        "a:b": { "x": "z", "y": [1] }, "Extra": { "k 1": [null, -2.5, {}], "l": true },
        "kids": [{ "name": "" }, { "kids": [], "name": "b" }], "name": "\"\\n\n},",
    });
    assert_eq!(
        parse(&model, draft(), &model.encode(&call).unwrap()).calls,
        [("f".into(), expected)]
    );
    assert!(admits(&model, draft(), &call));
    for (right, wrong) in
        [("kids:[],name", "kids:[1],name"), (">b<", ">bbbbbbb<"), ("y:[1]", "y:[2]")]
    {
        assert!(!admits(&model, draft(), &call.replace(right, wrong)), "{wrong}");
    }
}

#[test]
fn deepseek_v4_1_marks_system_messages_and_states_its_effort() {
    let model = deepseek_v4_1();
    let start = |score| {
        format!(
            "<｜begin▁of▁sentence｜><｜System｜>Reasoning Effort: {score} (range 1-100, the higher \
             the value, the more thorough the reasoning)\n\n"
        )
    };
    let turns = [(Role::System, "S"), (Role::User, "a"), (Role::System, "T"), (Role::User, "b")];
    let rest = "S<｜User｜>a<｜System｜>T<｜User｜>b<｜Assistant｜>";
    assert_eq!(text(&model, draft(&turns)), format!("{}{rest}<think>", start(75)));
    let direct = |draft| text(&model, ConversationDraft { thinking: Some(false), ..draft });
    assert_eq!(direct(draft(&turns)), format!("<｜begin▁of▁sentence｜><｜System｜>{rest}</think>"));
    assert_eq!(direct(question()), "<｜begin▁of▁sentence｜><｜User｜>hi<｜Assistant｜></think>");

    let with_effort = |effort: Value| {
        let template_variables = [("reasoning_effort".into(), effort)].into_iter().collect();
        ConversationDraft { template_variables, ..question() }
    };
    for (effort, score) in
        [(json!("low"), 50), (json!("medium"), 75), (json!("max"), 100), (json!(7), 7)]
    {
        assert!(text(&model, with_effort(effort)).starts_with(&start(score)));
    }
    assert!(render(&model, with_effort(json!(101))).unwrap_err().to_string().contains("1 to 100"));

    let prompt = text(&model, tool_round(""));
    assert!(prompt.starts_with(&(start(75) + "\n\n## Tools<｜DSML｜ calls> invoke parameter\n{")));
    let calls = "<think>r</think>\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"f\">\n\
        <｜DSML｜ parameter name=\"s\" string=\"true\">x </｜DSML｜ parameter>\n";
    assert!(prompt.contains(calls) && prompt.contains("</｜DSML｜ invoke>\n</｜DSML｜ calls>"));
}

#[test]
fn an_agents_later_turn_begins_with_the_earlier_prompt() {
    for model in [gpt_oss(), gemma(), deepseek_v4_1(), deepseek(), glm(), kimi(), granite()] {
        let mut draft = with_talk();
        draft.messages.extend_from_within(1..);
        let prompts = [1, 4, 7].map(|count| {
            let messages = draft.messages[..count].to_vec();
            render(&model, ConversationDraft { messages, ..draft.clone() }).unwrap()
        });
        for pair in prompts.windows(2) {
            let earlier = &pair[0].tokens[..pair[0].assistant_start];
            assert!(pair[1].tokens.starts_with(earlier), "{}", model.decode(&pair[1].tokens));
        }
    }
}

#[test]
fn templates_change_lists_and_dicts_as_in_python() {
    let template = "{% set ns = namespace(ids=[]) %}{% set seen = {'z': []} -%} {% set same = seen.z %}\
        {% macro note(x) %}{% set _ = ns.ids.append(x) %}{% endmacro %}\
        {% for m in messages %}{{ note(m.pop('content')) }}{% set _ = same.extend([2, 1, 3]) %}{% endfor %}\
        {% set _ = ns.ids.insert(-9, 'a') %}{{ ns.ids.pop(0) }}{{ ns.ids | join }}\
        {% set _ = same.remove(3) %}{% set _ = same.sort() %}{% set _ = seen.update({'b': 1}, a=2) %}\
        {% set _ = seen.setdefault('c', []).append(seen.get('b')) %}{{ seen | tojson }}{{ messages | tojson }}";
    let expected = r#"ahi{"z": [1, 2], "b": 1, "a": 2, "c": [1]}[{"role": "user"}]"#;
    assert_eq!(text(&templated("</s>", template), question()), expected);
    let circle = templated("</s>", "{% set a = [] %}{{ a.append([a]) }}{{ a }}");
    assert!(render(&circle, question()).unwrap_err().to_string().contains("itself"));
}
