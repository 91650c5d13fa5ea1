//! Prints an answer as it arrives: content on stdout, reasoning on stderr.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use coli_text::ReplyEvent;

use crate::output::note;

#[derive(Default)]
pub struct Printer {
    pub content: String,
    pub reasoning: String,
    live: bool,
    in_reasoning: bool,
}

impl Printer {
    /// A printer that is not `live` only gathers the text.
    pub fn new(live: bool) -> Self {
        Self { live, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.content.is_empty() && self.reasoning.is_empty()
    }

    pub fn show(&mut self, events: impl IntoIterator<Item = ReplyEvent>) -> Result<()> {
        for event in events {
            match event {
                ReplyEvent::Reasoning(text) => {
                    self.reasoning += &text;
                    if self.live {
                        self.in_reasoning = true;
                        // A closed stderr is no reason to give up the answer.
                        let _ = write(io::stderr(), &text, true);
                    }
                }
                ReplyEvent::Content(text) => {
                    self.content += &text;
                    if self.live {
                        self.leave_reasoning();
                        write(io::stdout(), &text, false)?;
                    }
                }
                // These commands declare no tools.
                ReplyEvent::CallStart { .. }
                | ReplyEvent::CallArguments(_)
                | ReplyEvent::CallEnd { .. } => {}
            }
        }
        Ok(())
    }

    /// Ends the last line.
    pub fn end(&mut self) -> Result<()> {
        self.leave_reasoning();
        if self.live && !self.content.ends_with('\n') {
            writeln!(io::stdout())?;
        }
        Ok(())
    }

    fn leave_reasoning(&mut self) {
        if std::mem::take(&mut self.in_reasoning) {
            note("\n");
        }
    }
}

fn write(mut out: impl Write + IsTerminal, text: &str, dim: bool) -> io::Result<()> {
    if out.is_terminal() {
        // A model must not be able to drive the terminal.
        let text = text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "");
        let dim = dim && std::env::var_os("NO_COLOR").is_none();
        let style =
            if dim { clap::builder::styling::Style::new().dimmed() } else { Default::default() };
        write!(out, "{style}{text}{style:#}")?;
    } else {
        out.write_all(text.as_bytes())?;
    }
    out.flush()
}
