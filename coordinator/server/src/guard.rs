//! Who may talk to the server: host, origin and key.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Extension, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use tracing::{Instrument, debug_span, info_span};

use crate::error::ApiError;
use crate::ids::fresh_id;

/// Names that no outsider's DNS can point at us: loopback, and the services of the shipped
/// Compose and Kubernetes files.
const BUILT_IN_HOSTS: [&str; 5] =
    ["localhost", "host.docker.internal", "coordinator", "coli", "coli-coordinator"];
/// OpenAI's clients read the first, and Anthropic's the second.
const REQUEST_IDS: [&str; 2] = ["x-request-id", "request-id"];

#[derive(Clone, Default)]
pub struct Access {
    pub api_key: Option<String>,
    /// `Host` names accepted besides IP literals and the built-in ones; `*` is any.
    pub hosts: Vec<String>,
    /// Origins of the web pages that may call the API; `*` is any.
    pub origins: Vec<String>,
}

/// Whether the request carried the key, or none is set.
#[derive(Clone, Copy)]
pub struct Authorised(pub bool);

impl Access {
    /// The host check is against DNS rebinding, by which a web page reaches a loopback port under
    /// its own name. The origin check stops a page's form posts, which CORS does not.
    fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let host = text(header::HOST);
        if let Some(host) = host.as_deref().filter(|host| !self.allows_host(host)) {
            let message = format!("the host {host:?} is not allowed; name it with --allowed-host");
            return Err(ApiError::new(StatusCode::FORBIDDEN, message).code("host_not_allowed"));
        }
        if let Some(origin) = text(header::ORIGIN)
            && origin.split_once("://").is_none_or(|(_, site)| Some(site) != host.as_deref())
            && !self.allows_origin(&origin)
        {
            let message =
                format!("the origin {origin:?} is not allowed; name it with --cors-origin");
            return Err(ApiError::new(StatusCode::FORBIDDEN, message).code("origin_not_allowed"));
        }
        Ok(())
    }

    fn allows_host(&self, host: &str) -> bool {
        let Some(name) = host_name(host) else { return false };
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.ends_with(".localhost")
            || BUILT_IN_HOSTS.contains(&&*name)
            || self.hosts.iter().any(|host| host == "*" || host_name(host).as_ref() == Some(&name))
    }

    fn allows_origin(&self, origin: &str) -> bool {
        let mut allowed = self.origins.iter().map(|allowed| allowed.trim_end_matches('/'));
        allowed.any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin))
    }

    fn authorises(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.api_key else { return true };
        let text = |name| std::str::from_utf8(headers.get(name)?.as_bytes()).ok();
        let bearer = text("authorization")
            .and_then(|value| value.split_once(' '))
            .and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then_some(token));
        let mut offered = bearer.into_iter().chain(text("x-api-key"));
        offered.any(|offered| offered.trim().as_bytes().ct_eq(key.as_bytes()).into())
    }

    pub(crate) fn cors(&self) -> CorsLayer {
        let access = self.clone();
        let allowed = move |origin: &HeaderValue, _: &_| {
            origin.to_str().is_ok_and(|origin| access.allows_origin(origin))
        };
        CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(allowed))
            .allow_methods([Method::GET, Method::POST, Method::DELETE])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(
                REQUEST_IDS
                    .into_iter()
                    .chain(["retry-after"])
                    .map(HeaderName::from_static)
                    .collect::<Vec<_>>(),
            )
    }
}

/// A `Host` value without its port, in lower case.
fn host_name(host: &str) -> Option<String> {
    Some(host.parse::<Authority>().ok()?.host().trim_end_matches('.').to_ascii_lowercase())
}

/// Gives every request an id and a span, and refuses foreign hosts and origins.
pub async fn screen(
    State(access): State<Arc<Access>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (id, path) = (fresh_id("req_"), request.uri().path().to_owned());
    // Probes and polls would drown the traces of generation.
    let span = match *request.method() {
        Method::POST if !path.starts_with("/dashboard/") => info_span!("request", %id, path),
        _ => debug_span!("request", %id, path),
    };
    if let Some(Ok(traceparent)) = request.headers().get("traceparent").map(HeaderValue::to_str) {
        coli_host::trace::set_parent(&span, traceparent);
    }
    let mut response = match access.check(request.headers()) {
        Ok(()) => {
            let authorised = Authorised(access.authorises(request.headers()));
            request.extensions_mut().insert(authorised);
            next.run(request).instrument(span.clone()).await
        }
        Err(error) => error.into_response(),
    };
    // Only the status is logged, since a message may quote the prompt.
    if response.status().is_client_error() {
        let span = if span.is_disabled() { info_span!("request", %id, path) } else { span };
        tracing::info!(parent: &span, "refused with {}", response.status());
    }
    if let Ok(id) = HeaderValue::try_from(id) {
        response
            .headers_mut()
            .extend(REQUEST_IDS.map(|name| (HeaderName::from_static(name), id.clone())));
    }
    response
}

pub async fn require_key(
    Extension(Authorised(authorised)): Extension<Authorised>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if authorised {
        return Ok(next.run(request).await);
    }
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs.iter().map(|(k, v)| (HeaderName::from_static(k), v.parse().unwrap())).collect()
    }

    #[test]
    fn literals_service_names_and_listed_hosts_pass() {
        let access = Access { hosts: vec!["Box.example:80".into()], ..Access::default() };
        for host in ["192.0.2.7:8000", "[::1]:8000", "LOCALHOST", "coordinator:1", "box.example."] {
            assert!(access.allows_host(host), "{host}");
        }
        for host in ["other.example", "localhost.example", "127.0.0.1.example", "", "a b"] {
            assert!(!access.allows_host(host), "{host}");
        }
    }

    #[test]
    fn only_our_own_pages_and_listed_ones_may_call() {
        let access = Access { origins: vec!["https://ui.example/".into()], ..Access::default() };
        let from = |origin| access.check(&headers(&[("host", "localhost:80"), ("origin", origin)]));
        assert!(from("http://localhost:80").is_ok() && from("https://ui.example").is_ok());
        for origin in ["http://localhost:81", "http://ui.example", "null"] {
            assert_eq!(from(origin).unwrap_err().status, StatusCode::FORBIDDEN);
        }
    }

    #[test]
    fn the_key_comes_in_either_header() {
        let access = Access { api_key: Some("sesame".into()), ..Access::default() };
        assert!(access.authorises(&headers(&[("authorization", "bearer sesame")])));
        assert!(access.authorises(&headers(&[("authorization", "x"), ("x-api-key", "sesame")])));
        for wrong in ["Bearer sesam", "Bearer sesame2", "Bearer ", "Basic sesame"] {
            assert!(!access.authorises(&headers(&[("authorization", wrong)])), "{wrong}");
        }
    }
}
