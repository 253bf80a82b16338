//! NVRTC and hiprtc have the same interface under different names.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use super::Output;

type Strings = *const *const c_char;
/// A function that gives an output's size, and one that fills it.
pub(super) type Getters<P> =
    (unsafe extern "C" fn(P, *mut usize) -> c_int, unsafe extern "C" fn(P, *mut c_char) -> c_int);

const SUCCESS: c_int = 0;

/// The functions of one such compiler, whose programs are `P`.
#[derive(Clone, Copy)]
pub(super) struct Rtc<P> {
    pub create: unsafe extern "C" fn(*mut P, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    pub compile: unsafe extern "C" fn(P, c_int, Strings) -> c_int,
    pub destroy: unsafe extern "C" fn(*mut P) -> c_int,
    pub log: Getters<P>,
    pub binary: Getters<P>,
}

impl<P: Copy + Default> Rtc<P> {
    /// A failure is the compiler's status and its log.
    ///
    /// # Safety
    /// The functions are those of one compiler, which is loaded.
    pub unsafe fn run(&self, source: &str, flags: &[String]) -> Result<Output, (c_int, String)> {
        let c_string = |text: &str| CString::new(text).map_err(|error| (SUCCESS, error.to_string()));
        let source = c_string(source)?;
        let flags = flags.iter().map(|flag| c_string(flag)).collect::<Result<Vec<_>, _>>()?;
        let flags: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();

        let mut program = P::default();
        // SAFETY: the strings outlive the program, which only this thread uses, and only until it is destroyed.
        let (status, log, binary) = unsafe {
            let status =
                (self.create)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null());
            if status != SUCCESS {
                return Err((status, "cannot create a program ".into()));
            }
            let status = (self.compile)(program, flags.len() as c_int, flags.as_ptr());
            let outputs = (status, fetch(program, self.log), fetch(program, self.binary));
            (self.destroy)(&mut program);
            outputs
        };
        let log = String::from_utf8_lossy(&log.unwrap_or_default()).replace('\0', "");
        match binary {
            Some(binary) if status == SUCCESS => Ok(Output { binary, log }),
            _ => Err((status, log)),
        }
    }
}

/// # Safety
/// The program is live, and the two functions size and fill the same output.
unsafe fn fetch<P: Copy>(program: P, (get_size, get_bytes): Getters<P>) -> Option<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the caller's promise.
    if unsafe { get_size(program, &mut size) } != SUCCESS || size == 0 {
        return None;
    }
    let mut bytes = vec![0u8; size];
    // SAFETY: there is room for the whole output.
    (unsafe { get_bytes(program, bytes.as_mut_ptr().cast()) } == SUCCESS).then_some(bytes)
}
