use super::*;
use crate::sampling::Sampler;

fn constrain(model: &TextModel, draft: ConversationDraft) -> Result<Constraint> {
    let conversation = draft.check()?;
    Ok(model.constraint(&conversation, &model.render(&conversation)?)?.unwrap())
}

/// Whether the constraint lets the model write `text` and stop.
fn admits(model: &TextModel, draft: ConversationDraft, text: &str) -> bool {
    let mut constraint = constrain(model, draft).unwrap();
    let mut tokens = model.encode(text).unwrap().into_iter().chain([model.stop_ids()[0]]);
    tokens.all(|token| constraint.mask().unwrap().allows(token) && constraint.accept(token).is_ok())
}

/// The reply of a model that writes noise, with a taste for markers and for closing things.
fn babble(model: &TextModel, draft: ConversationDraft, seed: u64) -> Option<Reply> {
    let mut constraint = constrain(model, draft.clone()).unwrap();
    let ends = |id| model.vocabulary.is_marker(id) || b"\"]},".contains(&model.token_bytes(id)[0]);
    let logits: Vec<_> =
        (0..model.vocabulary.size()).map(|id| if ends(id) { 4.0 } else { 0.0 }).collect();
    let mut sampler =
        Sampler::new(Params { seed: Some(seed), top_p: 1.0, ..Params::default() }, &[]);
    let mut tokens = Vec::new();
    while tokens.len() < 200 {
        let token = sampler.sample(&logits, Some(&constraint.mask().unwrap())).unwrap().token;
        constraint.accept(token).unwrap();
        if model.stop_ids().contains(&token) {
            return Some(parse(model, draft, &tokens));
        }
        tokens.push(token);
    }
    None
}

fn with_schema(schema: Value) -> ConversationDraft {
    ConversationDraft { response_format: ResponseFormat::JsonSchema(schema), ..question() }
}

#[test]
fn a_required_call_admits_the_familys_own_calls_and_no_talk() {
    let required = || ConversationDraft { tool_choice: ToolChoice::Required, ..with_weather() };
    let named =
        || ConversationDraft { tool_choice: ToolChoice::Named("weather".into()), ..with_weather() };
    for Family { name, model, reply: [think, open, _, calls], content_end, .. } in families() {
        let text = format!("{think}{calls}");
        assert!(admits(&model, required(), &text), "{name}");
        assert!(!admits(&model, named(), &text), "{name} made two named calls");
        assert!(!admits(&model, required(), &text.replace("weather", "whether")), "{name}");
        assert!(!admits(&model, required(), &text.replace("1.5", "true")), "{name}");
        assert!(!admits(&model, required(), &format!("{think}{open}Hi.{content_end}")), "{name}");
    }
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
            let reply = babble(&model, calling.clone(), seed).expect(name);
            assert!(
                matches!(&reply.calls[..], [(tool, v)] if tool == "set" && fits(v)),
                "{name} {reply:?}"
            );
            let reply = babble(&model, with_schema(object.clone()), seed).expect(name);
            assert!(fits(&serde_json::from_str(&reply.content).unwrap()), "{name} {reply:?}");
        }
    }
}

#[test]
fn an_unsupported_keyword_is_named() {
    let schema = json!({ "type": "array", "uniqueItems": true });
    let error = constrain(&granite(), with_schema(schema)).err().unwrap().to_string();
    assert!(error.contains("uniqueItems") && !error.contains("rule0"), "{error}");
}
