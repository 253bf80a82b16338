//! lowbit and llama.cpp on the CPU, in turn on the same files and threads. `peers/engine.rs` says what each one does.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::Duration;

use super::{build_ours, build_theirs, root, target};
use crate::shell::{Result, run};

const PROMPT: usize = 128;
const STEPS: usize = 32;
/// Long enough for the threads of the side that ran last to stop spinning.
const PAUSE: Duration = Duration::from_millis(30);

struct Options {
    json: bool,
    /// Zero leaves the choice to lowbit.
    threads: usize,
    rounds: usize,
    chunks: usize,
    text: PathBuf,
    models: Vec<PathBuf>,
}

/// Each pair has lowbit's figure and then llama.cpp's.
struct Comparison {
    threads: usize,
    /// The bytes of weights that a step reads.
    step_bytes: f64,
    prefill: Speeds,
    decode: Speeds,
    peak_bytes: [f64; 2],
    perplexity: Option<[f64; 2]>,
}

/// Medians over the rounds.
struct Speeds {
    tokens_per_s: [f64; 2],
    ratio: f64,
}

pub fn compare_models(args: &[&str]) -> Result<()> {
    let options = Options::parse(args, &root())?;
    run(&mut build_ours("peer-lowbit")?)?;
    run(&mut build_theirs("peer-llama-cpp")?)?;
    let programs = [target()?.join("release/peer-lowbit"), target()?.join("llama-cpp/release/peer-llama-cpp")];
    for model in &options.models {
        let name = model.file_name().unwrap_or_default().to_string_lossy();
        let comparison = compare(&programs, model, &options).map_err(|error| format!("{name}: {error}"))?;
        let report = if options.json { comparison.json(&name) } else { comparison.table(&name) };
        writeln!(std::io::stdout(), "{report}")?;
    }
    Ok(())
}

impl Options {
    fn parse(args: &[&str], root: &Path) -> Result<Self> {
        let text = root.join("LICENSE-APACHE");
        let mut options = Self { json: false, threads: 0, rounds: 7, chunks: 4, text, models: Vec::new() };
        let mut args = args.iter().copied();
        let file = |path: &str| {
            if Path::new(path).is_file() { Ok(PathBuf::from(path)) } else { Err(format!("{path}: no such file")) }
        };
        while let Some(arg) = args.next() {
            let mut value = || args.next().ok_or(format!("{arg} needs a value"));
            let mut number = |least: usize| {
                let number = value()?.parse().ok().filter(|&number| number >= least);
                number.ok_or(format!("{arg} takes a whole number from {least} up"))
            };
            match arg {
                "--json" => options.json = true,
                "--threads" => options.threads = number(1)?,
                "--rounds" => options.rounds = number(1)?,
                "--chunks" => options.chunks = number(0)?,
                "--text" => options.text = file(value()?)?,
                _ if arg.starts_with('-') => return Err(format!("unknown option {arg}").into()),
                _ => options.models.push(file(arg)?),
            }
        }
        if options.models.is_empty() { Err("name at least one GGUF file".into()) } else { Ok(options) }
    }
}

fn compare([lowbit, llama]: &[PathBuf; 2], model: &Path, options: &Options) -> Result<Comparison> {
    let mut lowbit = Side::start("lowbit", lowbit, model, options.threads, &options.text)?;
    let [threads, step_bytes] = lowbit.answer()?;
    let mut sides = [lowbit, Side::start("llama.cpp", llama, model, threads as usize, &options.text)?];

    let mut rounds = Vec::new();
    for round in 0..=options.rounds {
        let mut seconds = [[0.0; 2]; 2];
        for side in [round % 2, 1 - round % 2] {
            thread::sleep(PAUSE);
            seconds[side] = sides[side].ask(&format!("time {PROMPT} {STEPS}"))?;
        }
        rounds.push(seconds);
    }
    // The first round pays for touching memory and starting threads.
    let speeds = |pass: usize, tokens: usize| Speeds {
        tokens_per_s: [0, 1].map(|side| median(rounds[1..].iter().map(|seconds| tokens as f64 / seconds[side][pass]))),
        ratio: median(rounds[1..].iter().map(|[ours, theirs]| theirs[pass] / ours[pass])),
    };
    let mut both =
        |request: &str| -> Result<_> { Ok([sides[0].ask::<1>(request)?[0], sides[1].ask::<1>(request)?[0]]) };
    Ok(Comparison {
        threads: threads as usize,
        step_bytes,
        prefill: speeds(0, PROMPT),
        decode: speeds(1, STEPS),
        peak_bytes: both("peak")?,
        perplexity: (options.chunks > 0).then(|| both(&format!("perplexity {}", options.chunks))).transpose()?,
    })
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2].midpoint(values[(values.len() - 1) / 2])
}

impl Comparison {
    /// For each measure: its name, its unit, both figures and their ratio.
    fn rows(&self) -> impl Iterator<Item = (&'static str, &'static str, [f64; 2], f64)> {
        let plain = |name, unit, pair: [f64; 2]| (name, unit, pair, pair[0] / pair[1]);
        let speeds = [("prefill", &self.prefill), ("decode", &self.decode)];
        (speeds.into_iter().map(|(name, speeds)| (name, "tokens/s", speeds.tokens_per_s, speeds.ratio)))
            .chain([plain("memory", "MiB", self.peak_bytes.map(|bytes| bytes / f64::from(1 << 20)))])
            .chain(self.perplexity.map(|pair| plain("perplexity", "", pair)))
    }

    fn decode_gb_per_s(&self) -> f64 {
        self.step_bytes * self.decode.tokens_per_s[0] / 1e9
    }

    fn table(&self, model: &str) -> String {
        let threads = self.threads;
        let rate = self.decode_gb_per_s();
        let mut table =
            format!("{model}, threads: {threads}\n{:20} {:>9} {:>9} {:>6}\n", "", "lowbit", "llama.cpp", "ratio");
        for (name, unit, [ours, theirs], ratio) in self.rows() {
            table += &format!("{name:11} {unit:8} {ours:9.2} {theirs:9.2} {ratio:6.3}\n");
        }
        table + &format!("lowbit's decode reads {rate:.1} GB/s of weights.\n")
    }

    fn json(&self, model: &str) -> String {
        let threads = self.threads;
        let rate = self.decode_gb_per_s();
        let model = serde_json::Value::from(model);
        let mut line = format!(r#"{{"model":{model},"threads":{threads},"decode_gb_per_s":{rate:.2}"#);
        for (name, _, [ours, theirs], ratio) in self.rows() {
            line += &format!(r#","{name}_lowbit":{ours:.4},"{name}_llama_cpp":{theirs:.4},"{name}_ratio":{ratio:.4}"#);
        }
        line + "}"
    }
}

/// A running side, which ends when its input is closed.
struct Side {
    name: &'static str,
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Side {
    fn start(name: &'static str, program: &Path, model: &Path, threads: usize, text: &Path) -> Result<Self> {
        let mut command = Command::new(program);
        command.arg(model).arg(threads.to_string()).arg(text);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(Self { name, process, answers })
    }

    fn ask<const N: usize>(&mut self, request: &str) -> Result<[f64; N]> {
        // A side that has failed is found out by its missing answer.
        let _ = writeln!(self.process.stdin.as_ref().expect("it is piped"), "{request}");
        self.answer()
    }

    fn answer<const N: usize>(&mut self) -> Result<[f64; N]> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let numbers = line.split_whitespace().flat_map(str::parse).filter(|number: &f64| number.is_finite());
        Vec::from_iter(numbers).try_into().map_err(|_| format!("{} failed, and answered {line:?}", self.name).into())
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_median_ignores_the_extremes() {
        assert_eq!(median([9.0, 1.0, 2.0].into_iter()), 2.0);
        assert_eq!(median([9.0, 1.0, 3.0, 2.0].into_iter()), 2.5);
    }

    #[test]
    fn a_name_stays_text_in_json() {
        let speeds = || Speeds { tokens_per_s: [2.0, 1.0], ratio: 2.0 };
        let comparison = Comparison {
            threads: 2,
            step_bytes: 1e9,
            prefill: speeds(),
            decode: speeds(),
            peak_bytes: [1e6; 2],
            perplexity: None,
        };
        let name = "a\"b\\\né";
        let line: serde_json::Value = serde_json::from_str(&comparison.json(name)).unwrap();
        assert_eq!(line["model"], name);
        assert_eq!(line["decode_ratio"], 2.0);
    }

    #[test]
    fn bad_arguments_are_named() {
        let error = |args: &[&str]| Options::parse(args, Path::new(".")).err().expect("an error").to_string();
        assert_eq!(error(&["--rounds", "0"]), "--rounds takes a whole number from 1 up");
        assert_eq!(error(&["missing.gguf"]), "missing.gguf: no such file");
        assert_eq!(error(&["--json"]), "name at least one GGUF file");
    }
}
