//! Models by name, from the Hugging Face hub, through the cache that `huggingface_hub` keeps.
//!
//! The `hf-hub` crate (1.0) does not serve here. It checks a plain download against no hash before it enters the shared
//! cache, and reads neither `HF_HUB_OFFLINE` nor a `~` in `HF_HOME`. It also cannot be built without the Xet client
//! and `aws-lc`, which together with its other dependencies are over a hundred more crates.

mod cache;
mod client;
mod download;
mod gguf;
mod name;
mod repository;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::name::ModelName;
use self::repository::Repository;
use crate::{Error, Progress, Result, read_text};

const DEFAULT_ENDPOINT: &str = crate::folder::HUB;

/// Where models come from and where they are kept.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The server, without a trailing slash.
    pub endpoint: String,
    /// The folder that holds `models--OWNER--NAME`.
    pub cache: PathBuf,
    /// The access token for gated and private models.
    pub token: Option<String>,
    /// Whether to use the cache alone.
    pub offline: bool,
    /// How long the server may stay silent.
    pub timeout: Duration,
    /// The wait before a failed request is first tried again. It doubles for later tries, up to eight times this.
    pub retry_delay: Duration,
}

impl Hub {
    /// The settings that the `HF_*` variables give, as `huggingface_hub` reads them.
    pub fn from_env() -> Self {
        let caches =
            path_variable("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let home = path_variable("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let cache = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
        let saved_token = || read_text(&path_variable("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let token = token.map(|token| token.replace(['\r', '\n'], "").trim().to_owned());
        let sends_token = !is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        Self {
            endpoint: variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').into(),
            cache: cache.unwrap_or_else(|| home.join("hub")),
            token: token.filter(|token| sends_token && !token.is_empty()),
            offline: is_true(variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"))),
            timeout: Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(30).into()),
            retry_delay: Duration::from_secs(1),
        }
    }

    /// The file or folder that `model` stands for: itself if it exists, and otherwise the hub's
    /// `OWNER/NAME[:QUANT][@REVISION]`. `QUANT`, such as `q4_k_m`, picks among a repository's GGUF files.
    ///
    /// A model that is wholly in the cache is used as it is, without a request.
    pub fn resolve(&self, model: impl AsRef<Path>, progress: &dyn Progress) -> Result<PathBuf> {
        let model = model.as_ref();
        let name = model.to_str().and_then(ModelName::parse);
        match (model.try_exists(), name) {
            (Ok(true), _) => Ok(model.to_owned()),
            (_, Some(name)) => Repository::new(self, name, progress).resolve(),
            (Ok(false), None) => {
                Err(Error::file(model, "no such file or folder (a model on the Hugging Face hub is named OWNER/NAME)"))
            }
            (Err(cause), None) => Err(Error::file(model, cause)),
        }
    }

    /// Adds the model card to a folder that [`resolve`](Self::resolve) has fetched, if the hub has one. Only
    /// [`quantize`](crate::quantize()) reads it, for the licence and the base model. Anything else is left as it is.
    pub fn fetch_card(&self, model: impl AsRef<Path>) -> Result<()> {
        let model = model.as_ref();
        match model.to_str().and_then(ModelName::parse) {
            Some(name) if !model.exists() => Repository::new(self, name, &()).fetch_card(),
            _ => Ok(()),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "true", "yes"].contains(&value.to_lowercase().as_str()))
}

/// A variable that holds a path, with `~` and `$NAME` expanded.
fn path_variable(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(text) = value.to_str() else { return Some(value.into()) };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(text, home, |name| env::var(name).ok()).as_ref().into())
}
