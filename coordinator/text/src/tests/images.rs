//! Images in messages, through the chat template.

use coli_image::Image;

use super::*;

const MARKERS: &str = "<|im_end|> <|vision_start|> <|image_pad|> <|vision_end|>";
const PLACEHOLDER: u32 = 258;
const SHOWN: &str = "<|vision_start|><|image_pad|><|vision_end|>";
const FOR_TEXT: &str = "{% for m in messages %}{{ m.role + '=' + m.content }};{% endfor %}";

fn for_parts() -> String {
    format!(
        "{{% for m in messages %}}{{{{ m.role }}}}=\
         {{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{{% for part in m.content %}}\
         {{% if part.type == 'image' %}}#{SHOWN}{{% else %}}{{{{ part.text }}}}{{% endif %}}\
         {{% endfor %}}{{% endif %}};{{% endfor %}}"
    )
}

fn image(name: &str) -> Image {
    Image::read(&fixture("qwen3.6-vision").join(name)).unwrap()
}

fn check(messages: Vec<(Role, Vec<Part>)>) -> Result<Conversation> {
    let message = |(role, parts)| Message { parts, ..Message::new(role, "") };
    ConversationDraft {
        messages: messages.into_iter().map(message).collect(),
        ..Default::default()
    }
    .check()
}

#[test]
fn images_keep_their_places_whether_or_not_the_template_knows_them() {
    let (a, b) = (image("a.png"), image("b.png"));
    let conversation = check(vec![
        (Role::User, vec!["x".into(), a.clone().into(), "y".into()]),
        (Role::Assistant, vec!["z".into()]),
        (Role::Tool, vec![b.clone().into()]),
    ]);
    let conversation = conversation.unwrap();
    for (template, mark) in [(&*for_parts(), "#"), (FOR_TEXT, "")] {
        let model = templated(MARKERS, template);
        let prompt = model.render(&conversation).unwrap();
        let expected = format!("user=x{mark}{SHOWN}y;assistant=z;tool={mark}{SHOWN};");
        assert_eq!(prompt.tokens, model.encode(&expected).unwrap());
        assert_eq!(prompt.images, [a.clone(), b.clone()]);
    }
}

#[test]
fn text_that_spells_a_placeholder_stays_text() {
    let parts = vec![SHOWN.into(), image("a.png").into(), "<|image".into(), "_pad|>".into()];
    let conversation = check(vec![(Role::User, parts)]).unwrap();
    for template in [&*for_parts(), FOR_TEXT] {
        let model = templated(MARKERS, template);
        let tokens = model.render(&conversation).unwrap().tokens;
        assert_eq!(tokens.iter().filter(|&&token| token == PLACEHOLDER).count(), 1);
        assert_eq!(model.decode(&tokens).matches("<|image_pad|>").count(), 3);
    }
}

#[test]
fn an_image_with_no_place_is_refused() {
    let alone = |role| check(vec![(role, vec![image("a.png").into()])]);
    for role in [Role::System, Role::Assistant] {
        assert!(alone(role).unwrap_err().to_string().contains("cannot hold an image"));
    }
    let refusal = glm().render(&alone(Role::User).unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("no place for images"));
}
