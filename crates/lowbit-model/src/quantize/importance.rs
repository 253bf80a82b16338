//! An importance matrix, held against a model.

use std::borrow::Cow;

use lowbit_formats::gguf::{Metadata, Value};
use lowbit_formats::imatrix::Imatrix;

use super::QuantizeOptions;
use crate::schema::Slot;
use crate::{Checkpoint, Error, Result};

/// The importance of a slot's columns, in GGUF's order. It may have been measured on a file that has the slot fused.
pub(super) fn measured<'a>(imatrix: &'a Imatrix, checkpoint: &Checkpoint, slot: &Slot) -> Option<&'a [f32]> {
    checkpoint.architecture().gguf_names(slot).iter().find_map(|way| imatrix.get(&way.name))
}

/// What the encoder of a slot is given.
pub(super) fn measured_or_guessed<'a>(
    options: QuantizeOptions<'a>,
    checkpoint: &Checkpoint,
    slot: &Slot,
) -> Result<Option<Cow<'a, [f32]>>> {
    Ok(match options.imatrix.and_then(|imatrix| measured(imatrix, checkpoint, slot)) {
        Some(importance) => Some(importance.into()),
        None => checkpoint.guessed_importance(slot, options.recipe)?.map(Cow::from),
    })
}

/// Refuses an importance matrix that was measured on another model, before any time goes into encoding.
pub(super) fn require_fit(imatrix: &Imatrix, checkpoint: &Checkpoint) -> Result<()> {
    let slots = checkpoint.entries().iter().map(|entry| &entry.slot);
    let mut measured = slots.filter_map(|slot| Some((slot, measured(imatrix, checkpoint, slot)?))).peekable();
    let file = imatrix.origin().file.as_ref().map(|file| format!("{file}: ")).unwrap_or_default();
    let refusal = |cause: &str| Error::Argument(format!("{file}the importance matrix {cause}"));
    if measured.peek().is_none() {
        return Err(refusal("has none of this model's tensors"));
    }
    for (Slot { name, shape, .. }, importance) in measured {
        let values = importance.len();
        let fits = match shape[..] {
            [experts, _, columns] => values == columns || values == experts * columns,
            _ => shape.last() == Some(&values),
        };
        if !fits {
            let cause = format!("it has {values} values for {name}, whose shape is {shape:?}");
            return Err(refusal(&format!("is another model's: {cause}")));
        }
    }
    Ok(())
}

/// Says where the matrix comes from, under `llama-quantize`'s keys and in place of what they said of an earlier one.
pub(super) fn write_origin(imatrix: &Imatrix, metadata: &mut Metadata) {
    let origin = imatrix.origin();
    let keys = [
        ("quantize.imatrix.file", origin.file.as_deref().map(Value::from)),
        ("quantize.imatrix.dataset", origin.dataset.as_deref().map(Value::from)),
        ("quantize.imatrix.entries_count", Some(Value::U32(imatrix.tensors().count() as u32))),
        ("quantize.imatrix.chunks_count", origin.chunks.map(Value::U32)),
    ];
    for (key, value) in keys {
        match value {
            Some(value) => metadata.insert(key, value),
            None => drop(metadata.remove(key)),
        }
    }
}
