//! Runs a template. It comes with a downloaded file, so its time, its memory and its depth are all limited.

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::{python, source, tojson};
use crate::tokenizer::stand_ins::StandIns;

/// A step is an instruction, or 64 bytes made. Real templates take some hundred for a message.
const BASE_STEPS: u64 = 4_000_000;
const STEPS_PER_INPUT_BYTE: u64 = 32;
const BASE_OUTPUT_BYTES: usize = 4 << 20;
/// Escapes and indentation make a text longer.
const OUTPUT_BYTES_PER_INPUT_BYTE: usize = 16;
/// How deeply lists and objects may nest, in the input and in a namespace.
pub(super) const MAX_DEPTH: usize = 128;
/// The engine recurses over expressions and values. Within our limits that fits in here, but not in a usual stack.
const STACK_BYTES: usize = 64 << 20;
/// For the few operations that do not count their steps, such as comparing two lists.
const TIMEOUT: Duration = Duration::from_secs(20);

/// The text that `source` makes of `variables`, which hold `input_bytes` of text, or else why it makes none.
pub(super) fn render(
    source: &str,
    variables: Value,
    input_bytes: usize,
    stand_ins: Arc<StandIns>,
) -> Result<String, String> {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(|e| e.to_string())?;
    let source = source::prepare(source, &syntax)?;
    let steps = BASE_STEPS + STEPS_PER_INPUT_BYTE * input_bytes as u64;
    let limit = BASE_OUTPUT_BYTES + OUTPUT_BYTES_PER_INPUT_BYTE * input_bytes;

    let run = move || {
        let mut jinja = Environment::new();
        jinja.set_syntax(syntax);
        jinja.set_fuel(Some(steps));
        python::add_to(&mut jinja);
        tojson::add_to(&mut jinja, stand_ins);
        jinja.add_filter(source::STORE_FILTER, |state: &State, value: &Value| {
            copy_with(value, &mut Value::clone, Some(state))
        });
        let mut output = Limited { bytes: Vec::new(), limit };
        let template = jinja.template_from_named_str("template", &source).map_err(|e| e.to_string())?;
        match template.render_captured_to(variables, &mut output).map(drop) {
            Ok(()) => String::from_utf8(output.bytes).map_err(|e| e.to_string()),
            Err(error) => Err(match error.kind() {
                ErrorKind::OutOfFuel => format!("it ran out of fuel after {steps} steps"),
                ErrorKind::WriteFailure => format!("it writes more than {limit} bytes"),
                _ => error.to_string(),
            }),
        }
    };
    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new().name("chat template".into()).stack_size(STACK_BYTES);
    worker.spawn(move || sender.send(run())).map_err(|cause| format!("cannot start a thread for it: {cause}"))?;
    receiver.recv_timeout(TIMEOUT).map_err(|cause| match cause {
        mpsc::RecvTimeoutError::Timeout => format!("it did not finish within {} s", TIMEOUT.as_secs()),
        mpsc::RecvTimeoutError::Disconnected => "MiniJinja failed on it".into(),
    })?
}

struct Limited {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A copy of `value` in plain lists and maps, with each key and each other value as `leaf` makes it. A template pays
/// for it with the fuel in its `state`.
pub(super) fn copy_with(value: &Value, leaf: Leaf, state: Option<&State>) -> Result<Value, Error> {
    copy_at(value, leaf, state, 0)
}

type Leaf<'a> = &'a mut dyn FnMut(&Value) -> Value;

fn copy_at(value: &Value, leaf: Leaf, state: Option<&State>, depth: usize) -> Result<Value, Error> {
    if depth > MAX_DEPTH {
        return Err(too_deep());
    }
    if let Some(state) = state {
        state.consume_fuel(1)?;
    }
    let mut copy = |inner: &Value| copy_at(inner, leaf, state, depth + 1);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let items = value.try_iter()?.map(|item| copy(&item)).collect::<Result<Vec<_>, _>>()?;
            Ok(if value.is_tuple() { Tuple::from(items).into() } else { items.into() })
        }
        ValueKind::Map if value.as_object().is_some_and(|object| object.type_name().ends_with("::Namespace")) => {
            Err(failure("a namespace cannot be stored in a namespace"))
        }
        ValueKind::Map => {
            let pairs = value.try_iter()?.map(|key| Ok((copy(&key)?, copy(&value.get_item(&key)?)?)));
            Ok(Value::from_pairs(pairs.collect::<Result<Vec<_>, Error>>()?))
        }
        _ => Ok(leaf(value)),
    }
}

pub(super) fn too_deep() -> Error {
    failure(format!("lists and objects are nested more than {MAX_DEPTH} deep"))
}

pub(super) fn failure(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}
