//! A hub on the loopback address, which serves one folder.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lowbit_model::Hub;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

pub const NAME: &str = "owner/tiny";
pub const COMMIT: &str = "c0ffeec0ffeec0ffeec0ffeec0ffeec0ffeec0ff";

/// A request's line and headers, joined by spaces. The headers' names are in lower case.
#[derive(Clone, Debug)]
pub struct Request(pub String);

impl Request {
    pub fn path(&self) -> &str {
        self.0.split(' ').nth(1).unwrap()
    }

    pub fn is(&self, method: &str, file: &str) -> bool {
        self.0.starts_with(method) && self.path().ends_with(file)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Whether the connection breaks halfway through the body.
    pub is_cut: bool,
}

impl Reply {
    pub fn new(status: u16, headers: &[(&'static str, &str)], body: &[u8]) -> Self {
        let headers = headers.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        Self { status, headers, body: body.into(), is_cut: false }
    }
}

pub struct MockHub {
    pub url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl MockHub {
    /// Serves `folder` as `NAME`. Each reply goes through `tamper`.
    pub fn serve(folder: &Path, mut tamper: impl FnMut(&Request, &mut Reply) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), log: Arc::default() };
        let (folder, log) = (folder.to_owned(), mock.log.clone());
        std::thread::spawn(move || {
            for mut socket in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let request = Request(lines.collect::<Vec<_>>().join(" "));
                let mut reply = answer(&request, &folder);
                tamper(&request, &mut reply);
                log.lock().unwrap().push(request.clone());

                let headers: String =
                    reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
                let (status, length) = (reply.status, reply.body.len());
                let head =
                    format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}content-length: {length}\r\n\r\n");
                let sent = if request.0.starts_with("HEAD") { 0 } else { length / if reply.is_cut { 2 } else { 1 } };
                let _ = socket.write_all(&[head.as_bytes(), &reply.body[..sent]].concat());
            }
        });
        mock
    }

    pub fn client(&self, cache: &Path) -> Hub {
        let mut hub = Hub::from_env();
        hub.endpoint = self.url.clone();
        hub.cache = cache.into();
        hub.token = Some("secret".into());
        hub.offline = false;
        hub.retry_delay = Duration::from_millis(1);
        hub
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

pub fn etag(file: &str, bytes: &[u8]) -> String {
    let hash = match file.ends_with(".safetensors") {
        true => digest(&SHA256, bytes),
        false => digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()),
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn answer(request: &Request, folder: &Path) -> Reply {
    if request.path().starts_with(&format!("/api/models/{NAME}/revision/")) {
        let names =
            fs::read_dir(folder).unwrap().map(|file| json!({ "rfilename": file.unwrap().file_name().to_str() }));
        return Reply::new(
            200,
            &[],
            json!({ "sha": COMMIT, "siblings": Vec::from_iter(names) }).to_string().as_bytes(),
        );
    }
    let Some((_, rest)) = request.path().split_once(&format!("/{NAME}/resolve/")) else {
        return Reply::new(401, &[("x-error-code", "RepoNotFound")], b"");
    };
    let (revision, file) = rest.split_once('/').unwrap();
    if !["main", "refs%2Fpr%2F1", COMMIT].contains(&revision) {
        return Reply::new(404, &[("x-error-code", "RevisionNotFound")], b"");
    }
    let Ok(bytes) = fs::read(folder.join(file)) else {
        return Reply::new(404, &[("x-error-code", "EntryNotFound"), ("x-repo-commit", COMMIT)], b"");
    };
    let from =
        request.0.split_once("range: bytes=").map(|(_, range)| range.split('-').next().unwrap().parse().unwrap());
    let headers = [("x-repo-commit", COMMIT), ("etag", &format!("\"{}\"", etag(file, &bytes)))];
    Reply::new(from.map_or(200, |_| 206), &headers, &bytes[from.unwrap_or(0)..])
}
