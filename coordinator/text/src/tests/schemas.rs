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

fn strict(parameters: &Value) -> ConversationDraft {
    let tool = Tool::new(json!({ "name": "f", "parameters": parameters, "strict": true }));
    ConversationDraft { tools: vec![tool.unwrap()], ..forced(parameters) }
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
fn what_cannot_be_enforced_is_named_unless_a_tool_is_not_strict() {
    let cases = [
        (json!({ "type": "string", "pattern": r"^(.)\1$" }), "pattern"),
        (json!({ "type": "string", "pattern": "(?<!a)b" }), "look-behind"),
        (json!({ "oneOf": [{ "type": "string" }, { "type": "string" }] }), "oneOf"),
        (json!({ "type": "null", "not": { "type": "null" } }), "not"),
        (json!({ "type": "array", "unevaluatedItems": false }), "unevaluatedItems"),
        (json!({ "$ref": "other.json" }), "$ref"),
        (json!({ "type": "integer", "minimum": 3, "maximum": 3, "multipleOf": 2 }), "bounds"),
    ];
    for (schema, keyword) in cases {
        let schema = argument(schema);
        for model in [granite(), glm(), turns::gemma()] {
            for draft in [strict(&schema), with_schema(schema.clone())] {
                let error = refusal(&model, draft);
                assert!(error.contains("property `a`") && error.contains(keyword), "{error}");
            }
            assert!(constrain(&model, forced(&schema)).is_ok(), "{schema}");
        }
    }
}

/// Checks that a response may be each of `valid`, and none of `invalid`. Python's `jsonschema`
/// gives the same verdicts.
fn assert_admits(schema: Value, valid: Value, invalid: Value) {
    let model = granite();
    let constraint = constrain(&model, with_schema(schema.clone())).unwrap();
    for (values, expected) in [(valid, true), (invalid, false)] {
        for value in values.as_array().unwrap() {
            let admitted = follows(&model, constraint.clone(), &value.to_string());
            assert_eq!(admitted, expected, "{value} for {schema}");
        }
    }
}

#[test]
fn pydantics_and_zods_patterns_and_formats_are_enforced() {
    let text = |pattern: &str| json!({ "type": "string", "pattern": pattern });
    assert_admits(
        text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
        json!(["-1.50", ".5"]),
        json!(["", "-.", "1a"]),
    );
    let digits = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,4}$|(?=[\d.]{1,5}0*$)\d{0,4}\.\d{0,4}0*$)";
    assert_admits(text(digits), json!(["1234", "0012.3400"]), json!(["12345", "12.345", "."]));
    let mut email = text(
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    );
    email["format"] = "email".into();
    assert_admits(email, json!(["a.b@c.de"]), json!([".a@c.de", "a..b@c.de", "a@c"]));
    assert_admits(text(r"^((?!ab)[\w-.é])+$"), json!(["b-aé"]), json!(["", "cabc", " "]));
    assert_admits(json!({ "type": "string", "format": "path" }), json!(["/a b"]), json!([1]));
}

#[test]
fn keys_follow_their_names_and_overlapping_patterns() {
    let record = |names| json!({ "type": "object", "propertyNames": names, "additionalProperties": { "type": "null" } });
    assert_admits(record(json!({ "type": "string" })), json!([{ "é": null }]), json!([{ "a": 1 }]));
    assert_admits(
        record(json!({ "enum": ["a", "b"] })),
        json!([{}, { "b": null }]),
        json!([{ "c": null }]),
    );
    let short = record(json!({ "pattern": "^x", "maxLength": 2 }));
    assert_admits(short, json!([{ "xé": null }]), json!([{ "a": null }, { "xyz": null }]));
    let overlapping = json!({
        "type": "object", "properties": { "ab": { "multipleOf": 2 } },
        "patternProperties": { "^a": { "type": "integer" }, "b$": { "minimum": 5 } },
    });
    let invalid = json!([{ "a-b": 1 }, { "a-b": "x" }, { "ab": 7 }, { "ab": 4 }]);
    assert_admits(overlapping, json!([{ "ab": 6, "a": 1, "b": "x", "a-b": 5, "c": 1 }]), invalid);
}

#[test]
fn a_value_fits_only_one_choice_of_one_of() {
    let pet = |kind: &str| json!({ "type": "object", "properties": { "kind": { "const": kind }, "friend": { "$ref": "#" } }, "required": ["kind"] });
    let pets = json!({
        "oneOf": [{ "$ref": "#/$defs/cat" }, { "$ref": "#/$defs/dog" }],
        "$defs": { "cat": pet("cat"), "dog": pet("dog") },
    });
    assert_admits(
        pets,
        json!([{ "kind": "cat", "friend": { "kind": "dog" } }]),
        json!([{ "kind": "cow" }]),
    );
    let either = json!({ "oneOf": [{ "required": ["a"] }, { "required": ["b"] }] });
    assert_admits(either, json!([{ "a": 1 }, { "b": 1 }]), json!([{ "a": 1, "b": 1 }, {}, 1]));
    let ranges = json!({ "type": "integer", "oneOf": [{ "maximum": 5 }, { "minimum": 3 }] });
    assert_admits(ranges, json!([2, 6]), json!([3, 5]));
    let texts = json!({ "oneOf": [{ "type": "string" }, { "enum": ["x", 1] }] });
    assert_admits(texts, json!(["", "xé", 1]), json!(["x"]));
    let lists = json!({ "type": "array", "oneOf": [{ "items": { "type": "null" } }, { "items": { "type": "string" } }] });
    assert_admits(lists, json!([[null], ["a", "b"]]), json!([[], ["a", null]]));
}

#[test]
fn conditions_negations_and_counts_are_enforced() {
    let conditional = json!({
        "type": "object", "properties": { "k": { "type": "string" }, "n": { "type": "integer" } }, "required": ["k"],
        "if": { "properties": { "k": { "const": "a" } } },
        "then": { "required": ["n"] }, "else": { "properties": { "n": { "not": { "const": 0 } } } },
    });
    let valid = json!([{ "k": "a", "n": 0 }, { "k": "b" }, { "k": "ab", "n": -1 }]);
    assert_admits(conditional, valid, json!([{ "k": "a" }, { "k": "b", "n": 0 }]));
    let named = json!({ "a": {}, "b": {}, "c": {} });
    let dependent =
        json!({ "properties": named, "dependentRequired": { "a": ["b"] }, "minProperties": 1 });
    assert_admits(dependent, json!([{ "a": 1, "b": 1 }, { "c": 1 }]), json!([{ "a": 1 }, {}]));
    let closed = json!({ "allOf": [{ "properties": named }], "unevaluatedProperties": false });
    assert_admits(closed, json!([{ "b": 1 }]), json!([{ "d": 1 }]));
    assert_admits(json!({ "contains": { "const": 1 } }), json!([[1, 2]]), json!([[], [2]]));
}

#[test]
fn the_items_of_a_set_differ() {
    let set = |items| json!({ "type": "array", "items": items, "uniqueItems": true });
    assert_admits(
        set(json!({ "type": "string" })),
        json!([["ab", "a", "abc", "a\",", ""]]),
        json!([["a", "b", "a"]]),
    );
    assert_admits(
        set(json!({ "type": "number" })),
        json!([[1, 10, 1.5]]),
        json!([[1, 1.0], [0, -0.0]]),
    );
    let invalid = json!([[{ "a": 1, "b": 2 }, { "b": 2, "a": 1 }], [[true], [true]]]);
    assert_admits(set(json!({})), json!([[{ "a": [1, 1] }, { "a": [1] }, true, false]]), invalid);
    let mixed = json!({ "properties": { "set": set(json!({})), "list": {} } });
    assert_admits(mixed, json!([{ "set": [1], "list": [1, 1] }]), json!([{ "set": [1, 1] }]));
}

#[test]
fn a_set_ends_when_its_values_are_used_up() {
    let set = json!({ "type": "array", "items": { "enum": ["x", "xy"] }, "uniqueItems": true, "minItems": 1 });
    assert_argument_is(set.clone(), json!([["x"], ["xy"], ["x", "xy"], ["xy", "x"]]));
    for Family { name, model, reply: [think, open, ..], content_end, .. } in families() {
        let constraint = constrain(&model, with_schema(set.clone())).unwrap();
        let reply = |json| {
            follows(&model, constraint.clone(), &format!("{think}{open}{json}{content_end}"))
        };
        assert!(reply(r#"["xy", "x"]"#) && !reply(r#"["x", "x"]"#), "{name}");
    }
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
            for draft in [strict(&schema), with_schema(schema.clone())] {
                let error = refusal(&model, draft);
                assert!(error.contains(cause), "{error}");
            }
            assert!(constrain(&model, forced(&schema)).is_ok());
        }
    }
}
