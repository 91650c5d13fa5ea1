//! What the user types: with editing and history on a terminal, line by line from a pipe.

use std::collections::VecDeque;
use std::io::IsTerminal;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use super::folder::ChatFolder;
use crate::answer::typed;
use crate::output::note;

const HISTORY_LINES: usize = 1000;

pub enum Input {
    Terminal(Box<DefaultEditor>),
    /// Holds the lines that have been read but not yet asked for.
    Pipe(VecDeque<String>),
}

impl Input {
    /// The history is what the user said in the conversations that `folder` holds.
    pub fn new(folder: Option<&ChatFolder>) -> Result<Self> {
        if !std::io::stdin().is_terminal() {
            return Ok(Self::Pipe(VecDeque::new()));
        }
        // The editor writes to the terminal itself, so that a redirected stdout holds only answers.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true);
        let mut editor =
            DefaultEditor::with_config(config.max_history_size(HISTORY_LINES)?.build())?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        if let Some(folder) = folder {
            // Most state folders have no such file.
            let _ = editor.load_history(&folder.release_history());
            for line in folder.all().iter().flat_map(|transcript| transcript.typed()) {
                editor.add_history_entry(line)?;
            }
        }
        Ok(Self::Terminal(Box::new(editor)))
    }

    pub fn is_interactive(&self) -> bool {
        matches!(self, Self::Terminal(_))
    }

    /// The next message, or `None` when the user is done.
    pub fn next(&mut self) -> Result<Option<String>> {
        match self {
            Self::Terminal(editor) => edit(editor),
            Self::Pipe(lines) => {
                if lines.is_empty() {
                    lines.extend(typed::read_lines()?.lines().map(str::to_owned));
                }
                Ok(lines.pop_front())
            }
        }
    }
}

fn edit(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut line = editor.readline("> ");
    if matches!(line, Err(ReadlineError::Interrupted)) {
        note("Ctrl-C again or :q quits");
        line = editor.readline("> ");
    }
    match line {
        Ok(line) => Ok(Some(typed::normalise(&line))),
        Err(ReadlineError::Interrupted | ReadlineError::Eof) => Ok(None),
        Err(error) => Err(error).context("cannot read the input; it must be UTF-8 text"),
    }
}
