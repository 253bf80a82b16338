//! Replies that conform to a schema or call a tool, by grammars in `llguidance`'s Lark.

mod arguments;
mod calls;
mod guide;
mod harmony;
mod lark;
mod schema;

use lowbit_model::CallFormat;
use serde_json::Value;

pub use self::guide::{Grammars, Guide};
use self::lark::Lark;
pub use self::schema::{STACK_BYTES, require_small};
use crate::Shared;
use crate::error::{ApiError, Result};
use crate::tools::Tools;

/// What the reply to `prompt` must be held to, if anything. `schema` is that of `response_format`.
pub fn guide_for(shared: &Shared, prompt: &[u32], tools: &Tools, schema: Option<&Value>) -> Result<Option<Guide>> {
    let format = shared.syntax.call_format();
    let is_harmony = format == Some(CallFormat::Harmony);
    let is_forced = tools.required.is_some();
    let mut trigger = None;
    let mut lark = Lark::new(shared, if tools.all.is_empty() { "response_format" } else { "tools" });
    let start = match (format.filter(|_| !tools.all.is_empty()), schema) {
        (Some(_), Some(_)) if !is_forced => {
            return Err(ApiError::invalid("response_format", "it cannot be combined with a tool_choice of auto"));
        }
        (Some(_), _) if !is_forced && !tools.is_strict() => return Ok(None),
        (Some(_), _) if is_harmony => harmony::calls(&mut lark, tools)?,
        (Some(format), _) if is_forced => calls::forced(&mut lark, format, tools)?,
        (Some(format), _) => {
            trigger = Some(calls::trigger(shared, format)?);
            calls::after_opener(&mut lark, format, tools)?
        }
        (None, Some(schema)) if is_harmony => harmony::answer(&mut lark, schema)?,
        (None, Some(schema)) => lark.json(schema)?,
        (None, None) => return Ok(None),
    };
    Guide::new(shared, lark.param, lark.finish(&start), prompt, trigger).map(Some)
}
