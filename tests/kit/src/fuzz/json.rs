//! Edits that leave JSON well formed.

use rand::Rng;
use serde_json::{Value, json};

use super::bytes::{self, EDGES};

pub fn edit(root: &mut Value, random: &mut impl Rng) {
    let mut places = Vec::new();
    list(root, String::new(), &mut places);
    let [target, donor] = [(); 2].map(|()| &places[random.random_range(0..places.len())]);
    let donor = root.pointer(donor).cloned().unwrap_or_default();
    let Some(value) = root.pointer_mut(target) else { return };
    match (random.random_range(0..6), value) {
        (0, value) => *value = donor,
        (1, value) => *value = oddity(random),
        (_, Value::Bool(flag)) => *flag = !*flag,
        (_, value @ Value::Number(_)) => *value = near(value.as_i64().unwrap_or(0), random),
        (_, Value::String(text)) => {
            let mut edited = std::mem::take(text).into_bytes();
            bytes::edit(&mut edited, random);
            *text = String::from_utf8_lossy(&edited).into();
        }
        (2 | 3, Value::Array(items)) if !items.is_empty() => {
            items.remove(random.random_range(0..items.len()));
        }
        (_, Value::Array(items)) => items.push(items.first().cloned().unwrap_or(donor)),
        (_, Value::Object(fields)) => {
            let mut index = 0..;
            let dropped = random.random_range(0..fields.len().max(1));
            fields.retain(|_, _| index.next() != Some(dropped));
        }
        (_, value) => *value = donor,
    }
}

/// The JSON pointer of every value.
fn list(value: &Value, pointer: String, places: &mut Vec<String>) {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        list(item, format!("{pointer}/{index}"), places);
    }
    for (key, field) in value.as_object().into_iter().flatten() {
        list(field, format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1")), places);
    }
    places.push(pointer);
}

fn near(number: i64, random: &mut impl Rng) -> Value {
    match random.random_range(0..5) {
        0 => number.wrapping_add(random.random_range(-2..=2)).into(),
        1 => number.wrapping_mul(2).into(),
        2 => (number / 2).into(),
        _ => EDGES[random.random_range(0..EDGES.len())].into(),
    }
}

fn oddity(random: &mut impl Rng) -> Value {
    let all = json!([null, true, -1, 0.5, 1e-40, 1e38, -1e300, "", "\u{0}é世", [], {}, [[null]]]);
    all[random.random_range(0..12)].clone()
}
