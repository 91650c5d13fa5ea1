use super::saved::{conversations, files_ending};
use super::*;
use crate::server::harness::{Answer, Server, eventually};
use crate::support::Outcome;

/// The tokens that each turn prefilled, from the footers.
fn prefilled(finished: &Finished) -> Vec<usize> {
    let counts = finished.stderr.split("· prefill ").skip(1);
    counts.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn a_turn_prefills_only_what_is_new_and_so_does_a_reopened_chat() {
    let (long, sandbox) = ("word ".repeat(60), endless());
    let at_once = chat(&sandbox, "--ngen 6 --no-save", &format!("{long}\nand?\n"));
    assert!(matches!(prefilled(&at_once)[..], [300..400, 1..50]), "{}", at_once.stderr);
    assert!(!sandbox.path("state/chats").exists());

    let first = chat(&sandbox, "--ngen 6", &format!("\u{feff}{long}\r\n:q\r\nunread\r\n"));
    let second = chat(&sandbox, "--ngen 6", "and?\n");
    assert_eq!(first.stdout + &second.stdout, at_once.stdout);
    assert!(matches!(prefilled(&second)[..], [1..50]), "{}", second.stderr);
}

#[test]
fn piped_lines_may_be_utf_16_and_the_model_may_be_the_first_argument() {
    let sandbox = endless();
    let expected = chat(&sandbox, "--ngen 6 --no-save", "hi\nand?\n").stdout;
    let units = "\u{feff}hi\r\nand?\r\n".encode_utf16();
    fs::write(sandbox.path("lines"), units.flat_map(u16::to_be_bytes).collect::<Vec<_>>()).unwrap();
    let mut named = sandbox.coli(format!("chat model --ngen 6 {SAMPLED}").split(' '));
    assert_eq!(named.stdin(File::open(sandbox.path("lines")).unwrap()).succeeds().stdout, expected);
}

#[test]
fn more_goes_on_token_for_token() {
    let sandbox = endless();
    let answer = |flags, input| {
        chat(&sandbox, flags, input);
        conversations(&sandbox).pop().unwrap()["messages"].take()
    };
    assert_eq!(
        answer("--new --ngen 5", ":more\nhi\n:more\n:more\n"),
        answer("--new --ngen 15", "hi\n")
    );
}

#[test]
fn a_piped_chat_fails_on_a_full_context_and_keeps_the_earlier_turns() {
    let sandbox = endless();
    let input = format!("hi\n{}\n", "a".repeat(99));
    let failed = coli(&sandbox, "chat", "--ctx 64 --ngen 4", input).exits_with(1);
    assert!(failed.stderr.contains("--ctx"), "{}", failed.stderr);
    assert_eq!(conversations(&sandbox).pop().unwrap()["messages"].as_array().unwrap().len(), 2);
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    let sandbox = endless();
    let (status, stderr) = interrupt(talking(coli(&sandbox, "chat", SAMPLED, "hi\n:reset\n")));
    assert!(status == Some(0) && stderr.contains("cut short"), "{status:?} {stderr}");
    assert!(stderr.contains("a new conversation"), "{stderr}");
}

fn serve(sandbox: &Sandbox, flags: &[&str]) -> Server {
    fs::rename(sandbox.path("model"), sandbox.path("tiny")).unwrap();
    Server::start(sandbox, flags)
}

#[test]
fn an_attached_chat_answers_as_a_local_one() {
    let (sandbox, input) = (endless(), format!("{}\n:more\nand?\n", "word ".repeat(20)));
    let local = chat(&sandbox, "--ngen 4 --no-save", &input);
    let server = serve(&sandbox, &["--api-key", "secret"]);
    let attach = format!("--attach {}/v1/", server.url);
    let attached = chat(&sandbox, &format!("--ngen 4 {attach} --api-key secret"), &input);
    assert_eq!(attached.stdout, local.stdout);
    assert!(matches!(prefilled(&attached)[..], [100..200, 1..10, 1..50]), "{}", attached.stderr);

    coli(&sandbox, "chat", &attach, "hi\n").fails_with(&["401", "--api-key"]);
    let other_model = format!("other/model-7b {attach} --api-key secret");
    coli(&sandbox, "chat", &other_model, "hi\n").fails_with(&["has the model tiny"]);
}

#[test]
fn a_server_forgets_a_chat_that_is_deleted_or_not_saved() {
    let (here, there) = (endless(), endless());
    let server = serve(&there, &["--api-key", "secret"]);
    let flags = format!("--ngen 2 --new --attach {} --api-key secret", server.url);
    let say = |more: &str, word: &str| {
        chat(&here, &format!("{flags} {more}"), &format!("{}\n", word.repeat(40)));
    };
    let held = || {
        let mut health = server.get("/health").bearer_auth("secret").answers(200);
        let cache = health["scheduler"]["cache"].take();
        (cache["prefixes"].as_u64().unwrap(), files_ending(&there, "prefixes", "prefix").len())
    };
    say("", "kept ");
    say("", "secret ");
    eventually("two prefixes", || (held() == (2, 2)).then_some(()));
    say("--no-save", "unsaved ");
    assert_eq!(held().1, 2);

    let name = |at: usize| conversations(&here)[at]["name"].as_str().unwrap().to_owned();
    here.coli(["chat", "--delete", &name(1)]).fails_with(&["401", "--api-key"]);
    here.coli(["chat", "--delete", &name(1), "--api-key", "secret"]).succeeds();
    eventually("one prefix", || (held() == (1, 1)).then_some(()));

    drop(server);
    let log = here.coli(["chat", "--delete", &name(0)]).succeeds().stderr;
    assert!(log.contains("curl -X DELETE") && conversations(&here).is_empty(), "{log}");
}

#[test]
fn an_attached_chat_says_when_the_server_is_lossy() {
    let sandbox = endless();
    let server = serve(&sandbox, &["--expert-top-k", "1"]);
    let log = chat(&sandbox, &format!("--ngen 4 --attach {}", server.url), "hi\n").stderr;
    assert!(log.contains("LOSSY") && log.contains("% of experts changed"), "{log}");
}

#[cfg(unix)]
#[test]
fn an_attached_chat_cancels_on_ctrl_c_and_reports_a_lost_server() {
    let sandbox = endless();
    let server = serve(&sandbox, &[]);
    let flags = format!("{SAMPLED} --no-save --attach {}", server.url);
    let (status, stderr) = interrupt(talking(coli(&sandbox, "chat", &flags, "hi\n")));
    assert!(status == Some(0) && stderr.contains("cut short"), "{status:?} {stderr}");
    eventually("an idle server", || {
        server.scheduler()["running"].as_array()?.is_empty().then_some(())
    });

    let child = talking(coli(&sandbox, "chat", &flags, "hi\n"));
    drop(server);
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("broke off the answer"));
}
