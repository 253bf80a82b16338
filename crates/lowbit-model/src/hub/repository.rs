//! The files that a model needs, from the cache where they are in it, and from the hub where not.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;

use super::cache::Cache;
use super::client::{Client, Failure, Lookup};
use super::download::Download;
use super::name::ModelName;
use super::{Hub, gguf};
use crate::checkpoint::require_supported;
use crate::folder::{self, is_plain, weight_files};
use crate::text::read_optional_json;
use crate::{Error, Progress, Result};

/// The largest list of a repository's files that is read.
const MAX_LISTING_BYTES: u64 = 32 << 20;

pub(super) struct Repository<'a> {
    name: ModelName<'a>,
    cache: Cache,
    client: Client<'a>,
    progress: &'a dyn Progress,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl<'a> Repository<'a> {
    pub fn new(hub: &'a Hub, name: ModelName<'a>, progress: &'a dyn Progress) -> Self {
        Self { name, cache: Cache::new(&hub.cache, name.repository), client: Client::new(hub), progress }
    }

    /// The model's folder, or the first part of its GGUF file.
    pub fn resolve(&self) -> Result<PathBuf> {
        if let Some(commit) = self.cache.commit_of(self.name.revision) {
            if self.name.quant.is_none() && self.has_weights(&commit) {
                return self.complete_folder(&commit);
            }
            if let Some(file) = self.cached_gguf(&commit) {
                return Ok(file);
            }
        }
        if self.name.quant.is_some() {
            return self.fetch_gguf(&self.listing()?);
        }

        let config = self.look_up(self.name.revision, folder::CONFIG)?;
        let missing = match config {
            Lookup::Found(info) => match self.look_up(&info.commit, folder::TOKENIZER)? {
                Lookup::Found(_) => return self.fetch_folder(&info.commit),
                Lookup::Absent(_) => format!("it has no {}", folder::TOKENIZER),
            },
            Lookup::Absent(_) => "no such folder here, and the hub has no model of that name".into(),
        };
        match self.listing() {
            Ok(listing) if listing.siblings.iter().any(|file| gguf::is_model(&file.rfilename)) => {
                self.fetch_gguf(&listing)
            }
            _ => Err(self.error(missing)),
        }
    }

    pub fn fetch_card(&self) -> Result<()> {
        let is_folder = |commit: &String| self.name.quant.is_none() && self.has_weights(commit);
        match self.cache.commit_of(self.name.revision).filter(is_folder) {
            Some(commit) if self.cache.has(&commit, folder::CARD).is_none() => {
                self.fetch(&commit, folder::CARD).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Whether the cache has the files without which a folder is no model.
    fn has_weights(&self, commit: &str) -> bool {
        let Ok(weights) = weight_files(&self.cache.snapshot(commit)) else { return false };
        let mut required = [folder::CONFIG, folder::TOKENIZER].into_iter().chain(weights.iter().map(String::as_str));
        required.all(|file| self.cache.has(commit, file) == Some(true))
    }

    /// Fetches the small files that another client left out.
    ///
    /// If the hub cannot be asked, `transformers` takes them not to exist. So do we, except for the tokenizer's
    /// settings: nearly every model has those, and is not itself without them.
    fn complete_folder(&self, commit: &str) -> Result<PathBuf> {
        let snapshot = self.cache.snapshot(commit);
        self.fetch(commit, folder::TOKENIZER_CONFIG)?;
        let is_unknown = |file: &str| self.cache.has(commit, file).is_none();
        let Some(first) = folder::COMPANIONS.into_iter().find(|file| is_unknown(file)) else { return Ok(snapshot) };
        if self.look_up(commit, first).is_ok() {
            folder::COMPANIONS.into_iter().try_for_each(|file| self.fetch(commit, file).map(drop))?;
        } else if is_unknown(folder::CHAT_TEMPLATE) {
            let settings: Value = read_optional_json(&snapshot.join(folder::TOKENIZER_CONFIG))?;
            if settings["chat_template"].is_null() {
                tracing::warn!("the cache has no chat template for this model, and the hub cannot be asked for one");
            }
        }
        Ok(snapshot)
    }

    fn fetch_folder(&self, commit: &str) -> Result<PathBuf> {
        let snapshot = self.cache.snapshot(commit);
        self.require(commit, folder::CONFIG)?;
        // An unsupported model is refused before its weights are fetched.
        require_supported(&snapshot.join(folder::CONFIG))?;
        for file in folder::COMPANIONS {
            self.fetch(commit, file)?;
        }
        self.require(commit, folder::TOKENIZER)?;
        if !self.fetch(commit, folder::WEIGHTS)? {
            self.fetch(commit, folder::INDEX)?;
        }
        weight_files(&snapshot)?.iter().try_for_each(|file| self.require(commit, file))?;
        self.cache.record_commit(self.name.revision, commit)?;
        Ok(snapshot)
    }

    fn cached_gguf(&self, commit: &str) -> Option<PathBuf> {
        let snapshot = self.cache.snapshot(commit);
        // That the cache has just one model does not show that the repository has no other.
        let default = (!self.cache.has_one_gguf_model(commit)).then_some(gguf::DEFAULT_QUANT);
        let parts = gguf::select(&gguf::files_in(&snapshot), self.name.quant.or(default)).ok()?;
        parts.iter().all(|part| snapshot.join(part).exists()).then(|| snapshot.join(&parts[0]))
    }

    fn fetch_gguf(&self, listing: &Listing) -> Result<PathBuf> {
        let files: Vec<_> = listing.siblings.iter().map(|file| file.rfilename.clone()).collect();
        if !files.iter().any(|file| gguf::is_model(file)) {
            return Err(self.error("it has no GGUF files to pick from; --quant encodes a folder while it loads"));
        }
        let parts = gguf::select(&files, self.name.quant).map_err(|cause| self.error(cause))?;
        parts.iter().try_for_each(|part| self.require(&listing.sha, part))?;
        if files.iter().filter(|file| gguf::is_model(file)).count() == parts.len() {
            self.cache.record_one_gguf_model(&listing.sha);
        }
        self.cache.record_commit(self.name.revision, &listing.sha)?;
        Ok(self.cache.snapshot(&listing.sha).join(&parts[0]))
    }

    fn listing(&self) -> Result<Listing> {
        let path = format!("api/models/{}/revision/{}", self.name.repository, in_url(self.name.revision));
        let json = self.client.with_retries(|_| {
            let body = self.client.get(&path, 0)?.into_body().into_with_config().limit(MAX_LISTING_BYTES);
            body.read_to_vec()
                .map_err(|cause| Failure::Transient(format!("its list of files broke off ({cause})"), None))
        });
        let listing = serde_json::from_slice::<Listing>(&json.map_err(|failure| self.failed(failure))?).ok();
        listing.filter(|listing| is_plain(&listing.sha)).ok_or_else(|| self.error("its list of files is not valid"))
    }

    fn require(&self, commit: &str, file: &str) -> Result<()> {
        if self.fetch(commit, file)? { Ok(()) } else { Err(self.error(format!("it has no {file}"))) }
    }

    /// Puts `file` in the snapshot. False if the commit has no such file.
    fn fetch(&self, commit: &str, file: &str) -> Result<bool> {
        match self.cache.has(commit, file) {
            Some(true) => return Ok(true),
            // A mirror's 404 for a file that no model can do without is not believed for good.
            Some(false) if folder::COMPANIONS.contains(&file) => return Ok(false),
            _ => {}
        }
        let info = match self.look_up(commit, file)? {
            Lookup::Found(info) => info,
            Lookup::Absent(absence) => {
                self.cache.record_absent(commit, file, absence);
                return Ok(false);
            }
        };
        let (blob, _lock) = self.cache.lock_blob(&info.etag)?;
        // Another process may have fetched it while we waited for the lock.
        if self.cache.has(commit, file) != Some(true) {
            let path = &self.path(commit, file);
            let download = Download { client: &self.client, path, file, info: &info, progress: self.progress };
            download.save_as(&blob).map_err(|failure| self.failed(failure))?;
            self.cache.link(commit, file, &info.etag)?;
        }
        Ok(true)
    }

    fn look_up(&self, revision: &str, file: &str) -> Result<Lookup> {
        let path = self.path(revision, file);
        self.client.with_retries(|_| self.client.look_up(&path)).map_err(|failure| self.failed(failure))
    }

    fn path(&self, revision: &str, file: &str) -> String {
        format!("{}/resolve/{}/{file}", self.name.repository, in_url(revision))
    }

    fn failed(&self, failure: Failure) -> Error {
        match failure {
            Failure::Transient(cause, _) | Failure::Permanent(cause) => self.error(cause),
            Failure::Local(error) => error,
        }
    }

    fn error(&self, cause: impl Into<String>) -> Error {
        Error::Download { model: self.name.repository.into(), cause: cause.into() }
    }
}

/// A revision such as `refs/pr/1` is one part of a URL's path.
fn in_url(revision: &str) -> String {
    revision.replace('/', "%2F")
}
