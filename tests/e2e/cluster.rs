//! Coordinator and workers as separate processes.
