//! `--image` and `:image`, on a tiny model that can see.

use super::saved::{conversations, files_ending};
use super::*;
use crate::server::harness::Server;

const SEEING: [&str; 3] = ["qwen3.6-vision", "tiny-chat", "tiny-chat-images"];
const ANSWER: &str = "--ngen 8 --temp 1 --seed 5";

/// A sandbox whose folder `model` can see, and holds `a.png` and `b.png`.
fn seeing() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy(&SEEING, "model");
    sandbox
}

#[test]
fn run_puts_its_images_before_the_prompt() {
    let sandbox = seeing();
    let tokens = |flags: &str, prompt: &str| {
        let flags = format!("--json --ngen 16 {SAMPLED} --ignore-eos {flags}");
        coli(&sandbox, "run", &flags, prompt).json()["tokens"].clone()
    };
    let (both, shown) =
        ("--image model/a.png --image model/b.png", "<|vision_start|><|image_pad|><|vision_end|>");
    let rendered = format!(
        "<|start_of_role|>user<|end_of_role|>{shown}{shown}Hi<|end_of_text|>\n\
         <|start_of_role|>assistant<|end_of_role|>"
    );
    let answer = tokens(both, "Hi");
    assert_eq!(answer, tokens(&format!("--raw {both}"), &rendered));
    assert_ne!(answer, tokens("--image model/b.png --image model/a.png", "Hi"));
    coli(&sandbox, "run", &format!("--raw {both}"), shown).fails_with(&["has 1 and needs 2"]);
}

#[test]
fn the_flag_limits_an_images_tokens() {
    let sandbox = seeing();
    fs::write(sandbox.path("ids.json"), "[1, 119]").unwrap();
    let image_tokens = |flags: &str| {
        let flags = format!("--json --tokens ids.json --image model/a.png {flags}");
        coli(&sandbox, "score", &flags, "").succeeds();
        fs::metadata(sandbox.path("logits")).unwrap().len() / (4 * 120) - 1
    };
    // The reference shows it as 3 x 6 tokens, and under a limit of 6 its rule gives 1 x 3.
    assert_eq!(image_tokens("--logits logits"), 18);
    assert_eq!(image_tokens("--logits logits --image-tokens 6"), 3);
}

#[test]
fn a_bad_file_and_a_model_that_cannot_see_are_named() {
    let (seeing, blind) = (seeing(), sandbox());
    fs::write(seeing.path("photo.jpg"), b"\0\0\0\x18ftypheic\0\0\0\0mif1heic").unwrap();
    coli(&seeing, "run", "--image photo.jpg", "Hi").fails_with(&["photo.jpg", "HEIC"]);
    coli(&seeing, "chat", "", ":image gone.png\nHi\n").fails_with(&["gone.png"]);
    fs::copy(seeing.path("model/a.png"), blind.path("a.png")).unwrap();
    coli(&blind, "run", "--image a.png", "Hi").fails_with(&["cannot see", "Qwen3.6"]);
    coli(&blind, "chat", "", ":image a.png\nHi\n").fails_with(&["cannot see", "Qwen3.6"]);
}

#[test]
fn a_chat_keeps_its_image_when_the_file_is_gone_also_with_a_server() {
    let sandbox = seeing();
    let first = coli(&sandbox, "run", &format!("{ANSWER} --image model/a.png"), "A").succeeds();
    let whole =
        coli(&sandbox, "chat", &format!("{ANSWER} --no-save"), ":image model/a.png\nA\nB\n")
            .succeeds();
    assert!(whole.stdout.starts_with(&first.stdout));

    sandbox.copy(&SEEING, "tiny");
    let server = Server::start(&sandbox, &[]);
    for partner in [String::new(), format!("--attach {}", server.url)] {
        let say = |input| coli(&sandbox, "chat", &format!("{ANSWER} {partner}"), input).succeeds();
        fs::copy(sandbox.path("model/a.png"), sandbox.path("my shot.png")).unwrap();
        let before = say(":image 'my shot.png' \nA\n").stdout;
        fs::remove_file(sandbox.path("my shot.png")).unwrap();
        assert_eq!(before + &say("B\n").stdout, whole.stdout, "{partner}");
    }

    let kept = files_ending(&sandbox, "chats", "png");
    assert_eq!(fs::read(&kept[0]).unwrap(), fs::read(sandbox.path("model/a.png")).unwrap());
    for saved in conversations(&sandbox) {
        sandbox.coli(["chat", "--delete", saved["name"].as_str().unwrap()]).succeeds();
    }
    assert_eq!((kept.len(), files_ending(&sandbox, "chats", "png").len()), (2, 0));
}
