//! A GGUF file that we write gives what its folder gives, and another program's gives what llama.cpp gives.

use lowbit_formats::gguf::{self, Metadata, Strings};
use lowbit_model::{ChatOptions, Message, Role, Tokenizer};
use serde_json::json;

use crate::cases::{self, Case, TEXTS};
use crate::tiny::{END, START, VOCAB};
use crate::{convert, convert_to, decode, open, open_as_foreign, samples};

#[test]
fn conversion_loses_nothing_and_says_what_llama_cpp_will_lose() {
    let texts = samples(TEXTS, 60);
    let with_tools = ChatOptions::default().tools(["{}".parse().unwrap()]);
    for (name, case, expected) in cases::all() {
        let dir = case.save();
        let (path, caveats) = convert(dir.path());
        assert_eq!(convert_to(&path, dir.path().join("again.gguf")).1, caveats, "{name}");
        let [folder, file] = [open(&dir).unwrap(), open(path).unwrap()];
        let observe = |tokenizer: &Tokenizer, text: &str| {
            let chat = |options| tokenizer.encode_chat_with(&[Message::new(Role::User, text)], options).ok();
            let chats = [chat(&ChatOptions::default()), chat(&with_tools)];
            (tokenizer.encode(text).unwrap(), tokenizer.encode_with_controls(text).unwrap(), chats)
        };
        for text in &texts {
            assert_eq!(observe(&folder, text), observe(&file, text), "{name}: {text:?}");
        }
        for id in 0..VOCAB as u32 {
            let observe = |tokenizer: &Tokenizer| (tokenizer.is_end(id), decode(tokenizer, &[id]));
            assert_eq!(observe(&folder), observe(&file), "{name}: token {id}");
        }
        let says_each = expected.iter().all(|part| caveats.iter().any(|caveat| caveat.contains(part)));
        assert!(says_each && caveats.len() == expected.len(), "{name}: {caveats:?}");
    }
}

#[test]
fn each_stated_end_ends_a_reply() {
    let dir = Case::byte_level("llama").file("generation_config.json", json!({ "eos_token_id": [7, 8, 9, 10] })).save();
    let tokenizer = open(convert(dir.path()).0).unwrap();
    assert_eq!(Vec::from_iter((0..VOCAB as u32).filter(|&id| tokenizer.is_end(id))), [7, 8, 9, 10, END]);
}

#[test]
fn granite_4s_split_is_named_dbrx_and_needs_no_key_of_ours() {
    let dir = Case::byte_level("llama").tokenizer(cases::split(cases::LLAMA3_SPLIT, "Removed", true)).save();
    let file = gguf::open(convert(dir.path()).0).unwrap();
    assert_eq!(file.metadata().get::<&str>("tokenizer.ggml.pre").unwrap(), "dbrx");
    assert!(file.metadata().iter().all(|(key, _)| !key.starts_with("tokenizer.lowbit")));
}

#[test]
fn each_familys_tokenizer_gets_llama_cpps_name() {
    let bytes = |pattern| Case::byte_level("llama").tokenizer(cases::split(pattern, "Isolated", false));
    for (case, key, name) in [
        (bytes(cases::O200K_SPLIT), "pre", "gpt-4o"),
        // Qwen 3.5's folders name the class of Qwen 2.
        (bytes(cases::QWEN35_SPLIT).settings(json!({ "tokenizer_class": "Qwen2Tokenizer" })), "pre", "qwen35"),
        (Case::gemma("<end_of_turn>"), "model", "llama"),
        (Case::gemma("<turn|>"), "model", "gemma4"),
    ] {
        let dir = case.save();
        let file = gguf::open(convert(dir.path()).0).unwrap();
        assert_eq!(file.metadata().get::<&str>(&format!("tokenizer.ggml.{key}")).unwrap(), name);
    }
}

#[test]
fn gemmas_standard_keys_give_the_folders_tokens_and_text() {
    for turn_end in ["<end_of_turn>", "<turn|>"] {
        let dir = Case::gemma(turn_end).save();
        let [folder, file] = [open(&dir).unwrap(), open_as_foreign(&convert(dir.path()).0, |_| {}).unwrap()];
        for text in samples("[abc é\n]{1,20}", 60) {
            let tokens = file.encode(&text).unwrap();
            assert_eq!((&tokens, decode(&file, &tokens)), (&folder.encode(&text).unwrap(), text));
        }
        assert!(folder.is_end(269) && file.is_end(269));
    }
}

#[test]
fn harmonys_end_closes_a_message_and_its_call_a_reply() {
    let added = json!({ "<|end|>": 267, "<|return|>": 268, "<|call|>": 269 });
    let dir = Case::byte_level("llama").file("added_tokens.json", added).save();
    for tokenizer in [open(&dir).unwrap(), open_as_foreign(&convert(dir.path()).0, |_| {}).unwrap()] {
        assert_eq!([267, 268, 269].map(|id| tokenizer.is_end(id)), [false, true, true]);
    }
}

/// The text of each token, with a bar between them.
fn spell(tokenizer: &Tokenizer, text: &str) -> String {
    let tokens = tokenizer.encode(text).unwrap();
    tokens.iter().map(|&token| decode(tokenizer, &[token])).collect::<Vec<_>>().join("|")
}

#[test]
fn each_named_split_cuts_where_it_should() {
    let dir = Case::byte_level("llama").save();
    let path = convert(dir.path()).0;
    for (name, expected) in [
        ("gpt-2", "I|'|S| the| | |1234"),
        ("smollm", "I|'|S| the|  |1|2|3|4"),
        ("llama-bpe", "I|'S| the| | |123|4"),
        ("qwen2", "I|'S| the| | |1|2|3|4"),
    ] {
        let tokenizer = open_as_foreign(&path, |keys| keys.insert("tokenizer.ggml.pre", name)).unwrap();
        assert_eq!(spell(&tokenizer, "I'S the  1234"), expected, "{name}");
    }
}

#[test]
fn sentencepiece_joins_the_best_pair_first_and_of_equals_the_leftmost() {
    let dir = Case::sentencepiece().template("{{ messages[0].content }}").save();
    let path = convert(dir.path()).0;
    let tokenizer = open_as_foreign(&path, |_| {}).unwrap();
    assert_eq!(spell(&tokenizer, "abc aaab  c\n"), "| abc| a|a|ab|  |c|\n");
    assert_eq!(tokenizer.encode("é").unwrap(), [1, 259, 3 + 0xc3, 3 + 0xa9]);
    assert_eq!(tokenizer.encode_with_controls("<s>a</s>a").unwrap(), [1, 265, 2, 265]);
    assert_eq!(tokenizer.encode_chat(&[Message::new(Role::User, "a")]).unwrap(), [1, 265]);

    let level = open_as_foreign(&path, |keys| keys.insert("tokenizer.ggml.scores", vec![-1000i32; VOCAB])).unwrap();
    assert_eq!(spell(&level, "cabc caab"), "| |c|ab|c| |c|aa|b");
}

/// Gives the tokens from `START` on these spellings and types, and makes token 0 the stated EOS.
fn respell(keys: &mut Metadata, new: &[(&str, i32)]) {
    let mut tokens: Vec<_> = keys.get::<&Strings>("tokenizer.ggml.tokens").unwrap().iter().map(String::from).collect();
    let mut types = keys.get::<&[i32]>("tokenizer.ggml.token_type").unwrap().to_vec();
    for (id, &(spelling, token_type)) in (START as usize..).zip(new) {
        (tokens[id], types[id]) = (spelling.into(), token_type);
    }
    keys.insert("tokenizer.ggml.tokens", Strings::from_iter(tokens));
    keys.insert("tokenizer.ggml.token_type", types);
    keys.insert("tokenizer.ggml.eos_token_id", 0u32);
}

#[test]
fn tokens_get_llama_cpps_attributes_by_their_spelling() {
    let (normal, control, user_defined) = (1, 3, 4);
    let dir = Case::byte_level("llama").save();
    let path = convert(dir.path()).0;
    // Each token with its stated type, whether it ends a reply, and whether it is printed.
    for vocabulary in [
        &[("<|im_end|>", user_defined, true, false), ("</s>", normal, true, false), ("<|end|>", control, true, false)]
            [..],
        &[("<|fim_prefix|>", user_defined, false, false), ("<|file_sep|>", user_defined, true, false)],
        &[("<|return|>", control, true, false), ("<|call|>", control, true, false), ("<|end|>", control, false, true)],
        &[
            ("<|channel|>", control, false, true),
            ("<|tool_response>", normal, true, false),
            ("</s>", normal, false, true),
        ],
    ] {
        let new = Vec::from_iter(vocabulary.iter().map(|&(spelling, token_type, ..)| (spelling, token_type)));
        let tokenizer = open_as_foreign(&path, |keys| respell(keys, &new)).unwrap();
        for (id, &(spelling, _, ends, is_printed)) in (START..).zip(vocabulary) {
            assert_eq!((tokenizer.is_end(id), decode(&tokenizer, &[id]) == spelling), (ends, is_printed), "{spelling}");
        }
    }

    let phi3 = open_as_foreign(&path, |keys| keys.insert("general.name", "Phi-3 mini")).unwrap();
    assert_eq!(phi3.encode_with_controls("<|im_end|>\n a").unwrap(), [END, u32::from(b'a')]);
    let closed = open_as_foreign(&path, |keys| keys.insert("tokenizer.ggml.add_eos_token", true)).unwrap();
    assert_eq!(closed.encode("a").unwrap(), [u32::from(b'a'), END]);
}
