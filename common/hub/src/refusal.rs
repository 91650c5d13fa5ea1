//! What a server's refusal means: its cause and remedy, or how long to stay away.

use std::fmt;
use std::time::Duration;

use anyhow::{Error, anyhow};
use reqwest::blocking::Response;
use reqwest::header::HeaderMap;

use crate::retry::{Failure, Kind};

/// The hub counts requests in windows of five minutes, so no wait needs to be longer.
const MAX_WAIT_SECONDS: u64 = 300;

/// The hub has understood the request and denies access, so the model's spelling is not at fault.
#[derive(Debug)]
pub struct AccessDenied(String);

impl fmt::Display for AccessDenied {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for AccessDenied {}

pub(crate) fn gated(has_token: bool) -> Error {
    let access = access_remedy(has_token);
    AccessDenied(format!("the model is gated; accept its terms on its page, and {access}")).into()
}

fn access_remedy(has_token: bool) -> &'static str {
    match has_token {
        true => "check that HF_TOKEN has not expired and has been granted access",
        false => "set HF_TOKEN to a token that has been granted access",
    }
}

/// Explains a reply with an error status.
pub(crate) fn explain(response: &Response, sent_token: bool) -> Failure {
    let (status, headers) = (response.status(), response.headers());
    let said = match header(headers, "x-error-message") {
        Some(message) => format!("{status}: {message}"),
        None => status.to_string(),
    };
    let error = match (status.as_u16(), header(headers, "x-error-code")) {
        (429, _) => {
            let remedy = if sent_token { "wait five minutes" } else { "set HF_TOKEN to raise it" };
            let error = anyhow!("the hub's limit on requests is used up ({status}); {remedy}");
            return Failure::new(Kind::Busy, error);
        }
        (408 | 500.., _) => {
            return Failure::new(Kind::Busy, anyhow!("the hub is busy or down ({status})"));
        }
        (_, Some("GatedRepo")) => gated(sent_token),
        (_, Some("RevisionNotFound")) => anyhow!("no such revision; check the part after @"),
        // A valid token that lacks access gets 403 or 404. A bad one is refused for any model.
        (401, _) if sent_token => AccessDenied(format!(
            "the hub rejects your token as invalid or expired ({said}); set HF_TOKEN to a new one, \
             or for a public model unset it and delete the file `token` in HF_HOME"
        ))
        .into(),
        (401 | 404, _) => anyhow!(
            "not found ({status}); check the spelling, and if the model is private, {}",
            access_remedy(sent_token)
        ),
        (403, _) => {
            AccessDenied(format!("access is denied ({said}); {}", access_remedy(sent_token))).into()
        }
        _ => anyhow!("the request was refused ({said}); check HF_ENDPOINT"),
    };
    error.into()
}

/// How long a reply asks its client to send no further request.
///
/// Every reply of the hub may carry `RateLimit: "resolvers";r=0;t=55`, in which `r` is the number
/// of requests left and `t` the seconds until the count starts again.
pub(crate) fn wait_asked(headers: &HeaderMap) -> Option<Duration> {
    let if_used_up = |limit: &str| {
        let number = |key| limit.split(';').find_map(|part| part.trim().strip_prefix(key));
        number("t=").filter(|_| number("r=") == Some("0"))?.parse::<u64>().ok()
    };
    let limits = header(headers, "ratelimit").unwrap_or_default().split(',');
    let retry_after = header(headers, "retry-after").and_then(|text| text.parse().ok());
    let seconds = limits.filter_map(if_used_up).chain(retry_after).max()?;
    Some(Duration::from_secs(seconds.min(MAX_WAIT_SECONDS)))
}

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limit_that_is_used_up_asks_for_a_wait() {
        for (name, value, seconds) in [
            ("ratelimit", r#""resolvers";r=0;t=55"#, Some(55)),
            ("ratelimit", r#""resolvers";r=10;t=55"#, None),
            ("ratelimit", r#""api"; r=3; t=200, "resolvers"; t=7; r=0"#, Some(7)),
            ("ratelimit", r#""api";r=0;t=99999999999"#, Some(300)),
            ("ratelimit", "r=0;t=soon", None),
            ("retry-after", "12", Some(12)),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(wait_asked(&headers), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
