//! The secret that all members of a cluster share.

use anyhow::{Result, anyhow, ensure};
use argon2::{Algorithm, Argon2, Params, Version};
use ring::hkdf;
use ring::rand::{SecureRandom, SystemRandom};

const MIN_CHARS: usize = 32;
/// Members share nothing but the token, so the salt cannot differ between clusters.
const SALT: &[u8] = b"coli cluster";
/// What one guess at the token costs whoever has seen a handshake or an announcement. The memory
/// is freed before a model loads, and fits in what every RAM ceiling sets aside for the program.
const MEMORY_KIB: u32 = 19 << 10;
const PASSES: u32 = 2;

/// Has no `Debug` or `Display`, so that it cannot reach a log.
pub struct Token(hkdf::Prk);

impl Token {
    /// Surrounding white space, such as a file's last newline, is not part of the token.
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim();
        let chars = text.chars().count();
        ensure!(
            chars >= MIN_CHARS,
            "the cluster token is too short: it has {chars} characters and needs {MIN_CHARS}; \
             make one with `coli cluster token`"
        );
        let mut secret = [0; 32];
        Params::new(MEMORY_KIB, PASSES, 1, None)
            .map(|params| Argon2::new(Algorithm::Argon2id, Version::V0x13, params))
            .and_then(|argon2| argon2.hash_password_into(text.as_bytes(), SALT, &mut secret))
            .map_err(|error| anyhow!("cannot derive keys from the cluster token: {error}"))?;
        Ok(Self(hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, &secret)))
    }

    /// The text of a new token: 256 random bits in hexadecimal.
    pub fn generate() -> Result<String> {
        let mut bytes = [0; 32];
        SystemRandom::new()
            .fill(&mut bytes)
            .map_err(|_| anyhow!("the system gave no randomness"))?;
        Ok(hex(&bytes))
    }

    /// An independent key for each purpose.
    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        let mut key = [0; 32];
        let info = [purpose.as_bytes()];
        let filled = self.0.expand(&info, hkdf::HKDF_SHA256).and_then(|okm| okm.fill(&mut key));
        filled.expect("the key is as long as the hash");
        key
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_tokens_are_refused_even_when_padded() {
        assert!(Token::new(&format!("{}   \n", "x".repeat(31))).is_err());
        assert!(Token::new(&"x".repeat(32)).is_ok());
    }

    /// The value is from the reference implementation of Argon2 and Python's `hmac`.
    #[test]
    fn keys_come_from_argon2id() {
        let key = Token::new("a token of thirty-two characters").unwrap().derive("authority");
        assert_eq!(hex(&key), "a816c6d4bc508b9cc5ed951d9a37943347d14ba7d45b407b8c213b985c9060d9");
    }

    #[test]
    fn keys_depend_on_the_text_and_the_purpose() {
        let (one, other) = (Token::generate().unwrap(), Token::generate().unwrap());
        let key = |text: &str, purpose| Token::new(text).unwrap().derive(purpose);
        assert_eq!(key(&one, "a"), key(&format!("{one}\r\n"), "a"));
        assert_ne!(key(&one, "a"), key(&one, "b"));
        assert_ne!(key(&one, "a"), key(&other, "a"));
    }
}
