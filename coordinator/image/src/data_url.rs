//! Files as clients put them into JSON: as base64, bare or in a `data:` URL.

use anyhow::{Context, Result, bail, ensure};
use base64::engine::general_purpose::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};

const REMEDY: &str = "send the file itself, as in data:image/png;base64,...";
const LENIENT: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
/// A path without a dot can be valid base64. That of a JPEG begins with a slash too, but is longer.
const LONGEST_PATH: usize = 160;

pub(crate) fn write(media_type: &str, bytes: &[u8]) -> String {
    let mut url = format!("data:{media_type};base64,");
    STANDARD.encode_string(bytes, &mut url);
    url
}

pub(crate) fn read(text: &str) -> Result<Vec<u8>> {
    let text = text.trim();
    let payload = if text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
        let (head, payload) = text.split_once(',').unwrap_or((text, ""));
        ensure!(
            head.to_ascii_lowercase().trim_end().ends_with(";base64"),
            "the image's data URL, {head:.40}, is not in base64; {REMEDY}"
        );
        payload
    } else if names_a_place(text) {
        bail!("the server fetches no URL and opens no path for a client; {REMEDY}");
    } else {
        text
    };
    let decode = |alphabet, text: &[u8]| GeneralPurpose::new(alphabet, LENIENT).decode(text);
    let decoded = decode(&alphabet::STANDARD, payload.as_bytes()).or_else(|_| {
        // The `base64` program breaks lines, and some libraries use the alphabet for URLs.
        let joined: Vec<u8> = payload.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
        decode(&alphabet::URL_SAFE, &joined).or_else(|_| decode(&alphabet::STANDARD, &joined))
    });
    decoded.with_context(|| format!("the image is not valid base64; {REMEDY}"))
}

fn names_a_place(text: &str) -> bool {
    let mut start = text.bytes().take(4096);
    start.any(|byte| b":.\\~".contains(&byte))
        || (text.starts_with('/') && text.len() <= LONGEST_PATH && !text.starts_with("/9j/"))
}
