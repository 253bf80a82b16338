//! A gated short convolution, a recurrent mixer.

use lowbit::{ShortConv, Tensor};

use super::buffer::split;
use super::cache::StatePlace;
use super::{Cache, Hidden, Loader, MixerBuffers, Norm, Pass, Projection};
use crate::Result;
use crate::spec::ConvSpec;

pub(super) struct Conv {
    channels: usize,
    /// The gate of the convolution's input, that of its output, and the input, side by side.
    pub input: Projection,
    taps: Tensor,
    bias: Option<Tensor>,
    pub output: Projection,
    state: StatePlace<3>,
}

impl Conv {
    /// It takes its state's room in a slot, of which `state_floats` are taken.
    pub fn load(loader: &Loader, spec: ConvSpec, state_floats: &mut usize) -> Result<Self> {
        let ConvSpec { channels, conv_width, biases } = spec;
        Ok(Self {
            channels,
            input: loader.projection(&[("shortconv.in_proj", biases)])?,
            taps: loader.vector(loader.weight("shortconv.conv")?)?,
            bias: biases.then(|| loader.vector(loader.bias("shortconv.conv")?)).transpose()?,
            output: loader.projection(&[("shortconv.out_proj", biases)])?,
            state: StatePlace::take(state_floats, [0, conv_width - 1, channels]),
        })
    }

    /// The channels that it needs in each of the [`MixerBuffers`].
    pub fn widths(&self) -> [usize; 3] {
        [3 * self.channels, 0, self.channels]
    }

    pub fn run(
        &self,
        pass: &Pass,
        norm: &Norm,
        cache: &mut Cache,
        hidden: &mut Hidden,
        buffers: &mut MixerBuffers,
    ) -> Result<()> {
        let (all, one) = ([hidden.tokens(), 3 * self.channels], [hidden.tokens(), self.channels]);
        norm.project(pass, hidden, &self.input, buffers.projected.view_mut(all)?)?;
        for group in pass.sequences.groups.iter().flatten() {
            let projected = buffers.projected.view(all)?.narrow(0, group.tokens.clone())?;
            let [input_gate, output_gate, x] = split(projected, 1, [self.channels; 3])?;
            let mut conv = ShortConv::new(&self.taps).input_gate(input_gate).output_gate(output_gate);
            if let Some(bias) = &self.bias {
                conv = conv.bias(bias);
            }
            let out = buffers.mixed.view_mut(one)?.narrow(0, group.tokens.clone())?;
            conv.run(pass.stream, group.slots(), x, self.state.view_mut(cache)?, out)?;
        }
        self.output.run(pass, buffers.mixed.view(one)?, hidden.update()?)
    }
}
