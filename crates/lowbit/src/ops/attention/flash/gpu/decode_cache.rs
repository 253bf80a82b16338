//! Decoding an encoded cache into scratch memory, ahead of an attention with many rows.

use lowbit_gpu::{In, Out, Stream, Template, kernel_args};

use super::AttentionArgs;
use super::plan::DecodedCopy;
use crate::Result;
use crate::kernel::strided::Strided;
use crate::kernel::template;
use crate::ops::attention::flash::problem::Problem;
use crate::weight::MAX_EXTENT;

kernel_args! {
    struct DecodeCacheArgs { common: AttentionArgs, k: Strided, v: Strided, line_mask: u32 }
}

static DECODE_CACHE: Template =
    template("DecodeCache", "ops/attention/flash/gpu/decode_cache.cu", DecodeCacheArgs::DECL);

/// The keys of a block, which are a few loads for each of its threads.
const BLOCK_KEYS: usize = 64;

/// Fills the copy's keys and values, and gives `args` with those in place of the cache.
///
/// # Safety
/// `args` are those of `problem`, and `k` and `v` each have room for half of the copy's bytes, aligned to 16.
pub(super) unsafe fn launch(
    stream: &Stream,
    problem: &Problem,
    args: AttentionArgs,
    copy: DecodedCopy,
    [k, v]: [Out; 2],
) -> Result<AttentionArgs> {
    let line = problem.d * copy.dtype.size();
    let strides = [problem.kv_heads * copy.lines * line, copy.lines * line, line].map(|stride| stride as u64);
    let [k, v] =
        [k, v].map(|data| Strided { data: data.into(), strides, step: 1, element: copy.dtype.code(), aligned: 1 });
    // Keys go round a ring as they would through the lines of pages that were all the same one.
    let page_bits = if copy.is_ring { copy.lines.ilog2() } else { MAX_EXTENT.ilog2() };

    let [t, stored_k, stored_v] = [copy.dtype, problem.k.dtype(), problem.v.dtype()].map(Into::into);
    let kernel = stream.gpu().kernel(&DECODE_CACHE, &[t, stored_k, stored_v, problem.d.next_power_of_two().into()])?;
    let splits = copy.lines.div_ceil(BLOCK_KEYS);
    let common = AttentionArgs { splits: splits as u32, tile_alignment: 1, ..args };
    let own = DecodeCacheArgs { common, k, v, line_mask: (1 << page_bits) - 1 };
    // SAFETY: it reads the cache as attention does. It writes a line for each key below the capacity, which is the
    // copy's number of lines unless the mask keeps the keys in a ring.
    unsafe { stream.launch(&kernel, (problem.batch * problem.kv_heads * splits) as u64, &own) }?;
    Ok(AttentionArgs { k, v, table: In::NULL, pages: problem.batch as u32, page_bits, ..args })
}
