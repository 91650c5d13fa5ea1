//! Where each protocol puts an image.

use coli_image::{Image, check_together};
use serde_json::Value;

const TYPES: [&str; 4] = ["image", "image_url", "input_image", "computer_screenshot"];
const SOURCES: [&str; 7] = [
    "/image_url/url",
    "/image_url",
    "/source/data",
    "/source/url",
    "/data",
    "/file/file_data",
    "/file_data",
];
/// Each change to old messages costs a prefill of the whole conversation, so images go this many
/// at a time.
const DROPPED_TOGETHER: usize = 16;

pub fn is_image(block: &Value) -> bool {
    TYPES.iter().any(|&kind| block["type"] == kind)
        || source(block).is_some_and(|source| source.starts_with("data:image/"))
}

pub fn source(block: &Value) -> Option<&str> {
    SOURCES.iter().find_map(|place| block.pointer(place)?.as_str())
}

/// How many of the first images must go for the rest to be within a request's limits.
pub fn surplus(images: &[Image]) -> usize {
    // Where even the last few are too large together, they go one by one.
    let last_step = images.len().saturating_sub(1) / DROPPED_TOGETHER * DROPPED_TOGETHER;
    let mut counts = (0..last_step).step_by(DROPPED_TOGETHER).chain(last_step..images.len());
    counts.find(|&count| check_together(&images[count..]).is_ok()).unwrap_or(images.len())
}
