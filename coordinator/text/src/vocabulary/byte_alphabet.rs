//! The alphabet in which byte-level BPE vocabularies spell bytes.
//!
//! A byte that is a visible Latin-1 character stands for itself. The 68 others take the
//! characters from U+0100 up, in order.

pub(crate) fn encode(bytes: &[u8]) -> String {
    let code = |byte: u8| match u32::from(byte) {
        byte @ 0..=0x20 => 0x100 + byte,
        byte @ 0x7f..=0xa0 => 0x121 + (byte - 0x7f),
        0xad => 0x143,
        byte => byte,
    };
    bytes.iter().filter_map(|&byte| char::from_u32(code(byte))).collect()
}

/// `None` if `token` has a character from outside the alphabet.
pub(crate) fn decode(token: &str) -> Option<Vec<u8>> {
    let byte = |character: char| match u32::from(character) {
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121) as u8 + 0x7f),
        0x143 => Some(0xad),
        code => u8::try_from(code).ok(),
    };
    token.chars().map(byte).collect()
}
