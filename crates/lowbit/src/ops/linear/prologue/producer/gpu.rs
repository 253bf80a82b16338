//! On a GPU a producer is a source of the prologue's kernel. produce.cuh is its side.

use lowbit_gpu::{Out, Param, Stream, kernel_args};

use super::{Kind, Production};
use crate::Link;
use crate::kernel::strided::{CHUNK, Strided};

kernel_args! {
    pub(in crate::ops) struct ProducerArgs {
        x: Strided,
        z: Strided,
        weight: Strided,
        sum: Strided,
        out: Strided,
        /// The other rank's row, which a linked kernel fills in.
        theirs: Strided,
        epsilon: f32,
        addend: f32,
    }
}

impl ProducerArgs {
    pub const ABSENT: Self = {
        let [x, z, weight, sum, out, theirs] = [Strided::ABSENT; 6];
        Self { x, z, weight, sum, out, theirs, epsilon: 0.0, addend: 0.0 }
    };

    pub fn new(stream: &Stream, Production { producer, out }: &Production) -> Self {
        Self {
            x: Strided::input(stream, producer.x),
            z: Strided::optional(stream, producer.z),
            weight: Strided::optional(stream, producer.norm.0.weight),
            sum: producer.sum.as_ref().map_or(Strided::ABSENT, |sum| Strided::output(stream, sum)),
            out: Strided::output(stream, out),
            theirs: Strided::ABSENT,
            epsilon: producer.norm.0.epsilon,
            addend: producer.addend(),
        }
    }

    /// The operands' types, if rows of `k` are regular enough for a kernel to be compiled for them.
    pub fn types(&self, k: usize) -> Option<Vec<Param>> {
        let groups = [&[self.x, self.z, self.sum][..], &[self.out], &[self.weight]];
        if !k.is_multiple_of(CHUNK) {
            return None;
        }
        groups.into_iter().map(Strided::common_type).collect()
    }
}

impl Production<'_> {
    /// Its kind in device code.
    pub fn kind(&self) -> Param {
        Param::from(match self.producer.kind {
            Kind::RowNorm if self.link().is_some() => "LinkedNorm",
            Kind::RowNorm => "RowNorm",
            Kind::SiluMul => "SiluMul",
            Kind::SigmoidGate => "SigmoidGate",
            Kind::GatedHeadNorm => "GatedHeadNorm",
        })
    }

    /// Where the new residual goes, or null.
    pub fn sum(&self, stream: &Stream) -> Out {
        self.producer.sum.as_ref().map_or(Out::NULL, |sum| sum.output(stream))
    }

    pub fn link(&self) -> Option<&Link> {
        self.producer.link
    }

    /// Whether each value depends on its whole row.
    pub fn measures_rows(&self) -> bool {
        self.producer.kind == Kind::RowNorm
    }
}
