//! The ids and timestamps that responses carry.

use chrono::{DateTime, SecondsFormat, Utc};

pub fn fresh_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}

pub fn unix_time() -> i64 {
    Utc::now().timestamp()
}

pub fn rfc3339(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}
