//! A tokenizer in the JSON of `transformers`.

use serde_json::{Map, Value, json};

use super::guard::invalid;
use super::pipeline::is_byte_level;
use super::{ChatOptions, Message, Role, Tokenizer};
use crate::Result;

impl Tokenizer {
    /// Its `tokenizer.json`. What we do around the `tokenizers` crate becomes stages of that crate.
    pub(crate) fn to_json(&self) -> Result<Value> {
        let tokenizer = &self.pipeline.tokenizer;
        let mut json = serde_json::to_value(tokenizer).map_err(invalid)?;
        if let Some(scores) = &self.pipeline.scores {
            json["model"]["merges"] = json!(scores.merges(tokenizer.get_model()));
            json["model"]["byte_fallback"] = true.into();
            json["model"]["unk_token"] = scores.unknown().and_then(|id| self.spelling(id)).into();
        }
        if json["decoder"].is_null() {
            json["decoder"] = self.usual_decoder(&json["normalizer"]);
        }
        json["post_processor"] = self.post_processor();
        Ok(json)
    }

    /// Its `tokenizer_config.json`. The class is the one that leaves `tokenizer.json` as it is.
    pub(crate) fn to_config_json(&self) -> Value {
        let mut json = json!(self.special_tokens);
        json["tokenizer_class"] = "TokenizersBackend".into();
        json["clean_up_tokenization_spaces"] = false.into();
        let start = if self.template_lacks_bos() { "{{ bos_token }}" } else { "" };
        let templates = Vec::from_iter(
            self.templates.iter().map(|(name, source)| json!({ "name": name, "template": format!("{start}{source}") })),
        );
        if !templates.is_empty() {
            json["chat_template"] = templates.into();
        }
        json
    }

    /// Whether a chat gets a BOS that its template does not write.
    fn template_lacks_bos(&self) -> bool {
        let Some(bos) = self.bos().and_then(|id| self.spelling(id)) else { return false };
        let chat = self.render_chat(&[Message::new(Role::User, "a")], &ChatOptions::default());
        self.prefixes_chats && chat.is_ok_and(|text| !text.starts_with(&bos))
    }

    fn usual_decoder(&self, normalizer: &Value) -> Value {
        if is_byte_level(&self.pipeline.tokenizer) {
            return json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
        }
        let prepends_space = normalizer["normalizers"][0]["type"] == "Prepend";
        json!({ "type": "Sequence", "decoders": [
            { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
            { "type": "ByteFallback" },
            { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": u8::from(prepends_space), "stop": 0 },
        ] })
    }

    /// The stage that puts the prefix and the suffix around a text.
    fn post_processor(&self) -> Value {
        let mut affixes = Map::new();
        for (name, ids) in [("prefix", &self.prefix), ("suffix", &self.suffix)] {
            let tokens = Vec::from_iter(ids.iter().map(|&id| self.spelling(id).unwrap_or_default()));
            affixes.insert(name.into(), json!({ "id": name, "ids": ids, "tokens": tokens }));
        }
        let affix = |name| json!({ "SpecialToken": { "id": name, "type_id": 0 } });
        let text = |id| json!({ "Sequence": { "id": id, "type_id": 0 } });
        json!({
            "type": "TemplateProcessing",
            "single": [affix("prefix"), text("A"), affix("suffix")],
            "pair": [affix("prefix"), text("A"), text("B"), affix("suffix")],
            "special_tokens": affixes,
        })
    }
}
