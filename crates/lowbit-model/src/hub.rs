//! Models by name, from the Hugging Face hub through the cache that its own clients keep.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, RequestBuilder};

use crate::checkpoint::folder::{self, weight_files};
use crate::checkpoint::require_supported;
use crate::{Error, Progress, Result, Unit, read_text};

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
}

impl Hub {
    /// The settings that the `HF_*` variables give, with the hub's usual defaults.
    pub fn from_env() -> Self {
        let var = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let saved_token = || read_text(&path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        Self {
            endpoint: var("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: var("HF_TOKEN").or_else(saved_token).map(|token| token.trim().into()),
            offline: var("HF_HUB_OFFLINE").is_some_and(|v| ["1", "on", "true", "yes"].contains(&&*v.to_lowercase())),
            timeout: Duration::from_secs(
                var("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|s| s.parse::<u32>().ok()).unwrap_or(30).into(),
            ),
        }
    }

    /// The file or folder that `model` stands for: itself if it exists, and otherwise the hub's `OWNER/NAME`.
    ///
    /// A model that is wholly in the cache is used as it is, without a request.
    pub fn resolve(&self, model: impl AsRef<Path>, progress: &dyn Progress) -> Result<PathBuf> {
        let model = model.as_ref();
        if model.try_exists().map_err(|e| Error::file(model, e))? {
            return Ok(model.to_owned());
        }
        let name = model.to_str().filter(|name| is_hub_name(name)).ok_or_else(|| {
            Error::file(model, "no such file or folder (a model on the Hugging Face hub is named OWNER/NAME)")
        })?;
        let root = self.cache.join(format!("models--{}", name.replace('/', "--")));
        if let Some(snapshot) = complete_snapshot(&root) {
            return Ok(snapshot);
        }
        let download = Download { hub: self, agent: self.agent(), name, root, progress };
        if self.offline {
            return Err(download.error("it is not in the cache, and HF_HUB_OFFLINE is set"));
        }
        download.model()
    }

    #[allow(deprecated, reason = "the other provider adds post-quantum key exchange, and minutes of C to every build")]
    fn agent(&self) -> Agent {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("lowbit/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(self.timeout))
            .timeout_connect(Some(self.timeout))
            .timeout_per_read(Some(self.timeout))
            .build()
            .new_agent()
    }
}

/// Whether a path that does not exist reads as `OWNER/NAME` rather than as a mistyped file.
fn is_hub_name(name: &str) -> bool {
    let is_file = [".gguf", ".safetensors"].iter().any(|suffix| name.to_lowercase().ends_with(suffix));
    let Some((owner, model)) = name.split_once('/') else { return false };
    is_plain(owner) && is_plain(model) && !is_file && !Path::new(owner).is_dir()
}

/// Whether `name` is safe as one part of a path and of a URL.
pub(crate) fn is_plain(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

fn complete_snapshot(root: &Path) -> Option<PathBuf> {
    let snapshot = root.join("snapshots").join(fs::read_to_string(root.join("refs/main")).ok()?.trim());
    let weights = weight_files(&snapshot).ok()?;
    let mut needed = [folder::CONFIG, folder::TOKENIZER].into_iter().chain(weights.iter().map(String::as_str));
    needed.all(|file| snapshot.join(file).exists()).then_some(snapshot)
}

/// What the server says of a file before it is fetched.
struct Listing {
    commit: String,
    etag: String,
    size: u64,
}

struct Download<'a> {
    hub: &'a Hub,
    agent: Agent,
    name: &'a str,
    root: PathBuf,
    progress: &'a dyn Progress,
}

impl Download<'_> {
    fn model(&self) -> Result<PathBuf> {
        let missing = || self.error("no such folder here, and the hub has no model of that name with a config.json");
        let commit = self.list("main", folder::CONFIG)?.ok_or_else(missing)?.commit;
        let snapshot = self.root.join("snapshots").join(&commit);
        let require = |file: &str| match self.fetch(&commit, file)? {
            true => Ok(()),
            false => Err(self.error(format!("it has no {file}"))),
        };

        require(folder::CONFIG)?;
        // An unsupported model is refused before its weights are fetched.
        require_supported(&snapshot.join(folder::CONFIG))?;
        // The optional files come first, so a snapshot that has the required ones is complete.
        for file in [folder::TOKENIZER_CONFIG, folder::GENERATION_CONFIG, folder::CHAT_TEMPLATE, folder::INDEX] {
            self.fetch(&commit, file)?;
        }
        require(folder::TOKENIZER)?;
        weight_files(&snapshot)?.iter().try_for_each(|file| require(file))?;

        let (refs, main) = (self.root.join("refs"), self.root.join("refs/main"));
        let record = || {
            fs::create_dir_all(&refs)?;
            let temporary = refs.join(format!(".main.{}", std::process::id()));
            fs::write(&temporary, &commit)?;
            fs::rename(temporary, &main)
        };
        record().map_err(|e| Error::file(&main, e))?;
        Ok(snapshot)
    }

    /// Puts `file` in the snapshot. False if the model has no such file.
    fn fetch(&self, commit: &str, file: &str) -> Result<bool> {
        let link = self.root.join("snapshots").join(commit).join(file);
        if link.exists() {
            return Ok(true);
        }
        let Some(listing) = self.list(commit, file)? else { return Ok(false) };
        let blob = self.root.join("blobs").join(&listing.etag);
        let _lock = self.lock(&listing.etag).map_err(|e| Error::file(&self.hub.cache, e))?;
        if !blob.exists() && !link.exists() {
            self.transfer(file, &listing, &blob)?;
        }
        point(&link, &blob, &listing.etag).map_err(|e| Error::file(&link, e))?;
        Ok(true)
    }

    /// Takes the lock that the hub's Python client takes for the same blob.
    fn lock(&self, etag: &str) -> io::Result<File> {
        let locks = self.hub.cache.join(".locks").join(self.root.file_name().unwrap_or_default());
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.root.join("blobs"))?;
        let file = File::create(locks.join(format!("{etag}.lock")))?;
        file.lock()?;
        Ok(file)
    }

    fn list(&self, revision: &str, file: &str) -> Result<Option<Listing>> {
        let mut url = self.url(revision, file);
        // The hub's own answer has the headers, not that of the storage it points to. A renamed model redirects first.
        for _ in 0..4 {
            let response = match self.authorized(self.agent.head(&url)).config().max_redirects(0).build().call() {
                Err(ureq::Error::StatusCode(404)) => return Ok(None),
                other => other.map_err(|e| self.request_error(e))?,
            };
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            let linked = |name: &str, plain: &str| header(name).or_else(|| header(plain));
            let etag = linked("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            match (header("x-repo-commit"), etag, header("location")) {
                (Some(commit), Some(etag), _) if is_plain(commit) && is_plain(etag) => {
                    let size = linked("x-linked-size", "content-length").and_then(|s| s.parse().ok()).unwrap_or(0);
                    return Ok(Some(Listing { commit: commit.into(), etag: etag.into(), size }));
                }
                (_, _, Some(path)) if path.starts_with('/') => url = format!("{}{path}", self.hub.endpoint),
                _ => break,
            }
        }
        Err(self.error(format!("{} does not answer as a Hugging Face hub does", self.hub.endpoint)))
    }

    /// Downloads into `blob`, going on from where an earlier attempt stopped.
    fn transfer(&self, file: &str, listing: &Listing, blob: &Path) -> Result<()> {
        let partial = blob.with_added_extension("incomplete");
        let on_disk = |e: io::Error| Error::file(&partial, e);
        let mut out = File::options().create(true).append(true).open(&partial).map_err(on_disk)?;
        let mut have = out.metadata().map_err(on_disk)?.len();

        let mut request = self.authorized(self.agent.get(self.url(&listing.commit, file)));
        if (1..listing.size).contains(&have) {
            request = request.header("Range", format!("bytes={have}-"));
        }
        let response = request.call().map_err(|e| self.request_error(e))?;
        if response.status() != 206 {
            out.set_len(0).map_err(on_disk)?;
            have = 0;
        }

        let total = response.body().content_length().map_or(listing.size, |rest| have + rest);
        self.progress.begin(&format!("downloading {file}"), total, Unit::Bytes);
        self.progress.advance(have);
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 16];
        let broken = |cause: String| self.error(format!("{file} broke off ({cause}); run again to resume"));
        while let count @ 1.. = body.read(&mut buffer).map_err(|e| broken(e.to_string()))? {
            out.write_all(&buffer[..count]).map_err(on_disk)?;
            self.progress.advance(count as u64);
            have += count as u64;
        }
        if have < total {
            return Err(broken(format!("{have} of {total} bytes")));
        }
        self.progress.end();
        fs::rename(&partial, blob).map_err(on_disk)
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{revision}/{file}", self.hub.endpoint, self.name)
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.hub.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn request_error(&self, error: ureq::Error) -> Error {
        let endpoint = &self.hub.endpoint;
        self.error(match error {
            ureq::Error::StatusCode(status @ (401 | 403)) => {
                format!("the hub answered {status}: the name is wrong, or the model needs an HF_TOKEN with access")
            }
            ureq::Error::StatusCode(status) => format!("{endpoint} answered with status {status}"),
            other => format!("it is not in the cache, and there is no network connection to {endpoint} ({other})"),
        })
    }

    fn error(&self, cause: impl Into<String>) -> Error {
        Error::Download { model: self.name.into(), cause: cause.into() }
    }
}

/// Makes a snapshot's entry stand for a blob: by a link where the file system has them, and else by a move.
fn point(link: &Path, blob: &Path, etag: &str) -> io::Result<()> {
    if link.exists() {
        return Ok(());
    }
    fs::create_dir_all(link.parent().unwrap_or(link))?;
    let target = Path::new("../../blobs").join(etag);
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    let linked = std::os::windows::fs::symlink_file(target, link);
    linked.or_else(|_| fs::rename(blob, link))
}
