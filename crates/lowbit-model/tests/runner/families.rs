//! A small random model of each family, against `transformers`. `families.py` makes them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

use lowbit::{Activations, DType, Device, Stream};
use lowbit_formats::imatrix::Imatrix;
use lowbit_formats::{Format, gguf, safetensors};
use lowbit_model::{
    Checkpoint, Chunks, Constraint, Engine, EngineOptions, LoadOptions, Model, QuantizeOptions, Quantized, Request,
    Result, log_sum_exp, quantize,
};

use crate::assert_refused;
use crate::engine::finish;
use crate::forward::{assert_close, error, logits};

/// The tokens of the text, which are also the context, and so decide LongRoPE's factors.
pub const TOKENS: usize = 256;

pub struct Family {
    pub name: String,
    pub dir: PathBuf,
    pub tokens: Vec<u32>,
    /// `[tokens, vocab]`.
    pub logits: Vec<f64>,
}

pub static FAMILIES: LazyLock<Vec<Family>> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("families");
    let mut python = Command::new(env::var_os("LOWBIT_TEST_PYTHON").expect("LOWBIT_TEST_PYTHON names no interpreter"));
    python.args(["-c", include_str!("families.py")]).arg(&root).args(env::var_os("LOWBIT_TEST_LLAMA_SOURCE"));
    assert!(python.status().unwrap().success());
    let mut dirs = Vec::from_iter(fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()));
    dirs.sort();
    dirs.into_iter().map(Family::read).collect()
});

/// Runs `check` on every family, each in a thread of its name.
pub fn for_each_family(check: impl Fn(&Family) + Sync) {
    assert!(!FAMILIES.is_empty());
    let at_once = thread::available_parallelism().unwrap().get();
    let mut failed = Vec::new();
    for families in FAMILIES.chunks(at_once) {
        thread::scope(|scope| {
            let start = |family: &'static Family| {
                thread::Builder::new().name(family.name.clone()).spawn_scoped(scope, || check(family)).unwrap()
            };
            let threads = Vec::from_iter(families.iter().map(|family| (&family.name, start(family))));
            failed.extend(threads.into_iter().filter_map(|(name, thread)| thread.join().is_err().then_some(name)));
        });
    }
    assert!(failed.is_empty(), "{failed:?}");
}

impl Family {
    fn read(dir: PathBuf) -> Self {
        let reference = safetensors::open(dir.join("reference/logits.safetensors")).unwrap();
        let [tokens, logits] = ["tokens", "logits"].map(|name| reference.tensor(name).unwrap().to_f32());
        Self {
            name: dir.file_name().unwrap().to_string_lossy().into(),
            dir,
            tokens: tokens.into_iter().map(|token| token as u32).collect(),
            logits: logits.into_iter().map(f64::from).collect(),
        }
    }

    pub fn rows(&self) -> std::slice::Chunks<'_, f64> {
        self.logits.chunks(self.logits.len() / TOKENS)
    }

    pub fn fits_gguf(&self) -> bool {
        self.name != "prosparse"
    }

    /// The logits of the model at `path`, on the CPU.
    pub fn run(&self, path: &Path, at_once: usize) -> Vec<f64> {
        let (model, stream) = load(path, "cpu", exact());
        logits(&mut model.session(&stream).unwrap(), &self.tokens, at_once)
    }

    /// Against the first rows of the reference.
    #[track_caller]
    pub fn assert_matches(&self, got: &[f64], bound: f64, what: &str) {
        assert_close(got, &self.logits[..got.len()], bound, &format!("{}, {what}", self.name));
    }

    fn imatrix(&self, path: &Path) -> Imatrix {
        let tokenizer = Checkpoint::open(&self.dir).unwrap().tokenizer().unwrap();
        let chunks = Chunks::new(&tokenizer, &fs::read_to_string(self.dir.join("text.txt")).unwrap(), 100, Some(2));
        let (model, stream) = load(path, "cpu", exact());
        model.imatrix(&stream, &chunks.unwrap(), &()).unwrap()
    }
}

fn exact() -> LoadOptions {
    LoadOptions::default().activations(Activations::Native).context(TOKENS)
}

fn load(path: &Path, device: &str, options: LoadOptions) -> (Model, Stream) {
    let stream = device.parse::<Device>().unwrap().stream().unwrap();
    (Model::load(&stream, &Checkpoint::open(path).unwrap(), options, &()).unwrap(), stream)
}

pub fn write(from: &Path, recipe: &str, imatrix: Option<&Imatrix>, out: &Path) -> Result<Quantized> {
    let options = QuantizeOptions::new(recipe.parse().unwrap());
    quantize(&Checkpoint::open(from)?, imatrix.map_or(options, |imatrix| options.imatrix(imatrix)), out, &())
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with transformers"]
fn cpu_in_one_pass_and_token_by_token_from_a_folder_and_from_gguf() {
    for_each_family(|family| {
        let is_multimodal = ["multimodal", "gemma4-small", "unified"].iter().any(|part| family.name.contains(part));
        assert_eq!(Checkpoint::open(&family.dir).unwrap().is_multimodal(), is_multimodal);
        family.assert_matches(&family.run(&family.dir, TOKENS), 1e-5, "in one pass");
        family.assert_matches(&family.run(&family.dir, 1), 1e-5, "token by token");

        let scratch = tempfile::tempdir().unwrap();
        let [first, second] = ["first.gguf", "second.gguf"].map(|name| scratch.path().join(name));
        if !family.fits_gguf() {
            return assert_refused(write(&family.dir, "f32", None, &first), "GGUF cannot state FATReLU");
        }
        write(&family.dir, "f32", None, &first).unwrap();
        family.assert_matches(&family.run(&first, 200), 1e-5, "from GGUF");
        write(&first, "f32", None, &second).unwrap();
        assert!(
            fs::read(first).unwrap() == fs::read(second).unwrap(),
            "{} changes in a second conversion",
            family.name
        );
    });
}

/// How close logits must be.
#[derive(Clone, Copy)]
enum Bound {
    Overall(f64),
    /// For three tokens in four. Rounding can send a token to another expert, which costs far more than the rounding.
    Mostly(f64),
}

impl Bound {
    /// Each token has `len` values.
    fn check(self, got: &[f64], expected: &[f64], len: usize, what: &str) {
        match self {
            Self::Overall(bound) => assert_close(got, &expected[..got.len()], bound, what),
            Self::Mostly(bound) => {
                let mut errors = Vec::from_iter(got.chunks(len).zip(expected.chunks(len)).map(|(a, b)| error(a, b)));
                errors.sort_by(f64::total_cmp);
                assert!(
                    errors[errors.len() * 3 / 4] <= bound && errors[errors.len() - 1].is_finite(),
                    "{what}: {errors:?}"
                );
            }
        }
    }
}

/// Allows only the next token of a text.
struct Follow(std::vec::IntoIter<u32>);

impl Constraint for Follow {
    fn allow(&mut self, mask: &mut [u32]) -> Result<()> {
        let token = self.0.as_slice()[0];
        mask[token as usize / 32] = 1 << (token % 32);
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        self.0.next();
        Ok(())
    }
}

/// Sequences that are at different places in the text share steps, in a cache that cannot hold them all. They take
/// over each other's pages, and are preempted.
fn in_a_batch(family: &Family, model: &Model, stream: &Stream, bound: Bound) {
    let options = EngineOptions::default().parallel(4).cache_tokens(2 * TOKENS).step_tokens(90);
    let mut engine = Engine::new(model, stream, options).unwrap();
    let spans = [1..140, 60..135, 45..140, 100..140, 215..225, 3..40, 230..240, 150..160];
    let requests = spans.clone().map(|span| {
        let mut request = Request::new(family.tokens[..span.start].into(), span.len());
        request.constraint = Some(Box::new(Follow(Vec::from(&family.tokens[span]).into_iter())));
        request.alternatives = Request::MAX_ALTERNATIVES;
        request
    });
    let replies = finish(&mut engine, requests);
    for (reply, span) in replies.iter().zip(spans) {
        assert_eq!(reply.ids(), family.tokens[span.clone()]);
        let (mut got, mut expected) = (Vec::new(), Vec::new());
        for (token, row) in reply.tokens.iter().zip(family.rows().skip(span.start - 1)) {
            let log_total = log_sum_exp(&Vec::from_iter(row.iter().map(|&logit| logit as f32)));
            got.extend(token.alternatives.iter().map(|&(_, log_prob)| f64::from(log_prob) + log_total));
            expected.extend(token.alternatives.iter().map(|&(id, _)| row[id as usize]));
        }
        let what = format!("{} in a batch, tokens {span:?}", family.name);
        bound.check(&got, &expected, Request::MAX_ALTERNATIVES, &what);
    }
    assert!(replies.iter().any(|reply| reply.cached_tokens > 0), "{} takes nothing over", family.name);
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with transformers"]
fn cpu_in_a_batch() {
    for_each_family(|family| {
        let (model, stream) = load(&family.dir, "cpu", exact());
        in_a_batch(family, &model, &stream, Bound::Overall(1e-5));
    });
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with transformers"]
fn cpu_an_importance_matrix_is_the_same_from_a_folder_and_from_gguf() {
    for_each_family(|family| {
        if !family.fits_gguf() {
            return;
        }
        let scratch = tempfile::tempdir().unwrap();
        let file = scratch.path().join("model.gguf");
        write(&family.dir, "f32", None, &file).unwrap();
        let [of_folder, of_file] = [&family.dir, &file].map(|path| family.imatrix(path));
        for name in of_file.tensors() {
            let [a, b] =
                [&of_folder, &of_file].map(|all| Vec::from_iter(all.get(name).unwrap().iter().map(|&x| x.into())));
            assert_close(&a, &b, 1e-4, name);
        }
        let report = write(&family.dir, "q8_0", Some(&of_folder), &file).unwrap();
        assert_eq!(report.without_importance, [""; 0], "{}", family.name);
        family.assert_matches(&family.run(&file, 200), 0.15, "in q8_0");
        if family.name == "gpt_oss-mxfp4" {
            assert_eq!(gguf::open(file).unwrap().tensor("blk.2.ffn_up_exps.weight").unwrap().format(), Format::Mxfp4);
        }
    });
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with transformers"]
fn cpu_the_first_layer_alone_makes_a_file_that_runs() {
    for_each_family(|family| {
        let mut checkpoint = Checkpoint::open(&family.dir).unwrap();
        if let Err(error) = checkpoint.keep_layers(1) {
            return assert_refused(Err::<(), _>(error), "layers share tensors");
        }
        if family.fits_gguf() {
            let scratch = tempfile::tempdir().unwrap();
            let (file, stream) = (scratch.path().join("model.gguf"), Device::cpu().stream().unwrap());
            quantize(&checkpoint, QuantizeOptions::new("f32".parse().unwrap()), &file, &()).unwrap();
            let model = Model::load(&stream, &checkpoint, exact(), &()).unwrap();
            let expected = logits(&mut model.session(&stream).unwrap(), &family.tokens, 200);
            assert_close(&family.run(&file, 200), &expected, 1e-5, &family.name);
        }
    });
}

/// A module's rows, columns or rotation in the wrong order would leave nothing of the logits, and a conversion to GGUF
/// must keep whatever the folder computes.
#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with transformers"]
fn cpu_from_paroquant_and_awq_folders() {
    for_each_family(|family| {
        let imatrix = family.imatrix(&family.dir);
        for (recipe, bound) in [("paro5", 0.35), ("int4", 0.6)] {
            let scratch = tempfile::tempdir().unwrap();
            let [folder, file] = ["folder", "model.gguf"].map(|name| scratch.path().join(name));
            let written = write(&family.dir, recipe, Some(&imatrix), &folder);
            if family.name == "gpt_oss-mxfp4" {
                return assert_refused(written, "unquantized");
            }
            written.unwrap();
            let quantized = family.run(&folder, 250);
            family.assert_matches(&quantized, bound, recipe);
            if family.fits_gguf() {
                write(&folder, "f32", None, &file).unwrap();
                assert_close(&family.run(&file, 250), &quantized, 1e-4, &format!("{} from {recipe}", family.name));
            }
            if family.name == "qwen3_5-multimodal" {
                let kept = safetensors::open(&folder).unwrap();
                assert!(
                    ["mtp.", "model.visual."].iter().all(|part| kept.tensors().any(|it| it.name().starts_with(part)))
                );
            }
        }
    });
}

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON, with transformers, and takes minutes"]
fn simulated_gpus() {
    for_each_family(|family| {
        let device = if family.name.contains("moe") { "sim:gfx1201" } else { "sim:sm_80" };
        let (model, stream) = load(&family.dir, device, exact().dtype(DType::F16));
        let got = logits(&mut model.session(&stream).unwrap(), &family.tokens[..43], 40);
        Bound::Mostly(1e-2).check(&got, &family.logits, model.config().vocab, &family.name);
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU, and LOWBIT_TEST_PYTHON with transformers"]
fn cuda() {
    for_each_family(|family| {
        // A GPU rounds the weights of a block format to 16 bits, whatever the activations are.
        let in_f32 = Bound::Overall(if family.name.ends_with("mxfp4") { 5e-3 } else { 1e-4 });
        let is_bf16 = ["gemma", "granite"].iter().any(|start| family.name.starts_with(start));
        let (in_bf16, in_f16) = (Bound::Mostly(5e-2), Bound::Mostly(1e-2));
        let by_default = (exact(), if is_bf16 { in_bf16 } else { in_f16 });
        let also = family.name.starts_with("granite").then(|| (exact().dtype(DType::F16), in_f16));
        for (options, bound) in [(exact().dtype(DType::F32), in_f32), by_default].into_iter().chain(also) {
            let (model, stream) = load(&family.dir, "cuda:0", options);
            let got = logits(&mut model.session(&stream).unwrap(), &family.tokens, 200);
            bound.check(&got, &family.logits, model.config().vocab, &family.name);
            in_a_batch(family, &model, &stream, bound);
        }
    });
}
