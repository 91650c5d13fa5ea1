//! Forced calls and response schemas, on the kinds of schema that real clients send.

use super::*;

fn forced(parameters: &Value) -> ConversationDraft {
    ConversationDraft {
        tools: vec![Tool::new(json!({ "name": "f", "parameters": parameters })).unwrap()],
        tool_choice: ToolChoice::Named("f".into()),
        thinking: Some(false),
        ..question()
    }
}

fn argument(schema: Value) -> Value {
    json!({ "type": "object", "properties": { "a": schema }, "required": ["a"] })
}

/// Checks that in every syntax a babbling model writes each of `allowed`, and nothing else.
fn assert_calls_are(parameters: Value, allowed: &[Value]) {
    // These write their arguments as Qwen3 does.
    let repeats =
        |family: &Family| ["granite", "mistral", "inkling", "gpt-oss"].contains(&family.name);
    for Family { name, model, .. } in families().into_iter().filter(|one| !repeats(one)) {
        let (draft, mut unseen) = (forced(&parameters), allowed.to_vec());
        let constraint = constrain(&model, draft.clone()).unwrap();
        for seed in 0..200 {
            let tokens = babble(&model, constraint.clone(), seed, 0.0).expect(name);
            let reply = parse(&model, draft.clone(), &tokens);
            assert!(
                matches!(&reply.calls[..], [(_, arguments)] if allowed.contains(arguments)),
                "{name} {reply:?}"
            );
            unseen.retain(|arguments| *arguments != reply.calls[0].1);
            if unseen.is_empty() && seed >= 3 {
                break;
            }
        }
        assert!(unseen.is_empty(), "{name} never wrote {unseen:?}");
    }
}

fn assert_argument_is(schema: Value, allowed: Value) {
    let allowed: Vec<_> = allowed.as_array().unwrap().iter().map(|a| json!({ "a": a })).collect();
    assert_calls_are(argument(schema), &allowed);
}

#[test]
fn arguments_fit_one_branch_of_a_union_at_the_root() {
    let branch = |kind: &str, value: Value| json!({ "properties": { "kind": { "const": kind }, "v": value }, "required": ["kind", "v"] });
    let parameters = json!({
        "oneOf": [{ "$ref": "#/$defs/a%20b" }, branch("n", json!({ "const": 7 }))],
        "$defs": { "a b": branch("s", json!({ "const": "7" })) },
    });
    assert_calls_are(parameters, &[json!({"kind": "s", "v": "7"}), json!({"kind": "n", "v": 7})]);

    let either = json!({
        "properties": { "a": { "const": 1 }, "b": { "const": 2 } },
        "oneOf": [{ "required": ["a"] }, { "required": ["b"] }],
    });
    let one_of_them = [json!({ "a": 1 }), json!({ "b": 2 })];
    assert_calls_are(either.clone(), &one_of_them);
    let counted =
        json!({ "properties": either["properties"], "minProperties": 1, "maxProperties": 1 });
    assert_calls_are(counted, &one_of_them);
}

#[test]
fn an_argument_follows_unions_patterns_and_lengths() {
    let states = json!({ "anyOf": [{ "enum": ["open", "shut"] }, { "const": "gone" }] });
    assert_argument_is(states, json!(["open", "shut", "gone"]));
    assert_argument_is(json!({ "enum": ["1", 2, null] }), json!(["1", 2, null]));
    let narrowed =
        json!({ "allOf": [{ "enum": ["a", "bb", 3] }, { "type": "string", "minLength": 2 }] });
    assert_argument_is(narrowed, json!(["bb"]));
    let digits = json!({ "type": "string", "pattern": "^1+$", "minLength": 2, "maxLength": 3 });
    assert_argument_is(digits.clone(), json!(["11", "111"]));
    let small = json!({ "type": "integer", "minimum": 5, "maximum": 5 });
    assert_argument_is(json!({ "anyOf": [digits, small] }), json!(["11", "111", 5]));
}

#[test]
fn a_look_ahead_is_ignored_in_a_tool_and_named_in_a_response_schema() {
    let address = json!({ "type": "string", "pattern": "^(?![.])x$", "maxLength": 0 });
    assert_argument_is(address.clone(), json!([""]));
    let error = refusal(&granite(), with_schema(argument(address)));
    assert!(error.contains("property `a`") && error.contains("look-ahead"), "{error}");
}

#[test]
fn a_bare_string_cannot_end_before_its_least_length() {
    let model = signed(QWEN_MARKERS, "<function=", "");
    let draft =
        || forced(&argument(json!({ "type": "string", "minLength": 5, "maxLength": 100_000 })));
    let call = |value: &str| {
        format!(
            "<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
        )
    };
    assert!(admits(&model, draft(), &call("a\n<b>")));
    assert!(!admits(&model, draft(), &call("abc")));
    assert!(!admits(&model, draft(), &call("abc\n</parameter>\n</function>")));
}

#[test]
fn numbers_keep_their_digits_and_stay_within_a_double() {
    for Family { name, model, reply: [think, _, _, calls], .. } in families() {
        let conversation = with_weather().check().unwrap();
        let prompt = model.render(&conversation).unwrap();
        let mut parser = model.reply_parser(&conversation, &prompt, Vec::new());
        let text = format!("{think}{calls}").replace("1.5", "4E36183, 12345678901234567890123");
        let tokens = model.encode(&text).unwrap();
        let events = parser.push_all(&tokens);
        let has_them = |event| matches!(event, ReplyEvent::CallArguments(text) if text.contains("[1e308,12345678901234567890123]"));
        assert!(events.into_iter().any(has_them), "{name}");
    }
}

#[test]
fn recursive_and_wide_schemas_work() {
    let tree = json!({
        "type": "object",
        "properties": { "kids": { "type": "array", "items": { "$ref": "#" } } },
        "additionalProperties": false,
    });
    let model = granite();
    assert!(admits(&model, with_schema(tree.clone()), r#"{"kids": [{"kids": [{}]}]}"#));
    assert!(!admits(&model, with_schema(tree), r#"{"kids": [{"kids": [1]}]}"#));

    let properties: Value =
        (0..400).map(|n| (format!("p{n}"), json!({ "type": "null" }))).collect();
    let wide = json!({ "type": "object", "properties": properties });
    assert!(admits(&model, with_schema(wide.clone()), r#"{"p1": null, "p399": null}"#));
    let call = "<tool_call>f<arg_key>p1</arg_key><arg_value>null</arg_value><arg_key>p399</arg_key>\
        <arg_value>null</arg_value></tool_call>";
    assert!(admits(&glm(), forced(&wide), call));
}

#[test]
fn schemas_past_the_limits_are_refused() {
    let chained = |link: fn(Value) -> Value| {
        let next = |n: usize| json!({ "$ref": format!("#/$defs/{}", n + 1) });
        let mut definitions: Value = (0..2000).map(|n| (n.to_string(), link(next(n)))).collect();
        definitions["2000"] = json!({ "type": "object" });
        json!({ "$ref": "#/$defs/0", "$defs": definitions })
    };
    let doubling = json!({ "allOf": vec![json!({ "anyOf": [{}, {}] }); 40] });
    let cases = [
        (chained(|next| next), "chains more than"),
        (chained(argument), "nested more than"),
        (json!({ "$ref": "#" }), "fits it"),
        (doubling, "too large"),
    ];
    for (schema, cause) in cases {
        for model in [granite(), glm()] {
            for draft in [forced(&schema), with_schema(schema.clone())] {
                let error = refusal(&model, draft);
                assert!(error.contains(cause), "{error}");
            }
        }
    }
}
