//! Each family against llama.cpp, in both directions. Its converter reorders and shifts some tensors, so a round trip
//! of lowbit's own would prove nothing.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use lowbit_formats::gguf;
use lowbit_model::{Checkpoint, Chunks, LoadOptions, Model, QuantizeOptions, perplexity_against, quantize};

use crate::families::{FAMILIES, Family, TOKENS, for_each_family, write};
use crate::forward::assert_close;

const CONVERTED: &str = "converted.gguf";

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, and llama.cpp's source in LOWBIT_TEST_LLAMA_SOURCE"]
fn lowbit_runs_the_files_of_its_converter() {
    assert!(FAMILIES.iter().any(|family| family.dir.join(CONVERTED).exists()), "nothing was converted");
    for_each_family(|family| {
        let converted = family.dir.join(CONVERTED);
        if !converted.exists() {
            return;
        }
        // The converter leaves out the rows of Gemma 3's embedding that no token has.
        let vocab = gguf::open(&converted).unwrap().tensor("token_embd.weight").unwrap().shape()[0];
        let expected = Vec::from_iter(family.rows().flat_map(|row| &row[..vocab]).copied());
        assert_close(&family.run(&converted, 200), &expected, 1e-5, &family.name);

        let scratch = tempfile::tempdir().unwrap();
        let again = scratch.path().join("again.gguf");
        write(&converted, "f32", None, &again).unwrap();
        assert_close(&family.run(&again, 200), &expected, 1e-5, &format!("{}, converted again", family.name));
    });
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, and llama.cpp's programs in LOWBIT_TEST_LLAMA_BIN"]
fn it_runs_the_files_of_lowbit_unless_lowbit_warns() {
    for_each_family(|family| {
        let scratch = tempfile::tempdir().unwrap();
        let file = scratch.path().join("model.gguf");
        if !family.fits_gguf() {
            return;
        }
        let caveats = write(&family.dir, "f32", None, &file).unwrap().caveats;
        if caveats.iter().any(|caveat| caveat.starts_with("llama.cpp will")) {
            let expected = ["gemma3", "gpt_oss", "lfm2-biases", "lfm2_moe-scaled", "qwen3_5-odd"];
            return assert!(expected.contains(&&family.name[..]) || family.name.ends_with("window"), "{caveats:?}");
        }
        let file = if family.name.contains("moe") { in_parts(&file) } else { file };
        // It saves 16 bits of each, its GELU is a table in f16, and it rounds what meets MXFP4 to 8 bits.
        let bound = if family.name.ends_with("mxfp4") { 2e-2 } else { 2e-3 };
        assert_it_gives(family, &file, &family.logits, bound);

        // It rounds what meets NVFP4 to 8 bits too. A scale that either program left out would be a factor of thousands.
        let scaled = scratch.path().join("nvfp4.gguf");
        write(&family.dir, "nvfp4", None, &scaled).unwrap();
        assert_it_gives(family, &scaled, &family.run(&scaled, TOKENS), 0.15);
    });
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, and llama.cpp's programs in LOWBIT_TEST_LLAMA_BIN"]
fn it_measures_the_same_divergence() {
    let family = FAMILIES.iter().find(|family| family.name == "qwen3-yarn").unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let [base, quantized, model, saved] =
        ["base.gguf", "q.gguf", "model.gguf", "saved"].map(|it| scratch.path().join(it));
    write(&family.dir, "f32", None, &base).unwrap();
    write(&family.dir, "q4_0", None, &quantized).unwrap();
    // In f32 again, so that neither program rounds the activations.
    write(&quantized, "f32", None, &model).unwrap();
    llama_perplexity(family, &base, &saved, &[]);
    // The program exits without waiting for the thread that prints, so on a busy machine its report may lack its end.
    let mut reports = (0..100).map(|_| llama_perplexity(family, &model, &saved, &["--kl-divergence"]));
    let report = reports.find(|report| report.contains("Same top p:")).expect("no report is whole");
    let figure = |label: &str| -> f64 {
        let line = report.lines().find_map(|line| line.split_once(label)).expect(&report).1;
        line.split_whitespace().next().unwrap().parse().unwrap()
    };

    let stream = lowbit::Device::cpu().stream().unwrap();
    let [base, model] = [base, model].map(|path| Checkpoint::open(path).unwrap());
    let text = fs::read_to_string(family.dir.join("text.txt")).unwrap();
    let chunks = Chunks::new(&model.tokenizer().unwrap(), &text, TOKENS, Some(1)).unwrap();
    let models = [base, model].map(|it| Model::load(&stream, &it, LoadOptions::default(), &()).unwrap());
    let [mut base, mut model] = models.each_ref().map(|model| model.session(&stream).unwrap());
    let (perplexity, divergence) = perplexity_against(&mut model, &mut base, &chunks, &()).unwrap();
    for (label, ours) in [
        ("Mean PPL(Q)                   :", perplexity.value),
        ("Mean    KLD:", divergence.kl),
        ("99.0%   KLD:", divergence.kl_p99),
        ("Same top p:", 100.0 * divergence.same_top),
    ] {
        assert_close(&[ours], &[figure(label)], 1e-2, label);
    }
}

/// Scores a chunk of the family's text, and gives the report. Log-probabilities go to `saved`, unless `flags` have them read.
fn llama_perplexity(family: &Family, file: &Path, saved: &Path, flags: &[&str]) -> String {
    let programs = env::var_os("LOWBIT_TEST_LLAMA_BIN").expect("no folder is named");
    let mut command = Command::new(Path::new(&programs).join("llama-perplexity"));
    command.arg("-m").arg(file).arg("-f").arg(family.dir.join("text.txt")).arg("--kl-divergence-base").arg(saved);
    command.args("-c 256 -b 256 --chunks 1 -ctk f32 -ctv f32 -fa off -t 1".split(' ')).args(flags);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}: {}", family.name, String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

fn assert_it_gives(family: &Family, file: &Path, logits: &[f64], bound: f64) {
    let saved = file.with_file_name("log-probs");
    llama_perplexity(family, file, &saved, &[]);

    // It scores the second half of the text. The first row has the logits after that half's first token.
    let vocab = logits.len() / TOKENS;
    let expected = logits.chunks(vocab).skip(TOKENS / 2).take(TOKENS / 2 - 1).flat_map(centred);
    let got = read_log_probs(&fs::read(saved).unwrap(), vocab);
    let got = Vec::from_iter(got.iter().flat_map(|row| centred(row)));
    assert_close(&got, &Vec::from_iter(expected), bound, &format!("{}, {}", family.name, file.display()));
}

/// Writes a file again in three or more parts, and gives the first.
fn in_parts(file: &Path) -> PathBuf {
    let options = QuantizeOptions::new("f32".parse().unwrap()).max_part_size(fs::metadata(file).unwrap().len() / 2);
    let report = quantize(&Checkpoint::open(file).unwrap(), options, file.with_file_name("part.gguf"), &()).unwrap();
    assert!(report.files.len() > 2);
    report.files[0].0.clone()
}

/// Logits and log-probabilities are the same once their mean is taken off.
fn centred(row: &[f64]) -> Vec<f64> {
    let mean = row.iter().sum::<f64>() / row.len() as f64;
    row.iter().map(|value| value - mean).collect()
}

/// The file has a magic word, three sizes and the tokens. Each row is then a scale, a minimum and an even number of codes.
fn read_log_probs(file: &[u8], vocab: usize) -> Vec<Vec<f64>> {
    let rows = file[8 + 4 * (3 + TOKENS)..].chunks(8 + 2 * vocab.next_multiple_of(2));
    let decode = |row: &[u8]| {
        let scale = f32::from_le_bytes(*row.first_chunk().unwrap());
        row[8..].as_chunks().0[..vocab]
            .iter()
            .map(|&code| f64::from(scale) * f64::from(u16::from_le_bytes(code)))
            .collect()
    };
    rows.map(decode).collect()
}
