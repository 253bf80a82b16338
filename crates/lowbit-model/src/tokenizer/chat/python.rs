//! The functions that `transformers` gives its templates, and the places where Python's Jinja differs from MiniJinja.

use std::fmt;
use std::sync::Arc;

use chrono::Local;
use minijinja::value::{Kwargs, Object, ObjectRepr, Rest, Tuple, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, escape_formatter, filters};
use minijinja_contrib::pycompat;

use super::jinja::{copy_with, failure};
use super::source::PERCENT_FILTER;

pub(super) fn add_to(jinja: &mut Environment) {
    minijinja_contrib::add_to_environment(jinja);
    jinja.set_unknown_method_callback(call_method);
    jinja.add_function("raise_exception", |message: &Value| -> Result<(), Error> { Err(failure(message.to_string())) });
    jinja.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        let written = Local::now().format(format).write_to(&mut text);
        written.map(|()| text).map_err(|_| failure(format!("{format:?} is no date format")))
    });

    jinja.set_formatter(|out, state, value| {
        let value = printable(state, value);
        escape_formatter(out, state, &value)
    });
    jinja.add_filter("string", |state: &State, value: &Value| filters::string(state, &printable(state, value)));

    // Templates test `tools is iterable` to see whether there are any.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());

    // What is no number converts to zero, unless another default is given.
    jinja.add_filter(
        "int",
        |state: &State, value: &Value, default: Option<Value>, base: Option<u32>, kwargs: Kwargs| {
            let default = default.or((!kwargs.has("default")).then(|| 0.into()));
            filters::int(state, value, default, base, kwargs)
        },
    );
    jinja.add_filter("float", |state: &State, value: &Value, default: Option<Value>, kwargs: Kwargs| {
        let default = default.or((!kwargs.has("default")).then(|| 0.0.into()));
        filters::float(state, value, default, kwargs)
    });
    jinja.add_filter("escape", escape);
    jinja.add_filter("e", escape);
    jinja.add_filter("truncate", truncate);
    jinja.add_filter("wordcount", |text: &str| {
        text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count()
    });
    jinja.add_filter("center", |text: &str, width: Option<u16>| {
        let width = usize::from(width.unwrap_or(80));
        let spare = width.saturating_sub(text.chars().count());
        let left = spare / 2 + (spare & width & 1);
        [&" ".repeat(left), text, &" ".repeat(spare - left)].concat()
    });
    jinja.add_filter(PERCENT_FILTER, |state: &mut State, format: Value, operand: Value| {
        let operands = if operand.is_tuple() { operand.try_iter()?.collect() } else { vec![operand] };
        state.apply_filter("format", &[vec![format], operands].concat())
    });
}

fn escape(value: &Value) -> Value {
    if value.is_safe() {
        return value.clone();
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    Value::from_safe_string(entities.iter().fold(value.to_string(), |text, &(c, entity)| text.replace(c, entity)))
}

/// MiniJinja's `truncate` takes its arguments only by name.
fn truncate(state: &mut State, value: Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let args: Vec<Value> = args.0.into_iter().map(Value::from).collect();
    let (positional, named): (&[Value], Kwargs) = from_args(&args)?;
    let mut all = Vec::from_iter(["length", "killwords", "end", "leeway"].into_iter().zip(positional.iter().cloned()));
    for name in named.args() {
        all.push((name, named.get(name)?));
    }
    Value::from_function(minijinja_contrib::filters::truncate).call(state, &[value, Kwargs::from_iter(all).into()])
}

/// `value` with its floats made to print as Python's do.
fn printable(state: &State, value: &Value) -> Value {
    #[derive(Debug)]
    struct Float(f64);

    impl Object for Float {
        fn repr(self: &Arc<Self>) -> ObjectRepr {
            ObjectRepr::Plain
        }

        fn render(self: &Arc<Self>, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str(&float_repr(self.0))
        }
    }

    let mut wrap = |leaf: &Value| match f64::try_from(leaf.clone()) {
        Ok(float) if leaf.kind() == ValueKind::Number && !leaf.is_integer() => Value::from_object(Float(float)),
        _ => leaf.clone(),
    };
    if value.as_str().is_some() {
        return value.clone();
    }
    copy_with(value, &mut wrap, Some(state)).unwrap_or_else(|_| value.clone())
}

/// A float as Python prints it.
pub(super) fn float_repr(float: f64) -> String {
    // Rust changes to an exponent at the same sizes, but writes it with no plus and no padding.
    let text = format!("{float:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    if let (Some(format), "format") = (value.as_str(), method) {
        pay_for_widths(state, format)?;
    }
    let unknown = match pycompat::unknown_method_callback(state, value, method, args) {
        Err(error) if error.kind() == ErrorKind::UnknownMethod => error,
        result => return result,
    };
    match (value.kind(), method, args) {
        (ValueKind::String, ..) => string_method(value.as_str().unwrap_or_default(), method, args),
        // Nothing can change a list or a map, so it serves as its own copy.
        (ValueKind::Seq | ValueKind::Map, "copy", []) => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index", [wanted]) => {
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| failure("the value is not in the list"))
        }
        _ => Err(unknown),
    }
}

/// Takes the fuel for a field such as `{:9999999999}`, which `pycompat` would try to allocate for free.
fn pay_for_widths(state: &State, format: &str) -> Result<(), Error> {
    let fields = format.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let numbers = fields.flat_map(|field| field.split(|c: char| !c.is_ascii_digit()));
    numbers.filter_map(|digits| digits.parse::<u64>().ok()).try_for_each(|bytes| state.consume_fuel(bytes / 64))
}

/// The methods of `str` that templates use and `pycompat` lacks.
fn string_method(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from).to_vec()));
    if method == "rsplit" {
        let (separator, limit): (&str, Option<i64>) = from_args(args)?;
        let count = limit.and_then(|limit| usize::try_from(limit).ok()).map_or(usize::MAX, |limit| limit + 1);
        let parts: Vec<_> = text.rsplitn(count, separator).collect();
        return Ok(parts.into_iter().rev().collect());
    }
    let part = || from_args(args).map(|(part,): (&str,)| part);
    Ok(match method {
        "removeprefix" => text.strip_prefix(part()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part()?).unwrap_or(text).into(),
        "partition" => {
            let part = part()?;
            triple(text.split_once(part).map_or([text, "", ""], |(before, after)| [before, part, after]))
        }
        "rpartition" => {
            let part = part()?;
            triple(text.rsplit_once(part).map_or(["", "", text], |(before, after)| [before, part, after]))
        }
        "index" => text[..text.find(part()?).ok_or_else(|| failure("substring not found"))?].chars().count().into(),
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}
