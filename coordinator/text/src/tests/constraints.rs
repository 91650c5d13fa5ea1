use super::*;

fn babbled(model: &TextModel, draft: ConversationDraft, seed: u64) -> Reply {
    let tokens = babble(model, constrain(model, draft.clone()).unwrap(), seed, 4.0).unwrap();
    parse(model, draft, &tokens)
}

#[test]
fn a_required_call_admits_the_familys_own_calls_and_no_talk() {
    let required = || ConversationDraft { tool_choice: ToolChoice::Required, ..with_weather() };
    let named =
        || ConversationDraft { tool_choice: ToolChoice::Named("weather".into()), ..with_weather() };
    for Family { name, model, reply: [think, open, _, calls], content_end, .. } in families() {
        let text = format!("{think}{calls}");
        assert!(admits(&model, required(), &text), "{name}");
        assert_eq!(admits(&model, named(), &text), model.format.syntax.single_call, "{name}");
        assert!(!admits(&model, required(), &text.replace("weather", "whether")), "{name}");
        assert!(!admits(&model, required(), &text.replace("1.5", "true")), "{name}");
        assert!(!admits(&model, required(), &format!("{think}{open}Hi.{content_end}")), "{name}");
    }
}

#[test]
fn a_strict_tool_binds_optional_calls_but_not_the_talk() {
    let mut function = weather().function().clone();
    function["strict"] = true.into();
    let strict =
        || ConversationDraft { tools: vec![Tool::new(function.clone()).unwrap()], ..question() };
    for Family { name, model, reply: [think, open, gap, calls], content_end, .. } in families() {
        let talk = format!("{think}{open}If a < b, é.");
        assert!(admits(&model, strict(), &format!("{talk}{content_end}")), "{name}");
        for text in [
            format!("{think}{calls}"),
            format!("{}{gap}{calls}", talk.replace("final", "commentary")),
        ] {
            assert!(admits(&model, strict(), &text), "{name}: {text}");
            assert!(!admits(&model, strict(), &text.replace("1.5", "true")), "{name}: {text}");
        }
    }
    assert!(!admits(&granite(), strict(), r#"<tool_call>[{"name": "whether"}]"#));
}

#[test]
fn a_response_format_binds_the_content_but_not_the_reasoning() {
    let format = || with_schema(weather().parameters().clone());
    for Family { name, model, reply: [think, open, _, calls], content_end, .. } in families() {
        let reply = |json: &str| format!("{think}{open}{json}{content_end}");
        assert!(
            admits(&model, format(), &reply("{\n  \"zip\": \"1\",\n  \"unit\": \"C\"\n}")),
            "{name}"
        );
        assert!(!admits(&model, format(), &reply(r#"{"zip": "1", "unit": "K"}"#)), "{name}");
        assert!(!admits(&model, format(), &reply(r#"{"zip": "1""#)), "{name}");
        let with_tools = ConversationDraft { tools: vec![weather()], ..format() };
        assert!(admits(&model, with_tools, &format!("{think}{calls}")), "{name}");
    }
}

#[test]
fn whatever_a_constrained_model_writes_parses() {
    let parameters = json!({
        "properties": { "n": { "enum": [1, 20] }, "unit": { "enum": ["C", "F"] } },
        "required": ["n", "unit"],
        "additionalProperties": false,
    });
    let tool = Tool::new(json!({ "name": "set", "parameters": parameters })).unwrap();
    let tool_choice = ToolChoice::Named("set".into());
    let calling = ConversationDraft { tools: vec![weather(), tool], tool_choice, ..question() };
    let mut object = parameters.clone();
    object["type"] = "object".into();
    let fits = |value: &Value| {
        [json!(1), json!(20)].contains(&value["n"])
            && ["C", "F"].map(Value::from).contains(&value["unit"])
    };
    for Family { name, model, .. } in families() {
        for seed in 0..3 {
            let reply = babbled(&model, calling.clone(), seed);
            assert!(
                matches!(&reply.calls[..], [(tool, v)] if tool == "set" && fits(v)),
                "{name} {reply:?}"
            );
            let reply = babbled(&model, with_schema(object.clone()), seed);
            assert!(fits(&serde_json::from_str(&reply.content).unwrap()), "{name} {reply:?}");
        }
    }
}

#[test]
fn an_unsupported_keyword_is_named() {
    let schema = json!({ "type": "array", "contains": {}, "maxContains": 2 });
    let error = refusal(&granite(), with_schema(schema));
    assert!(error.contains("maxContains") && !error.contains("rule0"), "{error}");
}

fn with_format(response_format: ResponseFormat) -> ConversationDraft {
    ConversationDraft { response_format, ..question() }
}

#[test]
fn regexes_choices_and_grammars_bind_chats_and_raw_completions() {
    let gbnf = "# Sums\nroot ::= term (\"+\" term)*\nterm ::= [0-9]{1,2} ws |\n  \"(\" root \")\"\n\
        ws ::= | \"\\x20\"";
    let lark = "start: term (\"+\" term)*\nterm: /[0-9]{1,2} ?/ | \"(\" start \")\"";
    let formats = [
        ResponseFormat::Regex(r"\(\d \+\d+\)|a/b".into()),
        ResponseFormat::Choice(vec!["(1 +23)".into(), "(1".into()]),
        ResponseFormat::Grammar(gbnf.into()),
        ResponseFormat::Grammar(lark.into()),
    ];
    for Family { name, model, reply: [think, open, ..], content_end, .. } in families() {
        for format in &formats {
            let chat = |text| {
                let reply = format!("{think}{open}{text}{content_end}");
                admits(&model, with_format(format.clone()), &reply)
            };
            assert!(chat("(1 +23)") && !chat("(1 +23"), "{name} {format:?}");
        }
    }
    let model = granite();
    for format in &formats {
        let raw = |text| follows(&model, model.raw_constraint(format).unwrap().unwrap(), text);
        assert!(raw("(1 +23)") && !raw("(1 +23))"), "{format:?}");
    }
}

#[test]
fn a_faulty_regex_or_grammar_is_refused_with_its_cause() {
    let grammar = |source: &str| ResponseFormat::Grammar(source.into());
    let cases = [
        (ResponseFormat::Regex("a)(b".into()), "unopened group"),
        (ResponseFormat::Choice(Vec::new()), "empty"),
        (grammar("root ::= item"), "no rule item"),
        (grammar("root ::= \"a\"\nb ::= [a-"), "line 2"),
        (grammar("start: item"), "item"),
        (grammar(&"(".repeat(9000)), "opening brackets"),
        (grammar(&"x".repeat(70_000)), "at most"),
    ];
    for (format, cause) in cases {
        let error = refusal(&granite(), with_format(format));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_long_chain_of_rules_does_not_overflow_the_stack() {
    let rules: String = (0..2000).map(|n| format!("r{n}::=r{}\n", n + 1)).collect();
    let format = ResponseFormat::Grammar(format!("root::=r0\n{rules}r2000::=\"a\" root?"));
    assert!(admits(&granite(), with_format(format), "aa"));
}

/// The reply of a model that writes `wish` for as long as it may, and the first allowed token when
/// it may not.
fn insisting(model: &TextModel, draft: ConversationDraft, wish: &str) -> Reply {
    let mut constraint = constrain(model, draft.clone()).unwrap();
    let tokens = model.encode(wish).unwrap().into_iter().map(|wished| {
        let mask = constraint.mask().unwrap();
        let mut ids = [wished].into_iter().chain(0..model.vocabulary.size());
        let token = ids.find(|&id| mask.allows(id)).unwrap();
        constraint.accept(token).unwrap();
        token
    });
    parse(model, draft, &tokens.collect::<Vec<_>>())
}

#[test]
fn reasoning_is_closed_when_its_budget_is_spent() {
    let budget = |tokens| ConversationDraft { reasoning_budget: Some(tokens), ..question() };
    let zs = "z".repeat(40);
    let cases = [
        (glm(), ""),
        (kimi(), ""),
        (granite(), "<think>"),
        (signed("<|end|>", "", "<think>"), ""),
        (turns::gemma(), "<|channel>thought\n"),
    ];
    for (model, open) in cases {
        let reply = insisting(&model, budget(5), &format!("{open}{zs}"));
        assert!(reply.reasoning == "zzzzz" && reply.content.starts_with("zz"), "{reply:?}");
    }
    let analysis = "<|channel|>analysis<|message|>";
    let wish = format!("{analysis}{}<|channel|>final<|message|>y", &zs[..16]);
    let reply = insisting(&turns::gpt_oss(), budget(5), &wish);
    assert_eq!((&*reply.reasoning, &*reply.content), ("zzzzz", "y"));
    let early = insisting(&glm(), budget(5), &format!("z</think>{zs}"));
    assert_eq!((&*early.reasoning, early.content), ("z", zs));

    let bound =
        ConversationDraft { response_format: ResponseFormat::Regex("y".into()), ..budget(1) };
    let reply = insisting(&glm(), bound, "é</think>y");
    assert_eq!((&*reply.reasoning, &*reply.content), ("é", "y"));
}

#[test]
fn a_model_told_not_to_reason_cannot_begin_to() {
    let direct = ConversationDraft { thinking: Some(false), ..question() };
    let reply = insisting(&granite(), direct, "<think>zzz");
    assert_eq!((&*reply.reasoning, &*reply.content), ("", "zz"));
}
