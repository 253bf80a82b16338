//! Errors in place of the `tokenizers` crate's panics, with which it answers some inconsistent files.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::{Error, Result};

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs the crate on what a model's files gave it. A panic in `work` is not printed; any other goes to the program's
/// own hook.
pub(super) fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    static WRAP_HOOK: Once = Once::new();
    WRAP_HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_GUARDED.get() {
                report(info);
            }
        }));
    });

    let was_guarded = IS_GUARDED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(was_guarded);
    match outcome {
        Ok(result) => result.map_err(invalid),
        Err(payload) => {
            let cause = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
            Err(invalid(format!("its parts do not fit together ({})", cause.unwrap_or("no cause is given"))))
        }
    }
}

pub(super) fn invalid(cause: impl Display) -> Error {
    Error::Tokenizer(cause.to_string())
}
