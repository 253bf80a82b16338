//! The layers that all architectures share: their weights on a device, and their forward passes.

mod attention;
mod buffer;
mod cache;
mod conv;
mod delta;
mod experts;
mod layer_embedding;
mod linear;
mod loader;
mod mlp;
mod moe;
mod norm;

use std::sync::Mutex;

use lowbit::{DType, Stream, View};

use self::attention::Attention;
pub(crate) use self::buffer::{Buffer, split};
pub(crate) use self::cache::{BySpan, Cache, Group, KvLayer, Sequences, Span};
use self::conv::Conv;
use self::delta::Delta;
use self::layer_embedding::LayerEmbeddingBlock;
pub(crate) use self::layer_embedding::LayerEmbeddings;
pub(crate) use self::linear::Projection;
pub(crate) use self::loader::Loader;
use self::mlp::Mlp;
use self::moe::Moe;
pub(crate) use self::norm::{Hidden, Norm, scale};
use crate::Result;
use crate::schema::{MLP, Slot};
use crate::spec::{FfnSpec, LayerSpec, MixerSpec, ModelSpec};

/// What all layers of one forward pass have in common.
pub(crate) struct Pass<'a> {
    pub stream: &'a Stream,
    pub sequences: &'a Sequences<'a>,
    pub observer: Option<Observer<'a>>,
    /// Whether it only shows which kernels it would launch.
    pub is_rehearsal: bool,
    /// Room for a projection's input in the order of its weight's columns, where that is another.
    pub reordered: &'a Mutex<Buffer>,
}

/// Is shown, just after each GEMM, its weights, its input, and if the weights are experts, each token's experts.
pub(crate) type Observer<'a> = &'a dyn Fn(&[Slot], View, Option<View>) -> Result<()>;

impl Pass<'_> {
    fn show(&self, weights: &[Slot], x: View, chosen: Option<View>) -> Result<()> {
        self.observer.map_or(Ok(()), |observer| observer(weights, x, chosen))
    }
}

pub(crate) struct Layer {
    mixer_norm: Norm,
    mixer: Mixer,
    mixer_post_norm: Option<Norm>,
    ffn_norm: Norm,
    ffn: Ffn,
    ffn_post_norm: Option<Norm>,
    layer_embedding: Option<LayerEmbeddingBlock>,
    /// Multiplies the residual stream in the end.
    output_scale: f32,
}

enum Mixer {
    Attention(Attention),
    Delta(Delta),
    Conv(Conv),
}

enum Ffn {
    Mlp(Mlp),
    Moe(Box<Moe>),
}

/// The memory that every layer works in, for passes of up to some number of tokens.
pub(crate) struct Buffers {
    pub hidden: Hidden,
    mixer: MixerBuffers,
    mlp: mlp::Buffers,
    moe: moe::Buffers,
    pub layer_embedding: layer_embedding::Buffers,
}

struct MixerBuffers {
    /// The result of a mixer's first projection.
    projected: Buffer,
    /// That after a norm, RoPE or a convolution.
    prepared: Buffer,
    /// What each token has taken from those before it.
    mixed: Buffer,
}

impl Buffers {
    /// Activations are of `dtype`.
    pub fn new(stream: &Stream, layers: &[Layer], spec: &ModelSpec, dtype: DType, max_tokens: usize) -> Result<Self> {
        let (mut mlps, mut moes) = (Vec::new(), Vec::new());
        for layer in layers {
            match &layer.ffn {
                Ffn::Mlp(mlp) => mlps.push(mlp),
                Ffn::Moe(moe) => {
                    moes.push(&**moe);
                    mlps.extend(&moe.shared);
                }
            }
        }
        let mixer_buffer = |index: usize| {
            Buffer::new(stream, dtype, max_tokens, layers.iter().map(|layer| layer.mixer.widths()[index]))
        };
        let (width, embedding_width) = (spec.config.width, spec.layer_embedding().unwrap_or(0));
        Ok(Self {
            hidden: Hidden::new(stream, width, dtype, max_tokens)?,
            mixer: MixerBuffers { projected: mixer_buffer(0)?, prepared: mixer_buffer(1)?, mixed: mixer_buffer(2)? },
            mlp: mlp::Buffers::new(stream, &mlps, dtype, max_tokens)?,
            moe: moe::Buffers::new(stream, &moes, width, dtype, max_tokens)?,
            layer_embedding: layer_embedding::Buffers::new(stream, layers.len(), embedding_width, dtype, max_tokens)?,
        })
    }
}

impl Layer {
    /// `loader` is that of this layer. A recurrent one takes its room in a slot, of which `state_floats` are taken.
    pub fn load(loader: &Loader, spec: &LayerSpec, state_floats: &mut usize) -> Result<Self> {
        let post_norm = |stem| spec.post_norm.map(|norm| Norm::load(loader, stem, norm, 1.0)).transpose();
        let layer_embedding = spec.layer_embedding.map(|_| LayerEmbeddingBlock::load(loader, spec.ffn_norm));
        Ok(Self {
            mixer_norm: Norm::load(loader, "attn_norm", spec.mixer_norm, 1.0)?,
            mixer: match spec.mixer {
                MixerSpec::Attention(attention) => Mixer::Attention(Attention::load(loader, attention)?),
                MixerSpec::Delta(delta) => Mixer::Delta(Delta::load(loader, delta, state_floats)?),
                MixerSpec::Conv(conv) => Mixer::Conv(Conv::load(loader, conv, state_floats)?),
            },
            mixer_post_norm: post_norm("post_attention_norm")?,
            ffn_norm: Norm::load(loader, "ffn_norm", spec.ffn_norm, 1.0)?,
            ffn: match spec.ffn {
                FfnSpec::Mlp(mlp) => Ffn::Mlp(Mlp::load(loader, MLP, mlp)?),
                FfnSpec::Moe(moe) => Ffn::Moe(Moe::load(loader, moe)?.into()),
            },
            ffn_post_norm: post_norm("post_ffw_norm")?,
            layer_embedding: layer_embedding.transpose()?,
            output_scale: if spec.output_scale { loader.values(loader.weight("layer_output_scale")?)?[0] } else { 1.0 },
        })
    }

    /// Its first half, in which tokens meet earlier ones.
    pub fn mix(&self, pass: &Pass, cache: &mut Cache, buffers: &mut Buffers) -> Result<()> {
        let Buffers { hidden, mixer, .. } = buffers;
        match &self.mixer {
            Mixer::Attention(attention) => attention.run(pass, &self.mixer_norm, cache, hidden, mixer)?,
            Mixer::Delta(delta) => delta.run(pass, &self.mixer_norm, cache, hidden, mixer)?,
            Mixer::Conv(conv) => conv.run(pass, &self.mixer_norm, cache, hidden, mixer)?,
        }
        if let Some(norm) = &self.mixer_post_norm {
            norm.run_in_place(pass.stream, hidden.update()?)?;
        }
        Ok(())
    }

    /// Its second half, which takes each token by itself.
    pub fn feed_forward(&self, pass: &Pass, buffers: &mut Buffers) -> Result<()> {
        let Buffers { hidden, mlp, moe, layer_embedding, .. } = buffers;
        match &self.ffn {
            Ffn::Mlp(block) => block.run(pass, Some(&self.ffn_norm), hidden, mlp)?,
            Ffn::Moe(block) => block.run(pass, &self.ffn_norm, hidden, moe, mlp)?,
        }
        if let Some(norm) = &self.ffn_post_norm {
            norm.run_in_place(pass.stream, hidden.update()?)?;
        }

        if let Some(block) = &self.layer_embedding {
            block.run(pass, hidden, layer_embedding)?;
        }
        if self.output_scale != 1.0 {
            scale(pass.stream, self.output_scale, hidden.residual(pass.stream)?)?;
        }
        Ok(())
    }

    /// Its projections, routed experts apart.
    pub fn projections(&self) -> Vec<&Projection> {
        let mut all = match &self.mixer {
            Mixer::Attention(attention) => vec![&attention.qkv, &attention.output],
            Mixer::Delta(delta) => vec![&delta.input, &delta.output],
            Mixer::Conv(conv) => vec![&conv.input, &conv.output],
        };
        let mlp = match &self.ffn {
            Ffn::Mlp(mlp) => Some(mlp),
            Ffn::Moe(moe) => {
                all.push(&moe.router);
                moe.shared.as_ref()
            }
        };
        all.extend(mlp.into_iter().flat_map(|mlp| [&mlp.gate_up, &mlp.down]));
        all.extend(self.layer_embedding.iter().flat_map(|block| [&block.gate, &block.output]));
        all
    }
}

impl Mixer {
    fn widths(&self) -> [usize; 3] {
        match self {
            Self::Attention(attention) => attention.widths(),
            Self::Delta(delta) => delta.widths(),
            Self::Conv(conv) => conv.widths(),
        }
    }
}
