//! Metrics and the dashboard.
