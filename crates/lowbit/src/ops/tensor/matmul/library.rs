//! Which matmuls the vendor's library runs, and by which of its algorithms.

use std::fmt;

use lowbit_gpu::{BlasGemm, BlasMatrix, BlasType, Gpu, In, Stream};

use crate::kernel::elements::device::Operand;
use crate::kernel::tunings::Tunings;
use crate::ops::tensor::gemm::Gemm;
use crate::{DType, Result};

/// Some of the libraries' kernels give the batch a grid dimension, which ends here.
const MAX_BATCHES: usize = 65_535;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Algorithm {
    /// The library's with this rank.
    Library(usize),
    Own,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Library(rank) => write!(f, "library-{rank}"),
            Self::Own => write!(f, "own"),
        }
    }
}

impl Algorithm {
    /// What `lowbit tune` found, or else the library's own favourite.
    pub fn choose(tunings: &Tunings, gpu: &Gpu, gemm: &BlasGemm) -> Self {
        match tunings.name(|| case(gpu, gemm)) {
            Some("own") => Self::Own,
            name => Self::Library(name.and_then(|name| name.strip_prefix("library-")?.parse().ok()).unwrap_or(0)),
        }
    }
}

/// What a matmul's tuning is kept under.
pub(super) fn case(gpu: &Gpu, gemm: &BlasGemm) -> String {
    let BlasGemm { types: [from, to], shape: [m, n, k], batches, matrices, bias } = *gemm;
    let [a, b, _] = matrices.map(|matrix| if matrix.transposed { 't' } else { 'n' });
    let library = gpu.blas().ok().flatten().unwrap_or_default();
    let bias = if bias { " with bias" } else { "" };
    format!("{}: {library} {from:?} to {to:?} {a}{b} {batches}x{m}x{n}x{k}{bias}", Tunings::gpu_key(gpu)).to_lowercase()
}

/// A matmul that the library can take. It is column-major, so a row-major output is the transposed matmul.
pub(super) struct Translation {
    pub gemm: BlasGemm,
    swapped: bool,
}

/// A matrix of these sizes and steps, if its rows or its columns are contiguous.
fn matrix(sizes: [usize; 2], steps: [usize; 2], batch_stride: usize) -> Option<BlasMatrix> {
    [(0, 1), (1, 0)].into_iter().find_map(|(inner, outer)| {
        let leading = if sizes[outer] == 1 { sizes[inner] } else { steps[outer] };
        let fits = (steps[inner] == 1 || sizes[inner] == 1) && (sizes[inner]..=i32::MAX as usize).contains(&leading);
        fits.then_some(BlasMatrix { transposed: inner == 1, leading, batch_stride })
    })
}

impl Translation {
    pub fn new(gemm: &Gemm) -> Option<Self> {
        let Gemm { images: (m, rows), columns: (n, columns), channels: (k, depth), .. } = *gemm;
        let &[(batches, strides)] = gemm.batches.dims() else { return None };
        let bias_fits = gemm.epilogue.bias.is_none_or(|bias| bias.dtype() == gemm.out.dtype() && columns[2] == 1);
        let sizes_fit = [m, n, k].iter().all(|size| (1..=i32::MAX as usize).contains(size));
        if !(bias_fits && sizes_fit && (1..=MAX_BATCHES).contains(&batches)) {
            return None;
        }
        let types = [gemm.a.dtype(), gemm.out.dtype()].map(|dtype| match dtype {
            DType::F64 => BlasType::F64,
            DType::F16 => BlasType::F16,
            DType::Bf16 => BlasType::Bf16,
            _ => BlasType::F32,
        });
        // Each side's lines, the steps between them in it and in the output, and its steps along k and the batch.
        let sides = [(m, rows[0], rows[1], depth[0], strides[0]), (n, columns[0], columns[1], depth[1], strides[1])];
        let bias = gemm.epilogue.bias.is_some();
        [true, false].into_iter().filter(|&swapped| swapped || !bias).find_map(|swapped| {
            let a = sides[usize::from(swapped)];
            let b = sides[usize::from(!swapped)];
            let out = matrix([a.0, b.0], [a.2, b.2], strides[2]).filter(|out| !out.transposed)?;
            let matrices = [matrix([a.0, k], [a.1, a.3], a.4)?, matrix([k, b.0], [b.3, b.1], b.4)?, out];
            Some(Self { gemm: BlasGemm { types, shape: [a.0, b.0, k], batches, matrices, bias }, swapped })
        })
    }

    /// Says whether the library ran it. It leaves out the ReLU, since a library's may turn a NaN into zero.
    pub fn run(&self, stream: &Stream, gemm: &Gemm, rank: usize) -> Result<bool> {
        let (a, b) = if self.swapped { (gemm.b, gemm.a) } else { (gemm.a, gemm.b) };
        let inputs = [Some(a), Some(b), gemm.epilogue.bias].map(|view| Operand::optional(stream, view).data);
        let out = gemm.out.output(stream);
        let aligned = |address: &In| address.address().is_multiple_of(BlasGemm::ALIGNMENT);
        // SAFETY: the matrices were made from the matmul's sizes and steps, which lie inside its views.
        Ok(inputs.iter().all(aligned) && aligned(&out.into()) && unsafe { stream.blas(&self.gemm, rank, inputs, out) }?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tuning_serves_its_own_matmul() {
        let gpu = Gpu::survey("sm_80").unwrap();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tunings.txt");
        let matrices = [matrix([8, 8], [1, 8], 0).unwrap(); 3];
        let gemm = |m| BlasGemm { types: [BlasType::F16; 2], shape: [m, 8, 8], batches: 1, matrices, bias: false };
        for (m, name) in [(1, Algorithm::Own.to_string()), (2, Algorithm::Library(5).to_string()), (3, "junk".into())] {
            Tunings::keep(&path, &case(&gpu, &gemm(m)), &name).unwrap();
        }
        let chosen = [1, 2, 3, 4].map(|m| Algorithm::choose(&Tunings::read(&path), &gpu, &gemm(m)));
        assert_eq!(chosen, [Algorithm::Own, Algorithm::Library(5), Algorithm::Library(0), Algorithm::Library(0)]);
    }
}
