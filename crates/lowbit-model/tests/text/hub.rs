//! Downloads, from a hub that the test serves on the loopback address.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::{TempDir, tempdir};

use crate::cases::Case;
use crate::mock_hub::{COMMIT, MockHub, NAME, Reply, Request, etag};
use crate::reference::python;
use crate::tiny::Tiny;
use crate::{assert_refused, open};

const WEIGHTS: &str = "model.safetensors";

/// A model's folder and an empty cache.
fn folders() -> (TempDir, TempDir) {
    (Case::byte_level("llama").file("additional_chat_templates/tool_use.jinja", "tools").save(), tempdir().unwrap())
}

fn in_cache(cache: &TempDir, path: &str) -> PathBuf {
    cache.path().join("models--owner--tiny").join(path)
}

#[track_caller]
fn assert_same_file(a: &Path, b: &Path, file: &str) {
    assert!(fs::read(a.join(file)).unwrap() == fs::read(b.join(file)).unwrap(), "{file}");
}

#[test]
fn a_download_outlasts_errors_and_cuts_and_then_needs_no_network() {
    let (folder, cache) = (Tiny::new("llama", 128).save(2), tempdir().unwrap());
    let mut count = 0;
    let mock = MockHub::serve(folder.path(), move |request, reply| {
        count += 1;
        match count % 3 {
            1 => *reply = Reply::new([429, 503][count % 2], &[], b"busy"),
            _ => reply.is_cut = request.is("GET", "model-0.safetensors") && reply.body.len() > 1000,
        }
    });
    let hub = mock.client(cache.path());
    let snapshot = hub.resolve(NAME, &()).unwrap();
    assert_eq!(snapshot, in_cache(&cache, "snapshots").join(COMMIT));
    assert_same_file(&snapshot, folder.path(), "model-0.safetensors");
    assert!(mock.requests().iter().filter(|request| request.0.contains("range: bytes=")).count() > 6);

    assert_eq!(hub.resolve(NAME, &()).unwrap(), snapshot);
    assert_eq!(hub.resolve(format!("{NAME}@{COMMIT}"), &()).unwrap(), snapshot);
    assert!(mock.requests().is_empty());
}

#[test]
fn the_model_card_is_fetched_only_when_asked_for_and_only_once() {
    let (folder, cache) = folders();
    fs::write(folder.path().join("README.md"), "---\nlicense: mit\n---\n").unwrap();
    let mock = MockHub::serve(folder.path(), |_, _| {});
    let hub = mock.client(cache.path());
    let snapshot = hub.resolve(NAME, &()).unwrap();
    assert!(!snapshot.join("README.md").exists());
    hub.fetch_card(NAME).unwrap();
    assert_same_file(&snapshot, folder.path(), "README.md");
    mock.requests();
    hub.fetch_card(NAME).and_then(|()| hub.fetch_card(folder.path())).unwrap();
    assert!(mock.requests().is_empty());
}

#[test]
fn retries_are_few_and_wait_as_long_as_asked() {
    let (folder, cache) = folders();
    let busy = |headers: &'static [_]| MockHub::serve(folder.path(), |_, reply| *reply = Reply::new(429, headers, b""));
    let mock = busy(&[]);
    assert_refused(mock.client(cache.path()).resolve(NAME, &()), "status 429, also after 5 more tries");
    assert_eq!(mock.requests().len(), 6);
    assert_refused(busy(&[("retry-after", "9999")]).client(cache.path()).resolve(NAME, &()), "wait of 9999 s");

    let mut first = Some(Reply::new(429, &[("ratelimit", "\"resolvers\";r=0;t=1")], b""));
    let mock = MockHub::serve(folder.path(), move |_, reply| first.take().into_iter().for_each(|new| *reply = new));
    let start = Instant::now();
    mock.client(cache.path()).resolve(NAME, &()).unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn what_is_not_the_announced_file_is_not_kept() {
    let page: fn(&mut Reply) = |reply| *reply = Reply::new(200, &[], b"<html>Please sign in</html>");
    let zeroed: fn(&mut Reply) = |reply| reply.body.fill(0);
    let longer: fn(&mut Reply) = |reply| reply.body.extend([0; 9]);
    for file in [WEIGHTS, "tokenizer_config.json"] {
        for (damage, cause) in [(page, "size"), (zeroed, "hash"), (longer, "size")] {
            let (folder, cache) = folders();
            let mock = MockHub::serve(folder.path(), move |request, reply| {
                if request.is("GET", file) {
                    damage(reply);
                }
            });
            assert_refused(
                mock.client(cache.path()).resolve(NAME, &()),
                &format!("{file} arrived damaged, and is not kept: its {cause}"),
            );
            let etag = etag(file, &fs::read(folder.path().join(file)).unwrap());
            let mut blobs = fs::read_dir(in_cache(&cache, "blobs")).unwrap();
            assert!(blobs.all(|blob| !blob.unwrap().file_name().to_str().unwrap().starts_with(&etag)));
        }
    }
}

#[test]
fn an_earlier_runs_bytes_are_used_only_if_they_are_right() {
    let folder = folders().0;
    let weights = fs::read(folder.path().join(WEIGHTS)).unwrap();
    let mock = MockHub::serve(folder.path(), |_, _| {});
    let too_long = [&weights[..], b"x"].concat();
    for (suffix, left, gets) in [
        (".incomplete", &weights[..999], 1),
        (".incomplete", &weights[..], 0),
        (".incomplete", &[0; 999], 2),
        (".incomplete", &too_long, 1),
        ("", &[0; 999], 1),
    ] {
        let cache = tempdir().unwrap();
        fs::create_dir_all(in_cache(&cache, "blobs")).unwrap();
        fs::write(in_cache(&cache, &format!("blobs/{}{suffix}", etag(WEIGHTS, &weights))), left).unwrap();
        assert_same_file(&mock.client(cache.path()).resolve(NAME, &()).unwrap(), folder.path(), WEIGHTS);
        assert_eq!(mock.requests().iter().filter(|request| request.is("GET", WEIGHTS)).count(), gets);
    }
}

#[test]
fn a_partly_filled_cache_is_completed() {
    let (folder, cache) = folders();
    let snapshot = in_cache(&cache, "snapshots").join(COMMIT);
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir_all(in_cache(&cache, "refs")).unwrap();
    fs::write(in_cache(&cache, "refs/main"), COMMIT).unwrap();
    for file in ["config.json", "tokenizer.json", WEIGHTS] {
        fs::copy(folder.path().join(file), snapshot.join(file)).unwrap();
    }
    let mock = MockHub::serve(folder.path(), |_, _| {});
    let mut hub = mock.client(cache.path());
    hub.offline = true;
    assert_refused(hub.resolve(NAME, &()), "not wholly in the cache");
    hub.offline = false;
    assert!(open(hub.resolve(NAME, &()).unwrap()).unwrap().has_chat_template());
    assert_same_file(&snapshot, folder.path(), "additional_chat_templates/tool_use.jinja");
    assert!(mock.requests().iter().all(|request| !request.path().ends_with(WEIGHTS)));

    // Not every client records which files a model lacks.
    fs::remove_dir_all(in_cache(&cache, ".no_exist")).unwrap();
    hub.offline = true;
    assert_eq!(hub.resolve(NAME, &()).unwrap(), snapshot);
}

#[test]
fn a_mirrors_404_is_remembered_and_a_proxys_page_is_not() {
    for (content_type, is_remembered) in [("text/plain", true), ("text/html; charset=utf-8", false)] {
        let (folder, cache) = (Case::byte_level("llama").save(), tempdir().unwrap());
        let blocking = MockHub::serve(folder.path(), move |request, reply| {
            if request.path().ends_with("tokenizer_config.json") {
                *reply = Reply::new(404, &[("content-type", content_type)], b"Not found");
            }
        });
        blocking.client(cache.path()).resolve(NAME, &()).unwrap();
        let mock = MockHub::serve(folder.path(), |_, _| {});
        let tokenizer = open(mock.client(cache.path()).resolve(NAME, &()).unwrap()).unwrap();
        assert_eq!([mock.requests().is_empty(), !tokenizer.has_chat_template()], [is_remembered; 2]);
    }
}

#[test]
fn the_token_follows_a_redirect_only_to_the_same_host_and_port() {
    let (folder, cache) = folders();
    let storage = MockHub::serve(folder.path(), |_, _| {});
    let elsewhere = storage.url.clone();
    let mock = MockHub::serve(folder.path(), move |request, reply| {
        let host = request.0.split_once("host: ").unwrap().1.split(' ').next().unwrap();
        let location = match request.path() {
            path if path.starts_with("/moved") => return,
            path if path.ends_with(WEIGHTS) => format!("{elsewhere}{path}"),
            path if path.ends_with("config.json") => format!("http://{host}/moved{path}"),
            path => format!("/moved{path}"),
        };
        *reply = Reply::new(302, &[("location", &location)], b"Found");
    });
    assert_same_file(&mock.client(cache.path()).resolve(NAME, &()).unwrap(), folder.path(), WEIGHTS);
    let has_token = |request: &Request| request.0.contains("Bearer secret");
    assert!(mock.requests().iter().all(has_token));
    assert_eq!(Vec::from_iter(storage.requests().iter().map(has_token)), [false, false]);

    let circle = MockHub::serve(folder.path(), |_, reply| *reply = Reply::new(307, &[("location", "again")], b""));
    assert_refused(circle.client(tempdir().unwrap().path()).resolve(NAME, &()), "redirects more than");
}

#[test]
fn a_password_in_the_endpoint_is_sent_and_never_printed() {
    let (folder, cache) = folders();
    let mock = MockHub::serve(folder.path(), |_, reply| reply.status = 418);
    let mut hub = mock.client(cache.path());
    for endpoint in [&mock.url.replace("//", "//me:hunter2@"), "http://me:hunter2@bad host", "me:hunter2@nowhere"] {
        hub.endpoint = endpoint.into();
        assert!(!hub.resolve(NAME, &()).unwrap_err().to_string().contains("hunter2"));
    }
    assert!(mock.requests()[0].0.contains("Basic bWU6aHVudGVyMg=="));
}

#[test]
fn an_unknown_or_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let (folder, cache) = (Tiny::new("mamba", 128).save(1), tempdir().unwrap());
    let mock = MockHub::serve(folder.path(), |_, _| {});
    let hub = mock.client(cache.path());
    assert_refused(hub.resolve("owner/other", &()), "the name is wrong");
    assert_refused(hub.resolve(format!("{NAME}@v9"), &()), "no such revision");
    assert_refused(hub.resolve(format!("{NAME}:q8_0"), &()), "no GGUF files");
    assert_refused(hub.resolve(format!("{NAME}@refs/pr/1"), &()), "\"mamba\"");
    assert!(mock.requests().iter().all(|request| !request.path().ends_with(WEIGHTS)));
}

#[test]
fn a_quant_picks_among_gguf_files() {
    let (folder, cache) = (tempdir().unwrap(), tempdir().unwrap());
    let names = "m-Q4_K_M m-BF16 m-F16 mmproj-F16 m-Q8_0-00001-of-00002 m-Q8_0-00002-of-00002 m-Q2_K m-UD-Q2_K";
    names.split(' ').for_each(|name| fs::write(folder.path().join(format!("{name}.gguf")), name).unwrap());
    let mock = MockHub::serve(folder.path(), |_, _| {});
    let mut hub = mock.client(cache.path());
    assert_refused(hub.resolve(format!("{NAME}:q5_0"), &()), "its files are m-BF16, m-F16");
    assert_refused(hub.resolve(format!("{NAME}:q2_k"), &()), "any of m-Q2_K, m-UD-Q2_K");
    for offline in [false, true] {
        hub.offline = offline;
        for (suffix, expected) in [(":f16", "m-F16"), ("", "m-Q4_K_M"), (":Q8_0@refs/pr/1", "m-Q8_0-00001-of-00002")] {
            assert_eq!(fs::read_to_string(hub.resolve(format!("{NAME}{suffix}"), &()).unwrap()).unwrap(), expected);
        }
    }
    assert_eq!(fs::read_dir(in_cache(&cache, "blobs")).unwrap().count(), 4);
}

#[test]
fn a_repositorys_only_gguf_file_needs_no_quant() {
    let (folder, cache) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(folder.path().join("model.gguf"), "weights").unwrap();
    let mut hub = MockHub::serve(folder.path(), |_, _| {}).client(cache.path());
    for offline in [false, true] {
        hub.offline = offline;
        assert_eq!(fs::read_to_string(hub.resolve(NAME, &()).unwrap()).unwrap(), "weights");
    }
}

#[test]
fn no_network_and_a_missing_file_are_told_apart() {
    let (folder, cache) = folders();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut hub = MockHub::serve(folder.path(), |_, _| {}).client(cache.path());
    hub.endpoint = format!("http://{}", silent.local_addr().unwrap());
    hub.timeout = Duration::from_millis(100);
    assert_refused(hub.resolve(NAME, &()), "no network connection");
    for missing in ["model.gguf", "models/model.GGUF", "src/absent", "../model", "a/b/c", "/model", "a/b@../c"] {
        assert_refused(hub.resolve(missing, &()), "no such file");
    }
    hub.offline = true;
    assert_refused(hub.resolve(NAME, &()), "HF_HUB_OFFLINE");
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON"]
fn huggingface_hub_and_we_use_each_others_cache() {
    const SCRIPT: &str = "
import sys, huggingface_hub as hub
name, ours, theirs = sys.argv[1:]
assert open(hub.hf_hub_download(name, 'additional_chat_templates/tool_use.jinja', cache_dir=ours, local_files_only=True)).read() == 'tools'
assert hub.try_to_load_from_cache(name, 'added_tokens.json', cache_dir=ours) is hub._CACHED_NO_EXIST
assert not hub.scan_cache_dir(ours).warnings
for file in ['config.json', 'tokenizer.json', 'model.safetensors']:
    hub.hf_hub_download(name, file, cache_dir=theirs)
";
    let ((folder, ours), theirs) = (folders(), tempdir().unwrap());
    let mock = MockHub::serve(folder.path(), |_, _| {});
    mock.client(ours.path()).resolve(NAME, &()).unwrap();
    let mut script = python();
    script.args(["-c", SCRIPT, NAME]).args([ours.path(), theirs.path()]).env("HF_ENDPOINT", &mock.url);
    assert!(script.env("HF_HUB_OFFLINE", "0").env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").status().unwrap().success());

    mock.requests();
    assert!(open(mock.client(theirs.path()).resolve(NAME, &()).unwrap()).unwrap().has_chat_template());
    assert!(mock.requests().iter().all(|request| !request.path().ends_with(WEIGHTS)));
}
