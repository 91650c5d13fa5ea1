//! How one RAM ceiling is shared out.
