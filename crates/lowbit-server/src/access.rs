//! Who may use the server.
//!
//! A browser lets any page send requests to loopback, but it names the page in `Origin`. A page that points its own name
//! at loopback needs no `Origin`, but then that name is in `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::Shared;
use crate::error::{ApiError, Result};

/// Who may use a server.
pub struct Access {
    /// Whether it listens on loopback, and so answers only to loopback's names.
    pub is_loopback: bool,
    /// What every request but `/health` must bear.
    pub api_key: Option<String>,
    /// The origins of the web pages that may use it, such as `https://example.com`, or `*` for all.
    pub origins: Vec<String>,
}

pub async fn guard(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let access = &shared.server.access;
    let headers = request.headers();
    let origin = headers.get(header::ORIGIN).cloned();
    if let Err(error) = access.check_host(headers).and_then(|()| access.check_origin(origin.as_ref())) {
        return error.into_response();
    }
    let mut response = if request.method() == Method::OPTIONS && origin.is_some() {
        preflight(headers)
    } else if request.uri().path() == "/health" || access.has_key(headers) {
        next.run(request).await
    } else {
        let error = ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
        error.code("invalid_api_key").into_response()
    };
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, header::ORIGIN.into());
    }
    response
}

fn preflight(headers: &HeaderMap) -> Response {
    let wanted = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned().unwrap_or(header::CONTENT_TYPE.into());
    let methods = HeaderValue::from_static("GET, POST");
    let allowed = [(header::ACCESS_CONTROL_ALLOW_METHODS, methods), (header::ACCESS_CONTROL_ALLOW_HEADERS, wanted)];
    (StatusCode::NO_CONTENT, allowed).into_response()
}

impl Access {
    fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        let is_local = |host: &HeaderValue| {
            let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
            let name = authority.host().trim_matches(['[', ']']);
            name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        };
        if !self.is_loopback || headers.get_all(header::HOST).iter().all(is_local) {
            return Ok(());
        }
        Err(ApiError::new(StatusCode::FORBIDDEN, "this server is on loopback, and the request's Host is not"))
    }

    fn check_origin(&self, origin: Option<&HeaderValue>) -> Result<()> {
        let Some(origin) = origin else { return Ok(()) };
        let allows = |allowed: &String| {
            allowed == "*" || allowed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes())
        };
        if self.origins.iter().any(allows) {
            return Ok(());
        }
        Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "a web page may use this server only if --allow-origin names its Origin",
        ))
    }

    fn has_key(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.api_key else { return true };
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        given.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer") && given.trim().as_bytes().ct_eq(key.as_bytes()).into()
        })
    }
}
