//! JSON text that is made a piece at a time, as the client takes it.
//!
//! A reply with many choices and logprobs would be hundreds of megabytes as a `Value`.

use std::iter::once;

use serde_json::Value;

pub type Pieces = Box<dyn Iterator<Item = String> + Send>;

pub fn value(value: Value) -> Pieces {
    Box::new(once(value.to_string()))
}

pub fn array(items: impl Iterator<Item = Pieces> + Send + 'static) -> Pieces {
    let comma = |at| (at > 0).then(|| ",".to_owned());
    let items = items.enumerate().flat_map(move |(at, item)| comma(at).into_iter().chain(item));
    Box::new(once("[".to_owned()).chain(items).chain(once("]".to_owned())))
}

/// The object `small`, with the `large` fields after its own.
pub fn object(small: Value, large: Vec<(&'static str, Pieces)>) -> Pieces {
    let mut opening = small.to_string();
    opening.pop();
    let starts_empty = opening == "{";
    let fields = large.into_iter().enumerate().flat_map(move |(at, (key, pieces))| {
        let comma = if at == 0 && starts_empty { "" } else { "," };
        once(format!("{comma}\"{key}\":")).chain(pieces)
    });
    Box::new(once(opening).chain(fields).chain(once("}".to_owned())))
}
