//! How large the activations are that meet each column of each weight.

use lowbit::Stream;
use lowbit_formats::imatrix::Imatrix;

use super::session::finite;
use super::{Block, Buffers, Cache, Model, Workspace};
use crate::checkpoint::schema::{self, EMBEDDING, OUTPUT, Role};
use crate::{Chunks, Config, Progress, Result, Unit};

impl Model {
    /// Runs each chunk alone and measures the input of every product, as `llama-imatrix --process-output` does.
    ///
    /// An expert is measured on the tokens that are routed to it.
    pub fn imatrix(&self, stream: &Stream, chunks: &Chunks, progress: &dyn Progress) -> Result<Imatrix> {
        let len = chunks.chunk_len();
        self.config.require_room(len)?;
        let (mut work, mut cache) = (Workspace::new(stream, self, len)?, Cache::new(stream, self)?);
        cache.grow(stream, self, 0, len)?;

        let (mut imatrix, Config { vocab, width, .. }) = (Imatrix::new(), &self.config);
        let output = if self.embedding.is_some() { OUTPUT } else { EMBEDDING };
        progress.begin("measuring", chunks.iter().len() as u64, Unit::Chunks);
        for chunk in chunks.iter() {
            work.set_inputs(stream, chunk, 0)?;
            self.forward(stream, Some(0), &mut work, &mut cache, |layer, block, buffers| {
                self.measure(stream, layer, block, buffers, &mut imatrix)
            })?;
            let last = finite(work.buffers.sums.normed.view().to_f32_vec(stream)?)?;
            imatrix.record(output, &[*vocab, *width], last.chunks(*width).map(|row| (0, row)))?;
            progress.advance(1);
        }
        progress.end();
        Ok(imatrix)
    }

    fn measure(&self, stream: &Stream, layer: usize, block: Block, work: &Buffers, into: &mut Imatrix) -> Result<()> {
        for slot in schema::layer_slots(&self.config, layer) {
            let input = match (block, slot.role) {
                (Block::Attention, Role::QueryOrKey | Role::Value) => &work.sums.normed,
                (Block::Attention, Role::AttentionOutput) => &work.attended,
                (Block::FeedForward, Role::Router | Role::GateOrUp) => &work.sums.normed,
                (Block::FeedForward, Role::Down) => &work.ffn.activated,
                _ => continue,
            };
            let values = finite(input.view().to_f32_vec(stream)?)?;
            let rows = values.chunks(slot.shape[slot.shape.len() - 1]);
            if slot.is_stack() {
                // A token's experts share one row on the way up, and each has its own on the way down.
                let chosen = work.ffn.chosen.view().to_vec::<u32>(stream)?;
                let sharers = chosen.chunks(chosen.len() / rows.len());
                let routed = sharers.zip(rows).flat_map(|(ids, row)| ids.iter().map(move |&id| (id as usize, row)));
                into.record(&slot.name, &slot.shape, routed)?;
            } else {
                into.record(&slot.name, &slot.shape, rows.map(|row| (0, row)))?;
            }
        }
        Ok(())
    }
}
