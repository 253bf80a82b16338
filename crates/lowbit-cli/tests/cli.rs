//! The command as a user meets it: output, status and messages.

#[allow(dead_code, reason = "the runner's own tests use the rest")]
#[path = "../../lowbit-model/tests/runner/tiny.rs"]
mod tiny;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use lowbit_formats::{gguf, safetensors};
use serde_json::Value;
use tempfile::TempDir;

use crate::tiny::Tiny;

const TEXT: &str = "One line of a text,\nand another line of it,\nand then a third line.\n";

/// A folder with a small model, its `q.gguf` and a `text.txt`.
fn workspace() -> TempDir {
    let dir = Tiny::new("llama", 128).save(1);
    fs::write(dir.path().join("text.txt"), TEXT).unwrap();
    let (report, _) = succeed(dir.path(), "quantize . q.gguf --type Q4_K_M");
    assert!(report.contains("bits a weight") && report.contains("2 × blk.*.attn_q.weight: q5_0 instead of q4_k"));
    dir
}

/// `lowbit` with these space-separated arguments, in `dir` and cut off from the hub.
fn lowbit(dir: &Path, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowbit"));
    command.current_dir(dir).args(args.split(' ')).env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", dir.join("cache"));
    command
}

/// Standard output and standard error.
fn succeed(dir: &Path, args: &str) -> (String, String) {
    let output = lowbit(dir, args).output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{args}: {log}");
    (out, log)
}

fn json(dir: &Path, args: &str) -> Value {
    serde_json::from_str(&succeed(dir, args).0).unwrap()
}

#[test]
fn run_prints_the_continuation_alone_and_the_seed_decides_it() {
    let dir = workspace();
    let run = |more: &str| succeed(dir.path(), &format!("run q.gguf --device CPU -p Once_upon_a_time -n 20 {more}"));
    let (text, log) = run("--temp 2 --seed 1");
    assert!(!text.contains("Once") && !text.contains("tokens/s") && log.contains("tokens/s"), "{text} {log}");
    assert_eq!(text, run("--temp 2 --seed 1").0);
    assert_ne!(text, run("--temp 2 --seed 2").0);

    let (raw, log) = run("--raw");
    assert!(log.contains("prompt 16 tokens"), "{log}");
    fs::write(dir.path().join("prompt.txt"), "\u{feff}Once_upon_a_time\r\n").unwrap();
    let prompt = fs::File::open(dir.path().join("prompt.txt")).unwrap();
    let piped = lowbit(dir.path(), "run . --quant q4_k_m --device cpu -n 20 --raw").stdin(prompt).output().unwrap();
    assert_eq!(piped.stdout, raw.as_bytes());
}

#[test]
fn run_stops_at_the_end_of_the_context() {
    let dir = workspace();
    let (_, log) = succeed(dir.path(), &format!("run q.gguf --device cpu --raw -p {}", "y".repeat(tiny::CONTEXT - 2)));
    assert!(log.contains("decode 2 tokens") && log.contains("end of the model's context"), "{log}");
}

#[test]
fn run_honours_its_settings() {
    let dir = workspace();
    let run = |more: &str| succeed(dir.path(), &format!("run q.gguf --device cpu --raw -p hello -n 40 {more}"));
    let (greedy, _) = run("--temp 0");
    for narrow in ["--top-k 1", "--min-p 1"] {
        assert_eq!(run(&format!("--temp 2 --seed 1 {narrow}")).0, greedy);
    }
    assert_ne!(run("--repeat-penalty 0.1").0, greedy);
    let (at, stop) = greedy.char_indices().find(|(_, c)| c.is_ascii_graphic()).unwrap();
    assert_eq!(run(&format!("--stop never --stop {stop}")).0, format!("{}\n", &greedy[..at]));
    let (_, log) = run("--ctx 8");
    assert!(log.contains("prompt 4 tokens") && log.contains("decode 4 tokens") && log.contains("context"), "{log}");
}

#[test]
fn a_warmed_folder_runs_a_model_with_no_compiler() {
    let dir = workspace();
    let run = |folder| {
        let mut command = lowbit(dir.path(), "run q.gguf --device sim:gfx942 --raw -p hello -n 3");
        command.env("LOWBIT_CACHE", folder).env("LOWBIT_CLANG", "absent").output().unwrap()
    };
    let cold = run("empty");
    assert!(!cold.status.success() && String::from_utf8_lossy(&cold.stderr).contains("lowbit warm"), "{cold:?}");
    assert!(succeed(dir.path(), "warm q.gguf --arch SIM:gfx942 --ctx 8 --out warm").0.contains("kernels for"));
    let warm = run("warm");
    assert!(warm.status.success() && !warm.stdout.is_empty(), "{warm:?}");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let dir = workspace();
    for args in ["run q.gguf --device cpu -p hello", "inspect q.gguf", "devices"] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = lowbit(dir.path(), args).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{args}: {output:?}");
    }
}

#[test]
fn perplexity_is_the_same_however_the_text_was_saved() {
    let dir = workspace();
    fs::write(dir.path().join("saved.txt"), format!("\u{feff}{}", TEXT.replace('\n', "\r\n"))).unwrap();
    let measure = |file| json(dir.path(), &format!("perplexity q.gguf --device cpu --text {file} --ctx 16 --json"));
    let clean = measure("text.txt");
    assert!(clean["perplexity"].as_f64().unwrap() > 1.0 && clean["tokens"] == 21, "{clean}");
    assert_eq!(clean, measure("saved.txt"));
}

#[test]
fn perplexity_against_a_base_grows_as_the_weights_get_coarser() {
    let dir = workspace();
    let command = "perplexity q.gguf --device cpu --text text.txt --ctx 16 --json";
    let measure = |more: &str| json(dir.path(), &format!("{command}{more}"));
    let itself = measure(" --against q.gguf");
    assert!(itself["kl"] == 0.0 && itself["kl_p99"] == 0.0 && itself["same_top"] == 1.0, "{itself}");
    assert_eq!(itself["perplexity"], measure("")["perplexity"]);

    let [fine, coarse] = ["q5_0", "q1_0"].map(|quant| measure(&format!(" --against q.gguf --quant {quant}")));
    let figure = |report: &serde_json::Value, key| report[key].as_f64().unwrap();
    assert!(0.0 < figure(&fine, "kl") && figure(&fine, "kl") < figure(&coarse, "kl"), "{fine} {coarse}");
    assert!(figure(&coarse, "kl") < figure(&coarse, "kl_p99") && figure(&coarse, "same_top") < 1.0, "{coarse}");
}

#[test]
fn the_saved_token_is_sent_however_it_was_saved_unless_that_is_turned_off() {
    let (dir, hub) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    fs::create_dir(dir.path().join("hf")).unwrap();
    let is_sent = |saved: &[u8], home: &str, disabled: &str| {
        fs::write(dir.path().join("hf/token"), saved).unwrap();
        let mut command = lowbit(dir.path(), "run owner/name --device cpu -p hi");
        for name in ["HF_HUB_OFFLINE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"] {
            command.env_remove(name);
        }
        command.env("HOME", dir.path()).env("HF_HOME", home).env("HF_HUB_DISABLE_IMPLICIT_TOKEN", disabled);
        command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap())).env("NO_PROXY", "*");
        let mut child = command.spawn().unwrap();
        let mut socket = hub.accept().unwrap().0;
        let lines = BufReader::new(&socket).lines().map(Result::unwrap);
        let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        std::io::Write::write_all(&mut socket, b"HTTP/1.1 401 -\r\n\r\n").unwrap();
        assert!(!child.wait().unwrap().success());
        request.iter().any(|line| line.ends_with(": Bearer hf_secret"))
    };
    let marked = "\u{feff}hf_secret\r\n";
    assert!(is_sent(b"hf_secret", "~/hf", "0"));
    assert!(is_sent(marked.as_bytes(), "$HOME/hf", ""));
    assert!(is_sent(&Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes)), "hf", ""));
    assert!(!is_sent(b"hf_secret", "~/hf", "True"));
}

#[test]
fn run_gives_the_template_a_system_message_and_settings() {
    let dir = Tiny::new("llama", 128).save(1);
    let template = "{{ raise_exception(messages | map(attribute='content') | join('/') ~ enable_thinking) }}";
    fs::write(dir.path().join("chat_template.jinja"), template).unwrap();
    let args = r#"run . --device cpu -p hi --system brief --chat-template-kwargs {"enable_thinking":false}"#;
    let log = String::from_utf8(lowbit(dir.path(), args).output().unwrap().stderr).unwrap();
    assert!(log.contains("brief/hiFalse"), "{log}");
}

#[test]
fn quantize_uses_the_matrix_that_imatrix_measures() {
    let dir = workspace();
    let (report, _) = succeed(dir.path(), "imatrix . --device cpu --text text.txt --ctx 16");
    assert_eq!(report, "imatrix.gguf: 15 tensors, measured on 3 chunks of 16 tokens\n");
    succeed(dir.path(), "quantize . weighed.gguf --type q4_k_m --imatrix imatrix.gguf");
    let files = ["q.gguf", "weighed.gguf"].map(|name| gguf::open(dir.path().join(name)).unwrap());
    let [plain, weighed] = files.map(|file| Vec::from_iter(file.tensors().flat_map(|it| it.bytes()).copied()));
    assert!(plain.len() == weighed.len() && plain != weighed);

    let sized = "quantize . sized.gguf --size 0.3M --imatrix imatrix.gguf --tensor-type *.attn_k=f16";
    let (planned, _) = succeed(dir.path(), &format!("{sized} --dry-run"));
    assert!(planned.lines().any(|line| line.starts_with("blk.1.attn_k.weight") && line.contains(" f16 ")), "{planned}");
    assert!(!dir.path().join("sized.gguf").exists() && planned.ends_with(&succeed(dir.path(), sized).0));
    let size = fs::metadata(dir.path().join("sized.gguf")).unwrap().len();
    assert!((290_000..=300_000).contains(&size) && planned.contains(&format!("{size} bytes")), "{planned}");

    let wider = Tiny::new("llama", 256).save(1);
    fs::copy(dir.path().join("imatrix.gguf"), wider.path().join("narrow.gguf")).unwrap();
    for recipe in ["q4_k_m", "paro4"] {
        let output = lowbit(wider.path(), &format!("quantize . out --type {recipe} --imatrix narrow.gguf")).output();
        let log = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(log.contains("narrow.gguf: the importance matrix is another model's: it has 128 values"), "{log}");
        assert!(!wider.path().join("out").exists());
    }
}

#[test]
fn inspect_and_dequantize_show_what_the_file_holds() {
    let dir = workspace();
    let listing = json(dir.path(), "inspect q.gguf --json");
    assert_eq!(listing["metadata"]["general.architecture"], "llama");
    assert_eq!(listing["tensors"][0]["shape"], serde_json::json!([tiny::VOCAB, 128]));
    assert!(succeed(dir.path(), "inspect model.safetensors").0.contains("model.norm.weight"));

    succeed(dir.path(), "dequantize q.gguf decoded.safetensors");
    let decoded = safetensors::open(dir.path().join("decoded.safetensors")).unwrap();
    assert_eq!(decoded.tensors().count(), listing["tensors"].as_array().unwrap().len());
    for tensor in gguf::open(dir.path().join("q.gguf")).unwrap().tensors() {
        let copy = decoded.tensor(tensor.name()).unwrap();
        assert!(copy.shape() == tensor.shape() && copy.to_f32() == tensor.to_f32(), "{}", tensor.name());
    }
}

#[test]
fn bad_input_ends_with_status_1_or_2_and_names_the_cause() {
    let dir = workspace();
    let whole = fs::read(dir.path().join("q.gguf")).unwrap();
    fs::write(dir.path().join("cut.gguf"), &whole[..whole.len() / 2]).unwrap();
    fs::create_dir(dir.path().join("other")).unwrap();
    fs::write(dir.path().join("other/config.json"), r#"{ "model_type": "mamba" }"#).unwrap();
    let long = format!("run q.gguf --raw -p {}", "x".repeat(tiny::CONTEXT + 1));
    for (args, status, cause) in [
        ("run missing.gguf -p hi", 1, "missing.gguf: no such file"),
        ("run owner/name -p hi", 1, "HF_HUB_OFFLINE"),
        ("run cut.gguf -p hi", 1, "cut.gguf"),
        ("run text.txt -p hi", 1, "GGUF"),
        ("run other -p hi", 1, "architecture \"mamba\""),
        (&long, 1, "701 tokens do not fit the context of 700"),
        ("run q.gguf", 1, "no prompt"),
        ("run q.gguf --raw --prompt=", 1, "empty"),
        ("run q.gguf -p hi --temp -1", 1, "temperature"),
        ("run q.gguf -p hi --top-p NaN", 1, "top-p"),
        ("run q.gguf -p hi -n many", 2, "many"),
        ("run q.gguf -p hi --quant q9", 2, "q4_k_m"),
        ("run q.gguf -p hi --dtype fp16", 2, "values: f32, f16, bf16]"),
        ("run q.gguf -p hi --kv-type q4_k", 2, "q4_0"),
        ("run q.gguf -p hi --ctx 99999", 1, "--ctx"),
        ("run q.gguf --raw -p hello --ctx 3", 1, "context of 3"),
        ("serve q.gguf --port 0 --parallel 0", 1, "at once"),
        ("serve q.gguf --port 0 --ctx 99999", 1, "context"),
        ("bench linear --layers 2", 1, "suite model"),
        ("bench rows model --shape 8x32", 1, "takes --shape"),
        ("bench matmul --format q4_k", 1, "takes --format"),
        ("run q.gguf -p hi --device tpu", 1, "unknown device"),
        ("run q.gguf -p hi --device cuda:999", 1, "cuda:999"),
        ("check --device cuda:0@sm_99", 1, "unknown GPU architecture"),
        ("check --device cuda:@sm_86", 1, "cuda:N@ARCH"),
        ("bench --report linear", 2, "--report"),
        ("bench --report --device sim:sm_80", 1, "benchmarks"),
        ("perplexity q.gguf --text missing.txt", 1, "missing.txt"),
        ("perplexity q.gguf --text q.gguf", 1, "UTF-8"),
        ("perplexity q.gguf --text text.txt", 1, "two chunks of 512"),
        ("perplexity q.gguf --text text.txt --ctx 0", 1, "at least"),
        ("perplexity q.gguf --text text.txt --ctx 9999", 1, "context of 700"),
        ("perplexity q.gguf --text text.txt --ctx 16 --against missing.gguf", 1, "--against"),
        ("quantize q.gguf nowhere/out.gguf --type q8_0", 1, "nowhere"),
        ("quantize q.gguf out.gguf --type q4_k_m --pure", 1, "not a recipe"),
        ("quantize q.gguf out.gguf --type int5", 1, "paro5"),
        ("quantize q.gguf out.gguf --type int4 --pure", 1, "without --pure"),
        ("quantize q.gguf out.gguf --type q4_0 --imatrix text.txt", 1, "importance matrix"),
        ("quantize q.gguf out.gguf --type q4_0 --layers 3", 1, "2 layers"),
        ("quantize q.gguf out.gguf", 2, "--type"),
        ("quantize q.gguf out.gguf --size 1G", 2, "--imatrix"),
        ("quantize q.gguf out.gguf --type q4_0 --tensor-type output", 2, "GLOB=TYPE"),
        ("quantize q.gguf out.gguf --type q4_0 --split-max-size 20K", 1, "token_embd"),
        ("quantize q.gguf out.gguf --type q4_0 --lora nowhere", 1, "adapter_config.json"),
        ("run q.gguf --device cpu -p a --lora nowhere", 1, "adapter_config.json"),
        ("dequantize cut.gguf out.safetensors", 1, "cut.gguf"),
        ("inspect missing.gguf", 1, "missing.gguf"),
    ] {
        let output = lowbit(dir.path(), args).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status) && log.contains(cause) && output.stdout.is_empty(),
            "{args}: {log}"
        );
    }
    let misplaced = lowbit(dir.path(), "run").arg("Why is that?").output().unwrap();
    assert!(String::from_utf8_lossy(&misplaced.stderr).contains("after -p"), "{misplaced:?}");
    assert!(!dir.path().join("out.gguf").exists() && !dir.path().join("out.safetensors").exists());
}

#[test]
fn check_counts_its_cases_and_fails_when_none_runs() {
    let here = Path::new(".");
    let (report, _) = succeed(here, "check --device cpu LINEAR/EDGE/identity scratch-under-a-graph");
    assert!(report.contains("ok      linear/edge/identity") && report.ends_with("1 passed, 0 failed, 1 skipped\n"));
    assert_eq!(succeed(here, "check --list linear/edge/ident").0, "linear/edge/identity\n");
    for (args, cause) in [("identity nonesuch", "no case matches `nonesuch`"), ("scratch-under", "none of these")] {
        let output = lowbit(here, &format!("check --device cpu {args}")).output().unwrap();
        assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause), "{args}");
    }
}

#[test]
fn bench_prints_a_checked_line_for_each_case() {
    let line = json(Path::new("."), "bench linear --device cpu --format Q4_K --tokens 3 --shape 64x256 --json");
    let case = ["op", "format", "activations", "m", "n", "k"].map(|key| line[key].to_string()).join(" ");
    assert_eq!(case, r#""linear" "q4_k" "int8" 3 64 256"#);
    assert!((1e-4..1.2e-2).contains(&line["err"].as_f64().unwrap()), "{line}");
    assert_eq!(line["bound"], 1.2e-2);
    assert!(["us", "gb_per_s", "share_of_limit"].iter().all(|key| line[key].as_f64().unwrap() > 0.0), "{line}");
}

#[test]
#[ignore = "needs the GPU that LOWBIT_TEST_DEVICE names; `cargo xtask test` runs it on a stand-in for ROCm"]
fn tune_saves_the_winners_that_it_prints() {
    let (dir, device) = (tempfile::tempdir().unwrap(), std::env::var("LOWBIT_TEST_DEVICE").unwrap());
    let winners = ["--format q8_0", "--matmul"].map(|cases| {
        let mut command = lowbit(dir.path(), &format!("tune --device {device} --tokens 1 --shape 16x32 {cases}"));
        let output = command.env("LOWBIT_CACHE", "kernels").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let table = String::from_utf8(output.stdout).unwrap();
        table.lines().nth(2).and_then(|row| row.split_whitespace().nth(6)).unwrap().to_owned()
    });
    let saved = fs::read_to_string(dir.path().join("kernels/tunings.txt")).unwrap();
    assert!(saved.contains(&format!("q8_0 bf16 1x16x32 = {}\n", winners[0])), "{saved}");
    assert!(saved.contains(&format!(" = {}\n", winners[1])), "{saved}");
}

/// Every file in `dir`, with its contents.
fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap_or_default())).collect()
}

#[test]
fn no_output_replaces_a_file_of_its_model_or_a_model_of_another_kind() {
    let (dir, blobs) = (workspace(), Tiny::new("llama", 128).save(2));
    // A folder of links, as in the hub's cache.
    fs::create_dir(dir.path().join("s")).unwrap();
    for blob in contents(blobs.path()).into_keys() {
        symlink(&blob, dir.path().join("s").join(blob.file_name().unwrap())).unwrap();
    }
    symlink("q.gguf", dir.path().join("link.gguf")).unwrap();
    fs::copy(dir.path().join("q.gguf"), dir.path().join("other.gguf")).unwrap();
    succeed(dir.path(), "quantize q.gguf p.gguf --type q8_0 --split-max-size 300K");
    fs::write(dir.path().join("old.bin"), b"\x80\x02\x8a\x0a\x6c\xfc").unwrap();
    fs::create_dir(dir.path().join("empty")).unwrap();
    symlink("empty", dir.path().join("link")).unwrap();
    let [reads, hides, kind] = ["files that this command reads", "one of the model's own files", "another kind"];
    let all = || [dir.path(), blobs.path(), &dir.path().join("s")].map(contents);
    let before = all();
    for (args, cause) in [
        ("quantize q.gguf ./q.gguf --type q8_0", reads),
        ("quantize q.gguf link.gguf --type q8_0", reads),
        ("quantize p-00001-of-00002.gguf p-00002-of-00002.gguf --type q8_0", reads),
        ("quantize p-00001-of-00002.gguf p.gguf --type q8_0 --split-max-size 300K", reads),
        ("quantize . model.safetensors --type q8_0", reads),
        ("quantize config.json model.safetensors --type q8_0", reads),
        ("quantize model.safetensors tokenizer.json --type q8_0", reads),
        ("quantize s/model-0.safetensors s/model-1.safetensors --type q8_0", reads),
        (&format!("quantize s {}/model-1.safetensors --type q8_0", blobs.path().display()), reads),
        ("quantize s s/model.safetensors --type q8_0", hides),
        ("quantize q.gguf model.safetensors --type q8_0", kind),
        ("quantize q.gguf s/config.json --type q8_0", kind),
        ("quantize q.gguf p-00002-of-00002.gguf --type q8_0", kind),
        ("quantize q.gguf old.bin --type q8_0", kind),
        ("quantize q.gguf new/ --type q8_0", "not a regular file"),
        ("quantize . link/ --type int4", "a name of its own"),
        ("imatrix q.gguf text.txt --text text.txt", reads),
        ("imatrix q.gguf other.gguf --text text.txt", kind),
        ("dequantize q.gguf link.gguf", reads),
        ("dequantize q.gguf other.gguf", kind),
        ("dequantize q.gguf s/model-0.safetensors", kind),
    ] {
        let output = lowbit(dir.path(), args).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && log.contains(cause), "{args}: {log}");
    }
    assert!(all() == before);
}

#[test]
fn an_output_replaces_one_of_its_kind_and_keeps_its_permissions() {
    let dir = workspace();
    for (args, name) in [
        ("quantize . out.gguf --type q8_0", "out.gguf"),
        ("imatrix q.gguf --device cpu --text text.txt --ctx 16", "imatrix.gguf"),
        ("dequantize q.gguf out.safetensors", "out.safetensors"),
    ] {
        let path = dir.path().join(name);
        succeed(dir.path(), args);
        fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        let first = fs::metadata(&path).unwrap().ino();
        succeed(dir.path(), args);
        let second = fs::metadata(&path).unwrap();
        assert!(second.ino() != first && second.mode() & 0o777 == 0o640, "{args}");
    }
}

#[test]
fn a_signal_leaves_no_partial_output() {
    let dir = Tiny::new("llama", 1024).save(1);
    let names = || Vec::from_iter(fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().file_name()));
    let before = names().len();
    for (recipe, signal, number) in [("iq2_xxs", "-INT", 2), ("paro4", "-TERM", 15)] {
        let mut child = lowbit(dir.path(), &format!("quantize . out --type {recipe}")).spawn().unwrap();
        while names().len() == before && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(number), "{recipe}");
        assert_eq!(names().len(), before, "{:?}", names());
    }
}

#[test]
fn a_tokenizer_on_which_its_crate_panics_gets_one_line() {
    let dir = workspace();
    let path = dir.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    tokenizer["pre_tokenizer"] = serde_json::json!({ "type": "FixedLength", "length": 0 });
    fs::write(path, tokenizer.to_string()).unwrap();
    let output = lowbit(dir.path(), "run . -p hi --device cpu").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && log.starts_with("error: tokenizer") && log.lines().count() == 1,
        "{log}"
    );
}

#[test]
fn a_closed_standard_error_does_not_stop_the_work() {
    let dir = workspace();
    for args in ["-vv run q.gguf --device sim:sm_80 --raw -p h -n 1", "quantize . coarse.gguf --type q2_k"] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = lowbit(dir.path(), args).stderr(writer).output().unwrap();
        assert!(output.status.success() && !output.stdout.is_empty(), "{args}: {output:?}");
    }
}

#[test]
fn a_type_is_a_mix_unless_it_is_pure_and_the_coarsest_ask_for_an_importance_matrix() {
    let dir = Tiny::new("llama", 256).save(1);
    for (arguments, embedding, warns) in
        [("Q4_K", "q6_k", false), ("q4_k --pure", "q4_k", false), ("q2_k", "q6_k", true)]
    {
        let (_, log) = succeed(dir.path(), &format!("quantize . out.gguf --type {arguments}"));
        assert_eq!(json(dir.path(), "inspect out.gguf --json")["tensors"][0]["format"], embedding, "{arguments}");
        assert_eq!(log.contains("lowbit imatrix"), warns, "{arguments}: {log}");
    }
    assert!(succeed(dir.path(), "run . --device cpu --quant q1_0 -p hi -n 1").1.contains("lowbit imatrix"));
}
