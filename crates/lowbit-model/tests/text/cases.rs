//! Folders that between them use every way to define a tokenizer.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::tiny::{END, Tiny};

/// Texts that meet the cases' merges, added tokens and normalizers.
pub const TEXTS: &str = "([abcS' ]|  |\n|the|12|123|e\u{301}|é|Ａ|<s>|</s>|<\\|im_start\\|>|<\\|im_end\\|>|<think>|<x>|<\\|y\\|>|abc|\\PC){1,20}";

pub const LLAMA3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub const QWEN35_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub const O200K_SPLIT: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A small model, and the files to add to its folder.
pub struct Case {
    tiny: Tiny,
    files: Vec<(&'static str, String)>,
}

impl Case {
    /// GPT-2's kind of tokenizer.
    pub fn byte_level(architecture: &str) -> Self {
        let case = Self { tiny: Tiny::new(architecture, 128), files: Vec::new() };
        let decoder = json!({ "type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true });
        let added = [("<|im_start|>", true), ("<|im_end|>", true), ("<think>", false)];
        let added = Vec::from_iter((END - 1..).zip(added).map(|(id, (text, special))| added_token(id, text, special)));
        case.tokenizer(json!({ "decoder": decoder, "added_tokens": added }))
    }

    /// Llama 2's kind: `<unk>`, `<s>`, `</s>`, the bytes, then pieces.
    pub fn sentencepiece() -> Self {
        let merges = [("b", "c"), ("a", "b"), ("▁", "a"), ("a", "a"), ("▁a", "bc"), ("▁", "▁")];
        let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
        let tokens = ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(bytes);
        let tokens = tokens.chain(["▁", "a", "b", "c"].map(String::from)).chain(merges.map(|(a, b)| format!("{a}{b}")));
        let vocab: BTreeMap<_, _> = tokens.zip(0..).collect();
        let mut case = Self::byte_level("llama");
        case.tiny.tokenizer_config = json!({ "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>" });
        case.tiny.tokenizer = json!({
            "added_tokens": [added_token(0, "<unk>", true), added_token(1, "<s>", true), added_token(2, "</s>", true)],
            "normalizer": { "type": "Sequence", "normalizers": [
                { "type": "Prepend", "prepend": "▁" },
                { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
            ] },
            "post_processor": around(&[("<s>", 1)], &[]),
            "decoder": { "type": "Sequence", "decoders": [
                { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
                { "type": "ByteFallback" },
                { "type": "Fuse" },
                { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
            ] },
            "model": { "type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true, "unk_token": "<unk>" },
        });
        case
    }

    /// Gemma's kind: no space before a text, and runs of spaces among the added tokens, beside this one.
    pub fn gemma(turn_end: &str) -> Self {
        let mut case = Self::sentencepiece().settings(json!({ "pad_token": "<unk>", "mask_token": "<unk>" }));
        let added = case.tiny.tokenizer["added_tokens"].as_array_mut().unwrap();
        added.extend([added_token(268, "▁▁", false), added_token(269, turn_end, true)]);
        case.tokenizer(json!({
            "normalizer": { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
            "pre_tokenizer": { "type": "Split", "pattern": { "String": " " }, "behavior": "MergedWithPrevious", "invert": false },
        }))
    }

    /// Replaces these entries of `tokenizer.json`.
    pub fn tokenizer(mut self, entries: Value) -> Self {
        extend(&mut self.tiny.tokenizer, entries);
        self
    }

    /// Replaces these entries of the model in `tokenizer.json`.
    pub fn model(mut self, entries: Value) -> Self {
        extend(&mut self.tiny.tokenizer["model"], entries);
        self
    }

    /// Replaces these entries of `tokenizer_config.json`.
    pub fn settings(mut self, entries: Value) -> Self {
        extend(&mut self.tiny.tokenizer_config, entries);
        self
    }

    /// Renames the architecture, to one that has the same tensors.
    pub fn architecture(mut self, name: &str) -> Self {
        self.tiny.set(json!({ "model_type": name, "sliding_window": null, "attention_bias": null, "mlp_bias": null }));
        self.tiny.tensors.retain(|name, _| !name.ends_with(".bias"));
        self
    }

    pub fn template(self, source: &str) -> Self {
        self.settings(json!({ "chat_template": source }))
    }

    pub fn file(mut self, name: &'static str, content: impl ToString) -> Self {
        self.files.push((name, content.to_string()));
        self
    }

    pub fn save(&self) -> TempDir {
        let dir = self.tiny.save(1);
        for (name, content) in &self.files {
            let path = dir.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        dir
    }
}

fn extend(object: &mut Value, entries: Value) {
    object.as_object_mut().unwrap().extend(entries.as_object().unwrap().clone());
}

fn added_token(id: u32, content: &str, special: bool) -> Value {
    json!({ "id": id, "content": content, "special": special, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false })
}

/// A post-processor that puts these tokens before and after a text.
pub fn around(before: &[(&str, u32)], after: &[(&str, u32)]) -> Value {
    let special = |(text, _): &(&str, u32)| json!({ "SpecialToken": { "id": text, "type_id": 0 } });
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let single: Vec<_> = before.iter().map(special).chain([text]).chain(after.iter().map(special)).collect();
    let table =
        before.iter().chain(after).map(|&(text, id)| (text, json!({ "id": text, "ids": [id], "tokens": [text] })));
    json!({ "type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": BTreeMap::from_iter(table) })
}

pub fn metaspace(scheme: &str, split: bool) -> Value {
    json!({ "normalizer": null, "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split } })
}

pub fn split(pattern: &str, behavior: &str, invert: bool) -> Value {
    json!({ "pre_tokenizer": { "type": "Sequence", "pretokenizers": [
        { "type": "Split", "pattern": { "Regex": pattern }, "behavior": behavior, "invert": invert },
        { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false },
    ] } })
}

/// Each case under its name, with a part of each caveat that its conversion must give.
pub fn all() -> Vec<(&'static str, Case, &'static [&'static str])> {
    let bytes = || Case::byte_level("llama");
    let pieces = Case::sentencepiece;
    let llama_class = |legacy: bool| json!({ "tokenizer_class": "LlamaTokenizerFast", "legacy": legacy });
    let listed = json!({ "added_tokens_decoder": {
        "265": { "content": "<|im_end|>", "special": true, "rstrip": true },
        "267": { "content": "<x>", "lstrip": true },
        "268": { "content": "abc", "single_word": true },
        "269": { "content": "<|y|>" },
    } });
    let named = json!([
        { "name": "default", "template": "plain {{ messages[-1].content }}{{ sep_token }}" },
        { "name": "tool_use", "template": "tools {{ tools | tojson }}" },
    ]);
    let unigram = json!({ "type": "Unigram", "unk_id": 0, "vocab":
        [["<unk>", 0.0], ["<s>", 0.0], ["</s>", 0.0], ["▁", -1.0], ["a", -2.0], ["b", -2.0], ["▁a", -2.5], ["bc", -3.0]] });
    let cropping = json!({
        "truncation": { "direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0 },
        "padding": { "strategy": { "Fixed": 40 }, "direction": "Right", "pad_id": END, "pad_type_id": 0, "pad_token": "<|im_end|>" },
    });
    vec![
        ("plain", bytes(), &[]),
        ("NFC", bytes().tokenizer(json!({ "normalizer": { "type": "NFC" } })), &["NFC normalizer"]),
        ("granite 4's split", bytes().tokenizer(split(LLAMA3_SPLIT, "Removed", true)), &[]),
        (
            "whole words",
            bytes().tokenizer(split(LLAMA3_SPLIT, "Isolated", false)).model(json!({ "ignore_merges": true })),
            &[],
        ),
        ("a split of its own", bytes().tokenizer(split("[a-h]|\\d\\d", "Isolated", false)), &["will not load"]),
        ("truncation and padding", bytes().tokenizer(cropping), &[]),
        ("tokens in the settings", bytes().settings(listed), &["\"<|im_end|>\", \"<x>\", \"abc\""]),
        ("named tokens", bytes().settings(json!({ "mask_token": "<x>", "extra_special_tokens": ["<|y|>"] })), &[]),
        (
            "an older folder's files",
            bytes().file("added_tokens.json", json!({ "<x>": 267, "abc": 268 })).file(
                "special_tokens_map.json",
                json!({ "pad_token": { "content": "<x>" }, "additional_special_tokens": ["<|y|>"] }),
            ),
            &[],
        ),
        ("split_special_tokens", bytes().settings(json!({ "split_special_tokens": true })), &["treats as text"]),
        ("add_bos_token alone", bytes().settings(json!({ "bos_token": "<|im_start|>", "add_bos_token": true })), &[]),
        (
            "tokens on both sides",
            bytes().tokenizer(
                json!({ "post_processor": around(&[("<think>", 266), ("<|im_end|>", END)], &[("<|im_end|>", END)]) }),
            ),
            &["around a text", "start a chat with BOS"],
        ),
        (
            "four ends",
            bytes().file("generation_config.json", json!({ "eos_token_id": [END, 1, 2, 3] })),
            &["not end a reply at \"ă\""],
        ),
        ("named templates", bytes().settings(json!({ "chat_template": named, "sep_token": "<x>" })), &["sep_token"]),
        (
            "template files",
            bytes()
                .file("chat_template.jinja", "a\r\n{{ eos_token }}\n")
                .file("additional_chat_templates/tool_use.jinja", "b"),
            &[],
        ),
        ("Qwen's class", Case::byte_level("qwen3"), &["NFC normalizer"]),
        ("Qwen 3.5's class", bytes().settings(json!({ "tokenizer_class": "Qwen3_5Tokenizer" })), &["NFC normalizer"]),
        (
            "gpt-oss's split",
            bytes().tokenizer(split(O200K_SPLIT, "Isolated", false)).model(json!({ "ignore_merges": true })),
            &["outside ASCII", "a word that is a token"],
        ),
        ("Gemma 3", Case::gemma("<end_of_turn>").template("{{ bos_token }}{{ messages[-1].content }}"), &[]),
        (
            "Gemma 4's class",
            Case::gemma("<turn|>").settings(json!({ "tokenizer_class": "GemmaTokenizer" })).template("{{ bos_token }}"),
            &[],
        ),
        ("GPT-2's class", Case::byte_level("gpt2").settings(json!({ "add_prefix_space": true })), &["will not load"]),
        ("pieces", pieces().template("{{ bos_token }}{{ messages[-1].content }}"), &[]),
        ("a template without BOS", pieces().template("{{ messages[-1].content }}</s>a"), &["start a chat with BOS"]),
        ("Metaspace first", pieces().tokenizer(metaspace("first", false)), &["only at the start"]),
        ("Metaspace words", pieces().tokenizer(metaspace("never", true)), &["pre-tokenizer"]),
        ("Llama's class", pieces().settings(llama_class(false)), &["only at the start"]),
        ("Mistral's file over its class", pieces().architecture("mistral").settings(llama_class(false)), &[]),
        ("Llama's legacy class", pieces().settings(llama_class(true)), &["already starts with one"]),
        ("a missing merge", pieces().model(json!({ "merges": [["b", "c"], ["▁", "a"]] })), &["merge by score"]),
        (
            "Unigram",
            pieces().tokenizer(metaspace("always", true)).tokenizer(json!({ "model": unigram })),
            &["will not load"],
        ),
    ]
}
