//! Keeps a command's output from destroying a model, and from being left half written.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use lowbit_formats::{gguf, safetensors};
use lowbit_model::is_folder_member;

/// PyTorch saves a ZIP file, and before release 1.6 a pickle that starts with a long integer.
const PYTORCH_MAGICS: [&[u8; 4]; 2] = [b"PK\x03\x04", b"\x80\x02\x8a\x0a"];

/// What a command writes.
pub enum Output<'a> {
    Model,
    /// One part of a split model, all of whose parts are written.
    Part,
    Imatrix,
    /// The decoded tensors of this file.
    Dump(&'a gguf::File),
}

/// Refuses a path that cannot be written. It is quick, so it comes before a model is downloaded.
pub fn require_writable(path: &Path) -> Result<()> {
    let name = path.display();
    ensure!(folder_of(path).is_dir(), "{name}: there is no such folder to write it in");
    let names_a_folder = path.to_string_lossy().ends_with(std::path::is_separator);
    ensure!(path.is_file() || !(path.exists() || names_a_folder), "{name} is not a regular file");
    Ok(())
}

/// Refuses a path at which `output` would replace or hide one of the files that the command reads, under whatever
/// name, or would replace a model by a file of another kind.
pub fn require_harmless(path: &Path, output: Output, inputs: &[PathBuf]) -> Result<()> {
    let name = path.display();
    let is_same = |a: &Path, b: &Path| same_file::is_same_file(a, b).unwrap_or(false);
    // Opening a pipe to compare it would wait for a writer.
    let is_replaced = |input: &PathBuf| input.is_file() && is_same(input, path);
    ensure!(!inputs.iter().any(is_replaced), "{name} is one of the files that this command reads");
    let is_sibling = |input: &PathBuf| is_folder_member(input) && is_same(folder_of(input), folder_of(path));
    let joins_folder = is_folder_member(path) && inputs.iter().any(is_sibling);
    ensure!(!joins_folder, "{name} would be taken for one of the model's own files");
    if path.is_file() && is_model_of_another_kind(path, output) {
        bail!("{name} is a model, or part of one; delete it first if it should be replaced by a file of another kind");
    }
    Ok(())
}

fn is_model_of_another_kind(path: &Path, output: Output) -> bool {
    let mut magic = [0; 4];
    if File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_err() {
        return false;
    }
    if &magic == b"GGUF" {
        let is_imatrix = |file: gguf::File| file.metadata().get::<&str>("general.type").is_ok_and(|it| it == "imatrix");
        return match output {
            // A whole model in the place of one part would ruin the other parts.
            Output::Model => gguf::open(path).is_ok_and(|file| file.paths().len() > 1),
            Output::Part => false,
            Output::Imatrix | Output::Dump(_) => !gguf::open(path).is_ok_and(is_imatrix),
        };
    }
    if let Ok(weights) = safetensors::open(path) {
        // An earlier dump has GGUF's names, which no folder's weights have.
        return !matches!(output, Output::Dump(file) if file.tensors().any(|tensor| weights.contains(tensor.name())));
    }
    PYTORCH_MAGICS.contains(&&magic) || (is_folder_member(path) && folder_of(path).join("config.json").exists())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes Ctrl-C and `kill` remove what is half written before they end the process.
pub fn clean_up_on_signal() -> Result<()> {
    #[cfg(unix)]
    {
        use signal_hook::consts::{SIGINT, SIGTERM};
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
        std::thread::spawn(move || {
            for signal in signals.forever() {
                lowbit_formats::Partial::remove_all(|| drop(signal_hook::low_level::emulate_default_handler(signal)));
            }
        });
    }
    Ok(())
}
