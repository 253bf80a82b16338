//! Formats that the user gives to some of the matrices.

use std::str::FromStr;

use glob::Pattern;
use lowbit_formats::Format;

use crate::checkpoint::Entry;
use crate::schema::Role;
use crate::{Checkpoint, Error, Result};

/// A format for the matrices whose GGUF names match a glob. It is parsed from `GLOB=TYPE`, as in `blk.*.attn_v=q8_0`.
///
/// The glob has `*`, `?` and `[0-9]`, and covers a whole name, with or without its `.weight`. Norms, biases and routers
/// never match.
#[derive(Clone, Debug)]
pub struct TensorType {
    glob: Pattern,
    format: Format,
}

impl TensorType {
    fn matches(&self, checkpoint: &Checkpoint, entry: &Entry) -> bool {
        let name = checkpoint.gguf_name(&entry.slot);
        let is_matrix = !matches!(entry.slot.role, Role::Vector | Role::Router);
        is_matrix && (self.glob.matches(&name) || self.glob.matches(name.trim_end_matches(".weight")))
    }
}

impl FromStr for TensorType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = |cause: String| Error::Argument(format!("{text:?} is no GLOB=TYPE: {cause}"));
        let (glob, format) = text.rsplit_once('=').ok_or_else(|| refusal("it has no =".into()))?;
        let format: Format = format.parse()?;
        if format.ggml_id().is_none() {
            return Err(Error::Argument(format!("GGUF has no type for {format}")));
        }
        Ok(Self { glob: Pattern::new(glob).map_err(|error| refusal(error.msg.into()))?, format })
    }
}

/// The format that `types` give to each entry, if any. One that decides nothing is a mistake, and so an error.
pub(super) fn assign(types: &[TensorType], checkpoint: &Checkpoint) -> Result<Vec<Option<Format>>> {
    let first_match = |entry| types.iter().position(|it| it.matches(checkpoint, entry));
    let deciders = Vec::from_iter(checkpoint.entries().iter().map(first_match));
    if let Some(idle) = (0..types.len()).find(|&index| !deciders.contains(&Some(index))) {
        let idle = &types[idle];
        let cause = match checkpoint.entries().iter().any(|entry| idle.matches(checkpoint, entry)) {
            true => "only matrices that an earlier one has matched",
            false => "no matrix; their names are GGUF's, such as blk.0.ffn_down.weight",
        };
        return Err(Error::Argument(format!("the glob {:?} matches {cause}", idle.glob.as_str())));
    }
    Ok(deciders.into_iter().map(|index| Some(types[index?].format)).collect())
}
