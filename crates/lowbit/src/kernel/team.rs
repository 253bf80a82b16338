//! Launching kernels in which a team of threads takes a row. team.cuh is their side.

use lowbit_gpu::{Gpu, Kernel, Param, Template, kernel_args};

use super::strided::{CHUNK, Strided};
use crate::Result;

/// The small team holds a row of this length in its registers.
const SHORT: u32 = 256;
/// The threads of a team: a whole block for a long row, and part of a wave for a short one.
const LARGE_TEAM: u32 = 256;
const SMALL_TEAM: u32 = 16;
/// This one holds a row of half that length.
const HEAD_TEAM: u32 = SMALL_TEAM / 2;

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
        let types = self.known_types(groups).filter(|_| long).unwrap_or_else(|| vec!["Any".into(); groups.len()]);
        self.with_team(gpu, template, size, &[&types[..], more].concat())
    }

    /// The same for an op whose rows are mostly heads of up to 128, which then get a kernel of their own.
    pub fn kernel_for_heads(
        &self,
        gpu: &Gpu,
        template: &'static Template,
        groups: &[&[Strided]],
        more: &[Param],
    ) -> Result<(Kernel, u64)> {
        match self.known_types(groups).filter(|_| self.len <= SHORT / 2) {
            Some(types) => self.with_team(gpu, template, HEAD_TEAM, &[&types[..], more].concat()),
            None => self.kernel(gpu, template, groups, more),
        }
    }

    /// The type of each group, if it has one and its rows are whole chunks.
    fn known_types(&self, groups: &[&[Strided]]) -> Option<Vec<Param>> {
        let types = groups.iter().map(|group| Strided::common_type(group)).collect::<Option<_>>();
        types.filter(|_| self.len.is_multiple_of(CHUNK as u32))
    }

    fn with_team(&self, gpu: &Gpu, template: &'static Template, size: u32, params: &[Param]) -> Result<(Kernel, u64)> {
        let kernel = gpu.kernel(template, &[&[size.into()], params].concat())?;
        let blocks = self.count.div_ceil((kernel.threads() / size).into());
        Ok((kernel, blocks))
    }
}
