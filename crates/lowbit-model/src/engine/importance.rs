//! How large the activations are that meet each column of each weight.

use lowbit::Stream;
use lowbit_formats::imatrix::Imatrix;

use super::batch::Piece;
use super::runner::Runner;
use crate::layers::{Block, Buffers};
use crate::schema::{self, EMBEDDING, OUTPUT};
use crate::{Chunks, Config, Model, Progress, Result, Unit};

impl Model {
    /// Runs each chunk alone and measures the input of every GEMM, as `llama-imatrix --process-output` does.
    ///
    /// An expert is measured on the tokens that are routed to it.
    pub fn imatrix(&self, stream: &Stream, chunks: &Chunks, progress: &dyn Progress) -> Result<Imatrix> {
        let len = chunks.chunk_len();
        self.config().require_room(len)?;
        let mut runner = Runner::new(self, stream, None)?;
        runner.grow_cache(0, len)?;

        let mut imatrix = Imatrix::new();
        let Config { vocab, width, .. } = *self.config();
        let output = if self.spec.tied { EMBEDDING } else { OUTPUT };
        progress.begin("measuring", chunks.iter().len() as u64, Unit::Chunks);
        for chunk in chunks.iter() {
            self.config().require_tokens(chunk)?;
            let piece = Piece { tokens: chunk, start: 0, pages: &[], logits: 0 };
            let mut measure =
                |layer, block, buffers: &Buffers| self.measure(stream, layer, block, buffers, &mut imatrix);
            let last = self.finite(runner.run_observed(piece, &mut measure)?.to_f32_vec(stream)?)?;
            imatrix.record(output, &[vocab, width], last.chunks(width).map(|row| (0, row)))?;
            progress.advance(1);
        }
        progress.end();
        Ok(imatrix)
    }

    fn measure(
        &self,
        stream: &Stream,
        index: usize,
        block: Block,
        buffers: &Buffers,
        into: &mut Imatrix,
    ) -> Result<()> {
        let layer = &self.layers[index];
        for slot in schema::layer_slots(&self.spec, index) {
            let Some(input) = layer.input(block, slot.role, buffers)? else { continue };
            let values = self.finite(input.to_f32_vec(stream)?)?;
            let rows = values.chunks(slot.matrix()[1]);
            match layer.chosen_experts(buffers)?.filter(|_| slot.is_stack()) {
                None => into.record(&slot.name, &slot.shape, rows.map(|row| (0, row)))?,
                Some(chosen) => {
                    // A token's experts share one row on the way up, and each has its own on the way down.
                    let chosen = chosen.to_vec::<u32>(stream)?;
                    let sharers = chosen.chunks(chosen.len() / rows.len());
                    let routed = sharers.zip(rows).flat_map(|(ids, row)| ids.iter().map(move |&id| (id as usize, row)));
                    into.record(&slot.name, &slot.shape, routed)?;
                }
            }
        }
        Ok(())
    }
}
