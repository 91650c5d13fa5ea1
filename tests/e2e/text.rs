//! `run` and `chat`.
