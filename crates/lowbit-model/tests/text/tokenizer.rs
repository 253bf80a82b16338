//! Encoding, decoding, and bad files.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lowbit_model::Chunks;
use serde_json::json;

use crate::cases::{Case, LLAMA3_SPLIT, TEXTS, metaspace, split};
use crate::tiny::END;
use crate::{assert_refused, decode, open, samples};

#[test]
fn a_long_text_has_the_tokens_that_it_has_at_once() {
    // Runs that are longer than the windows' overlap, and some that are longer than a window.
    let runs = r"a{1,5000}|[12]{1,5000}|(123){1,2000}| {1,5000}|[ \n]{1,5000}|!{1,5000}|(ab ){1,2000}|語{1,2000}";
    let mut text = samples(&format!("({TEXTS}){{1,60}}({runs})"), 60).concat();
    text += &["123".repeat(25_000), "x".into(), " ".repeat(70_000), "<think>".into(), "a".repeat(70_001)].concat();
    text += &samples(TEXTS, 100).concat();

    let stripping = json!({ "added_tokens": [{ "id": 264, "content": "<think>", "special": false, "normalized": true,
        "single_word": false, "lstrip": true, "rstrip": true }], "normalizer": { "type": "NFKC" } });
    let by_threes_from_the_right = r"\d{1,3}(?=(?:\d{3}){0,3}\b)|\s+|\w";
    for case in [
        Case::byte_level("llama").tokenizer(split(LLAMA3_SPLIT, "Isolated", false)),
        Case::byte_level("llama").tokenizer(split(by_threes_from_the_right, "Isolated", false)),
        Case::byte_level("llama").tokenizer(stripping).settings(json!({ "eos_token": null })),
        Case::sentencepiece(),
        Case::sentencepiece().tokenizer(metaspace("first", false)),
    ] {
        let dir = case.save();
        let at_once = tokenizers::Tokenizer::from_file(dir.path().join("tokenizer.json")).unwrap();
        let text = format!("a{text}");
        let tokens = open(&dir).unwrap().encode_with_controls(&text).unwrap();
        assert!(tokens == at_once.encode_fast(text, true).unwrap().get_ids());
    }
}

#[test]
fn a_text_with_no_place_to_cut_is_refused() {
    let tokenizer = open(Case::byte_level("llama").save()).unwrap();
    let endless = std::iter::repeat_with(|| Ok("a".repeat(4096)));
    assert_refused(Chunks::read(&tokenizer, endless, 8, Some(1)), "run of over 512 KiB");
}

#[test]
fn chunks_are_the_same_however_the_text_arrives() {
    let tokenizer = open(Case::byte_level("llama").save()).unwrap();
    let pieces = ["ab\n", "", "\n", "cd\n\n", ""].map(|piece| Ok(piece.to_owned()));
    let chunks = Chunks::read(&tokenizer, pieces.into_iter(), 3, None).unwrap();
    assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| decode(&tokenizer, chunk))), ["ab\n", "\ncd"]);
    assert_refused(Chunks::new(&tokenizer, "ab\n\nc\n", 3, Some(1)), "has 5 tokens");
}

#[test]
fn any_text_decodes_to_itself() {
    for (case, prefix) in [(Case::byte_level("llama"), ""), (Case::sentencepiece(), " ")] {
        let tokenizer = open(case.save()).unwrap();
        for text in samples(TEXTS, 200).into_iter().filter(|text| !text.contains('▁')) {
            assert_eq!(decode(&tokenizer, &tokenizer.encode(&text).unwrap()), format!("{prefix}{text}"));
        }
    }
}

#[test]
fn a_character_is_held_back_until_it_is_whole() {
    let tokenizer = open(Case::byte_level("llama").save()).unwrap();
    let mut decoder = tokenizer.decoder();
    let pieces = [0xe2, 0x82, 0xac, 0xff, 0xe2, 0x41, END, 9999, 0xf0].map(|token| decoder.push(token));
    assert_eq!(pieces, ["", "", "€", "\u{fffd}", "", "\u{fffd}A", "", "", ""]);
    assert_eq!(decoder.finish(), "\u{fffd}");
}

#[test]
fn a_token_on_which_the_decoder_fails_is_printed_as_it_is_spelled() {
    let strip = json!({ "decoder": { "type": "Strip", "content": "a", "start": 3, "stop": 3 } });
    let tokenizer = open(Case::sentencepiece().tokenizer(strip).save()).unwrap();
    assert_eq!(decode(&tokenizer, &tokenizer.encode("b").unwrap()), "▁b");
}

#[test]
fn a_token_that_only_the_settings_list_is_one_token_and_is_printed() {
    let listed = json!({ "added_tokens_decoder": { "267": { "content": "<reason>", "special": false } } });
    let tokenizer = open(Case::byte_level("llama").settings(listed).save()).unwrap();
    assert_eq!(tokenizer.encode("<reason>a").unwrap(), [267, 97]);
    assert_eq!(decode(&tokenizer, &[267, 97]), "<reason>a");
}

#[test]
fn a_class_that_does_not_fit_leaves_the_files_own_split() {
    for class in ["GPT2Tokenizer", "LlamaTokenizerFast"] {
        let case = Case::byte_level("llama").tokenizer(split(LLAMA3_SPLIT, "Isolated", false));
        let tokenizer = open(case.settings(json!({ "tokenizer_class": class })).save()).unwrap();
        assert_eq!(tokenizer.encode("1234").unwrap(), [260, u32::from(b'4')]);
    }
}

#[test]
fn a_precompiled_map_that_is_whole_is_read() {
    // The size, an empty trie of 1 KiB, and no replacements.
    let map = BASE64_STANDARD.encode([&1024_u32.to_le_bytes()[..], &[0; 1024]].concat());
    let normalizer = json!({ "normalizer": { "type": "Precompiled", "precompiled_charsmap": map } });
    let tokenizer = open(Case::byte_level("llama").tokenizer(normalizer).save()).unwrap();
    assert_eq!(tokenizer.encode("a").unwrap(), [97]);
}

#[test]
fn a_bad_tokenizer_is_refused_by_name() {
    let bytes = || Case::byte_level("llama");
    let null_map = json!({ "type": "Precompiled", "precompiled_charsmap": null });
    let map = |map: &str| json!({ "normalizer": { "type": "Precompiled", "precompiled_charsmap": map } });
    for (case, cause) in [
        (bytes().tokenizer(map("/////w==")), "cut short"),
        (bytes().tokenizer(json!({ "normalizer": null_map })), "Precompiled"),
        (bytes().tokenizer(json!({ "normalizer": { "type": "Sequence", "normalizers": [null_map] } })), "Precompiled"),
        (bytes().model(json!({ "merges": [["h", "x"]] })), r#"merge ("h", "x")"#),
        (bytes().model(json!({ "merges": [["Ġthe", "Ġthe"]] })), "not in the vocabulary"),
        (bytes().model(json!({ "continuing_subword_prefix": "####" })), "not in the vocabulary"),
        (bytes().model(json!({ "merges": [], "vocab": { "a": 5000 } })), "has id 5000"),
        (bytes().tokenizer(json!({ "decoder": 3 })), "tokenizer"),
        (bytes().file("tokenizer.json", r#"{ "decoder": { "type": "Fu"#), "EOF"),
        (bytes().tokenizer(json!({ "model": 3 })), "tokenizer"),
        (bytes().tokenizer(json!({ "added_tokens": [{ "id": 3 }] })), "added_tokens"),
        (bytes().settings(json!({ "added_tokens_decoder": { "x": {} } })), "added_tokens_decoder"),
    ] {
        assert_refused(open(case.save()), cause);
    }
}
