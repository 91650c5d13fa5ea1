//! What the user types: with editing and history on a terminal, line by line from a pipe.

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::commands::run::plain_lines;
use crate::commands::run::printer::note;

pub struct Input {
    editor: DefaultEditor,
    history: Option<PathBuf>,
    interactive: bool,
}

impl Input {
    pub fn new(history: Option<PathBuf>) -> Result<Self> {
        let interactive = std::io::stdin().is_terminal();
        // On the terminal itself, so that a redirected stdout holds only answers.
        let behavior = if interactive { Behavior::PreferTerm } else { Behavior::Stdio };
        let config = Config::builder().behavior(behavior).max_history_size(1000)?;
        let mut editor = DefaultEditor::with_config(config.auto_add_history(true).build())?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let history = history.filter(|_| interactive);
        if let Some(path) = &history {
            // There is none on a first run.
            let _ = editor.load_history(path);
        }
        Ok(Self { editor, history, interactive })
    }

    pub fn is_interactive(&self) -> bool {
        self.interactive
    }

    /// The next message, or `None` when the user is done.
    pub fn next(&mut self) -> Result<Option<String>> {
        let mut warned = false;
        loop {
            match self.editor.readline(if self.interactive { "> " } else { "" }) {
                Ok(line) => {
                    if let Some(path) = &self.history
                        && let Err(error) = self.editor.append_history(path)
                    {
                        tracing::warn!(
                            "cannot keep the input history in {}: {error}",
                            path.display()
                        );
                        self.history = None;
                    }
                    return Ok(Some(plain_lines(&line)));
                }
                Err(ReadlineError::Interrupted) if !std::mem::replace(&mut warned, true) => {
                    note("Ctrl-C again or :q quits");
                }
                Err(ReadlineError::Interrupted | ReadlineError::Eof) => return Ok(None),
                Err(error) => {
                    return Err(error).context("cannot read the input; it must be UTF-8 text");
                }
            }
        }
    }
}
