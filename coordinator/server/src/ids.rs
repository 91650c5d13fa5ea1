//! The ids and timestamps that responses carry.

pub fn fresh_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}

pub fn unix_time() -> i64 {
    chrono::Utc::now().timestamp()
}
