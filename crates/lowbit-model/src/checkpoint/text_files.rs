//! What a folder says about text, for the programs that read only folders.

use serde_json::{Value, json};

use super::Checkpoint;
use crate::Result;
use crate::folder::{GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG};

impl Checkpoint {
    /// The tokenizer, its templates and the recommended sampling as `transformers` reads them, by their files' names.
    #[doc(hidden)]
    pub fn text_files(&self) -> Result<[(&'static str, Value); 3]> {
        let tokenizer = self.tokenizer()?;
        let sampling = self.recommended()?;
        let mut generation = json!({
            "eos_token_id": Vec::from_iter(tokenizer.end_tokens()),
            "do_sample": sampling.temperature != Some(0.0),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
        });
        generation.as_object_mut().expect("it was just made").retain(|_, value| !value.is_null());
        Ok([
            (TOKENIZER, tokenizer.to_json()?),
            (TOKENIZER_CONFIG, tokenizer.to_config_json()),
            (GENERATION_CONFIG, generation),
        ])
    }
}
