//! Conversion to our own container.
