//! Reads the text of tool calls while the model writes it.
//!
//! A syntax reads from left to right in an `async` function, which is suspended whenever it needs
//! text that has yet to come. It cannot tell how the text was cut into tokens, and it reads
//! nothing again when it resumes. No runtime is involved: [`CallReader`] polls it for each token.

use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use serde_json::Value;

use crate::conversation::Tool;
use crate::event::ReplyEvent;
use crate::stream;
use crate::vocabulary::Vocabulary;

type Task<'a, T> = Pin<Box<dyn Future<Output = T> + Send + Sync + 'a>>;

/// Reads the text of the `Call` channel, up to the first thing that is no part of a call. It gives
/// `None` where that is malformed or ends too early.
pub(crate) type Read = for<'a> fn(&'a mut Cursor) -> Task<'a, Option<()>>;

/// How the text of the `Call` channel ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Closed,
    /// The model ended its turn without the closing delimiter.
    Unclosed,
    /// The model was not allowed to go on.
    Cut,
}

/// The text that was no part of a call.
pub(crate) enum Leftover {
    AfterCalls(String),
    /// No call began, so this is all of the text, as a stream.
    All(String),
}

/// What passes between a reader and its cursor.
#[derive(Default)]
struct Exchange {
    text: String,
    ending: Option<Ending>,
    events: Vec<ReplyEvent>,
}

/// Runs a syntax over one stretch of the `Call` channel.
pub(crate) struct CallReader {
    exchange: Arc<Mutex<Exchange>>,
    task: Task<'static, Leftover>,
}

impl CallReader {
    pub fn new(read: Read, vocabulary: Arc<Vocabulary>, tools: Arc<[Tool]>) -> Self {
        let exchange = Arc::<Mutex<Exchange>>::default();
        let mut cursor = Cursor {
            exchange: exchange.clone(),
            vocabulary,
            tools,
            text: String::new(),
            at: 0,
            written: String::new(),
            in_call: false,
            has_called: false,
        };
        let task = async move {
            let is_sound = read(&mut cursor).await.is_some();
            if cursor.in_call {
                cursor.close_call(false);
            }
            let (rest, ending) = cursor.rest().await;
            match cursor.has_called {
                false => Leftover::All(cursor.text),
                true if !is_sound && ending == Ending::Cut => Leftover::AfterCalls(String::new()),
                true => Leftover::AfterCalls(rest.trim().to_owned()),
            }
        };
        Self { exchange, task: Box::pin(task) }
    }

    /// Takes more of the stream, and the `ending` with its last part. The leftover comes then.
    pub fn push(
        &mut self,
        text: &str,
        ending: Option<Ending>,
    ) -> (Vec<ReplyEvent>, Option<Leftover>) {
        *self.exchange.lock() = Exchange { text: text.into(), ending, events: Vec::new() };
        let leftover = match self.task.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(leftover) => Some(leftover),
            Poll::Pending => None,
        };
        (take(&mut self.exchange.lock().events), leftover)
    }
}

/// One step of [`Cursor::next`].
pub(super) enum Next {
    /// The delimiter with this index.
    Delimiter(usize),
    /// What a reader sees of one character or marker.
    Text(String),
}

/// A place in the text of calls, and the JSON that is written from it.
pub(crate) struct Cursor {
    exchange: Arc<Mutex<Exchange>>,
    vocabulary: Arc<Vocabulary>,
    pub(super) tools: Arc<[Tool]>,
    text: String,
    /// A syntax may set this back to where it has been.
    pub(super) at: usize,
    /// JSON that has not been sent or taken.
    written: String,
    in_call: bool,
    has_called: bool,
}

impl Cursor {
    /// Waits for more text. It is an error if there will be none.
    async fn more(&mut self) -> Result<(), Ending> {
        std::future::poll_fn(|_| {
            let mut exchange = self.exchange.lock();
            if !exchange.text.is_empty() {
                self.text += &take(&mut exchange.text);
                return Poll::Ready(Ok(()));
            }
            if self.in_call && !self.written.is_empty() {
                exchange.events.push(ReplyEvent::CallArguments(take(&mut self.written)));
            }
            exchange.ending.map_or(Poll::Pending, |ending| Poll::Ready(Err(ending)))
        })
        .await
    }

    /// Whether `delimiter` stands here, or `None` if the text ends before that is decided.
    async fn is_at(&mut self, delimiter: &str) -> Option<bool> {
        loop {
            let rest = &self.text[self.at..];
            if rest.starts_with(delimiter) {
                return Some(true);
            } else if !delimiter.starts_with(rest) {
                return Some(false);
            }
            self.more().await.ok()?;
        }
    }

    /// `texts` as [`Self::next`] takes them.
    pub(super) fn delimiters(&self, texts: &[&str]) -> Vec<String> {
        texts.iter().map(|text| stream::delimiter(text, &self.vocabulary)).collect()
    }

    /// Moves past one of `delimiters`, or else past one character or marker.
    pub(super) async fn next(&mut self, delimiters: &[String]) -> Option<Next> {
        let mut is_decided = true;
        for (index, delimiter) in delimiters.iter().enumerate() {
            match self.is_at(delimiter).await {
                Some(true) => {
                    self.at += delimiter.len();
                    return Some(Next::Delimiter(index));
                }
                found => is_decided &= found.is_some(),
            }
        }
        if self.at == self.text.len() {
            self.more().await.ok()?;
        }
        let start = self.at;
        self.at += is_decided.then(|| stream::first_unit(&self.text[start..]))?;
        Some(Next::Text(self.since(start)))
    }

    /// What a reader sees of the text from `start` to here.
    pub(super) fn since(&self, start: usize) -> String {
        stream::visible(&self.text[start..self.at], &self.vocabulary)
    }

    /// Moves up to the first of `ends` and returns the text before it. It stays if there is none.
    pub(super) async fn before(&mut self, ends: &[&str]) -> Option<String> {
        let (ends, start) = (self.delimiters(ends), self.at);
        loop {
            match self.next(&ends).await {
                Some(Next::Text(_)) => {}
                Some(Next::Delimiter(index)) => {
                    self.at -= ends[index].len();
                    return Some(self.since(start));
                }
                None => {
                    self.at = start;
                    return None;
                }
            }
        }
    }

    /// Moves past the next `end` and returns the text before it. It stays if there is none.
    pub(super) async fn until(&mut self, end: &str) -> Option<String> {
        let text = self.before(&[end]).await?;
        self.take(end).await.then_some(text)
    }

    /// Moves past any whitespace, and tells whether something follows it.
    pub(super) async fn has_more(&mut self) -> bool {
        loop {
            self.at = self.text.len() - self.text[self.at..].trim_start().len();
            if self.at < self.text.len() {
                return true;
            } else if self.more().await.is_err() {
                return false;
            }
        }
    }

    /// Moves past `text` if it stands right here.
    pub(super) async fn take(&mut self, text: &str) -> bool {
        let text = stream::delimiter(text, &self.vocabulary);
        let is_here = self.is_at(&text).await == Some(true);
        self.at += if is_here { text.len() } else { 0 };
        is_here
    }

    /// Moves past any whitespace, and past `text` if that is next.
    pub(super) async fn eat(&mut self, text: &str) -> bool {
        self.has_more().await && self.take(text).await
    }

    pub(super) async fn expect(&mut self, text: &str) -> Option<()> {
        self.eat(text).await.then_some(())
    }

    /// Whether `text` is next, whitespace aside, or `None` if the text ends before that is decided.
    pub(super) async fn comes_next(&mut self, text: &str) -> Option<bool> {
        let (text, start) = (stream::delimiter(text, &self.vocabulary), self.at);
        self.has_more().await;
        let is_next = self.is_at(&text).await;
        self.at = start;
        is_next
    }

    /// Waits for the end of the text.
    pub(super) async fn ending(&mut self) -> Ending {
        loop {
            if let Err(ending) = self.more().await {
                return ending;
            }
        }
    }

    /// Moves to the end, and returns the text up to there.
    pub(super) async fn rest(&mut self) -> (String, Ending) {
        let ending = self.ending().await;
        let start = std::mem::replace(&mut self.at, self.text.len());
        (self.since(start), ending)
    }

    /// Begins a call, unless `name` cannot be a tool's. What is written next is its arguments.
    pub(super) fn start_call(&mut self, name: &str) -> Option<()> {
        let name = Some(name.trim().to_owned());
        let name = name.filter(|name| !name.is_empty() && !name.contains(char::is_whitespace))?;
        self.exchange.lock().events.push(ReplyEvent::CallStart { name });
        (self.in_call, self.has_called) = (true, true);
        Some(())
    }

    /// Ends a call whose arguments are complete.
    pub(super) fn end_call(&mut self) {
        self.close_call(true);
    }

    fn close_call(&mut self, whole: bool) {
        let last = Some(self.take_written()).filter(|text| !text.is_empty());
        let events = &mut self.exchange.lock().events;
        events.extend(last.map(ReplyEvent::CallArguments));
        events.push(ReplyEvent::CallEnd { whole });
        self.in_call = false;
    }

    pub(super) fn write(&mut self, json: &str) {
        self.written += json;
    }

    /// Writes `text` as a part of a JSON string.
    pub(super) fn write_escaped(&mut self, text: &str) {
        let quoted = Value::from(text).to_string();
        self.write(&quoted[1..quoted.len() - 1]);
    }

    /// What was written outside a call.
    pub(super) fn take_written(&mut self) -> String {
        take(&mut self.written)
    }
}
