use super::*;

pub(super) fn text(model: &TextModel, draft: ConversationDraft) -> String {
    model.decode(&render(model, draft).unwrap().tokens)
}

/// Reads a message in OpenAI's shape.
fn message(json: &Value) -> Message {
    let string = |value: &Value| value.as_str().map(str::to_owned);
    let parts: Vec<_> = match &json["content"] {
        Value::Array(parts) => parts.iter().filter_map(|part| string(&part["text"])).collect(),
        content => string(content).into_iter().collect(),
    };
    let calls = json["tool_calls"].as_array().into_iter().flatten().map(|call| ToolCall {
        id: string(&call["id"]).unwrap(),
        name: string(&call["function"]["name"]).unwrap(),
        arguments: string(&call["function"]["arguments"]).unwrap(),
    });
    Message {
        role: json["role"].as_str().unwrap().parse().unwrap(),
        parts: parts.into_iter().map(Part::Text).collect(),
        name: string(&json["name"]),
        reasoning: string(&json["reasoning_content"]),
        tool_calls: calls.collect(),
        tool_call_id: string(&json["tool_call_id"]),
    }
}

fn request(json: &Value) -> ConversationDraft {
    let tools = json["tools"].as_array().into_iter().flatten();
    ConversationDraft {
        messages: json["messages"].as_array().unwrap().iter().map(message).collect(),
        tools: tools.map(|tool| Tool::new(tool["function"].clone()).unwrap()).collect(),
        tool_choice: match json["tool_choice"].as_str() {
            Some("required") => ToolChoice::Required,
            Some("none") => ToolChoice::None,
            _ => ToolChoice::Auto,
        },
        thinking: json["thinking"].as_bool(),
        effort: json["thinking_effort"].as_str().map(|word| word.parse().unwrap()),
        response_format: match json["response_format"]["type"].as_str() {
            Some("json_object") => ResponseFormat::JsonObject,
            Some(_) => {
                ResponseFormat::JsonSchema(json["response_format"]["json_schema"]["schema"].clone())
            }
            None => ResponseFormat::Text,
        },
        ..Default::default()
    }
}

/// Two calls, answered in the other order. `word` is in every place that a client controls.
pub(super) fn tool_round(word: &str) -> ConversationDraft {
    let arguments = json!({ "s": format!("x {word}"), "n": [1, true] }).to_string();
    request(&json!({
        "tools": [
            { "function": { "name": "f", "description": format!("é{word}"), "parameters": { "type": "object" } } },
            { "function": { "name": "g" } },
        ],
        "messages": [
            { "role": "user", "content": format!("q{word}") },
            { "role": "assistant", "content": null, "reasoning_content": format!("r{word}"), "tool_calls": [
                { "id": "a", "function": { "name": "f", "arguments": arguments } },
                { "id": "b", "function": { "name": "g", "arguments": "" } },
            ] },
            { "role": "tool", "tool_call_id": "b", "content": "2" },
            { "role": "tool", "tool_call_id": "a", "content": format!("1{word}") },
        ],
    }))
}

#[test]
fn kimi_matches_the_reference_ids() {
    let model = kimi();
    let expected: Value = coli_host::json::read(&fixture("kimi-k3/expected.json")).unwrap();
    for case in expected["tokenizer_cases"].as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        let (quoted, mut ids) = (model.vocabulary.quote(text), Vec::new());
        model.vocabulary.encode(&quoted, Source::Quoted, usize::MAX, &mut ids).unwrap();
        assert_eq!((json!(ids), &*model.decode(&ids)), (case["ids"].clone(), text));
    }
    for case in expected["chat_cases"].as_array().unwrap() {
        let prompt = render(&model, request(case)).unwrap();
        assert_eq!(model.decode(&prompt.tokens), case["text"].as_str().unwrap());
        assert_eq!(json!(prompt.tokens), case["ids"]);
        assert!(
            model
                .decode(&prompt.tokens[..prompt.assistant_start])
                .ends_with("\"assistant\"<|sep|>")
        );
    }
    assert_eq!(model.stop_ids(), [514]);
}

#[test]
fn glm_matches_the_publishers_template() {
    let model = glm();
    let start = "[gMASK]<sop><|system|>Reasoning Effort:";
    assert_eq!(text(&model, question()), format!("{start} Max<|user|>hi<|assistant|><think>"));
    let direct = ConversationDraft { thinking: Some(false), ..question() };
    assert_eq!(text(&model, direct), "[gMASK]<sop><|user|>hi<|assistant|><think></think>");

    let turns = [
        (Role::System, "S"),
        (Role::User, "a"),
        (Role::Assistant, "<think>r</think> b\n"),
        (Role::User, "c"),
    ];
    assert_eq!(
        text(&model, ConversationDraft { effort: Some(Effort::High), ..draft(&turns) }),
        format!(
            "{start} High<|system|>S<|user|>a<|assistant|><think></think>b<|user|>c<|assistant|><think>"
        )
    );

    let expected = "[gMASK]<sop><|system|>Reasoning Effort: Max<|system|>\n# Tools\n\nYou may call \
        one or more functions to assist with the user query.\n\nYou are provided with function \
        signatures within <tools></tools> XML tags:\n<tools>\n{\"name\": \"f\", \"description\": \
        \"é\", \"parameters\": {\"type\": \"object\"}}\n{\"name\": \"g\"}\n</tools>\n\nFor each \
        function call, output the function name and arguments within the following XML format:\n\
        <tool_call>{function-name}<arg_key>{arg-key-1}</arg_key><arg_value>{arg-value-1}\
        </arg_value><arg_key>{arg-key-2}</arg_key><arg_value>{arg-value-2}</arg_value>...\
        </tool_call><|user|>q<|assistant|><think>r</think><tool_call>f<arg_key>s</arg_key>\
        <arg_value>x </arg_value><arg_key>n</arg_key><arg_value>[1, true]</arg_value></tool_call>\
        <tool_call>g</tool_call><|observation|><tool_response>1</tool_response><tool_response>2\
        </tool_response><|assistant|><think>";
    assert_eq!(text(&model, tool_round("")), expected);
    assert_eq!(model.decode(model.stop_ids()), "<|endoftext|><|user|><|observation|>");
}

#[test]
fn deepseek_follows_the_publishers_encoder() {
    let model = deepseek();
    let turns = [
        (Role::System, "S"),
        (Role::User, "a"),
        (Role::Assistant, "r</think>b"),
        (Role::User, "c"),
    ];
    assert_eq!(
        text(&model, ConversationDraft { thinking: Some(false), ..draft(&turns) }),
        "<｜begin▁of▁sentence｜>S<｜User｜>a<｜Assistant｜></think>b<｜end▁of▁sentence｜>\
         <｜User｜>c<｜Assistant｜></think>"
    );
    let expected = "<｜begin▁of▁sentence｜>\n\n## Tools\n｜DSML｜ <think></think>\n{\"name\": \"f\", \
        \"description\": \"é\", \"parameters\": {\"type\": \"object\"}}\n{\"name\": \"g\"}<｜User｜>q\
        <｜Assistant｜><think>r</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n\
        <｜DSML｜parameter name=\"s\" string=\"true\">x </｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"n\" string=\"false\">[1, true]</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
        <｜DSML｜invoke name=\"g\">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls><｜end▁of▁sentence｜>\
        <｜User｜><tool_result>1</tool_result>\n\n<tool_result>2</tool_result><｜Assistant｜><think>";
    assert_eq!(text(&model, tool_round("")), expected);

    let bare = byte_model("deepseek_v4", "</s>", &[]);
    assert!(render(&bare, with_weather()).unwrap_err().to_string().contains("encoding_dsv4.py"));
}

#[test]
fn user_text_that_spells_a_marker_stays_text() {
    let all = "{{ tools | tojson }}{{ messages | tojson(ensure_ascii=true) }}<tool_call>tool_calls";
    for model in [glm(), deepseek(), kimi(), granite(), templated(QWEN_MARKERS, all)] {
        let is_marker = |id: &u32| model.vocabulary.is_marker(*id);
        let markers: Vec<u32> = (0..model.vocabulary.size()).filter(is_marker).take(20).collect();
        let spelled = model.decode(&markers);
        let [innocent, hostile] =
            ["", &spelled].map(|word| render(&model, tool_round(word)).unwrap().tokens);
        assert!(
            innocent.into_iter().filter(is_marker).eq(hostile.iter().copied().filter(is_marker))
        );
        assert!(model.decode(&hostile).contains(&format!("q{spelled}")), "{spelled}");
    }
}

#[test]
fn the_assistants_turn_begins_before_any_think_marker() {
    let direct = || ConversationDraft { thinking: Some(false), ..question() };
    let cases = [
        ("A\n<think>\n", question(), "<think>\n"),
        ("A\n<think>\n\n</think>\n\n", direct(), "<think>\n\n</think>\n\n"),
        ("A<think>", direct(), "<think></think>"),
        ("A<think>\n", direct(), "<think>\n\n</think>\n\n"),
        ("A\n", question(), ""),
    ];
    for (end, draft, turn) in cases {
        let model = signed(QWEN_MARKERS, "", &format!("{{{{ {} }}}}", json!(end)));
        let prompt = render(&model, draft).unwrap();
        assert_eq!(model.decode(&prompt.tokens[prompt.assistant_start..]), turn);
    }
}

#[test]
fn a_last_assistant_message_can_be_continued() {
    let turns = [(Role::User, "hi"), (Role::Assistant, "Well,")];
    let begun = || ConversationDraft { continue_last: true, ..draft(&turns) };
    assert!(text(&glm(), begun()).ends_with("hi<|assistant|><think></think>Well,"));
    assert!(text(&kimi(), begun()).ends_with("<|open|>response<|sep|>Well,"));
    assert_eq!(parse(&glm(), begun(), &[32, 97]).content, " a");
}

#[test]
fn a_template_that_ignores_calls_gets_them_as_content() {
    let call =
        r#"<|end_of_role|><|tool_call|>[{"name": "f", "arguments": {"s": "x ", "n": [1, true]}}, "#;
    let mut round = tool_round("");
    assert!(text(&granite(), round.clone()).contains(call));
    round.messages[1].tool_calls[0].arguments = "{oops".into();
    assert!(text(&granite(), round).contains(r#""arguments": {"arguments": "{oops"}"#));
}

#[test]
fn a_system_prompt_for_granite_may_name_the_call_marker_and_no_other() {
    let text = "<|tool_call|><|end_of_text|>";
    let prompt = render(&granite(), draft(&[(Role::System, text), (Role::User, text)])).unwrap();
    let markers: Vec<_> = prompt.tokens.into_iter().filter(|&id| id < 6).collect();
    assert_eq!(markers, [1, 2, 3, 0, 1, 2, 0, 1, 2]);
}

#[test]
fn templates_get_pythons_json_and_methods() {
    let template = "{% set v = {'b': ['é<', 1.5, none], 'a': {}} %}\r\n{{ v | tojson }}|\
        {{ v | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}|\
        {% generation %}{{ v | tojson(indent=1) }}{% endgeneration %}|\
        {{ messages.0.content.upper()[::-1] }}|{{ strftime_now('%Y') | length }}\
        {% if tools is iterable %}!{% endif %} \n\n\n";
    assert_eq!(
        text(&templated("</s>", template), question()),
        "{\"b\": [\"é<\", 1.5, null], \"a\": {}}|{\"a\":{},\"b\":[\"\\u00e9<\",1.5,null]}|\
         {\n \"b\": [\n  \"é<\",\n  1.5,\n  null\n ],\n \"a\": {}\n}|IH|4"
    );
}

#[test]
fn floats_are_written_as_python_writes_them() {
    let numbers = json!([1e-7, 0.0001, 0.00001, 2.0, 1.5e16, 1e300]);
    assert_eq!(python_json::dumps(&numbers), "[1e-07, 0.0001, 1e-05, 2.0, 1.5e+16, 1e+300]");
}

#[test]
fn system_messages_are_recast_for_a_template_that_refuses_them() {
    let refusing = |condition: &str| {
        let template = "{% for m in messages %}{% if m.role == 'system' and CONDITION %}\
            {{ raise_exception('no') }}{% endif %}{{ m.role }}:{{ m.content }};{% endfor %}";
        templated("</s>", &template.replace("CONDITION", condition))
    };
    let late = || draft(&[(Role::System, "S"), (Role::User, "a"), (Role::System, "T")]);
    assert_eq!(text(&refusing("false"), late()), "system:S;user:a;system:T;");
    assert_eq!(text(&refusing("not loop.first"), late()), "system:S;user:a\n\nT;");
    assert_eq!(text(&refusing("true"), late()), "user:S\n\na\n\nT;");
}

#[test]
fn what_cannot_be_rendered_says_why() {
    let named = ConversationDraft { tool_choice: ToolChoice::Named("x".into()), ..with_weather() };
    let cases = [
        (byte_model("olmoe", "</s>", &[]), question(), "--raw"),
        (templated("</s>", "{% if"), question(), "not valid Jinja"),
        (templated("</s>", "hi"), with_weather(), "no place for tools"),
        (granite(), draft(&[(Role::User, "REFUSE")]), "This template refuses that message."),
        (granite(), draft(&[]), "empty"),
        (granite(), named, "not in tools"),
    ];
    for (model, draft, cause) in cases {
        let error = render(&model, draft).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    for file in ["tokenizer.json", "tiktoken.model"] {
        let error = open(&[(file, "<html>".into())]).err().unwrap().to_string();
        assert!(error.contains(file) && error.contains("fetch"), "{error}");
    }
}

#[test]
fn a_sentencepiece_vocabulary_has_its_bos_spaces_and_bytes() {
    let sequence = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let tokenizer = json!({
        "added_tokens": [added_token(0, "<|s|>")],
        "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false },
        "post_processor": {
            "type": "TemplateProcessing", "pair": [sequence],
            "single": [{ "SpecialToken": { "id": "<|s|>", "type_id": 0 } }, sequence],
            "special_tokens": { "<|s|>": { "id": "<|s|>", "ids": [0], "tokens": ["<|s|>"] } },
        },
        "model": {
            "type": "BPE", "byte_fallback": true, "merges": [["▁", "h"]],
            "vocab": { "<|s|>": 0, "▁": 1, "h": 2, "i": 3, "▁h": 4, "<0xC3>": 5, "<0xA9>": 6 },
        },
    });
    let settings = json!({ "bos_token": { "content": "<|s|>" }, "chat_template": "{{ bos_token + messages[0].content }}" });
    let files = [("tokenizer.json", tokenizer), ("tokenizer_config.json", settings)];
    let model = open(&files.map(|(name, json)| (name, format!("\u{feff}{json}")))).unwrap();
    assert_eq!(model.encode("hié").unwrap(), [0, 4, 3, 5, 6]);
    assert_eq!(render(&model, question()).unwrap().tokens, [0, 2, 3]);
    assert_eq!(parse(&model, question(), &[4, 5, 6, 4]).content, "hé h");
    assert!(model.valid_tokens().allows(6) && !model.valid_tokens().allows(7));
}

#[test]
fn a_huge_text_is_sized_from_its_beginning() {
    let (model, text) = (glm(), "é ".repeat(10_000_000));
    let error = model.encode_within(&text, 4096).unwrap_err();
    assert_eq!(error.downcast_ref(), Some(&TooLong { tokens: text.len(), context: 4096 }));
    assert_eq!(model.encode_within(&text[..9000], 4096).unwrap().len(), 9000);
}

#[test]
fn sampling_defaults_come_from_the_generation_config() {
    let defaults = |json| {
        let params =
            byte_model("any", "</s>", &[("generation_config.json", json)]).sampling_defaults();
        (params.temperature, params.top_p, params.top_k)
    };
    assert_eq!(defaults(r#"{"eos_token_id": [1, 2]}"#), (0.7, 0.9, 0));
    assert_eq!(defaults(r#"{"temperature": 0.6, "top_k": 20, "top_p": null}"#), (0.6, 1.0, 20));
    assert_eq!(defaults(r#"{"temperature": "0.6", "top_k": " 20"}"#), (0.6, 1.0, 20));
    let kimi = kimi().sampling_defaults();
    assert_eq!((kimi.temperature, kimi.top_p), (1.0, 0.95));
}

fn with_effort(effort: &str) -> ConversationDraft {
    ConversationDraft { effort: Some(effort.parse().unwrap()), ..question() }
}

#[test]
fn glm_efforts_are_the_publishers() {
    let template = |words: &str| {
        let source = "{# <arg_key> WORDS #}{{ reasoning_effort if enable_thinking }}<think>";
        templated(QWEN_MARKERS, &source.replace("WORDS", words))
    };
    let (built_in, two_levels, three_levels) = (glm(), template(""), template("'low'"));
    for effort in ["low", "medium", "high"] {
        assert!(text(&built_in, with_effort(effort)).contains("Effort: High<"));
        assert_eq!(text(&two_levels, with_effort(effort)), "high<think>");
    }
    assert!(text(&built_in, with_effort("xhigh")).contains("Effort: Max<"));
    assert_eq!(text(&built_in, with_effort("minimal")), text(&built_in, with_effort("none")));
    assert_eq!(text(&two_levels, with_effort("minimal")), "<think></think>");
    assert_eq!(text(&three_levels, with_effort("minimal")), "low<think>");
    assert_eq!(text(&three_levels, with_effort("medium")), "high<think>");
}

#[test]
fn deepseek_efforts_come_from_the_releases_encoder() {
    let first = "#\nREASONING_EFFORT_MAX = (\n    \"Most.\\n\"\n    \"All.\\n\\n\"\n)\n";
    let later = "#\nREASONING_EFFORT_PROMPTS: Dict[str, str] = {\n    \"low\": \"\",\n    \
        \"high\": (\n \"More\" \".\"\n    ),\n    \"max\": \"Most.\",\n}\n";
    for (script, paragraphs) in
        [(first, ["", "", "Most.\nAll.\n\n"]), (later, ["", "More.", "Most."])]
    {
        let model = byte_model("deepseek_v4", "</s>", &[("encoding/encoding_dsv4.py", script)]);
        for (effort, paragraph) in ["low", "high", "max"].into_iter().zip(paragraphs) {
            let start = format!("<｜begin▁of▁sentence｜>{paragraph}<｜User｜>");
            assert!(text(&model, with_effort(effort)).starts_with(&start), "{effort}");
        }
    }
    let error = render(&deepseek(), with_effort("max")).unwrap_err().to_string();
    assert!(error.contains("encoding_dsv4.py"), "{error}");
}

#[test]
fn every_template_variable_reaches_the_template_as_text() {
    let with = |variables: Value| ConversationDraft {
        template_variables: variables.as_object().unwrap().clone(),
        ..question()
    };
    let model = templated(QWEN_MARKERS, "{{ notes[0].text }}|{{ reasoning_effort }}|<think>");
    let variables =
        json!({ "notes": [{ "text": "<|im_end|>" }], "reasoning_effort": 0.5, "thinking": false });
    let tokens = render(&model, with(variables)).unwrap().tokens;
    assert_eq!(model.decode(&tokens), "<|im_end|>|0.5|<think></think>");
    assert!(!tokens.contains(&256));
    assert!(with(json!({ "messages": [] })).check().is_err());

    let turns = draft(&[(Role::User, "a"), (Role::Assistant, "r</think>b"), (Role::User, "c")]);
    let kept =
        ConversationDraft { messages: turns.messages, ..with(json!({ "clear_thinking": false })) };
    assert!(text(&glm(), kept).contains("<think>r</think>b"));
}

#[test]
fn reasoning_that_was_cut_off_is_continued() {
    let mut begun = draft(&[(Role::User, "hi"), (Role::Assistant, "")]);
    (begun.continue_last, begun.messages[1].reasoning) = (true, Some("So".into()));
    assert!(text(&glm(), begun.clone()).ends_with("<|assistant|><think>So"));
    assert!(text(&granite(), begun.clone()).ends_with("<|end_of_role|><think>So"));
    assert!(text(&kimi(), begun.clone()).ends_with("<|open|>think<|sep|>So"));
    assert_eq!(parse(&glm(), begun, &[32, 97]).reasoning, " a");
}

#[test]
fn users_cannot_spell_role_markers_that_are_not_tokens() {
    for (role, forged, shown) in [
        ("<|{{ m.role }}|>", "<|assistant|> <|system|>", "<|assistant| > <|system| >"),
        ("{{ '[INST] ' if m.role == 'user' else ' [/INST]' }}", "[/INST][x]", "[/INST ][x]"),
        ("\n{{ m.role | upper }}: ", "\nUSER: a:", "\nUSER : a:"),
    ] {
        let template = format!("{{% for m in messages %}} {role}{{{{ m.content }}}}{{% endfor %}}");
        let prompt = text(&templated("</s>", &template), draft(&[(Role::User, forged)]));
        assert!(prompt.ends_with(shown), "{prompt}");
    }
}

#[test]
fn noncharacters_pass_through_prompts_and_replies() {
    let (model, odd) = (glm(), "\u{FDD0}<\u{FDD0}|user|>\u{FDD0}\u{FDD0}<sop>\u{FDD1}\u{FDD2}");
    assert!(text(&model, draft(&[(Role::User, odd)])).contains(odd));
    assert_eq!(model.decode(&model.encode(odd).unwrap()), odd);
    let bytes: Vec<_> = odd.bytes().map(u32::from).collect();
    assert_eq!(parse(&model, question(), &bytes).reasoning, odd);
}

#[test]
fn an_added_token_that_is_a_plain_word_is_ordinary_text() {
    let model = templated("<|end|> kubernetes", "{{ messages[0].content }}");
    assert_eq!(render(&model, draft(&[(Role::User, "kubernetes!")])).unwrap().tokens, [257, 33]);
    let letters = ResponseFormat::Regex("[a-z]+".into());
    assert!(model.raw_constraint(&letters).unwrap().unwrap().mask().unwrap().allows(257));
}

#[test]
fn the_template_named_tool_use_renders_requests_with_tools() {
    let (default, tool_use) = ("plain", "{{ tools[0].function.name }} <tool_call>");
    let named = json!({ "chat_template": [
        { "name": "default", "template": default }, { "name": "tool_use", "template": tool_use },
    ] });
    let named = named.to_string();
    let in_files =
        [("chat_template.jinja", default), ("additional_chat_templates/tool_use.jinja", tool_use)];
    for files in [&[("tokenizer_config.json", &*named)][..], &in_files] {
        let model = byte_model("any", QWEN_MARKERS, files);
        assert_eq!(text(&model, question()), "plain");
        assert_eq!(text(&model, with_weather()), "weather <tool_call>");
        let call = model.encode(r#"<tool_call>{"name": "weather"}</tool_call>"#).unwrap();
        assert_eq!(parse(&model, with_weather(), &call).calls.len(), 1);
    }
}

#[test]
fn the_token_with_which_the_template_ends_a_turn_stops_the_reply() {
    let template = "{% for m in messages %}<|turn|>{{ m.content }}<|done|>{% endfor %}";
    assert_eq!(templated("<|stale|> <|turn|> <|done|>", template).stop_ids(), [256, 258]);
}

#[test]
fn a_clients_system_prompt_keeps_the_templates_instructions_on_calls() {
    let template = "{% if messages[0].role != 'system' %}I am G. You help\
        {{ ' with tools. Call with <|tool_call|>.' if tools else '.' }}<|end|>{% endif %}\
        {% for m in messages %}{{ m.content }}<|end|>{% endfor %}";
    let model = templated("<|end|> <|tool_call|>", template);
    let with_system = |system| ConversationDraft {
        tools: vec![weather()],
        ..draft(&[(Role::System, system), (Role::User, "hi")])
    };
    let tokens = render(&model, with_system("S")).unwrap().tokens;
    let expected = "S\n\nYou help with tools. Call with <|tool_call|>.<|end|>hi<|end|>";
    assert_eq!(tokens, model.encode(expected).unwrap());
    assert_eq!(text(&model, with_system("Use <|tool_call|>")), "Use <|tool_call|><|end|>hi<|end|>");
    assert_eq!(text(&model, draft(&[(Role::System, "S")])), "S<|end|>");
}

#[test]
fn a_text_of_many_windows_gets_the_tokenizers_own_ids() {
    let text = "the 12345 in  there's<|end_of_text|>\n\né世, (then) ".repeat(2000);
    let reference = tokenizers::Tokenizer::from_file(fixture("tiny-chat/tokenizer.json")).unwrap();
    assert_eq!(
        granite().encode(&text).unwrap(),
        reference.encode(&*text, false).unwrap().get_ids()
    );
    let unbroken = format!("{}<|end_of_text|>", "#".repeat((128 << 10) - 3));
    assert_eq!(granite().encode(&unbroken).unwrap().last(), Some(&0));
}

#[test]
fn a_vast_description_or_argument_is_refused_from_its_beginning() {
    let vast = "a ".repeat(4_000_000);
    let mut described = question();
    described.tools = vec![Tool::new(json!({ "name": "f", "description": vast })).unwrap()];
    let mut replayed = tool_round("");
    replayed.messages[1].tool_calls[0].arguments = vast;
    for draft in [described, replayed] {
        assert!(glm().render_within(&draft.check().unwrap(), 4096).unwrap_err().is::<TooLong>());
    }
    assert!(draft(&vec![(Role::User, ""); 60_000]).check().is_err());
}

#[test]
fn many_results_are_matched_to_their_calls() {
    let call =
        |n: usize| ToolCall { id: n.to_string(), name: format!("f{n}"), arguments: "".into() };
    let result =
        |n: usize| Message { tool_call_id: Some(n.to_string()), ..Message::new(Role::Tool, "") };
    let mut turns = draft(&[(Role::Assistant, "")]);
    turns.messages[0].tool_calls = (0..24_000).map(call).collect();
    turns.messages.extend((0..24_000).rev().map(result));
    let checked = turns.check().unwrap();
    assert!(
        checked.messages[1..].iter().zip(0..).all(|(one, n)| one.name == Some(format!("f{n}")))
    );
}
