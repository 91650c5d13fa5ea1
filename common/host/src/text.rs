//! Text as people save it: UTF-8, with or without a byte order mark, or UTF-16 with one.
//!
//! Windows editors put the mark in front of UTF-8, and PowerShell's `>` writes UTF-16.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, bail};
use encoding_rs::{Encoding, UTF_8};

/// The text in `bytes`, without its byte order mark. Malformed text is refused, never patched.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (encoding, mark_len) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    encoding
        .decode_without_bom_handling_and_without_replacement(&bytes[mark_len..])
        .with_context(|| format!("it is not {} text; save it as UTF-8", encoding.name()))
}

/// Reads a text file as [`decode`] does. An error names the file.
pub fn read(path: &Path) -> Result<String> {
    let read = || anyhow::Ok(decode(&std::fs::read(path)?)?.into_owned());
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Fails if a file of weights starts as one of the texts that a bad download leaves in its place.
pub fn refuse_stand_in(start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        bail!("it is a Git LFS pointer, not weights (`git lfs pull` fetches them)");
    }
    let text = String::from_utf8_lossy(start).to_ascii_lowercase();
    let text = text.trim_start_matches(['\u{feff}', ' ', '\t', '\r', '\n']);
    if ["<!doctype", "<html", "<?xml"].iter().any(|tag| text.starts_with(tag)) {
        bail!("it is an HTML page, not weights (a login or error page was saved in their place)");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_chooses_the_encoding_and_is_dropped() {
        let saved: [&[u8]; 4] = [
            b"\xc3\xa9\xf0\x9f\x90\xa6",
            b"\xef\xbb\xbf\xc3\xa9\xf0\x9f\x90\xa6",
            b"\xff\xfe\xe9\x00\x3d\xd8\x26\xdc",
            b"\xfe\xff\x00\xe9\xd8\x3d\xdc\x26",
        ];
        for bytes in saved {
            assert_eq!(decode(bytes).unwrap(), "é🐦");
        }
    }

    #[test]
    fn malformed_text_is_refused() {
        assert!(decode(b"caf\xe9").unwrap_err().to_string().contains("not UTF-8"));
        assert!(decode(b"\xff\xfe\x3d\xd8").unwrap_err().to_string().contains("not UTF-16LE"));
    }
}
