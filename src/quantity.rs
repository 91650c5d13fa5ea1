//! Numbers on the command line.

/// Parses a quantity that may have a fraction.
pub fn amount(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value: &f64| value.is_finite() && *value >= 0.0)
        .ok_or("use a number of 0 or more, such as 2.5")
}
