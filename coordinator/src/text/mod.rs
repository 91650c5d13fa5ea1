//! Tokenizers, chat formats and reply parsing.
