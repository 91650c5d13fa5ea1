//! Logs, traces, metrics and the dashboard.
