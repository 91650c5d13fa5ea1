//! What users type or pipe in, made the same on every system.

use std::io::{self, BufRead, Read, StdinLock, Take};

use anyhow::{Context, Result, ensure};

/// Several times the text that the longest context holds.
const MAX_BYTES: u64 = 64_000_000;

/// Text without a byte order mark, and with Unix line ends. Arguments can hold a mark too, as
/// `"$(cat file)"` does.
pub fn normalise(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// All of standard input.
pub fn read_all() -> Result<String> {
    read(|stdin, bytes| stdin.read_to_end(bytes))
}

/// At least one line of standard input with its line end, or nothing at the input's end.
pub fn read_lines() -> Result<String> {
    read(|stdin, bytes| match stdin.fill_buf()? {
        // UTF-16, whose mark this is, cannot be split at a newline byte.
        [0xfe | 0xff, ..] => stdin.read_to_end(bytes),
        _ => stdin.read_until(b'\n', bytes),
    })
}

fn read(
    fill: impl FnOnce(&mut Take<StdinLock>, &mut Vec<u8>) -> io::Result<usize>,
) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        fill(&mut io::stdin().lock().take(MAX_BYTES + 1), &mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over 64 MB; shorten it");
        let text = coli_host::text::decode(&bytes)?;
        ensure!(
            !text.contains('\0'),
            "it holds NUL bytes, as binary files and unmarked UTF-16 do; save it as UTF-8 text"
        );
        Ok(normalise(&text))
    };
    read().context("cannot read standard input")
}
