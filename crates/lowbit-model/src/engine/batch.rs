//! The inputs of a forward pass, on the device.

use lowbit::{DType, Position, Stream};

use crate::Result;
use crate::layers::Buffer;
use crate::model::Inputs;

pub(super) struct Batch {
    /// A row of tokens and a row of their positions.
    rows: Buffer,
    len: usize,
    first_position: usize,
}

impl Batch {
    pub fn new(stream: &Stream, max_tokens: usize) -> Result<Self> {
        Ok(Self { rows: Buffer::new(stream, DType::U32, max_tokens, [2])?, len: 0, first_position: 0 })
    }

    pub fn set(&mut self, stream: &Stream, tokens: &[u32], first_position: usize) -> Result<()> {
        (self.len, self.first_position) = (tokens.len(), first_position);
        let positions = first_position as u32..;
        let values = match *tokens {
            [token] => &[token, positions.start][..],
            _ => &Vec::from_iter(tokens.iter().copied().chain(positions.take(tokens.len()))),
        };
        Ok(self.rows.view_mut([2, self.len])?.copy_from_slice(stream, values)?)
    }

    /// With the position as a number, by which attention can choose its launch.
    pub fn inputs(&self) -> Result<Inputs<'_>> {
        let rows = self.rows.view([2, self.len])?;
        Ok(Inputs { tokens: rows.select(0, 0)?, positions: rows.select(0, 1)?, position: self.first_position.into() })
    }

    /// With the position read on the device, so that a graph can be replayed at another.
    pub fn replayable_inputs(&self) -> Result<Inputs<'_>> {
        let inputs = self.inputs()?;
        Ok(Inputs { position: Position::from(inputs.positions.narrow(0, 0..1)?), ..inputs })
    }
}
