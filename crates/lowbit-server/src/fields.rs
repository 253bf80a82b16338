//! The fields of a request's body. Each is taken by what honours it, and any that is left is refused.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::MAX_BODY;
use crate::error::{ApiError, Result};

/// Fields that do not change a reply. The server has one model, whatever a request calls it.
const IGNORED: [&str; 6] = ["model", "user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"];
/// Fields that are not implemented, with the JSON of the value that asks for nothing.
const SWITCHED_OFF: [(&str, &str); 6] = [
    ("best_of", "1"),
    ("echo", "false"),
    ("logit_bias", "{}"),
    ("modalities", r#"["text"]"#),
    ("store", "false"),
    ("suffix", r#""""#),
];

pub struct Fields(Map<String, Value>);

impl<S: Send + Sync> FromRequest<S> for Fields {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let body = Bytes::from_request(request, state).await.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError::new(status, format!("the body is over the limit of {} MiB", MAX_BODY >> 20))
            }
            status => ApiError::new(status, rejection.body_text()),
        })?;
        let not_json = |cause| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is no JSON object: {cause}"));
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        let mut fields: Map<_, _> = serde_json::from_slice(text).map_err(not_json)?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }
}

impl Fields {
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.0.remove(name).map(serde_json::from_value).transpose().map_err(|cause| ApiError::invalid(name, cause))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| ApiError::invalid(name, "this field is required"))
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.optional(name)? {
            Some(value) if !range.contains(&value) => {
                Err(ApiError::invalid(name, format!("{value} is not from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    pub fn require_all_taken(self) -> Result<()> {
        let is_off = |name: &str, value: &Value| SWITCHED_OFF.contains(&(name, &value.to_string()));
        match self.0.iter().find(|(name, value)| !IGNORED.contains(&name.as_str()) && !is_off(name, value)) {
            Some((name, _)) => {
                Err(ApiError::invalid(name, "this server does not support it").code("unsupported_parameter"))
            }
            None => Ok(()),
        }
    }
}

/// A field that may be one value or a list.
#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "it is of the wrong type")]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> From<OneOrMany<T>> for Vec<T> {
    fn from(values: OneOrMany<T>) -> Self {
        match values {
            OneOrMany::One(value) => vec![value],
            OneOrMany::Many(values) => values,
        }
    }
}
