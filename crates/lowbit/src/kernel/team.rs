//! Launching kernels in which a team of threads takes a row. team.cuh is their side.

use lowbit_gpu::{Gpu, Kernel, Param, Template, kernel_args};

use super::strided::{CHUNK, Strided};
use crate::Result;

/// The small team holds a row of this length in its registers.
const SHORT: u32 = 256;
/// The threads of a team: a whole block for a long row, and part of a wave for a short one.
const LARGE_TEAM: u32 = 256;
const SMALL_TEAM: u32 = 16;

kernel_args! {
    pub(crate) struct TeamRows { count: u64, inner: u64, len: u32 }
}

impl TeamRows {
    /// The rows of a shape that has been folded to three dimensions.
    pub fn of(shape: &[usize]) -> Self {
        Self { count: (shape[0] * shape[1]) as u64, inner: shape[1] as u64, len: shape[2] as u32 }
    }

    /// The kernel and its blocks. Its parameters are the team's size, a type for each group of operands, and any `more`.
    ///
    /// Long rows reach the memory's speed only with types that are known to the compiler. Others share one kernel.
    pub fn kernel(
        &self,
        gpu: &Gpu,
        template: &'static Template,
        groups: &[&[Strided]],
        more: &[Param],
    ) -> Result<(Kernel, u64)> {
        let long = self.len > SHORT;
        let size = if long { LARGE_TEAM } else { SMALL_TEAM };
        let known = groups.iter().map(|group| Strided::common_type(group)).collect::<Option<Vec<_>>>();
        let known = known.filter(|_| long && self.len.is_multiple_of(CHUNK as u32));
        let types = known.unwrap_or_else(|| vec!["Any".into(); groups.len()]);
        let kernel = gpu.kernel(template, &[&[size.into()], &types[..], more].concat())?;
        let blocks = self.count.div_ceil((kernel.threads() / size).into());
        Ok((kernel, blocks))
    }
}
