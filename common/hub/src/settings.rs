//! The environment variables that every Hugging Face client shares.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// Where the hub and its cache are, and how long to wait for it.
#[derive(Clone)]
pub struct Settings {
    /// The hub's address, without a trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    /// The longest silence that is put up with, before a reply or within one.
    pub timeout: Duration,
    /// The pause before the first retry; it doubles with each further one.
    pub backoff: Duration,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let path = |name: &str| text(name).map(expand_home);
        let home = path("HF_HOME")
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(dirs::home_dir()?.join(".cache").join("huggingface")));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .context("this user has no home folder to keep models in; set HF_HOME")?;
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
        let token = text("HF_TOKEN")
            .or_else(|| coli_host::text::read(&token_file?).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty());
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "HF_TOKEN, or the file `token` in HF_HOME, holds characters that no token has; copy it again"
        );

        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned());
        ensure!(
            reqwest::Url::parse(&endpoint)
                .is_ok_and(|url| matches!(url.scheme(), "http" | "https")),
            "HF_ENDPOINT is {endpoint:?}; it must be an address such as {DEFAULT_ENDPOINT}"
        );
        let timeout = match text("HF_HUB_DOWNLOAD_TIMEOUT") {
            None => DEFAULT_TIMEOUT,
            Some(seconds) => seconds
                .parse()
                .ok()
                .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
                .filter(|timeout| !timeout.is_zero())
                .context("HF_HUB_DOWNLOAD_TIMEOUT must be a positive number of seconds")?,
        };
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
        Ok(Self {
            endpoint: endpoint.trim().trim_end_matches('/').to_owned(),
            token,
            cache,
            offline: text("HF_HUB_OFFLINE").is_some_and(is_on),
            timeout: timeout.min(MAX_TIMEOUT),
            backoff: Duration::from_secs(1),
        })
    }
}

/// Service files and `.env` files leave a leading `~` unexpanded.
fn expand_home(path: String) -> PathBuf {
    let rest = Path::new(&path).strip_prefix("~").ok();
    let expanded = rest.and_then(|rest| Some(dirs::home_dir()?.join(rest)));
    expanded.unwrap_or_else(|| path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &[(&str, &str)]) -> Result<Settings> {
        Settings::from_variables(|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn the_most_specific_cache_variable_wins() {
        let all = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
        for (skipped, expected) in ["/a", "/b/hub", "/c/huggingface/hub"].into_iter().enumerate() {
            assert_eq!(settings(&all[skipped..]).unwrap().cache, PathBuf::from(expected));
        }
    }

    #[test]
    fn the_token_comes_from_the_variable_or_the_login_file() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "\u{feff}saved\r\n").unwrap();
        let home = ("HF_HOME", home.path().to_str().unwrap());
        assert_eq!(settings(&[home, ("HF_TOKEN", "")]).unwrap().token.unwrap(), "saved");
        assert_eq!(settings(&[home, ("HF_TOKEN", "given")]).unwrap().token.unwrap(), "given");
        assert!(settings(&[home, ("HF_TOKEN", "two\nlines")]).is_err());
    }

    #[test]
    fn values_are_read_as_the_python_client_reads_them() {
        let home = ("HF_HOME", "/nowhere");
        assert!(settings(&[home, ("HF_HUB_OFFLINE", "True")]).unwrap().offline);
        assert!(!settings(&[home, ("HF_HUB_OFFLINE", "0")]).unwrap().offline);
        let mirror = settings(&[home, ("HF_ENDPOINT", "http://mirror.test/hf/")]).unwrap();
        assert_eq!(mirror.endpoint, "http://mirror.test/hf");
        assert!(settings(&[home, ("HF_ENDPOINT", "mirror.test")]).is_err());
        assert!(settings(&[home, ("HF_HUB_DOWNLOAD_TIMEOUT", "-1")]).is_err());
    }
}
