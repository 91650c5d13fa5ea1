//! The dashboard's routes. A system test runs the page itself, in a browser.

use serde_json::json;

use super::{CLUSTER, worker};
use crate::server::harness::{Answer, CHAT, Daemon, Server, eventually, saying};
use crate::support::Sandbox;

const IN_RAM: u8 = 1 << 6;

fn bytes(server: &Server, path: &str) -> Vec<u8> {
    server.get(path).send().unwrap().error_for_status().unwrap().bytes().unwrap().into()
}

#[test]
fn the_page_is_open_and_its_data_needs_the_key() {
    let sandbox = Sandbox::new();
    let server = Server::start(&sandbox, &["--api-key", "sesame"]);
    for (path, kind) in [("/", "text/html"), ("/dashboard/main.js", "text/javascript")] {
        let response = server.get(path).send().unwrap().error_for_status().unwrap();
        let header = |name| response.headers()[name].to_str().unwrap();
        assert!(header("content-type").starts_with(kind));
        assert!(header("content-security-policy").starts_with("default-src 'self'"));
    }
    for path in ["/metrics", "/dashboard/state", "/dashboard/experts", "/dashboard/routed"] {
        server.get(path).answers(401);
        server.get(path).bearer_auth("sesam").answers(401);
        assert_eq!(server.get(path).bearer_auth("sesame").send().unwrap().status(), 200);
    }
}

#[test]
fn markdown_is_rendered_for_those_with_the_key() {
    let sandbox = Sandbox::new();
    let server = Server::launch(&sandbox, &["--api-key", "sesame"]);
    let post = || server.post("/dashboard/markdown").body("**a** <b>");
    post().answers(401);
    let html = post().bearer_auth("sesame").send().unwrap().text().unwrap();
    assert_eq!(html, "<p><strong>a</strong> &lt;b&gt;</p>\n");
}

#[test]
fn the_grid_shows_owners_heat_and_the_latest_routes() {
    let sandbox = Sandbox::new();
    let server = Server::launch(&sandbox, &[&CLUSTER[..], &["--draft", "0"]].concat());
    assert!(server.get("/dashboard/state").answers(200)["engine"].is_null());
    assert_eq!(server.get("/dashboard/experts").send().unwrap().status(), 503);
    let attic = Daemon::start(&mut worker(&sandbox, &server, "attic"));
    server.daemon.logged_after("ready to serve");
    let grid_becomes = |machine: u8, tier: u8| {
        eventually("the grid", || {
            let cells = bytes(&server, "/dashboard/experts");
            let is_so = cells.chunks(2).all(|cell| cell[0] == machine && cell[1] & 0xc0 == tier);
            is_so.then(|| cells.chunks(2).map(|cell| cell[1] & 0x3f).collect::<Vec<_>>())
        })
    };
    assert_eq!(grid_becomes(1, IN_RAM), [0; 16]);

    server.ask(CHAT, &saying("hello"));
    assert!(grid_becomes(1, IN_RAM).chunks(8).all(|layer| layer.contains(&63)));
    let routed = bytes(&server, "/dashboard/routed");
    let (calls, layers) = routed.split_first_chunk().unwrap();
    // The last token went to two of each layer's eight experts.
    assert_eq!(layers.iter().map(|layer| layer.count_ones()).collect::<Vec<_>>(), [2, 2]);
    let since = format!("/dashboard/routed?after={}", u64::from_le_bytes(*calls));
    assert_eq!(bytes(&server, &since)[8..], [0, 0]);

    let state = server.get("/dashboard/state").answers(200);
    assert_eq!(state["engine"]["layers"], json!([[0, 8], [1, 8]]));
    assert_eq!(state["cluster"]["workers"][0]["name"], "attic");
    assert_eq!(state["turns"][0]["generated_tokens"], 12);
    assert!(state["turns"][0]["bottleneck"].as_str().unwrap().contains("% of the time"));

    drop(attic);
    grid_becomes(0, 0);
}

#[cfg(target_os = "linux")]
#[test]
fn web_opens_the_browser_before_the_model_is_ready() {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    let sandbox = Sandbox::new();
    let folder = sandbox.path("bin");
    fs::create_dir(&folder).unwrap();
    let web = || {
        let mut command = Server::command(&sandbox, "web");
        Server::spawn(command.args(CLUSTER).env("PATH", &folder))
    };
    web().daemon.logged_after("cannot start a browser");

    let launcher = folder.join("xdg-open");
    fs::write(&launcher, "#!/bin/sh\necho \"$1\" > opened\n").unwrap();
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755)).unwrap();
    let server = web();
    let opened = eventually("the browser", || {
        fs::read_to_string(sandbox.path("opened")).ok().filter(|line| line.ends_with('\n'))
    });
    assert_eq!(opened, format!("{}/\n", server.url));
    server.get("/ready").answers(503);
}
