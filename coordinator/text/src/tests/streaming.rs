//! Calls come in pieces, which do not depend on how the reply is cut into tokens.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Makes parsers for replies to one prompt, which is slower to render than they are to read.
fn parsers(model: &TextModel) -> impl Fn() -> ReplyParser {
    let conversation = with_weather().check().unwrap();
    let prompt = model.render(&conversation).unwrap();
    move || model.reply_parser(&conversation, &prompt, Vec::new())
}

/// The arguments that have come when the model has written `text`.
fn arguments_so_far(model: &TextModel, text: &str) -> String {
    let mut parser = parsers(model)();
    let events = model.encode(text).unwrap().into_iter().flat_map(|token| parser.push(token));
    events
        .filter_map(
            |event| if let ReplyEvent::CallArguments(piece) = event { Some(piece) } else { None },
        )
        .collect()
}

#[test]
fn long_strings_and_lists_come_while_they_are_written() {
    let (words, numbers) = ("é and so on".repeat(20), "1.5,".repeat(40));
    for Family { name, model, reply: [think, _, _, calls], .. } in families() {
        let begun = |value, by: &str| format!("{think}{}{by}", calls.split_once(value).unwrap().0);
        let sent = arguments_so_far(&model, &begun("02134", &words));
        assert!(sent.ends_with(&format!("\"zip\":\"{words}")), "{name} {sent}");
        if calls.contains("1.5") {
            let sent = arguments_so_far(&model, &begun("1.5", &numbers));
            assert!(sent.ends_with(&format!("\"at\":[{numbers}")), "{name} {sent}");
        }
    }
}

#[test]
fn a_call_that_is_cut_short_is_the_beginning_of_the_whole_one() {
    for Family { name, model, thought, reply: [think, open, close, calls], .. } in families() {
        let tokens = model.encode(&format!("{think}{open}Hi.{close}{calls}")).unwrap();
        let parser = parsers(&model);
        let texts = |tokens: &[u32]| {
            let mut parser = parser();
            let mut events: Vec<_> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
            events.extend(parser.cut_short());
            Reply::of(events)
        };
        let (whole, mut unfinished) = (texts(&tokens), 0);
        for cut in (0..tokens.len()).step_by(2).map(|length| texts(&tokens[..length])) {
            assert!(thought.starts_with(cut.reasoning.trim_end_matches('\u{FFFD}')), "{name}");
            assert!(whole.calls.starts_with(&cut.calls), "{name} {cut:?}");
            for begun in &cut.broken {
                let all = whole.calls[cut.calls.len()].1.to_string();
                assert!(all.starts_with(begun) && cut.content == "Hi.", "{name} {cut:?}");
                unfinished += 1;
            }
        }
        assert!(unfinished > 5, "{name}");
    }
}

#[test]
fn a_malformed_call_ends_where_it_stops_being_json() {
    let reply = |arguments: &str| {
        let text = format!(r#"<tool_call>[{{"name": "weather", "arguments": {arguments}}}]"#);
        parse(&granite(), with_weather(), &granite().encode(&text).unwrap())
    };
    let broken = reply(r#"{"zip": "1", days: 2}"#);
    assert_eq!((&*broken.broken[0], &*broken.content), (r#"{"zip":"1","#, "days: 2}}]"));
    for arguments in [r#"{"days": 1 2}"#, r#"{"zip": "\d"}"#, r#"{"zip": "\ud800"}"#] {
        assert_eq!(reply(arguments).broken.len(), 1, "{arguments}");
    }
    let mended = reply("{\"zip\": \"a\nb\\\"\\ud83d\\ude00\", \"days\": None}");
    assert_eq!(mended.calls[0].1, json!({ "zip": "a\nb\"😀", "days": null }));
}

#[test]
fn a_bare_value_gets_its_type_whatever_its_length() {
    let schema = json!({ "properties": {
        "text": { "type": ["string", "null"] }, "list": { "type": "array" }, "any": {},
    } });
    let tools = vec![Tool::new(json!({ "name": "f", "parameters": schema })).unwrap()];
    for count in [1, 50] {
        let list = json!(vec!["</arg"; count]);
        let (json, python) = (list.to_string(), list.to_string().replace('"', "'"));
        let cases = [
            ("text", &json, json!(json)),
            ("list", &json, list.clone()),
            ("any", &json, list.clone()),
            ("any", &format!("{json}!"), json!(format!("{json}!"))),
            ("list", &python, json!(python)),
        ];
        for (key, text, expected) in cases {
            let call = format!(
                "</think><tool_call>f<arg_key>{key}</arg_key><arg_value>{text}</arg_value>"
            );
            let draft = ConversationDraft { tools: tools.clone(), ..question() };
            let calls = parse(&glm(), draft, &glm().encode(&call).unwrap()).calls;
            assert_eq!(calls, [("f".into(), json!({ key: expected }))]);
        }
    }
}

#[test]
fn a_type_may_depend_on_a_later_argument() {
    let branch =
        |kind, v| json!({ "properties": { "v": { "type": v }, "kind": { "const": kind } } });
    let schema = json!({ "anyOf": [branch("n", "integer"), branch("s", "string")] });
    let tools = vec![Tool::new(json!({ "name": "f", "parameters": schema })).unwrap()];
    let call = "</think><tool_call>f<arg_key>v</arg_key><arg_value>7</arg_value>\
        <arg_key>kind</arg_key><arg_value>s</arg_value></tool_call>";
    let reply =
        parse(&glm(), ConversationDraft { tools, ..question() }, &glm().encode(call).unwrap());
    assert_eq!(reply.calls[0].1, json!({ "v": "7", "kind": "s" }));
}

#[test]
fn the_pieces_add_up_to_the_same_reply_under_any_cut_into_tokens() {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, ..Default::default() };
    let slips =
        ["", "", "\"", "\\", "}", "<", "</parameter>", "\n", "é", " , ", &"[1, ".repeat(20)];
    for Family { name, model, reply, .. } in families() {
        let written = model.encode(&reply.concat()).unwrap();
        let parser = parsers(&model);
        let slip = (0..written.len(), 0..3_usize, 0..slips.len());
        let cases = (
            prop::collection::vec(slip, 0..3),
            0..2 * written.len(),
            prop::collection::vec(1..40_usize, 8),
        );
        let check = |(edits, length, sizes): (Vec<(usize, usize, usize)>, usize, Vec<usize>)| {
            let mut tokens = written.clone();
            for (at, dropped, slip) in edits {
                let range = at.min(tokens.len())..(at + dropped).min(tokens.len());
                tokens.splice(range, model.encode(slips[slip]).unwrap());
            }
            tokens.truncate(length);
            let read = |sizes: &[usize]| {
                let (mut parser, mut events) = (parser(), Vec::new());
                let (mut rest, mut sizes) = (&tokens[..], sizes.iter().cycle());
                while let Some(run) = rest.split_off(..rest.len().min(*sizes.next().unwrap()))
                    && !run.is_empty()
                {
                    events.extend(parser.push_all(run));
                }
                events.extend(parser.cut_short());
                Reply::of(events)
            };
            let plain = read(&[usize::MAX]);
            prop_assert_eq!(&read(&[1]), &plain, "{}", name);
            prop_assert_eq!(&read(&sizes), &plain, "{}", name);
            Ok(())
        };
        prop::test_runner::TestRunner::new(config.clone()).run(&cases, check).unwrap();
    }
}
