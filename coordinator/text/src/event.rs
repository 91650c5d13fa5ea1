//! What a reply consists of, piece by piece.

#[derive(Clone, Debug, PartialEq)]
pub enum ReplyEvent {
    Reasoning(String),
    Content(String),
    /// A call begins. Nothing but its arguments comes before its end, which always comes.
    CallStart {
        name: String,
    },
    /// The next piece of the JSON text of the arguments.
    CallArguments(String),
    /// The arguments are a JSON object if the call is `whole`. Those of one that was cut short or
    /// is malformed are only the beginning of one, so that no client runs half a command.
    CallEnd {
        whole: bool,
    },
}
