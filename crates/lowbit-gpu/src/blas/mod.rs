//! Dense matmuls by the vendor's own library, cuBLASLt or hipBLASLt, which is loaded at run time if it is there.

mod descriptors;
mod search;
mod sys;

use std::ffi::c_void;

use rustc_hash::FxHashMap;

use self::descriptors::Descriptors;
use self::sys::{Library, Object, Proposal, call};
use crate::{Gpu, In, Out, Result, Stream};

/// When a stream has met this many matmuls, it forgets them.
const MAX_CACHED_GEMMS: usize = 4096;

/// A type of number, with the value that both vendors give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum BlasType {
    F32 = 0,
    F64 = 1,
    F16 = 2,
    Bf16 = 14,
}

/// How a batch of column-major matrices lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlasMatrix {
    /// Whether it is the transpose that lies so. An output's does not.
    pub transposed: bool,
    /// Elements between columns.
    pub leading: usize,
    /// Elements between matrices.
    pub batch_stride: usize,
}

/// `out = a b + bias`, accumulated in f32 or f64. The bias is a column, of the output's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlasGemm {
    /// Of a and b, and of the output.
    pub types: [BlasType; 2],
    /// The output's rows and columns, and the depth.
    pub shape: [usize; 3],
    /// The number of matrices.
    pub batches: usize,
    /// a, b and the output.
    pub matrices: [BlasMatrix; 3],
    /// Whether there is a bias.
    pub bias: bool,
}

impl BlasGemm {
    /// What every address must be a multiple of.
    pub const ALIGNMENT: u64 = 16;
}

/// A stream's handle of the library, which hipBLASLt does not let streams share.
pub(crate) struct Session {
    library: &'static Library,
    handle: Object,
    proposals: FxHashMap<BlasGemm, Vec<Proposal>>,
}

impl Gpu {
    /// The file name of the vendor's BLAS library, if there is one for this GPU. It fails only if `LOWBIT_BLAS` names
    /// one that cannot be loaded.
    pub fn blas(&self) -> Result<Option<&'static str>> {
        Ok(search::library(self)?.map(|library| library.name.as_str()))
    }
}

impl Stream {
    /// Runs a matmul by the library's algorithm of this rank, or says `false` if there is no such algorithm or library.
    /// The library expects the first to be the fastest. It may use the stream's [scratch](Self::scratch).
    ///
    /// # Safety
    /// This stream gave the addresses of a, b, the bias and the output for this call, and the matmul's elements lie
    /// inside their buffers. No size is zero, and the output overlaps nothing.
    pub unsafe fn blas(&self, gemm: &BlasGemm, rank: usize, [a, b, bias]: [In; 3], out: Out) -> Result<bool> {
        self.take_refusal()?;
        let (Some(library), Some(stream)) = (search::library(self.gpu())?, self.handle()) else { return Ok(false) };
        let mut session = self.blas.borrow_mut();
        let mut chosen = None;
        self.gpu().device.backend.enter(&mut || {
            let session = match &mut *session {
                Some(session) => session,
                empty => {
                    let spare = self.gpu().device.spare_blas.lock().pop();
                    empty.insert(spare.map_or_else(|| Session::new(library), Ok)?)
                }
            };
            chosen = session.proposals(gemm)?.get(rank).copied().map(|proposal| (session.handle, proposal));
            Ok(())
        })?;
        let Some((handle, Proposal { algorithm, workspace: bytes })) = chosen else { return Ok(false) };

        let scratch = self.scratch(bytes.max(1))?;
        let workspace = self.output(&scratch, 0).0;
        let algorithm = algorithm.as_ptr().cast();
        let (narrow, wide) = ([1f32, 0.0], [1f64, 0.0]);
        let [alpha, beta] = [0, 1].map(|i| -> *const c_void {
            if gemm.types[0] == BlasType::F64 { (&raw const wide[i]).cast() } else { (&raw const narrow[i]).cast() }
        });
        let descriptors = Descriptors::new(library, gemm, bias.0)?;
        let desc = descriptors.operation;
        let [of_a, of_b, of_out] = descriptors.layouts;
        let (a, b, out) = (a.0, b.0, out.0);
        // SAFETY: the caller's promise, and the algorithm was proposed for this matmul with this much workspace.
        self.gpu().device.backend.enter(&mut || unsafe {
            call!(
                library,
                Matmul(
                    handle, desc, alpha, a, of_a, b, of_b, beta, out, of_out, out, of_out, algorithm, workspace, bytes,
                    stream
                )
            )
        })?;
        Ok(true)
    }
}

impl Session {
    fn new(library: &'static Library) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(library, Create(&mut handle)) }?;
        Ok(Self { library, handle, proposals: FxHashMap::default() })
    }

    fn proposals(&mut self, gemm: &BlasGemm) -> Result<&[Proposal]> {
        if !self.proposals.contains_key(gemm) {
            if self.proposals.len() == MAX_CACHED_GEMMS {
                self.proposals.clear();
            }
            // The library takes the alignment of every later bias from this one's address.
            let proposals = Descriptors::new(self.library, gemm, BlasGemm::ALIGNMENT)?.proposals(self.handle)?;
            self.proposals.insert(*gemm, proposals);
        }
        Ok(&self.proposals[gemm])
    }
}
