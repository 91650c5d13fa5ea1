//! Mends histories for the templates that write a result only as part of its call.

use crate::conversation::{Message, Role};

/// Turns the results that follow no call into user text. Clients that trim a history leave such.
pub(super) fn recast_stray_results(messages: &mut [Message]) {
    let mut follows_call = false;
    for message in messages {
        if message.role != Role::Tool {
            follows_call = !message.tool_calls.is_empty();
        } else if !follows_call {
            message.role = Role::User;
        }
    }
}
