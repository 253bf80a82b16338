//! A chat's tools.

use serde_json::Value;

use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::grammar::require_small;

/// `tools`, `tool_choice` and `parallel_tool_calls`. With a choice of `none`, there are no tools.
pub struct Tools {
    pub all: Vec<Value>,
    /// Those of which the reply must call one, if it must.
    pub required: Option<Vec<Value>>,
    pub allows_several: bool,
}

impl Tools {
    pub fn take(fields: &mut Fields) -> Result<Self> {
        let mut all: Vec<Value> = fields.optional("tools")?.unwrap_or_default();
        require_small("tools", &all)?;
        if !all.iter().all(|tool| tool["type"] == "function" && tool["function"]["name"].is_string()) {
            return Err(ApiError::invalid("tools", "each must be of the type function, and have a function.name"));
        }
        let mut allows_several = fields.optional("parallel_tool_calls")?.unwrap_or(true);
        let choice: Value = fields.optional("tool_choice")?.unwrap_or("auto".into());
        let required = match choice.as_str() {
            Some("auto") => None,
            Some("none") => {
                all.clear();
                None
            }
            Some("required") => Some(all.clone()),
            None if choice["type"] == "function" => {
                allows_several = false;
                let is_named = |tool: &&Value| tool["function"]["name"] == choice["function"]["name"];
                Some(all.iter().filter(is_named).cloned().collect())
            }
            _ => return Err(ApiError::invalid("tool_choice", "it must be none, auto, required or a function")),
        };
        if required.as_ref().is_some_and(Vec::is_empty) {
            return Err(ApiError::invalid("tool_choice", "tools has no such tool"));
        }
        Ok(Self { all, required, allows_several })
    }

    /// Whether a call that the model chooses to make must conform to its tool's schema.
    pub fn is_strict(&self) -> bool {
        self.all.iter().any(|tool| tool["function"]["strict"] == true)
    }

    /// Those that the reply may call.
    pub fn callable(&self) -> &[Value] {
        self.required.as_ref().unwrap_or(&self.all)
    }
}
