//! Conversion and downloads.
