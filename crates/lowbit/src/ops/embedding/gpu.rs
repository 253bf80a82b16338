use lowbit_gpu::{In, Out, Stream, Template, kernel_args};

use crate::error::Fault;
use crate::kernel::template;
use crate::weight::gpu::{Packed, TILE_ROWS};
use crate::{Result, View, ViewMut};

kernel_args! {
    pub(crate) struct DecodeRowsArgs {
        weight: In,
        codebook: In,
        ids: In,
        out: Out,
        fault_word: Out,
        count: u64,
        id_stride: u64,
        out_strides: [u64; 2],
        n: u32,
        k: u32,
        fault: u32,
    }
}

static DECODE_ROWS: Template = template("DecodeRows", "ops/embedding/decode_rows.cu", DecodeRowsArgs::DECL);

pub(super) fn run(stream: &Stream, weight: &Packed, ids: Option<View>, out: ViewMut) -> Result<()> {
    let kernel = stream.gpu().kernel(&DECODE_ROWS, &[weight.layout.decoder.into(), out.dtype().into()])?;
    let count = out.shape()[0];
    let [tiles, codebook] = weight.inputs(stream);
    let args = DecodeRowsArgs {
        weight: tiles,
        codebook,
        ids: ids.map_or(In::NULL, |ids| ids.input(stream)),
        out: out.output(stream),
        fault_word: stream.fault_word(),
        count: count as u64,
        id_stride: ids.map_or(0, |ids| ids.strides()[0] as u64),
        out_strides: [out.strides()[0] as u64, out.strides()[1] as u64],
        n: weight.rows as u32,
        k: weight.columns as u32,
        fault: Fault::Row as u32,
    };
    let waves = (count.div_ceil(TILE_ROWS) * weight.steps()) as u64;
    let waves_per_block = u64::from(kernel.threads() / stream.gpu().arch().wave);
    // SAFETY: the kernel reads `count` ids and only rows below `n`, and writes `count` rows of `k`: the views' shapes.
    Ok(unsafe { stream.launch(&kernel, waves.div_ceil(waves_per_block), &args) }?)
}
