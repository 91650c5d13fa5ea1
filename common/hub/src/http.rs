//! Requests to the hub and to its storage servers, within the hub's rate limits.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};
use parking_lot::Mutex;
use reqwest::blocking::{Client, Response};
use reqwest::header::RANGE;
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};

use crate::refusal::{self, header};
use crate::retry::{self, Failure, Kind};
use crate::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

/// The kinds of request that are counted apart, so that one kind need not wait for another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Quota {
    Api,
    Resolvers,
    Storage,
}

/// Where a file's bytes can be read by range. The hub signs the address for a limited time.
#[derive(Default)]
pub(crate) struct StorageAddress(Mutex<Option<Url>>);

pub(crate) struct Http {
    pub(crate) settings: Settings,
    /// It is made on first use, as loading the system's certificates would slow every cached start.
    client: OnceLock<Client>,
    /// When each quota that has been used up may be used again.
    resumes: Mutex<HashMap<Quota, Instant>>,
}

impl Http {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { settings, client: OnceLock::new(), resumes: Mutex::default() }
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

    pub(crate) fn retry<T>(
        &self,
        what: &str,
        retries: usize,
        attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        retry::retry(what, retries, self.settings.backoff, attempt)
    }

    /// Asks for a whole resource.
    pub(crate) fn get(&self, url: &Url) -> Result<Response, Failure> {
        self.follow(url, None, |_| true)
    }

    /// Asks for some bytes of the file that the `/resolve/` address `url` names.
    ///
    /// The hub allows a few thousand resolves in five minutes, and signs its redirect for just the
    /// range that was asked for. So it is asked once, without a range, and `address` keeps the
    /// answer until the storage server refuses it.
    pub(crate) fn get_range(
        &self,
        url: &Url,
        address: &StorageAddress,
        range: Range<u64>,
    ) -> Result<Response, Failure> {
        let attempt = || {
            // Threads that want the same file wait here for the first one's answer.
            let mut known = address.0.lock();
            let storage = known.clone().map_or_else(|| self.resolve(url), Ok)?;
            *known = Some(storage.clone());
            drop(known);
            self.follow(&storage, Some(&range), |_| true).inspect_err(|failure| {
                address.0.lock().take_if(|known| *known == storage && failure.kind != Kind::Busy);
            })
        };
        let may_have_expired = address.0.lock().is_some();
        match attempt() {
            Err(failure) if may_have_expired && failure.kind != Kind::Busy => attempt(),
            result => result,
        }
    }

    /// Finds where a file's bytes are. Renamed models and mirrors redirect to another `/resolve/`
    /// address first, and some mirrors serve the file themselves.
    fn resolve(&self, url: &Url) -> Result<Url, Failure> {
        let response = self.follow(url, None, is_resolver)?;
        Ok(redirect_target(&response).unwrap_or_else(|| response.url().clone()))
    }

    /// Follows the redirects that are `wanted`. The client's own way would hide their rate limits.
    fn follow(
        &self,
        url: &Url,
        range: Option<&Range<u64>>,
        wanted: impl Fn(&Url) -> bool,
    ) -> Result<Response, Failure> {
        let mut response = self.send(url, range)?;
        for _ in 0..MAX_REDIRECTS {
            match redirect_target(&response).filter(&wanted) {
                Some(target) => response = self.send(&target, range)?,
                None => return Ok(response),
            }
        }
        Err(anyhow!("the server redirects without end; check HF_ENDPOINT and any proxy").into())
    }

    fn send(&self, url: &Url, range: Option<&Range<u64>>) -> Result<Response, Failure> {
        if self.settings.offline {
            let advice = "it is not in the cache and HF_HUB_OFFLINE is set; unset that to fetch it";
            return Err(anyhow!(advice).into());
        }
        let is_hub = url.origin() == self.url([])?.origin();
        let quota = match (is_resolver(url), is_hub) {
            (true, _) => Quota::Resolvers,
            (false, true) => Quota::Api,
            (false, false) => Quota::Storage,
        };
        let resumes = self.resumes.lock().get(&quota).copied();
        if let Some(resumes) = resumes {
            std::thread::sleep(resumes.saturating_duration_since(Instant::now()));
        }

        let mut request = self.client()?.get(url.clone());
        // Storage servers that the hub redirects to have no business with the token.
        let token = self.settings.token.as_ref().filter(|_| is_hub);
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        if let Some(range) = range {
            request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
        }
        let response = request.send().map_err(|error| {
            let advice = "the hub does not answer; check the network, the proxy and HF_ENDPOINT";
            Failure::new(Kind::Broken, Error::from(error.without_url()).context(advice))
        })?;
        if let Some(wait) = refusal::wait_asked(response.headers()) {
            self.hold_back(quota, wait);
        }

        let status = response.status();
        if status.is_success() || redirect_target(&response).is_some() {
            Ok(response)
        } else if quota == Quota::Storage && status == StatusCode::FORBIDDEN {
            let error = anyhow!("the storage server refuses the hub's address ({status})");
            Err(Failure::new(Kind::Broken, error.context("check any proxy or firewall")))
        } else {
            Err(refusal::explain(&response, token.is_some()))
        }
    }

    /// Makes every thread's next request under this quota wait.
    fn hold_back(&self, quota: Quota, wait: Duration) {
        let now = Instant::now();
        // The hub gives whole seconds, so a little is added.
        let before = self.resumes.lock().insert(quota, now + wait + self.settings.backoff);
        if !wait.is_zero() && before.is_none_or(|resumes| resumes <= now) {
            tracing::warn!("the hub limits requests, and asks for a pause of {wait:.0?}");
        }
    }

    fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = Client::builder()
            .user_agent(concat!("coli/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .connect_timeout(CONNECT_TIMEOUT.min(self.settings.timeout))
            .timeout(self.settings.timeout)
            .build()
            .context("cannot set up HTTPS; install the system's CA certificates")?;
        Ok(self.client.get_or_init(|| client))
    }
}

fn is_resolver(url: &Url) -> bool {
    url.path().contains("/resolve/")
}

fn redirect_target(response: &Response) -> Option<Url> {
    let location = header(response.headers(), "location");
    response.url().join(location.filter(|_| response.status().is_redirection())?).ok()
}

/// Where in the file the body starts. A server that ignores ranges sends all of it.
pub(crate) fn body_offset(response: &Response) -> Result<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Ok(0);
    }
    header(response.headers(), "content-range")
        .and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok())
        .context("the server sent part of a file without saying which; check HF_ENDPOINT")
}
