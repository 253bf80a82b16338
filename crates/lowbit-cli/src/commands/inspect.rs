use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use lowbit_formats::gguf::{self, Metadata};
use lowbit_formats::{TensorData, safetensors};
use serde_json::{Map, json};

/// List a file's metadata and tensors
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a safetensors file or a Hugging Face folder
    file: PathBuf,
    /// Print one JSON object, with every value in full
    #[arg(long)]
    json: bool,
}

struct Contents<'a> {
    metadata: &'a Metadata,
    tensors: Vec<TensorData<'a>>,
    /// The name and type of each tensor that is in no format of weights.
    others: Vec<(&'a str, &'a str)>,
}

pub fn run(args: Args) -> Result<()> {
    let show = |contents: Contents| {
        let mut out = BufWriter::new(io::stdout().lock());
        if args.json { writeln!(out, "{}", contents.to_json()) } else { contents.write_table(&mut out) }?;
        Ok(out.flush()?)
    };
    let extension = args.file.extension().unwrap_or_default().to_ascii_lowercase();
    if args.file.is_dir() || extension == "safetensors" || extension == "json" {
        let file = safetensors::open(&args.file)?;
        let metadata = &Metadata::new();
        show(Contents { metadata, tensors: file.tensors().collect(), others: file.other_tensors().collect() })
    } else {
        let file = gguf::open(&args.file)?;
        show(Contents {
            metadata: file.metadata(),
            tensors: file.tensors().collect(),
            others: file.other_tensors().collect(),
        })
    }
}

#[derive(Default)]
struct Totals {
    tensors: usize,
    weights: usize,
    bytes: usize,
}

impl Totals {
    fn add(&mut self, tensor: &TensorData) {
        self.tensors += 1;
        self.weights += tensor.shape().iter().product::<usize>();
        self.bytes += tensor.bytes().len();
    }

    fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.weights.max(1) as f64
    }
}

impl Contents<'_> {
    fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.tensors.iter().for_each(|tensor| totals.add(tensor));
        totals
    }

    fn to_json(&self) -> serde_json::Value {
        let metadata: Map<_, _> = self.metadata.iter().map(|(key, value)| (key.into(), value.to_json())).collect();
        let tensors = (self.tensors.iter())
            .map(|t| (t.name(), t.format().name(), t.shape(), t.bytes().len()))
            .map(|(name, format, shape, bytes)| json!({ "name": name, "format": format, "shape": shape, "bytes": bytes }))
            .chain(self.others.iter().map(|(name, kind)| json!({ "name": name, "format": kind })));
        let totals = self.totals();
        json!({
            "metadata": metadata,
            "tensors": Vec::from_iter(tensors),
            "weights": totals.weights,
            "bytes": totals.bytes,
            "bits_per_weight": totals.bits_per_weight(),
            "uncounted_tensors": self.others.len(),
        })
    }

    fn write_table(&self, out: &mut impl Write) -> io::Result<()> {
        for (key, value) in self.metadata.iter() {
            writeln!(out, "{:<44} {}", one_line(key), one_line(&value.to_string()))?;
        }
        if !self.metadata.is_empty() {
            writeln!(out)?;
        }
        let mut by_format = BTreeMap::<_, Totals>::new();
        for tensor in &self.tensors {
            writeln!(out, "{:<44} {:<8} {:?}", one_line(tensor.name()), tensor.format().name(), tensor.shape())?;
            by_format.entry(tensor.format().name()).or_default().add(tensor);
        }
        for (name, kind) in &self.others {
            writeln!(out, "{:<44} {kind}", one_line(name))?;
        }
        writeln!(out, "\n{:<8} {:>8} {:>14} {:>12} {:>6}", "format", "tensors", "weights", "size", "bits")?;
        for (format, totals) in by_format.into_iter().chain([("all", self.totals())]) {
            let size = HumanBytes(totals.bytes as u64).to_string();
            let bits = totals.bits_per_weight();
            writeln!(out, "{format:<8} {:>8} {:>14} {size:>12} {bits:>6.2}", totals.tensors, totals.weights)?;
        }
        if !self.others.is_empty() {
            writeln!(out, "These totals leave out the {} tensors that are listed without a shape.", self.others.len())?;
        }
        Ok(())
    }
}

/// The start of `text`, with nothing in it that a terminal would act on.
fn one_line(text: &str) -> String {
    const SHOWN: usize = 72;
    let visible = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    let mut line: String = text.chars().take(SHOWN).map(visible).collect();
    if text.chars().nth(SHOWN).is_some() {
        line.push('…');
    }
    line
}
