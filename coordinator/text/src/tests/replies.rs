use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn parse_text(model: &TextModel, draft: ConversationDraft, text: &str) -> Reply {
    parse(model, draft, &model.encode(text).unwrap())
}

fn call(arguments: Value) -> (String, Value) {
    ("weather".into(), arguments)
}

#[test]
fn every_syntax_gives_reasoning_content_and_typed_calls() {
    for Family { name, model, thought, reply: [think, open, close, calls], content_end } in
        families()
    {
        let mut expected = Reply {
            reasoning: thought.into(),
            content: "Hi.".into(),
            calls: vec![
                call(json!({"zip": "02134", "days": 2})),
                call(json!({"zip": "7", "at": [1.5]})),
            ],
            broken: Vec::new(),
        };
        if model.format.syntax.single_call {
            expected.calls = vec![call(json!({"zip": "02134", "days": 2, "at": [1.5]}))];
        }
        let text = format!("{think}{open}Hi.{close}{calls}");
        assert_eq!(parse_text(&model, with_weather(), &text), expected, "{name}");

        let single = ConversationDraft { single_call: true, ..with_weather() };
        assert_eq!(parse_text(&model, single, &text).calls, expected.calls[..1], "{name}");

        let plain = parse_text(&model, question(), &format!("{think}{open}a <b\n{content_end}"));
        assert_eq!((&*plain.reasoning, plain.content.trim_end()), (thought, "a <b"), "{name}");
    }
}

#[test]
fn granite_calls_may_begin_with_plain_text() {
    let text = r#"<tool_call>[{"name": "weather", "arguments": {"zip": "1"}}] Done."#;
    let reply = parse_text(&granite(), with_weather(), text);
    assert_eq!((&*reply.content, reply.calls), ("Done.", vec![call(json!({"zip": "1"}))]));
    assert_eq!(parse_text(&granite(), question(), text).content, text);
    let doubled = parse_text(&granite(), with_weather(), &format!("<|tool_call|>{text}"));
    assert_eq!((&*doubled.content, doubled.calls.len()), ("Done.", 1));
}

#[test]
fn a_call_without_a_name_goes_to_the_only_tool_that_takes_its_arguments() {
    let text = r#"<tool_call>[{"arguments": {"zip": "1"}}]"#;
    assert_eq!(parse_text(&granite(), with_weather(), text).calls, [call(json!({"zip": "1"}))]);
    let mut two = with_weather();
    two.tools.push(Tool::new(json!({ "name": "time" })).unwrap());
    assert_eq!(parse_text(&granite(), two.clone(), text).calls, [call(json!({"zip": "1"}))]);
    two.tools
        .push(Tool::new(json!({ "name": "tide", "parameters": weather().parameters() })).unwrap());
    assert_eq!(parse_text(&granite(), two, text).content, text);
}

#[test]
fn a_call_that_is_malformed_before_its_arguments_is_content() {
    let text = r#"<tool_call>[{"name": "weather", oops"#;
    let expected = Reply { content: text.into(), ..Reply::default() };
    assert_eq!(parse_text(&granite(), with_weather(), text), expected);
}

#[test]
fn glm_calls_survive_its_known_slips() {
    let text = "</think><tool_call>weather</arg_value><arg_key>days</arg_key><arg_value>null\
        </arg_value><tool_call>weather<arg_key>unit</arg_key><arg_value>1</arg_value>";
    let expected = [call(json!({"days": null})), call(json!({"unit": "1"}))];
    assert_eq!(parse_text(&glm(), with_weather(), text).calls, expected);
}

#[test]
fn text_that_spells_a_marker_is_not_one() {
    let model = glm();
    let spelled = "a</think>b<tool_call>weather</tool_call>";
    let tokens: Vec<u32> = spelled.bytes().map(u32::from).collect();
    assert_eq!(parse(&model, with_weather(), &tokens).reasoning, spelled);
}

#[test]
fn kimi_calls_are_dropped_when_no_tool_was_declared() {
    let Family { model, reply, .. } = families().into_iter().find(|f| f.name == "kimi").unwrap();
    let parsed = parse_text(&model, question(), &reply.concat());
    assert_eq!((&*parsed.content, parsed.calls.len()), ("", 0));
}

#[test]
fn stop_strings_apply_to_content_and_end_the_reply_at_once() {
    let (model, conversation) = (glm(), with_weather().check().unwrap());
    let prompt = model.render(&conversation).unwrap();
    let mut parser = model.reply_parser(&conversation, &prompt, vec!["\n".into()]);
    for token in model.encode("a\nb</think>\nc\n").unwrap() {
        assert!(!parser.stopped());
        parser.push(token);
    }
    assert_eq!(parser.stop_string(), Some("\n"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn streamed_text_is_the_plain_text_up_to_the_first_stop(
        pieces in prop::collection::vec(
            prop::sample::select(vec![&b"a"[..], b"b", b" ", b"\xc3\xa9", b"\xe4\xb8\x96", b"\xe4", b"\xff"]),
            0..30,
        ),
        stops in prop::collection::vec("[ab é世]{2,4}", 0..3),
    ) {
        let bytes = pieces.concat();
        let plain = String::from_utf8_lossy(&bytes);
        let first = stops.iter().filter_map(|s| plain.find(s).map(|at| (at + s.len(), at))).min();
        let tokens: Vec<u32> = bytes.iter().copied().map(u32::from).collect();
        let streamed = gather(byte_model("any", "</s>", &[]).raw_parser(stops), &tokens).content;
        prop_assert_eq!(streamed, &plain[..first.map_or(plain.len(), |(_, at)| at)]);
    }
}

#[test]
fn a_fuzzed_reply_has_only_calls_whose_arguments_are_json() {
    for Family { model, reply, .. } in families() {
        let conversation = with_weather().check().unwrap();
        let prompt = model.render(&conversation).unwrap();
        let tokens = model.encode(&reply.concat()).unwrap();
        // A byte stands for a token, so that markers move as wholes.
        let mut alphabet =
            [&tokens[..], &model.encode("{}[]<>\\\"':,=/ \n-.0e世").unwrap()].concat();
        alphabet.sort_unstable();
        alphabet.dedup();
        let letter = |token| alphabet.binary_search(token).unwrap() as u8;
        coli_testkit::fuzz::run(100, [tokens.iter().map(letter).collect::<Vec<_>>()], |letters| {
            let token = |&letter: &u8| alphabet[usize::from(letter) % alphabet.len()];
            let parser = model.reply_parser(&conversation, &prompt, vec!["i.x".into()]);
            let calls = gather(parser, &letters.iter().map(token).collect::<Vec<_>>()).calls;
            assert!(calls.iter().all(|(_, arguments)| arguments.is_object()), "{calls:?}");
            !calls.is_empty()
        });
    }
}
