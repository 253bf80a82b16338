//! Downloads, from a hub that the test serves on the loopback address.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use lowbit_model::{Checkpoint, Hub};
use tempfile::TempDir;

use crate::assert_refused;
use crate::tiny::Tiny;

const NAME: &str = "owner/tiny";

fn hub_at(listener: &TcpListener, cache: &Path) -> Hub {
    let mut hub = Hub::from_env();
    hub.endpoint = format!("http://{}", listener.local_addr().unwrap());
    (hub.cache, hub.token, hub.offline) = (cache.into(), None, false);
    hub
}

/// Serves a folder as `NAME`, and reports each request. The first transfer of a shard breaks off halfway.
fn serve(folder: TempDir, cache: &Path) -> (Hub, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (hub, (log, requests)) = (hub_at(&listener, cache), channel());
    std::thread::spawn(move || {
        let mut broken = false;
        for mut socket in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let request = lines.collect::<Vec<_>>().join(" ").to_lowercase();
            let cut =
                request.starts_with("get") && request.contains("model-0") && !std::mem::replace(&mut broken, true);
            log.send(request.clone()).unwrap();
            answer(&mut socket, &request, folder.path(), cut);
        }
    });
    (hub, requests)
}

fn answer(socket: &mut TcpStream, request: &str, folder: &Path, cut: bool) {
    let path = request.split(' ').nth(1).unwrap();
    let file = path.rsplit('/').next().unwrap();
    let body = fs::read(folder.join(file)).ok().filter(|_| path[1..].starts_with(NAME));
    let from = request.split_once("range: bytes=").map(|(_, range)| range.split('-').next().unwrap().parse().unwrap());
    let status = if body.is_none() { 404 } else { from.map_or(200, |_| 206) };
    let body = &body.unwrap_or_default()[from.unwrap_or(0)..];
    let headers =
        format!("connection: close\r\nx-repo-commit: c0ffee\r\netag: \"{file}\"\r\ncontent-length: {}", body.len());
    write!(socket, "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n").unwrap();
    if request.starts_with("get") {
        socket.write_all(if cut { &body[..body.len() / 2] } else { body }).unwrap();
    }
}

#[test]
fn a_broken_download_resumes_and_then_needs_no_network() {
    let (folder, cache) = (Tiny::new("llama", 128).save(2), tempfile::tempdir().unwrap());
    let shard = fs::read(folder.path().join("model-0.safetensors")).unwrap();
    let (hub, requests) = serve(folder, cache.path());

    assert_refused(hub.resolve(NAME, &()), "model-0.safetensors broke off");
    let snapshot = hub.resolve(NAME, &()).unwrap();
    assert!(requests.try_iter().filter(|request| request.contains("range: bytes=")).count() == 1);
    assert_eq!(snapshot, cache.path().join("models--owner--tiny/snapshots/c0ffee"));
    assert!(fs::read(snapshot.join("model-0.safetensors")).unwrap() == shard);
    assert!(Checkpoint::open(&snapshot).unwrap().tokenizer().unwrap().has_chat_template());

    assert_eq!(hub.resolve(NAME, &()).unwrap(), snapshot);
    assert_eq!(requests.try_iter().count(), 0);
}

#[test]
fn an_unknown_or_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, requests) = serve(Tiny::new("mamba", 128).save(1), cache.path());
    assert_refused(hub.resolve("owner/other", &()), "no model of that name");
    assert_refused(hub.resolve(NAME, &()), "architecture \"mamba\"");
    assert!(requests.try_iter().all(|request| request.contains("config.json")));
}

#[test]
fn no_network_and_a_missing_file_are_told_apart() {
    let (silent, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let mut hub = hub_at(&silent, cache.path());
    hub.timeout = Duration::from_millis(100);
    assert_refused(hub.resolve(NAME, &()), "no network connection");
    for missing in ["model.gguf", "models/model.GGUF", "src/absent", "../model", "a/b/c", "/model"] {
        assert_refused(hub.resolve(missing, &()), "no such file");
    }
    hub.offline = true;
    assert_refused(hub.resolve(NAME, &()), "HF_HUB_OFFLINE");
}
