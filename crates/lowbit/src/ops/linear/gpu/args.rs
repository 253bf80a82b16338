//! The arguments of the main loops.

use std::f32::consts::{FRAC_2_SQRT_PI, SQRT_2};

use lowbit_gpu::{In, Out, Stream, TensorMap, kernel_args};

use super::Problem;
use crate::kernel::strided::Strided;
use crate::ops::linear::MAX_PARTS;
use crate::ops::linear::operand::Operand;
use crate::ops::linear::prologue::prepare::Rows;
use crate::ops::linear::prologue::producer::Production;
use crate::ops::linear::prologue::producer::gpu::ProducerArgs;
use crate::weight::gpu::Packed;
use crate::{DType, Gate, View, ViewMut};

kernel_args! {
    /// A [`Gate`], as the terms of `any_gate` in epilogue.cuh.
    pub(crate) struct GateArgs { activation: u32, alpha: f32, cubic: f32, limit: f32, up_offset: f32, threshold: f32 }

    /// An RMSNorm of one row of f32, for `GemvTma` to fold in; see gemv_norm.cuh. The residual and the sum may be null.
    pub(crate) struct NormArgs { x: In, residual: In, weight: In, sum: Out, epsilon: f32, addend: f32 }

    pub(crate) struct LinearArgs {
        x_map: TensorMap,
        y_map: TensorMap,
        weight: In,
        codebook: In,
        x: In,
        y: Out,
        bias: In,
        /// In bytes, as `Rows` gives them.
        x_stride: u64,
        x_row_bytes: u64,
        /// In elements.
        y_strides: [u64; 2],
        bias_stride: u64,
        /// The tokens, or with experts the routes.
        m: u32,
        n: u32,
        /// The tiles along N: of one expert, and of them all.
        row_tiles: u32,
        all_row_tiles: u32,
        /// The tiles along K.
        steps: u32,
        /// `BiasType` in epilogue.cuh.
        bias_type: u32,
        /// A power of two that brings the decoded weights into their type's range. The epilogue undoes it.
        gain: f32,
        inverse_gain: f32,
        /// Whether each tile is 8 rows of gate over the same 8 of up, for an epilogue that asks.
        gated: u32,
        /// The next are for experts; see routes.cuh.
        ids: In,
        segments: In,
        routes: In,
        fault_word: Out,
        id_strides: [u64; 2],
        top: u32,
        /// The routes that share a row of x.
        fan_out: u32,
        experts: u32,
        fault: u32,
        /// For one of several matmuls in a launch; see `PartTiles` in scheduler.cuh.
        first_work_tile: u32,
        work_tiles: u32,
        /// For stream-K; see stream_k.cuh.
        partials: Out,
        counters: Out,
        whole_tiles: u32,
        share: u32,
        /// For an epilogue that takes any gate.
        gate: GateArgs,
        /// For the experts' bias: from one expert to the next, and from a gate to its up projection.
        expert_bias_strides: [u64; 2],
        /// For a main loop that makes x itself.
        norm: NormArgs,
    }

    pub(super) struct MergedArgs { parts: [LinearArgs; MAX_PARTS] }
}

/// As in epilogue.cuh.
enum Activation {
    TimesSigmoid,
    Sigmoid,
    Threshold,
}

impl From<Gate> for GateArgs {
    fn from(gate: Gate) -> Self {
        let activation = Activation::TimesSigmoid as u32;
        let swiglu = Self { activation, alpha: 1.0, cubic: 0.0, limit: f32::INFINITY, up_offset: 0.0, threshold: 0.0 };
        match gate {
            Gate::SwiGlu => swiglu,
            Gate::GeGlu => {
                // (1 + tanh u) / 2 is the sigmoid of 2u.
                let alpha = SQRT_2 * FRAC_2_SQRT_PI;
                Self { alpha, cubic: 0.044715 * alpha, ..swiglu }
            }
            Gate::ClampedSwiGlu { alpha, limit } => Self { alpha, limit, up_offset: 1.0, ..swiglu },
            Gate::FatRelu { threshold } => Self { activation: Activation::Threshold as u32, threshold, ..swiglu },
            Gate::Sigmoid => Self { activation: Activation::Sigmoid as u32, ..swiglu },
        }
    }
}

impl NormArgs {
    const ABSENT: Self =
        Self { x: In::NULL, residual: In::NULL, weight: In::NULL, sum: Out::NULL, epsilon: 0.0, addend: 0.0 };

    /// If the production is such a norm, with a weight, and all its rows are aligned.
    pub(super) fn of(stream: &Stream, production: &Production) -> Option<Self> {
        let (all, sum) = (ProducerArgs::new(stream, production), production.sum(stream));
        let is_norm = production.measures_rows() && production.link().is_none() && all.weight.data != In::NULL;
        let is_f32 = Strided::common_type(&[all.x, all.z, all.weight, all.sum]) == Some(DType::F32.into());
        let ProducerArgs { x, z, weight, epsilon, addend, .. } = all;
        (is_norm && is_f32).then_some(Self { x: x.data, residual: z.data, weight: weight.data, sum, epsilon, addend })
    }
}

impl LinearArgs {
    /// The arguments of a matmul with no bias and no experts.
    pub(crate) fn new(stream: &Stream, weight: &Packed, problem: &Problem, x: &Rows, y: &ViewMut) -> Self {
        let gain = match problem.operand {
            Operand::Float(dtype) => weight.gain(dtype),
            Operand::Int8 => weight.int8_gain(),
            _ => 1.0,
        };
        let [tiles, codebook] = weight.inputs(stream);
        Self {
            x_map: TensorMap::NULL,
            y_map: TensorMap::NULL,
            weight: tiles,
            codebook,
            x: x.start,
            y: y.output(stream),
            bias: In::NULL,
            x_stride: x.stride as u64,
            x_row_bytes: x.bytes as u64,
            y_strides: [y.strides()[0] as u64, y.strides()[1] as u64],
            bias_stride: 0,
            m: problem.m as u32,
            n: weight.rows as u32,
            row_tiles: problem.row_tiles as u32,
            all_row_tiles: weight.row_tiles() as u32,
            steps: problem.steps as u32,
            bias_type: 0,
            gain,
            inverse_gain: gain.recip(),
            gated: 0,
            ids: In::NULL,
            segments: In::NULL,
            routes: In::NULL,
            fault_word: Out::NULL,
            id_strides: [0; 2],
            top: 0,
            fan_out: 0,
            experts: 0,
            fault: 0,
            first_work_tile: 0,
            work_tiles: 0,
            partials: Out::NULL,
            counters: Out::NULL,
            whole_tiles: 0,
            share: 0,
            gate: Gate::SwiGlu.into(),
            expert_bias_strides: [0; 2],
            norm: NormArgs::ABSENT,
        }
    }

    /// `bias` is floats: `[N]`, or for experts `[E, N]` or `[E, 2, N]`.
    pub(crate) fn set_bias(&mut self, stream: &Stream, bias: View) {
        let (&stride, leading) = bias.strides().split_last().expect("it has rows");
        self.bias = bias.input(stream);
        self.bias_stride = stride as u64;
        self.expert_bias_strides = [0, 1].map(|dim| leading.get(dim).map_or(0, |&stride| stride as u64));
        self.bias_type = DType::FLOATS.iter().position(|&float| float == bias.dtype()).expect("it is a float") as u32;
    }
}
