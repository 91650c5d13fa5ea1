//! The secret that all members of a cluster share.

use anyhow::{Result, anyhow, ensure};
use ring::hkdf;
use ring::rand::{SecureRandom, SystemRandom};

const MIN_CHARS: usize = 32;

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
        Ok(Self(hkdf::Salt::new(hkdf::HKDF_SHA256, b"coli cluster").extract(text.as_bytes())))
    }

    /// The text of a new token: 256 random bits in hexadecimal.
    pub fn generate() -> Result<String> {
        let mut bytes = [0; 32];
        SystemRandom::new()
            .fill(&mut bytes)
            .map_err(|_| anyhow!("the system gave no randomness"))?;
        Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_tokens_are_refused_even_when_padded() {
        assert!(Token::new(&format!("{}   \n", "x".repeat(31))).is_err());
        assert!(Token::new(&"x".repeat(32)).is_ok());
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
