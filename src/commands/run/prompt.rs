//! The prompt of `coli run`: its words, and then whatever is piped in.

use std::fs;
use std::io::{self, BufRead, IsTerminal};
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::answer::typed;
use crate::output::note;

/// A wait for standard input is mentioned after this long.
const QUIET_WAIT: Duration = Duration::from_secs(1);
/// How much longer a pipe may stay silent if no command's output goes to it. Programs such as
/// `sshd` leave one open and never write.
const FURTHER_WAIT: Duration = Duration::from_secs(6);

pub struct Prompt {
    pub text: String,
    /// If the wait for a pipe was given up, this tells whether it has anything after all.
    late_input: Option<Receiver<bool>>,
}

impl Prompt {
    pub fn read(words: &[String]) -> Result<Self> {
        let (words, asks_for_stdin) = match words {
            [before @ .., last] if last == "-" => (before, true),
            _ => (words, false),
        };
        let is_piped = !io::stdin().is_terminal();
        if words.is_empty() && !asks_for_stdin && !is_piped {
            let message = "no prompt; give one as in: coli run \"Why is the sky blue?\"\n";
            clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, message).exit()
        }
        let is_optional = is_piped && !asks_for_stdin && !words.is_empty();
        let late_input = is_optional.then(wait_for_first_byte).flatten();
        let reads_stdin = (is_piped || asks_for_stdin) && late_input.is_none();
        let piped = if reads_stdin { typed::read_all()? } else { String::new() };
        // The line's end that `echo` and editors add is no part of the prompt.
        let piped = piped.strip_suffix('\n').unwrap_or(&piped);

        let words = typed::normalise(&words.join(" "));
        let separator = if words.is_empty() || piped.is_empty() { "" } else { "\n\n" };
        Ok(Self { text: words + separator + piped, late_input })
    }

    /// Fails if input came after the wait for it, since an answer without it is to another question.
    pub fn ensure_complete(&self) -> Result<()> {
        ensure!(
            self.late_input.as_ref().is_none_or(|late| late.try_recv() != Ok(true)),
            "standard input came too late to be part of the prompt; end the arguments with - to \
             wait for it"
        );
        Ok(())
    }
}

/// Waits until standard input has a byte or has ended. If neither happens in time, the result
/// later tells whether a byte came.
fn wait_for_first_byte() -> Option<Receiver<bool>> {
    let (sender, has_input) = mpsc::channel();
    std::thread::spawn(move || {
        sender.send(io::stdin().lock().fill_buf().is_ok_and(|bytes| !bytes.is_empty()))
    });
    has_input.recv_timeout(QUIET_WAIT).err()?;
    note("waiting for standard input; if there is none, redirect it from the null device");
    has_input.recv_timeout(FURTHER_WAIT).err()?;
    if follows_a_command() != Some(false) {
        return None;
    }
    // The command may have written and ended while it was looked for.
    has_input.recv_timeout(QUIET_WAIT).err()?;
    note("going on without standard input; end the arguments with - to wait for it");
    Some(has_input)
}

/// Whether standard input is some process's standard output, as in a shell's pipeline. Only Linux
/// can tell.
fn follows_a_command() -> Option<bool> {
    let input = fs::read_link("/proc/self/fd/0").ok()?;
    let feeds = |process: &Path| fs::read_link(process.join("fd/1")).is_ok_and(|out| out == input);
    // One socket may be both our input and our output.
    let is_own_output = feeds(Path::new("/proc/self"));
    Some(!is_own_output && fs::read_dir("/proc").ok()?.flatten().any(|entry| feeds(&entry.path())))
}
