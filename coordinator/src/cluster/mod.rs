//! Experts spread over workers.
