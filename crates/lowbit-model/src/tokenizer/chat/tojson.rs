//! The `tojson` filter of `transformers`, which is Python's `json.dumps`.

use std::fmt::Write;
use std::sync::Arc;

use minijinja::value::{Kwargs, Rest, ValueKind, from_args};
use minijinja::{Environment, Error, State, Value};

use super::jinja::{MAX_DEPTH, failure, too_deep};
use super::python::float_repr;
use crate::tokenizer::stand_ins::StandIns;

const MAX_INDENT: usize = 256;

pub(super) fn add_to(jinja: &mut Environment, stand_ins: Arc<StandIns>) {
    jinja.add_filter("tojson", move |state: &State, value: &Value, args: Rest<minijinja::value::ValueOrKwargs>| {
        let args: Vec<Value> = args.0.into_iter().map(Value::from).collect();
        let (positional, kwargs): (&[Value], Kwargs) = from_args(&args)?;
        let argument = |index: usize, name: &str| -> Result<Value, Error> {
            let named = kwargs.get::<Option<Value>>(name)?;
            Ok(positional.get(index).cloned().or(named).unwrap_or(().into()))
        };
        let indent = match argument(1, "indent")? {
            indent if indent.is_none() => None,
            indent if indent.kind() == ValueKind::String => Some(indent.to_string()),
            indent => Some(" ".repeat(i64::try_from(indent)?.clamp(0, MAX_INDENT as i64 + 1) as usize)),
        };
        if indent.as_ref().is_some_and(|indent| indent.len() > MAX_INDENT) {
            return Err(failure(format!("tojson's indent is over {MAX_INDENT}")));
        }
        let (comma, colon) = match argument(2, "separators")? {
            pair if pair.is_none() => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
            pair => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        };
        let ensure_ascii = argument(0, "ensure_ascii")?.is_true();
        let sort_keys = argument(3, "sort_keys")?.is_true();
        kwargs.assert_all_used()?;

        let (stand_ins, out) = (&*stand_ins, String::new());
        let mut writer = Writer { state, stand_ins, ensure_ascii, indent, comma, colon, sort_keys, out, paid: 0 };
        writer.value(value, 0)?;
        Ok(writer.out)
    });
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    stand_ins: &'a StandIns,
    ensure_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
    out: String,
    /// The bytes of `out` for which fuel has been taken.
    paid: usize,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        self.state.consume_fuel(1 + (self.out.len() - self.paid) as u64 / 64)?;
        self.paid = self.out.len();
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.container(['[', ']'], value.try_iter()?, depth, |writer, item| writer.value(&item, depth + 1))?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.container(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.string(&key.as_str().map_or_else(|| scalar(&key), |key| Ok(key.into()))?);
                    writer.out += &writer.colon;
                    writer.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            _ => self.out += &scalar(value)?,
        }
        Ok(())
    }

    fn container(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.out.push(open);
        let mut is_empty = true;
        for item in items {
            if !is_empty {
                self.out += &self.comma;
            }
            is_empty = false;
            self.new_line(depth + 1);
            write_item(self, item)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        // serde_json escapes the same characters as Python, and in the same way.
        for c in serde_json::Value::from(text).to_string().chars() {
            let original = self.stand_ins.original(c).unwrap_or(c);
            if self.ensure_ascii && original > '~' {
                for unit in original.encode_utf16(&mut [0; 2]) {
                    let _ = write!(self.out, "\\u{unit:04x}");
                }
            } else {
                self.out.push(c);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number if value.is_integer() => value.to_string(),
        ValueKind::Number => float_repr(f64::try_from(value.clone())?).replace("inf", "Infinity").replace("nan", "NaN"),
        kind => return Err(failure(format!("tojson was given a value that is {kind}"))),
    })
}
