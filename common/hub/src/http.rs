//! Requests with deadlines, retries and errors that say what to do.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use reqwest::blocking::{Client, Response};
use reqwest::header::{CONTENT_RANGE, RANGE, RETRY_AFTER};
use reqwest::{StatusCode, Url};

use crate::Settings;

/// A lookup fails soon, since someone is watching; a transfer of hours rides out a few minutes.
pub(crate) const LOOKUP_RETRIES: u32 = 2;
pub(crate) const TRANSFER_RETRIES: u32 = 7;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The hub counts requests in windows of five minutes.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

/// Why an attempt failed, and so whether another is worth making.
pub(crate) enum Failure {
    Fatal(Error),
    /// The hub may say how long to stay away.
    Passing(Error, Option<Duration>),
    /// The transfer broke after it had gained ground, so the count of retries starts again.
    Interrupted(Error),
}

impl Failure {
    pub(crate) fn broken(error: impl Into<Error>, advanced: bool) -> Self {
        let error = error.into().context("the connection broke or went silent");
        if advanced { Self::Interrupted(error) } else { Self::Passing(error, None) }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

pub(crate) struct Http {
    pub(crate) settings: Settings,
    /// Made on first use: loading the system's certificates would slow every cached start.
    client: OnceLock<Client>,
}

impl Http {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { settings, client: OnceLock::new() }
    }

    /// The endpoint's address with these path segments, each escaped.
    pub(crate) fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Result<Url> {
        let mut url = Url::parse(&self.settings.endpoint).context("HF_ENDPOINT is no address")?;
        url.path_segments_mut()
            .map_err(|()| anyhow!("HF_ENDPOINT is no web address"))?
            .pop_if_empty()
            .extend(segments);
        Ok(url)
    }

    /// Asks for a whole resource, or for `len` bytes from `offset`.
    pub(crate) fn get(&self, url: &Url, range: Option<(u64, u64)>) -> Result<Response, Failure> {
        if self.settings.offline {
            let advice = "it is not in the cache and HF_HUB_OFFLINE is set; unset that to fetch it";
            return Err(anyhow!(advice).into());
        }
        let mut request = self.client()?.get(url.clone());
        // Storage servers that the hub redirects to have no business with the token.
        let is_hub = url.origin() == self.url([])?.origin();
        if let Some(token) = self.settings.token.as_ref().filter(|_| is_hub) {
            request = request.bearer_auth(token);
        }
        if let Some((offset, len)) = range {
            request = request.header(RANGE, format!("bytes={offset}-{}", offset + len - 1));
        }
        let response = request.send().map_err(|error| {
            if error.is_builder() {
                return anyhow!("HF_TOKEN holds characters that no token has; copy it again")
                    .into();
            }
            let advice = "the hub does not answer; check the network, the proxy and HF_ENDPOINT";
            Failure::Passing(Error::from(error.without_url()).context(advice), None)
        })?;
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(&response)) }
    }

    /// Repeats `attempt` until it succeeds, fails for good, or fails `retries` more times in a row.
    pub(crate) fn retry<T>(
        &self,
        what: &str,
        retries: u32,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            let (error, asked_pause) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Fatal(error)) => return Err(error),
                Err(Failure::Passing(error, _)) if failures == retries => return Err(error),
                Err(Failure::Passing(error, pause)) => (error, pause),
                Err(Failure::Interrupted(error)) => {
                    failures = 0;
                    (error, None)
                }
            };
            let pause = asked_pause.unwrap_or(self.settings.backoff * (1 << failures));
            failures += 1;
            tracing::warn!("{what}: {}; trying again in {pause:.0?}", error.root_cause());
            std::thread::sleep(pause);
        }
    }

    fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        // This fails only when a provider is installed already.
        #[allow(deprecated, reason = "the alternative provider needs cmake to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder()
            .user_agent(concat!("coli/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT.min(self.settings.timeout))
            .timeout(self.settings.timeout)
            .build()
            .context("cannot set up HTTPS; install the system's CA certificates")?;
        Ok(self.client.get_or_init(|| client))
    }

    fn refusal(&self, response: &Response) -> Failure {
        let status = response.status();
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let access = match self.settings.token {
            Some(_) => "check that HF_TOKEN is valid and has been granted access",
            None => "set HF_TOKEN to a token that has been granted access",
        };
        let cause = match (status.as_u16(), header("x-error-code")) {
            (408 | 429 | 500.., _) => {
                let pause = header(RETRY_AFTER.as_str()).and_then(|text| text.parse().ok());
                let pause = pause.map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER));
                return Failure::Passing(anyhow!("the hub is busy or down ({status})"), pause);
            }
            (_, Some("GatedRepo")) => {
                format!("the model is gated; accept its terms on its page, and {access}")
            }
            (_, Some("RevisionNotFound")) => "no such revision; check the part after @".to_owned(),
            (401 | 403 | 404, _) => {
                format!("not found; check the spelling, and if the model is private, {access}")
            }
            _ => "the request was refused; check HF_ENDPOINT".to_owned(),
        };
        Failure::Fatal(anyhow!("{cause} ({status})"))
    }
}

/// Where in the file the body starts. A server that ignores ranges sends all of it.
pub(crate) fn body_offset(response: &Response) -> Result<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Ok(0);
    }
    let range = response.headers().get(CONTENT_RANGE).and_then(|value| value.to_str().ok());
    range
        .and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok())
        .context("the server sent part of a file without saying which; check HF_ENDPOINT")
}
