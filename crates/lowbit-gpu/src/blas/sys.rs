//! What lowbit uses of cublasLt.h and hipblaslt.h. Their functions differ only in a prefix, and their constants in value.

use std::ffi::{c_int, c_void};
use std::path::Path;

/// A pointer to one of the library's objects, or to a stream.
pub(super) type Object = usize;
/// One on the device.
type Address = u64;

pub(super) const EPILOGUE_BIAS: u32 = 4;
pub(super) const PREF_MAX_WORKSPACE_BYTES: c_int = 1;

pub(super) struct Dialect {
    pub prefix: &'static str,
    /// `OP_N` and `OP_T`.
    pub operations: [c_int; 2],
    /// `COMPUTE_32F` and `COMPUTE_64F`.
    pub compute: [c_int; 2],
    /// `MATMUL_DESC_TRANSA` and `TRANSB`.
    pub transposes: [c_int; 2],
    pub epilogue: c_int,
    pub bias_pointer: c_int,
    pub batch_count: c_int,
    pub batch_offset: c_int,
    /// Attributes of a preference, with their values.
    pub preferences: &'static [(c_int, u32)],
    /// The words of a `MatmulAlgo_t`. In a `MatmulHeuristicResult_t`, [`RESULT_TAIL`] more follow.
    pub algorithm_words: usize,
}

/// The bytes of workspace, then a status in the low half of a word, and two reserved words.
pub(super) const RESULT_TAIL: usize = 4;

pub(super) const CUBLAS: Dialect = Dialect {
    prefix: "cublasLt",
    operations: [0, 1],
    compute: [68, 70],
    transposes: [3, 4],
    epilogue: 7,
    bias_pointer: 8,
    batch_count: 5,
    batch_offset: 6,
    preferences: &[
        (3, 2),  // REDUCTION_SCHEME_MASK: split-K adds its parts in the compute type
        (5, 16), // MIN_ALIGNMENT_A_BYTES
        (6, 16), // MIN_ALIGNMENT_B_BYTES
        (7, 16), // MIN_ALIGNMENT_C_BYTES
        (8, 16), // MIN_ALIGNMENT_D_BYTES
    ],
    algorithm_words: 8,
};

pub(super) const HIPBLAS: Dialect = Dialect {
    prefix: "hipblasLt",
    operations: [111, 112],
    compute: [2, 7],
    transposes: [0, 1],
    epilogue: 2,
    bias_pointer: 3,
    batch_count: 0,
    batch_offset: 1,
    preferences: &[],
    algorithm_words: 3,
};

/// An algorithm for one matmul, with the bytes of workspace that it needs.
#[derive(Clone, Copy)]
pub(super) struct Proposal {
    pub algorithm: [u64; CUBLAS.algorithm_words],
    pub workspace: usize,
}

macro_rules! library {
    ($($function:ident($($param:ty),*);)+) => {
        #[allow(non_snake_case)]
        pub(super) struct Library {
            pub name: String,
            pub dialect: &'static Dialect,
            $(pub $function: unsafe extern "C" fn($($param),*) -> c_int,)+
            _library: libloading::Library,
        }

        impl Library {
            pub fn load(path: &Path, dialect: &'static Dialect) -> Result<Self, libloading::Error> {
                let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                // SAFETY: the library's initialisers have no preconditions, each type is that of its header, and the
                // value keeps it loaded.
                unsafe {
                    let library = libloading::Library::new(path)?;
                    let full = |name| format!("{}{name}", dialect.prefix);
                    Ok(Self { name, dialect, $($function: *library.get(full(stringify!($function)))?,)+ _library: library })
                }
            }
        }
    };
}

library! {
    Create(*mut Object);
    MatmulDescCreate(*mut Object, c_int, c_int);
    MatmulDescSetAttribute(Object, c_int, *const c_void, usize);
    MatmulDescDestroy(Object);
    MatrixLayoutCreate(*mut Object, c_int, u64, u64, i64);
    MatrixLayoutSetAttribute(Object, c_int, *const c_void, usize);
    MatrixLayoutDestroy(Object);
    MatmulPreferenceCreate(*mut Object);
    MatmulPreferenceSetAttribute(Object, c_int, *const c_void, usize);
    MatmulPreferenceDestroy(Object);
    MatmulAlgoGetHeuristic(Object, Object, Object, Object, Object, Object, Object, c_int, *mut u64, *mut c_int);
    Matmul(
        Object, Object, *const c_void, Address, Object, Address, Object, *const c_void, Address, Object, Address, Object,
        *const c_void, Address, usize, Object
    );
}

/// Calls a function of the library, and makes an error of a status other than zero.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        match ($library.$function)($($argument),*) {
            0 => Ok(()),
            status => Err($crate::Error::Driver {
                call: stringify!($function),
                message: format!("status {status} from {}, which LOWBIT_BLAS=off leaves unused", $library.name),
            }),
        }
    };
}
pub(super) use call;
