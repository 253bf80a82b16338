//! Arguments that several commands share.

use std::path::Path;

use anyhow::{Result, ensure};
use lowbit_model::{Checkpoint, Hub};

use crate::progress::Bar;

/// Opens a GGUF file, a Hugging Face folder or a model on the hub.
pub fn open_model(model: &Path) -> Result<Checkpoint> {
    Ok(Checkpoint::open(Hub::from_env().resolve(model, &Bar::default())?)?)
}

/// A conversion loses precision or metadata, so it never replaces its own input.
pub fn refuse_overwriting(input: &Path, output: &Path) -> Result<()> {
    let same = matches!((input.canonicalize(), output.canonicalize()), (Ok(a), Ok(b)) if a == b);
    ensure!(!same, "{} is both the input and the output", output.display());
    Ok(())
}
