//! The layers that all architectures share: their weights on a device, and their forward passes.

mod attention;
mod buffer;
mod linear;
mod loader;
mod mlp;
mod moe;
mod norm;

use lowbit::{DType, Stream, View};

use self::attention::Attention;
pub(crate) use self::attention::{Group, KvLayer, Sequences};
pub(crate) use self::buffer::Buffer;
pub(crate) use self::linear::Projection;
pub(crate) use self::loader::Loader;
use self::mlp::Mlp;
use self::moe::Moe;
pub(crate) use self::norm::{Hidden, Norm};
use crate::Result;
use crate::schema::Role;
use crate::spec::{FfnSpec, LayerSpec, MixerSpec};

pub(crate) struct Layer {
    mixer_norm: Norm,
    mixer: Mixer,
    ffn_norm: Norm,
    ffn: Ffn,
}

enum Mixer {
    Attention(Attention),
}

enum Ffn {
    Mlp(Mlp),
    Moe(Box<Moe>),
}

/// The two halves of a layer.
#[derive(Clone, Copy)]
pub(crate) enum Block {
    Mixer,
    Ffn,
}

/// The memory that every layer works in, for passes of up to some number of tokens.
pub(crate) struct Buffers {
    pub hidden: Hidden,
    attention: attention::Buffers,
    mlp: mlp::Buffers,
    moe: moe::Buffers,
}

impl Buffers {
    /// Activations are of `dtype`, and the residual stream has `width` channels.
    pub fn new(stream: &Stream, layers: &[Layer], width: usize, dtype: DType, max_tokens: usize) -> Result<Self> {
        let (mut attentions, mut mlps, mut moes) = (Vec::new(), Vec::new(), Vec::new());
        for layer in layers {
            match &layer.mixer {
                Mixer::Attention(attention) => attentions.push(attention),
            }
            match &layer.ffn {
                Ffn::Mlp(mlp) => mlps.push(mlp),
                Ffn::Moe(moe) => moes.push(&**moe),
            }
        }
        let has_prologues = layers.iter().flat_map(Layer::projections).any(Projection::has_prologue);
        Ok(Self {
            hidden: Hidden::new(stream, width, dtype, max_tokens, has_prologues)?,
            attention: attention::Buffers::new(stream, &attentions, dtype, max_tokens)?,
            mlp: mlp::Buffers::new(stream, &mlps, dtype, max_tokens)?,
            moe: moe::Buffers::new(stream, &moes, width, dtype, max_tokens)?,
        })
    }
}

impl Layer {
    /// `loader` is that of this layer.
    pub fn load(loader: &Loader, spec: &LayerSpec) -> Result<Self> {
        Ok(Self {
            mixer_norm: Norm::load(loader, "attn_norm", spec.mixer_norm, 1.0)?,
            mixer: match spec.mixer {
                MixerSpec::Attention(attention) => Mixer::Attention(Attention::load(loader, attention)?),
            },
            ffn_norm: Norm::load(loader, "ffn_norm", spec.ffn_norm, 1.0)?,
            ffn: match spec.ffn {
                FfnSpec::Mlp(mlp) => Ffn::Mlp(Mlp::load(loader, mlp)?),
                FfnSpec::Moe(moe) => Ffn::Moe(Moe::load(loader, moe)?.into()),
            },
        })
    }

    /// From the residual stream, through the mixer's norm, to the next update.
    pub fn mix(
        &self,
        stream: &Stream,
        sequences: &Sequences,
        cache: &mut KvLayer,
        buffers: &mut Buffers,
    ) -> Result<()> {
        match &self.mixer {
            Mixer::Attention(attention) => {
                attention.run(stream, &self.mixer_norm, sequences, cache, &mut buffers.hidden, &mut buffers.attention)
            }
        }
    }

    /// From the residual stream, through the feed-forward block's norm, to the next update.
    pub fn feed_forward(&self, stream: &Stream, buffers: &mut Buffers) -> Result<()> {
        match &self.ffn {
            Ffn::Mlp(mlp) => mlp.run(stream, &self.ffn_norm, &mut buffers.hidden, &mut buffers.mlp),
            Ffn::Moe(moe) => moe.run(stream, &self.ffn_norm, &mut buffers.hidden, &mut buffers.moe),
        }
    }

    /// Its projections, experts apart.
    pub fn projections(&self) -> Vec<&Projection> {
        let Mixer::Attention(attention) = &self.mixer;
        match &self.ffn {
            Ffn::Mlp(mlp) => vec![&attention.qkv, &attention.output, &mlp.gate_up, &mlp.down],
            Ffn::Moe(moe) => vec![&attention.qkv, &attention.output, &moe.router],
        }
    }

    /// Just after `block` has run, what its matrices of this role were multiplied by, if it has any.
    pub fn input<'a>(&self, block: Block, role: Role, buffers: &'a Buffers) -> Result<Option<View<'a>>> {
        let (Mixer::Attention(attention), tokens) = (&self.mixer, buffers.hidden.tokens());
        Ok(Some(match (block, role, &self.ffn) {
            (Block::Mixer, Role::QueryOrKey | Role::Value, _) => buffers.hidden.normed()?,
            (Block::Mixer, Role::AttentionOutput, _) => attention.attended(&buffers.attention, tokens)?,
            (Block::Ffn, Role::Router | Role::GateOrUp, _) => buffers.hidden.normed()?,
            (Block::Ffn, Role::Down, Ffn::Mlp(mlp)) => mlp.activated(&buffers.mlp, tokens)?,
            (Block::Ffn, Role::Down, Ffn::Moe(moe)) => moe.activated(&buffers.moe, tokens)?,
            _ => return Ok(None),
        }))
    }

    /// Just after the feed-forward block has run, the experts that each token went to, if it has any.
    pub fn chosen_experts<'a>(&self, buffers: &'a Buffers) -> Result<Option<View<'a>>> {
        let Ffn::Moe(moe) = &self.ffn else { return Ok(None) };
        moe.chosen(&buffers.moe, buffers.hidden.tokens()).map(Some)
    }
}
