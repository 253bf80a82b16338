//! A matmul in the library's terms.

use std::ffi::c_int;

use super::sys::{EPILOGUE_BIAS, Library, Object, PREF_MAX_WORKSPACE_BYTES, Proposal, RESULT_TAIL, call};
use super::{BlasGemm, BlasType};
use crate::Result;

/// What NVIDIA advises from Hopper on.
const MAX_WORKSPACE: u64 = 32 << 20;
const MAX_PROPOSALS: usize = 8;

/// Those that are zero have not been made.
pub(super) struct Descriptors {
    library: &'static Library,
    pub operation: Object,
    /// Of a, b and the output.
    pub layouts: [Object; 3],
    preference: Object,
}

/// Sets an attribute to a value of the given type.
macro_rules! set {
    ($library:expr, $function:ident($object:expr, $attribute:expr), $type:ty: $value:expr) => {{
        let value: $type = $value;
        call!($library, $function($object, $attribute, (&raw const value).cast(), size_of::<$type>()))
    }};
}

impl Descriptors {
    pub fn new(library: &'static Library, gemm: &BlasGemm, bias_address: u64) -> Result<Self> {
        let BlasGemm { types: [input, output], shape: [m, n, k], batches, matrices, bias } = *gemm;
        let mut all = Self { library, operation: 0, layouts: [0; 3], preference: 0 };
        let dialect = library.dialect;
        let wide = input == BlasType::F64;
        let scalars = if wide { BlasType::F64 } else { BlasType::F32 };
        // SAFETY: each object is live, and each value has the type that the headers give its attribute.
        unsafe {
            call!(library, MatmulDescCreate(&mut all.operation, dialect.compute[usize::from(wide)], scalars as c_int))?;
            for (attribute, matrix) in dialect.transposes.into_iter().zip(matrices) {
                let operation = dialect.operations[usize::from(matrix.transposed)];
                set!(library, MatmulDescSetAttribute(all.operation, attribute), i32: operation)?;
            }
            if bias {
                set!(library, MatmulDescSetAttribute(all.operation, dialect.epilogue), u32: EPILOGUE_BIAS)?;
                set!(library, MatmulDescSetAttribute(all.operation, dialect.bias_pointer), u64: bias_address)?;
            }
            for (index, (of, sizes)) in [(input, [m, k]), (input, [k, n]), (output, [m, n])].into_iter().enumerate() {
                let layout = &mut all.layouts[index];
                let matrix = matrices[index];
                let [rows, columns] = sizes.map(|size| size as u64);
                let (rows, columns) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
                call!(library, MatrixLayoutCreate(layout, of as c_int, rows, columns, matrix.leading as i64))?;
                if batches > 1 {
                    set!(library, MatrixLayoutSetAttribute(*layout, dialect.batch_count), i32: batches as i32)?;
                    let stride = matrix.batch_stride as i64;
                    set!(library, MatrixLayoutSetAttribute(*layout, dialect.batch_offset), i64: stride)?;
                }
            }
        }
        Ok(all)
    }

    /// The library's algorithms, best first. It has none for a matmul that it refuses, for whatever reason.
    pub fn proposals(mut self, handle: Object) -> Result<Vec<Proposal>> {
        let library = self.library;
        let desc = self.operation;
        let [a, b, out] = self.layouts;
        let words = library.dialect.algorithm_words;
        let mut count = 0;
        let mut results = vec![0u64; MAX_PROPOSALS * (words + RESULT_TAIL)];
        // SAFETY: as in `new`, and there is room for as many results as are asked for.
        let answer = unsafe {
            call!(library, MatmulPreferenceCreate(&mut self.preference))?;
            let preference = self.preference;
            let most = MAX_PROPOSALS as c_int;
            let results = results.as_mut_ptr();
            set!(library, MatmulPreferenceSetAttribute(preference, PREF_MAX_WORKSPACE_BYTES), u64: MAX_WORKSPACE)?;
            for &(attribute, value) in library.dialect.preferences {
                set!(library, MatmulPreferenceSetAttribute(preference, attribute), u32: value)?;
            }
            call!(library, MatmulAlgoGetHeuristic(handle, desc, a, b, out, out, preference, most, results, &mut count))
        };
        if let Err(error) = answer {
            tracing::debug!(%error, "the library proposes no algorithm");
            return Ok(Vec::new());
        }
        let usable =
            results.chunks(words + RESULT_TAIL).take(count as usize).filter(|result| result[words + 1] as u32 == 0);
        let proposal = |result: &[u64]| Proposal {
            algorithm: std::array::from_fn(|word| if word < words { result[word] } else { 0 }),
            workspace: result[words] as usize,
        };
        Ok(usable.map(proposal).collect())
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        let Self { library, operation, layouts, preference } = *self;
        let others = [(operation, library.MatmulDescDestroy), (preference, library.MatmulPreferenceDestroy)];
        for (object, destroy) in layouts.map(|layout| (layout, library.MatrixLayoutDestroy)).into_iter().chain(others) {
            if object != 0 {
                // SAFETY: this is the object's last use, and work that was launched with it does not need it.
                unsafe { destroy(object) };
            }
        }
    }
}
