//! Folders against `transformers` itself.

use std::io::Write;
use std::process::{Command, Stdio};

use lowbit_model::Message;
use serde::Deserialize;
use serde_json::json;

use crate::cases::{self, Case, TEXTS};
use crate::{decode, open, samples};

pub fn python() -> Command {
    Command::new(std::env::var_os("LOWBIT_TEST_PYTHON").expect("LOWBIT_TEST_PYTHON names no interpreter"))
}

#[derive(Deserialize)]
struct Answer {
    markup: Vec<Vec<u32>>,
    documents: Vec<Vec<u32>>,
    decoded: Vec<String>,
    /// The text and its tokens, or none for an error.
    chats: Vec<Option<(String, Vec<u32>)>>,
}

/// Messages and options.
const CHATS: [(&str, &str); 2] = [
    (r#"[{"role": "user", "content": " ab c\n"}]"#, "{}"),
    (
        r#"[{"role": "system", "content": "Be brief."},
            {"role": "user", "content": "It's <b>\"é\"</b> & 😀?\u007f\u0001"},
            {"role": "assistant", "content": "<think>a</think> b", "reasoning_content": "hm", "tool_calls":
                [{"type": "function", "function": {"name": "f", "arguments": {"z": 1.5, "a": [true, null, 1e-7]}}}]},
            {"role": "tool", "content": "42"}]"#,
        r#"{"tools": [{"type": "function", "function": {"name": "f", "parameters": {"z": {}, "a": []}}}],
            "documents": [{"title": "T", "text": "x"}], "enable_thinking": false, "add_generation_prompt": false}"#,
    ),
];

/// One template on each line.
const TEMPLATES: &str = include_str!("templates.jinja");

#[test]
#[ignore = "needs LOWBIT_TEST_PYTHON"]
fn tokens_text_and_chats_are_those_of_transformers() {
    // We do not add BOS to a text that spells it out, which `transformers` does.
    let texts: Vec<_> = samples(TEXTS, 60).into_iter().filter(|text| !text.starts_with("<s>")).collect();
    let tokenizers = cases::all().into_iter().map(|(name, case, _)| (name, case.save(), &texts[..]));
    let templated = |line: &str| Case::byte_level("llama").template(&line.replace('¶', "\n")).save();
    let folders: Vec<_> = tokenizers.chain(TEMPLATES.lines().map(|line| (line, templated(line), &[][..]))).collect();

    let chats = CHATS.map(|(messages, options)| json!({ "messages": messages, "options": options }));
    let word = |dir| *open(dir).unwrap().encode("a").unwrap().iter().rev().find(|&&id| id != 265).unwrap();
    let question = |(_, dir, texts): &(_, tempfile::TempDir, _)| json!({ "folder": dir.path(), "texts": texts, "chats": chats, "word": word(dir.path().to_owned()) });
    let mut script = python();
    script.args(["-c", include_str!("reference.py")]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut script = script.spawn().unwrap();
    write!(script.stdin.take().unwrap(), "{}", json!(Vec::from_iter(folders.iter().map(question)))).unwrap();
    let answers: Vec<Answer> = serde_json::from_slice(&script.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(answers.len(), folders.len());

    let mut differences = Vec::new();
    for ((name, dir, texts), answer) in folders.iter().zip(answers) {
        let tokenizer = open(dir).unwrap();
        let mut compare = |input: &str, ours: String, theirs: String| {
            if ours != theirs {
                differences.push(format!("{name}\n  input: {input:.60?}\n  ours:   {ours}\n  theirs: {theirs}"));
            }
        };
        for (index, text) in texts.iter().enumerate() {
            let markup = tokenizer.encode_with_controls(text).unwrap();
            compare(text, format!("{markup:?}"), format!("{:?}", answer.markup[index]));
            // Unigram finds special tokens among its pieces, where we keep a document text.
            if *name != "Unigram" {
                compare(
                    text,
                    format!("{:?}", tokenizer.encode(text).unwrap()),
                    format!("{:?}", answer.documents[index]),
                );
            }
            let decoded = decode(&tokenizer, &[&[word(dir.path().to_owned())], &markup[..]].concat());
            compare(text, decoded.trim_start().into(), answer.decoded[index].trim_start().into());
        }
        for ((messages, options), theirs) in CHATS.into_iter().zip(answer.chats) {
            let (parsed, options) = (serde_json::from_str::<Vec<Message>>(messages).unwrap(), options.parse().unwrap());
            let (text, tokens) =
                (tokenizer.render_chat(&parsed, &options), tokenizer.encode_chat_with(&parsed, &options));
            let cause = text.as_ref().err().map(ToString::to_string).unwrap_or_default();
            compare(&cause, format!("{:?}", text.ok()), format!("{:?}", theirs.as_ref().map(|chat| &chat.0)));
            if !texts.is_empty() {
                compare(messages, format!("{:?}", tokens.ok()), format!("{:?}", theirs.map(|chat| chat.1)));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
