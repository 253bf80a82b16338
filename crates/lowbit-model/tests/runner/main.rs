//! The runner, on small random models that the tests make and on one real model.

mod checkpoint;
mod engine;
mod families;
mod floats;
mod forward;
mod grids;
mod history;
mod launches;
mod llama_cpp;
mod lora;
mod makers;
mod paro;
mod publish;
mod reference;
mod tiny;

/// The message of a result that must be an error.
fn refusal<T>(result: lowbit_model::Result<T>) -> String {
    result.err().expect("this should have been refused").to_string()
}

#[track_caller]
fn assert_refused<T>(result: lowbit_model::Result<T>, cause: &str) {
    let message = refusal(result);
    assert!(message.contains(cause), "{message:?} does not name {cause:?}");
}
