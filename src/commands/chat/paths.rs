//! The files that follow `:image`, as people type them and as terminals write a dropped file.

use std::path::PathBuf;

use reqwest::Url;

/// The whole text is one path if there is such a file. Otherwise it is split as a shell would.
pub fn named(typed: &str) -> Vec<PathBuf> {
    // Windows puts quotes around a path, and escapes nothing in it.
    let whole = path(typed.trim_matches(['"', '\'']));
    let words = shlex::split(typed).unwrap_or_default();
    let split: Vec<_> = words.iter().map(|word| path(word)).collect();
    // If nothing is there, the error is to name what was typed.
    if whole.exists() || !split.iter().any(|path| path.exists()) { vec![whole] } else { split }
}

fn path(text: &str) -> PathBuf {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "file");
    let in_home = || Some(std::env::home_dir()?.join(text.strip_prefix("~/")?));
    url.and_then(|url| url.to_file_path().ok()).or_else(in_home).unwrap_or_else(|| text.into())
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_be_plain_quoted_escaped_or_a_url() {
        let folder = tempfile::tempdir().unwrap();
        let [shot, other] = ["Jo's shot (1).png", "b.png"].map(|name| folder.path().join(name));
        for path in [&shot, &other] {
            std::fs::write(path, "").unwrap();
        }
        let at = folder.path().display();
        for typed in [
            format!("{at}/Jo's shot (1).png"),
            format!("\"{at}/Jo's shot (1).png\""),
            format!(r"'{at}/Jo'\''s shot (1).png'"),
            format!(r"{at}/Jo\'s\ shot\ \(1\).png"),
            format!("file://{at}/Jo's%20shot%20(1).png"),
        ] {
            assert_eq!(named(&typed), std::slice::from_ref(&shot), "{typed}");
        }
        assert_eq!(named(&format!("\"{at}/Jo's shot (1).png\" {at}/b.png")), [shot, other]);
        assert_eq!(named("no such.png"), [PathBuf::from("no such.png")]);
    }
}
