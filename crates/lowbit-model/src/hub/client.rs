//! Requests to the hub: who gets the token, where redirects lead, and what is tried again.

use std::cell::{Cell, OnceCell};
use std::io::ErrorKind;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{DEFAULT_ENDPOINT, Hub};
use crate::Error;
use crate::folder::is_plain;

const RETRIES: u32 = 5;
const RETRIED_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
const MAX_REDIRECTS: usize = 10;
/// The hub limits requests in windows of five minutes. We do not wait for longer than one.
const MAX_WAIT: Duration = Duration::from_secs(301);

/// Why a request did not succeed.
pub(super) enum Failure {
    /// Trying again may help, after the wait that the server asked for if it did.
    Transient(String, Option<Duration>),
    Permanent(String),
    /// The fault is on this side, as with a full disk.
    Local(Error),
}

/// What the hub says of a file before it is fetched.
pub(super) struct FileInfo {
    pub commit: String,
    /// The file's hash, which also names its blob.
    pub etag: String,
    pub size: Option<u64>,
}

pub(super) enum Lookup {
    Found(FileInfo),
    Absent(Absence),
}

/// How far a 404 can be believed.
pub(super) enum Absence {
    /// It names the commit, as the hub's own does.
    Confirmed,
    /// It does not, as a mirror's may not.
    Unconfirmed,
    /// It is a web page, as a proxy's is, and holds for this run only.
    Doubtful,
}

pub(super) struct Client<'a> {
    hub: &'a Hub,
    agent: OnceCell<Agent>,
    /// Until the server has answered once, a failure to connect means that there is no network, and is not retried.
    has_answered: Cell<bool>,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub) -> Self {
        Self { hub, agent: OnceCell::new(), has_answered: Cell::new(false) }
    }

    /// Runs `attempt` until it does not fail transiently. It sets its argument if it made progress, which restarts the
    /// count of tries.
    pub fn with_retries<T>(&self, mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>) -> Result<T, Failure> {
        let mut retries = 0;
        loop {
            let mut progressed = false;
            let (cause, asked) = match attempt(&mut progressed) {
                Err(Failure::Transient(cause, asked)) => (cause, asked),
                outcome => return outcome,
            };
            retries = if progressed { 1 } else { retries + 1 };
            let wait = asked.unwrap_or(self.hub.retry_delay * (1 << (retries - 1).min(3)));
            if retries > RETRIES {
                return Err(Failure::Permanent(format!("{cause}, also after {RETRIES} more tries")));
            }
            if wait > MAX_WAIT {
                return Err(Failure::Permanent(format!("{cause}, and asks for a wait of {} s", wait.as_secs())));
            }
            tracing::warn!("{cause}; trying again in {} s", wait.as_secs());
            sleep(wait);
        }
    }

    /// Asks about the file at `path`.
    pub fn look_up(&self, path: &str) -> Result<Lookup, Failure> {
        // For a large file the hub's own answer has the facts, and not that of the storage to which it redirects.
        let is_enough = |response: &Response<Body>| file_info(response).is_some_and(|info| info.size.is_some());
        let mut on_the_way = None;
        let response = self.follow(Method::HEAD, path, None, |response| {
            on_the_way = on_the_way.take().or(file_info(response));
            is_enough(response)
        })?;
        let code = header(&response, "x-error-code");
        if response.status() == 404 && on_the_way.is_none() && code.is_none_or(|code| code == "EntryNotFound") {
            let is_page = header(&response, "content-type").is_some_and(|kind| kind.starts_with("text/html"));
            return Ok(Lookup::Absent(match header(&response, "x-repo-commit") {
                Some(_) => Absence::Confirmed,
                None if is_page => Absence::Doubtful,
                None => Absence::Unconfirmed,
            }));
        }
        if on_the_way.is_none() {
            self.require_success(&response)?;
        }
        let no_hub = || Failure::Permanent(format!("{} does not answer as a Hugging Face hub does", self.server()));
        file_info(&response).or(on_the_way).map(Lookup::Found).ok_or_else(no_hub)
    }

    /// Asks for what is at `path`, from byte `from` on. The server may send all of it.
    pub fn get(&self, path: &str, from: u64) -> Result<Response<Body>, Failure> {
        let response = self.follow(Method::GET, path, Some(from).filter(|&from| from > 0), |_| false)?;
        // 416 says that what we have is no start of the file, and is for the caller to handle.
        if from == 0 || response.status() != 416 {
            self.require_success(&response)?;
        }
        Ok(response)
    }

    /// The first answer that is no redirect, or at which `stop` says so.
    fn follow(
        &self,
        method: Method,
        path: &str,
        from: Option<u64>,
        mut stop: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        if self.hub.offline {
            return Err(Failure::Permanent("it is not wholly in the cache, and HF_HUB_OFFLINE is set".into()));
        }
        let bad_endpoint = || Failure::Permanent(format!("HF_ENDPOINT is not a valid URL: {}", self.server()));
        let mut url = absolute(&format!("{}/{path}", self.hub.endpoint)).ok_or_else(bad_endpoint)?;
        let endpoint = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(method.clone(), &url, &endpoint, from)?;
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            let Some(location) = location.filter(|_| !stop(&response)) else { return Ok(response) };
            let bad_location = || Failure::Permanent(format!("{} redirects to a bad address", self.server()));
            url = join(&url, location).ok_or_else(bad_location)?;
        }
        Err(Failure::Permanent(format!("{} redirects more than {MAX_REDIRECTS} times", self.server())))
    }

    fn send(&self, method: Method, url: &Uri, endpoint: &Uri, from: Option<u64>) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        let is_endpoint = origin(url) == origin(endpoint);
        let has_password = endpoint.authority().is_some_and(|authority| authority.as_str().contains('@'));
        if is_endpoint && has_password {
            // The agent makes the header of a password in the URL, which a redirect may have left out.
            let mut parts = endpoint.clone().into_parts();
            parts.path_and_query = url.path_and_query().cloned();
            request = request.uri(parts);
        } else if let Some(token) = &self.hub.token
            && (is_endpoint || origin(url) == origin(&Uri::from_static(DEFAULT_ENDPOINT)))
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(from) = from {
            request = request.header("range", format!("bytes={from}-"));
        }
        let bad_token = |_| Failure::Permanent("the token has a character that no token has".into());
        let response =
            self.agent().run(request.body(()).map_err(bad_token)?).map_err(|e| self.connection_failure(e))?;
        self.has_answered.set(true);
        Ok(response)
    }

    fn require_success(&self, response: &Response<Body>) -> Result<(), Failure> {
        let status = response.status().as_u16();
        let answered = format!("{} answered with status {status}", self.server());
        Err(match (status, header(response, "x-error-code")) {
            (200..300, _) => return Ok(()),
            (_, Some("RevisionNotFound")) => Failure::Permanent("it has no such revision".into()),
            (401 | 403, _) | (_, Some("RepoNotFound")) => {
                Failure::Permanent(format!("{answered}: the name is wrong, or the model needs an HF_TOKEN with access"))
            }
            _ if RETRIED_STATUSES.contains(&status) => Failure::Transient(answered, wait_asked_for(response)),
            _ => Failure::Permanent(answered),
        })
    }

    fn connection_failure(&self, error: ureq::Error) -> Failure {
        let was_cut = matches!(&error, ureq::Error::Io(error) if matches!(
            error.kind(),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted | ErrorKind::BrokenPipe
        ));
        // The message of these two may hold the URL.
        let cause = match error {
            ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_) => "a bad address".into(),
            error => error.to_string(),
        };
        let server = self.server();
        if was_cut || self.has_answered.get() {
            Failure::Transient(format!("the connection to {server} failed ({cause})"), None)
        } else {
            let unreachable = format!("there is no network connection to {server} ({cause})");
            Failure::Permanent(format!("it is not wholly in the cache, and {unreachable}"))
        }
    }

    /// The endpoint as it may be printed, without a user or a password.
    fn server(&self) -> String {
        let Some((before, host)) = self.hub.endpoint.rsplit_once('@') else { return self.hub.endpoint.clone() };
        let scheme = ["https://", "http://"].into_iter().find(|scheme| before.starts_with(scheme));
        format!("{}{host}", scheme.unwrap_or_default())
    }

    #[allow(deprecated, reason = "the other provider adds post-quantum key exchange, and minutes of C to every build")]
    fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            let tls = TlsConfig::builder()
                .root_certs(RootCerts::PlatformVerifier)
                .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
            Agent::config_builder()
                .tls_config(tls.build())
                .user_agent(concat!("lowbit/", env!("CARGO_PKG_VERSION")))
                .http_status_as_error(false)
                .max_redirects(0)
                .timeout_resolve(Some(self.hub.timeout))
                .timeout_connect(Some(self.hub.timeout))
                .timeout_per_read(Some(self.hub.timeout))
                .build()
                .new_agent()
        })
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn file_info(response: &Response<Body>) -> Option<FileInfo> {
    // A redirect's own tag and length are those of its note.
    let fact = |linked: &str, own: &str| {
        header(response, linked).or_else(|| header(response, own).filter(|_| response.status().is_success()))
    };
    let etag = fact("x-linked-etag", "etag")?.trim_start_matches("W/").trim_matches('"');
    let commit = header(response, "x-repo-commit")?;
    let size = fact("x-linked-size", "content-length").and_then(|size| size.parse().ok());
    (is_plain(commit) && is_plain(etag)).then(|| FileInfo { commit: commit.into(), etag: etag.into(), size })
}

/// The wait in a `RateLimit: "api";r=0;t=55` header, or else in `Retry-After`.
fn wait_asked_for(response: &Response<Body>) -> Option<Duration> {
    let limit = |key: &str| header(response, "ratelimit")?.split(';').find_map(|field| field.trim().strip_prefix(key));
    let seconds = limit("t=").filter(|_| limit("r=") == Some("0")).or(header(response, "retry-after"))?;
    Some(Duration::from_secs(seconds.trim().parse().ok()?))
}

fn absolute(url: &str) -> Option<Uri> {
    url.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some())
}

/// Where a redirect from `base` to `location` leads.
fn join(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    absolute(location).or_else(|| {
        absolute(&match location.as_bytes() {
            [b'/', b'/', ..] => format!("{scheme}:{location}"),
            [b'/', ..] => format!("{scheme}://{authority}{location}"),
            _ => format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0),
        })
    })
}

/// The scheme, host and port. A token goes only to an address that has all three in common with the hub.
fn origin(url: &Uri) -> (bool, Option<String>, u16) {
    let is_https = url.scheme_str() == Some("https");
    (is_https, url.host().map(str::to_lowercase), url.port_u16().unwrap_or(if is_https { 443 } else { 80 }))
}
