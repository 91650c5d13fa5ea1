//! Stop strings, which may span tokens.

use crate::stream::undecided_from;

/// Passes text on up to the first stop string, holding back what may be the start of one.
pub(super) struct StopStrings {
    stops: Vec<String>,
    held: String,
    hit: Option<usize>,
}

impl StopStrings {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, held: String::new(), hit: None }
    }

    pub fn hit(&self) -> Option<&str> {
        self.hit.map(|index| &*self.stops[index])
    }

    /// Returns the text that is now known to come before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        if self.hit.is_some() {
            return String::new();
        }
        self.held.push_str(text);
        // The one that ends first wins, so the result does not depend on how text is cut up.
        let found = self.stops.iter().enumerate().filter_map(|(index, stop)| {
            self.held.find(stop).map(|start| (start + stop.len(), start, index))
        });
        if let Some((_, start, index)) = found.min() {
            self.hit = Some(index);
            self.held.truncate(start);
            return self.flush();
        }
        let decided = undecided_from(&self.held, self.stops.iter().map(String::as_str));
        self.held.drain(..decided).collect()
    }

    /// Releases the held text, when nothing can complete it any more.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
