//! The arguments of the main loops.

use lowbit_gpu::{In, Out, Stream, TensorMap, kernel_args};

use super::Problem;
use crate::ops::linear::MAX_PARTS;
use crate::ops::linear::operand::Operand;
use crate::ops::linear::prologue::prepare::Rows;
use crate::weight::gpu::Packed;
use crate::{DType, View, ViewMut};

kernel_args! {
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
        /// For split-K; see split_k.cu.
        partials: Out,
        slices: u32,
    }

    pub(super) struct MergedArgs { parts: [LinearArgs; MAX_PARTS] }
}

impl LinearArgs {
    /// The arguments of a matmul with no bias and no experts.
    pub(crate) fn new(stream: &Stream, weight: &Packed, problem: &Problem, x: &Rows, y: &ViewMut) -> Self {
        let gain = if let Operand::Float(dtype) = problem.operand { weight.gain(dtype) } else { 1.0 };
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
            slices: 0,
        }
    }

    /// `bias` is a vector of floats.
    pub(super) fn set_bias(&mut self, stream: &Stream, bias: View) {
        self.bias = bias.input(stream);
        self.bias_stride = bias.strides()[0] as u64;
        self.bias_type = DType::FLOATS.iter().position(|&float| float == bias.dtype()).expect("it is a float") as u32;
    }
}
