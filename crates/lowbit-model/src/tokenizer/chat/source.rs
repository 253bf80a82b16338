//! Checks a template's source against our limits, and rewrites what MiniJinja would not run as we need it to.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

/// The longest real templates have a few tens of KiB.
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// The compiler recurses once for each link of a chain such as `a + b + c`, and for each `elif`.
const MAX_OPERATORS_IN_A_TAG: usize = 1000;
const MAX_ELIFS: usize = 1000;

/// The filter that copies whatever is stored in a namespace. Only a namespace lets a loop nest a value without end, or
/// lets a value hold itself, and the engine would overflow its stack on either.
pub(super) const STORE_FILTER: &str = "_lowbit_store";

/// The filter that `"%s" % x` becomes, as MiniJinja's `%` is for numbers only.
pub(super) const PERCENT_FILTER: &str = "_lowbit_percent";

pub(super) fn prepare(source: &str, syntax: &SyntaxConfig) -> Result<String, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!("it is too long: {} bytes, where the limit is {MAX_SOURCE_BYTES}", source.len()));
    }
    // Jinja reads every kind of line ending as this one.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");

    // Each is a range of the source and what replaces it.
    let mut edits = Vec::new();
    let mut tag = Vec::new();
    let mut elifs = 0;
    for token in tokenize(&source, false, syntax.clone()) {
        let (token, span) = token.map_err(|e| e.to_string())?;
        match token {
            Token::BlockStart | Token::VariableStart => tag.clear(),
            Token::BlockEnd | Token::VariableEnd => {
                if tag.iter().filter(|(token, _)| is_operator(token)).count() > MAX_OPERATORS_IN_A_TAG {
                    return Err(format!("line {} has more than {MAX_OPERATORS_IN_A_TAG} operators", span.start_line));
                }
                elifs += usize::from(matches!(tag.first(), Some((Token::Ident("elif"), _))));
                edits.extend(rewrite_percents(&tag));
                if matches!(token, Token::BlockEnd) {
                    edits.extend(rewrite_statement(&tag));
                }
            }
            Token::TemplateData(_) => {}
            _ => tag.push((token, span.start_offset as usize..span.end_offset as usize)),
        }
    }
    if elifs > MAX_ELIFS {
        return Err(format!("it has more than {MAX_ELIFS} elif branches"));
    }

    edits.sort_by_key(|(range, _)| (range.start, range.end));
    let mut prepared = String::new();
    let mut copied = 0;
    for (range, replacement) in edits {
        prepared += &source[copied..range.start];
        prepared += &replacement;
        copied = range.end;
    }
    Ok(prepared + &source[copied..])
}

type Bytes = std::ops::Range<usize>;

fn rewrite_statement(tag: &[(Token, Bytes)]) -> Vec<(Bytes, String)> {
    let assign = tag.iter().position(|(token, _)| matches!(token, Token::Assign));
    let sets_attribute =
        assign.is_some_and(|assign| tag[..assign].iter().any(|(token, _)| matches!(token, Token::Dot)));
    match (tag, assign) {
        // `transformers` has this block to mark the model's own words for training. It renders as its body.
        ([(Token::Ident("generation"), at)], _) => vec![(at.clone(), "with".into())],
        ([(Token::Ident("endgeneration"), at)], _) => vec![(at.clone(), "endwith".into())],
        ([(Token::Ident("set"), _), .., (_, last)], Some(assign)) if sets_attribute => {
            vec![(tag[assign].1.clone(), "=(".into()), (last.end..last.end, format!(")|{STORE_FILTER}"))]
        }
        _ => Vec::new(),
    }
}

fn rewrite_percents(tag: &[(Token, Bytes)]) -> Vec<(Bytes, String)> {
    let mut edits = Vec::new();
    for start in 0..tag.len() {
        if let [(Token::Str(_) | Token::String(_), _), (Token::Mod, percent), rest @ ..] = &tag[start..]
            && let Some((_, last)) = rest[..operand_len(rest)].last()
        {
            edits.push((percent.clone(), format!("|{PERCENT_FILTER}(")));
            edits.push((last.end..last.end, ")".into()));
        }
    }
    edits
}

/// How many tokens the first operand has: a sign, a value, and its attributes, items, calls and filters.
fn operand_len(tokens: &[(Token, Bytes)]) -> usize {
    let mut depth = 0;
    let mut wants_value = true;
    for (index, (token, _)) in tokens.iter().enumerate() {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose if depth > 0 => depth -= 1,
            _ if depth > 0 || wants_value => {}
            Token::Dot | Token::Pipe => {}
            _ => return index,
        }
        wants_value = matches!(token, Token::Dot | Token::Pipe | Token::Minus);
    }
    tokens.len()
}

/// Whether `token` can make an expression one level deeper. The items of a long list or map do not.
fn is_operator(token: &Token) -> bool {
    match token {
        Token::Ident(word) => ["and", "or", "not", "if", "is", "in"].contains(word),
        Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Int128(_) | Token::Float(_) => false,
        Token::Comma | Token::Colon | Token::Assign => false,
        Token::BraceOpen | Token::BraceClose | Token::BracketClose | Token::ParenClose => false,
        _ => true,
    }
}
