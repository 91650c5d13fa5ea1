//! A running chat: it reads messages and commands, answers them and saves each turn.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use coli_engine::scheduler::Finish;
use coli_image::Image;
use coli_text::Role;

use super::folder::ChatFolder;
use super::input::Input;
use super::partner::Partner;
use super::paths;
use super::transcript::{Album, SavedMessage, Transcript, excerpt, image_name};
use crate::answer::interrupt;
use crate::answer::printer::Printer;
use crate::answer::settings::Settings;
use crate::output::note;

const HELP: &str = ":reset starts over · :more continues a cut answer · \
    :image FILE adds an image to the next message · :q quits · Ctrl-C stops an answer · Alt-Enter adds a line";

pub struct Session {
    /// It is dropped first, so that its last prefixes are written while the folder's locks hold.
    partner: Partner,
    settings: Settings,
    /// Without one, nothing is saved.
    folder: Option<ChatFolder>,
    transcript: Transcript,
    album: Album,
    /// The images that go with the next message.
    attached: Vec<Image>,
}

impl Session {
    pub fn new(
        partner: Partner,
        settings: Settings,
        folder: Option<ChatFolder>,
        reopened: Option<Transcript>,
    ) -> Self {
        let transcript = reopened.unwrap_or_else(|| Transcript::new(&settings));
        let album = folder.as_ref().map(|folder| folder.album(&transcript)).unwrap_or_default();
        let transcript = Transcript { closed: false, ..transcript };
        Self { partner, settings, folder, transcript, album, attached: Vec::new() }
    }

    pub fn run(mut self) -> Result<()> {
        interrupt::install()?;
        self.partner.save_prefixes_if_console_closes();
        let mut input = Input::new(self.folder.as_ref())?;
        if input.is_interactive() {
            note(HELP);
        }
        if let Some((index, last)) = self.transcript.questions().enumerate().last() {
            let (name, turn, last) = (&self.transcript.name, index + 1, excerpt(&last));
            note(format_args!(
                "reopened conversation {name} after turn {turn}, {last:?}; :reset starts over"
            ));
        }
        while let Some(line) = input.next()? {
            let mut outcome = Ok(());
            match line.trim() {
                "" => {}
                ":q" | ":quit" | ":exit" | "exit" => break,
                ":reset" => self.reset(),
                ":more" if self.transcript.cut => outcome = self.turn(None),
                ":more" => note("there is no cut answer to continue"),
                command if command.split_whitespace().next() == Some(":image") => {
                    outcome = self.attach(command[":image".len()..].trim());
                }
                word if is_command(word) => note(HELP),
                _ => outcome = self.turn(Some(&line)),
            }
            match outcome {
                // A person can shorten the message or start over; a script must know that it failed.
                Err(error) if input.is_interactive() && !error.is::<std::io::Error>() => note(
                    format_args!("error: {error:#}\nthe conversation is kept; :reset starts over"),
                ),
                outcome => outcome?,
            }
        }
        if !self.attached.is_empty() {
            note("no message followed the last :image, so it was not sent");
        }
        Ok(())
    }

    /// Reads the images that `typed` names. If one is refused, none is taken.
    fn attach(&mut self, typed: &str) -> Result<()> {
        ensure!(!typed.is_empty(), "name the file, as in `:image photo.jpg`, or drag it here");
        self.partner.sees()?;
        // A missing file is a slip, which must not be taken for the terminal's own failure.
        let read = |path: &PathBuf| Image::read(path).map_err(|error| anyhow!("{error:#}"));
        for image in paths::named(typed).iter().map(read).collect::<Result<Vec<_>>>()? {
            let (width, height) = (image.width(), image.height());
            note(format_args!("an image of {width} x {height} pixels goes with the next message"));
            self.attached.push(image);
        }
        Ok(())
    }

    fn reset(&mut self) {
        if self.folder.is_some() && self.transcript.typed().next().is_some() {
            self.transcript.closed = true;
            self.save();
            note(format_args!("--resume {} goes back to the last one", self.transcript.name));
        }
        self.forget_if_unsaved();
        self.transcript = Transcript::new(&self.settings);
        (self.album, self.attached) = Default::default();
        note("a new conversation begins");
    }

    /// Answers `question`, or without one goes on with the last answer. The messages change only
    /// if some of the answer came.
    fn turn(&mut self, question: Option<&str>) -> Result<()> {
        let mut messages = self.transcript.messages.clone();
        if let Some(question) = question {
            let mut asked = SavedMessage::new(Role::User, question);
            for image in self.attached.drain(..) {
                asked.images.push(image_name(&image));
                self.album.insert(image_name(&image), image);
            }
            messages.push(asked);
            // A prefill can take hours and leaves prefixes, so the question is saved before it.
            self.transcript.unanswered.push(question.to_owned());
            self.save();
        }
        let restored = messages.iter().map(|message| message.restore(&self.album));
        let mut draft = self.settings.conversation(restored.collect());
        draft.continue_last = question.is_none();

        let mut printer = Printer::new(true);
        let name = &self.transcript.name;
        let finish = self.partner.answer(draft.check()?, name, &self.settings, &mut printer);
        let is_heard = !printer.is_empty();
        if is_heard || matches!(finish, Ok(Finish::Stop | Finish::Length)) {
            if question.is_some() {
                self.transcript.unanswered.pop();
                messages.push(SavedMessage::new(Role::Assistant, ""));
            }
            if let Some(answer) = messages.last_mut() {
                answer.content += &printer.content;
                let reasoning =
                    answer.reasoning_content.take().unwrap_or_default() + &printer.reasoning;
                answer.reasoning_content = Some(reasoning).filter(|text| !text.is_empty());
            }
            self.transcript.messages = messages;
            self.transcript.cut = !matches!(finish, Ok(Finish::Stop));
            self.save();
            if finish.is_err() {
                printer.end()?;
            }
            if self.transcript.cut {
                note("the answer was cut short; :more continues it");
            }
        } else if messages.last().is_some_and(|asked| !asked.images.is_empty()) {
            note("the images were withdrawn with their message");
        }
        finish.map(drop)
    }

    /// Trouble with the state folder is a warning, never the end of a chat.
    fn save(&mut self) {
        let Some(folder) = &mut self.folder else { return };
        // A Ctrl-C that just missed the end of an answer must not lose it.
        let _armed = interrupt::Armed::new(|| ());
        self.transcript.partner = Some(self.partner.name().clone());
        self.transcript.state_key = self.partner.state_key().map(str::to_owned);
        self.transcript.servers.extend(self.partner.server().map(|server| server.url().into()));
        if let Err(error) = folder.save(&mut self.transcript, &self.album) {
            tracing::warn!("the conversation is not saved: {error:#}");
        }
    }

    /// A server saves prefixes of its own accord, and no later `--delete` could name these.
    fn forget_if_unsaved(&self) {
        if let Some(server) = self.partner.server()
            && self.folder.is_none()
            && self.transcript.typed().next().is_some()
            && let Err(error) = server.forget(&self.transcript.name)
        {
            tracing::warn!("the server keeps the conversation's prefixes: {error:#}");
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.forget_if_unsaved();
    }
}

/// Whether a line is a colon and a word, so that a mistyped command is not sent to the model.
fn is_command(line: &str) -> bool {
    line.strip_prefix(':')
        .is_some_and(|word| word.len() > 1 && word.chars().all(char::is_alphabetic))
}
