//! How large the activations are that meet each column of each weight.

use std::cell::RefCell;

use lowbit::{Stream, View};
use lowbit_formats::imatrix::Imatrix;

use super::batch::Piece;
use super::runner::Runner;
use crate::layers::Span;
use crate::schema::{EMBEDDING, OUTPUT, Slot};
use crate::tiling::Tiling;
use crate::{Chunks, Config, Model, Progress, Result, Unit};

impl Model {
    /// Runs each chunk alone and measures the input of every GEMM, as `llama-imatrix --process-output` does.
    ///
    /// An expert is measured on the tokens that are routed to it.
    pub fn imatrix(&self, stream: &Stream, chunks: &Chunks, progress: &dyn Progress) -> Result<Imatrix> {
        let len = chunks.chunk_len();
        self.config().require_room(len)?;
        let mut runner = Runner::new(self, stream, [None; 2])?;
        Span::ALL.into_iter().try_for_each(|span| runner.grow_cache(span, 0, len))?;
        runner.allocate_states(1, 0)?;

        let imatrix = RefCell::new(Imatrix::new());
        let Config { vocab, width, .. } = *self.config();
        let output = if self.spec.tied { EMBEDDING } else { OUTPUT };
        progress.begin("measuring", chunks.iter().len() as u64, Unit::Chunks);
        for chunk in chunks.iter() {
            self.config().require_tokens(chunk)?;
            runner.restore(0, None)?;
            let piece = Piece { tokens: chunk, start: 0, pages: [&[]; 2], state_slot: 0, logits: 0 };
            let measure = |weights: &[Slot], x: View, chosen: Option<View>| {
                let chosen = chosen.map(|chosen| chosen.to_vec(stream)).transpose()?;
                let x = self.finite(x.to_f32_vec(stream)?)?;
                weights.iter().try_for_each(|slot| record(&mut imatrix.borrow_mut(), slot, &x, chosen.as_deref()))
            };
            let last = self.finite(runner.run_observed(piece, &measure)?.to_f32_vec(stream)?)?;
            imatrix.borrow_mut().record(output, &[vocab, width], last.chunks(width).map(|row| (0, row)))?;
            progress.advance(1);
        }
        progress.end();
        Ok(imatrix.into_inner())
    }
}

/// `x` is the input of the slot's GEMM, and `chosen` are each token's experts if the slot is of experts.
fn record(imatrix: &mut Imatrix, slot: &Slot, x: &[f32], chosen: Option<&[u32]>) -> Result<()> {
    let rows = x.chunks(slot.matrix()[1]);
    Ok(match (chosen, Tiling::of_columns(slot)) {
        (Some(chosen), _) => {
            // A token's experts share one row on the way up, and each has its own on the way down.
            let sharers = chosen.chunks(chosen.len() / rows.len());
            let routed = sharers.zip(rows).flat_map(|(ids, row)| ids.iter().map(move |&id| (id as usize, row)));
            imatrix.record(&slot.name, &slot.shape, routed)
        }
        (None, Some(tiling)) => {
            let tiled = Vec::from_iter(rows.map(|row| tiling.apply(row)));
            imatrix.record(&slot.name, &slot.shape, tiled.iter().map(|row| (0, &row[..])))
        }
        (None, None) => imatrix.record(&slot.name, &slot.shape, rows.map(|row| (0, row))),
    }?)
}
