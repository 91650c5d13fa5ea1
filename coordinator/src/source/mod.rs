//! From a folder name or hub id to files.
