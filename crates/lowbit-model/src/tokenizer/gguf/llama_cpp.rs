//! GGUF vocabularies against llama.cpp itself. `cargo xtask llama-cpp` runs these.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use lowbit_formats::gguf::{self, Metadata, Strings};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::splits::Rule;
use super::{MERGES, MODEL, PRE, TOKENS};
use crate::Tokenizer;

/// Runs of each kind of character that some pattern tells apart. Marks and `~` are left out, since llama.cpp's releases
/// differ on them.
const TEXT: &str = r"([a-z]{1,4}|[A-Z]{1,3}|[0-9]{1,8}|'(s|T|re|LL|x)| {1,5}|[\t\r\n]{1,3}|[!-/:-@\[-`{-}]{1,3}|[éÉяЯ中文あカ한٣²€，。…😀\u{a0}]{1,3}){3000}";

/// Older releases take these names for another pattern, or merge whole words otherwise.
const REDEFINED: [&str; 2] = ["glm4", "pixtral"];

fn folder(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} names no folder")).into()
}

fn open(path: &Path) -> Tokenizer {
    Tokenizer::from_gguf(gguf::open(path).unwrap().metadata(), usize::MAX).unwrap()
}

/// What `llama-tokenize` makes of the file `text`, unless this release does not know the pre-tokenizer.
fn their_tokens(vocabulary: &Path, text: &Path) -> Option<Vec<u32>> {
    let mut command = Command::new(folder("LOWBIT_TEST_LLAMA_BIN").join("llama-tokenize"));
    let output = command.arg("-m").arg(vocabulary).arg("-f").arg(text).args(["--ids", "--no-escape"]).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    (!log.contains("unknown pre-tokenizer")).then(|| serde_json::from_slice(&output.stdout).expect(&log))
}

#[test]
#[ignore = "needs LOWBIT_TEST_LLAMA_SOURCE"]
fn its_own_vocabularies_give_its_known_answers() {
    let models = folder("LOWBIT_TEST_LLAMA_SOURCE").join("models");
    for name in ["gemma-4", "qwen35", "phi-3", "llama-bpe", "llama-spm", "deepseek-coder", "deepseek-llm", "falcon"] {
        let path = |suffix| models.join(format!("ggml-vocab-{name}.gguf{suffix}"));
        let tokenizer = open(&path(""));
        let [texts, answers] = [".inp", ".out"].map(|suffix| fs::read_to_string(path(suffix)).unwrap());
        let texts = Vec::from_iter(texts.split_terminator("\n__ggml_vocab_test__\n"));
        assert!(texts.len() > 1 && texts.len() == answers.lines().count(), "{name}");
        for (text, answer) in texts.into_iter().zip(answers.lines()) {
            let answer = Vec::from_iter(answer.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
            assert_eq!(tokenizer.encode(text).unwrap(), [&tokenizer.prefix[..], &answer].concat(), "{name}: {text:?}");
        }
    }
}

#[test]
#[ignore = "needs LOWBIT_TEST_LLAMA_BIN"]
fn each_pre_tokenizer_cuts_where_it_does() {
    let dir = tempfile::tempdir().unwrap();
    let [vocabulary, file] = ["vocabulary.gguf", "text"].map(|name| dir.path().join(name));
    let text =
        proptest::string::string_regex(TEXT).unwrap().new_tree(&mut TestRunner::deterministic()).unwrap().current();
    fs::write(&file, &text).unwrap();

    // Any two bytes merge, so that a cut in another place shows. No merge leads to the last token.
    let mut bytes = Vec::from_iter(ByteLevel::alphabet());
    bytes.sort_unstable();
    let pairs = |gap| Vec::from_iter(bytes.iter().flat_map(|a| bytes.iter().map(move |b| format!("{a}{gap}{b}"))));
    let tokens = bytes.iter().map(char::to_string).chain(pairs("")).chain(["'LL".into()]);
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", "llama");
    metadata.insert(MODEL, "gpt2");
    metadata.insert(TOKENS, Strings::from_iter(tokens));
    metadata.insert(MERGES, Strings::from_iter(pairs(" ")));
    metadata.insert(super::BOS, 0u32);

    let mut compared = Vec::new();
    let mut different = Vec::new();
    for name in Rule::all_names().filter(|name| !REDEFINED.contains(name)) {
        metadata.insert(PRE, name);
        gguf::Writer::create(&vocabulary, &metadata, iter::empty()).unwrap().finish().unwrap();
        let Some(theirs) = their_tokens(&vocabulary, &file) else { continue };
        compared.push(name);
        if open(&vocabulary).encode(&text).unwrap() != theirs {
            different.push(name);
        }
    }
    println!("compared: {}", compared.join(" "));
    assert!(compared.contains(&"qwen35") && different.is_empty(), "{different:?}");
}
