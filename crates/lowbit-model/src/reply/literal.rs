//! Calls whose arguments are literals in another notation than JSON: Python's, and Gemma 4's.
//!
//! One reader takes both, and JSON too, since models mix them. It writes JSON, with numbers as the model wrote them.

use serde_json::{Number, Value};

/// Gemma 4's strings lie between two of these tokens, and have no escapes.
pub(super) const GEMMA_QUOTE: &str = "<|\"|>";
/// As in `serde_json`.
const MAX_DEPTH: usize = 128;

/// The text that is still to be read.
pub(super) struct Literals<'a>(pub &'a str);

impl<'a> Literals<'a> {
    /// Passes over `sign` and the white space before it, if it comes next.
    pub fn eat(&mut self, sign: &str) -> bool {
        self.0.trim_start().strip_prefix(sign).map(|rest| self.0 = rest).is_some()
    }

    /// Items apart by commas, up to and with `close`.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                return self.eat(close).then_some(items);
            }
        }
        Some(items)
    }

    /// `NAME(KEY=VALUE, …)`, as its name and a JSON object.
    pub fn python_call(&mut self) -> Option<(&'a str, String)> {
        let name = self.bare_before("(")?;
        Some((name, self.members("=", ")", 0)?))
    }

    /// `call:NAME{KEY:VALUE,…}`, likewise.
    pub fn gemma_call(&mut self) -> Option<(&'a str, String)> {
        let name = self.eat("call:").then(|| self.bare_before("{"))??;
        Some((name, self.members(":", "}", 0)?))
    }

    /// A name without quotes, and then `sign`.
    fn bare_before(&mut self, sign: &str) -> Option<&'a str> {
        let (name, rest) = self.0.split_once(sign)?;
        self.0 = rest;
        Some(name.trim()).filter(|name| !name.is_empty() && !name.contains(|c| "\n,()[]{}<>'\"".contains(c)))
    }

    fn members(&mut self, separator: &str, close: &str, depth: usize) -> Option<String> {
        let members = self.list(close, |text| {
            let key = match text.string() {
                Some(key) => text.eat(separator).then_some(key)?,
                None => text.bare_before(separator)?.into(),
            };
            Some(format!("{}: {}", Value::from(key), text.value(depth + 1)?))
        })?;
        Some(format!("{{{}}}", members.join(", ")))
    }

    fn value(&mut self, depth: usize) -> Option<String> {
        if depth > MAX_DEPTH {
            return None;
        }
        if let Some(text) = self.string() {
            return Some(Value::from(text).to_string());
        }
        if self.eat("{") {
            return self.members(":", "}", depth);
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.eat(open) {
                return Some(format!("[{}]", self.list(close, |text| text.value(depth + 1))?.join(", ")));
            }
        }
        let text = self.0.trim_start();
        let word;
        (word, self.0) = text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c))?);
        match from_python(word) {
            json if serde_json::from_str::<Value>(json).is_ok() => Some(json.into()),
            // Such as `.5` and `5.`.
            other => Some(Number::from_f64(other.parse().ok()?)?.to_string()),
        }
    }

    /// Reads nothing unless a whole string comes next.
    fn string(&mut self) -> Option<String> {
        let text = self.0.trim_start();
        let (string, rest) = match text.strip_prefix(GEMMA_QUOTE) {
            Some(rest) => rest.split_once(GEMMA_QUOTE).map(|(string, rest)| (string.into(), rest))?,
            None => python_string(text)?,
        };
        self.0 = rest;
        Some(string)
    }
}

/// JSON's spelling of Python's constants. Any other text is left as it is.
pub(super) fn from_python(text: &str) -> &str {
    match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    }
}

/// The string at the start of `text`, and what follows it.
///
/// LFM2's template does not escape a quote inside a string. So a quote closes one only where a value can end.
fn python_string(text: &str) -> Option<(String, &str)> {
    let quote = ["'''", "\"\"\"", "'", "\""].into_iter().find(|quote| text.starts_with(quote))?;
    let mut rest = &text[quote.len()..];
    // A pair of `\u` escapes may make one character.
    let mut units = Vec::new();
    loop {
        let closed = rest.strip_prefix(quote).filter(|after| after.trim_start().starts_with([',', ':', ')', ']', '}']));
        if let Some(after) = closed {
            return Some((String::from_utf16_lossy(&units), after));
        }
        let (code, len) = escape(rest).or_else(|| rest.chars().next().map(|c| (c.into(), c.len_utf8())))?;
        match char::from_u32(code) {
            Some(c) => units.extend_from_slice(c.encode_utf16(&mut [0; 2])),
            None => units.push(code.try_into().ok()?),
        }
        rest = &rest[len..];
    }
}

/// The code point and the length of the escape at the start of `text`. As in Python, an unknown one is no escape.
fn escape(text: &str) -> Option<(u32, usize)> {
    let hexadecimal = |digits: usize| Some((u32::from_str_radix(text.get(2..2 + digits)?, 16).ok()?, 2 + digits));
    let c = match text.strip_prefix('\\')?.chars().next()? {
        'x' => return hexadecimal(2),
        'u' => return hexadecimal(4),
        'U' => return hexadecimal(8),
        'b' => '\u{8}',
        'f' => '\u{c}',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        c @ ('\\' | '\'' | '"' | '/') => c,
        _ => return None,
    };
    Some((c.into(), 2))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::json;

    use super::*;

    fn any_value() -> impl Strategy<Value = Value> {
        const TEXT: &str = r#"(['"\\,:)}\]\n é😀\x01]|a|u00){0,6}"#;
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            TEXT.prop_map(Value::from)
        ];
        leaf.prop_recursive(3, 20, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((TEXT, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        /// The server's grammars rely on this.
        #[test]
        fn any_json_is_a_literal_of_both_notations(value in any_value()) {
            let python = Literals(&format!("f(a={value})")).python_call().map(|(_, arguments)| arguments);
            let gemma = Literals(&format!("call:f{{a:{value}}}")).gemma_call().map(|(_, arguments)| arguments);
            let expected = json!({ "a": value });
            for arguments in [python, gemma] {
                prop_assert_eq!(&serde_json::from_str::<Value>(&arguments.unwrap()).unwrap(), &expected);
            }
        }
    }

    #[test]
    fn deep_nesting_is_no_call() {
        assert!(Literals(&format!("f(a={}", "[".repeat(1 << 20))).python_call().is_none());
    }
}
