//! llama.cpp's side of `cargo xtask peers cpu`, with its defaults for everything but the threads and the context.

#[path = "../../engine.rs"]
mod engine;

use std::ffi::{CStr, CString, c_char, c_void};
use std::{ptr, slice};

use engine::{Arguments, CONTEXT, Engine, Result};
use llama_cpp_sys_2::*;

/// The context and its model live until the process ends.
struct Llama {
    context: *mut llama_context,
    vocab: usize,
}

fn main() -> Result<()> {
    let Arguments { model, threads, text } = engine::arguments()?;
    let (path, threads, len) = (CString::new(model)?, i32::try_from(threads)?, i32::try_from(text.len())?);
    // A token has at least one byte, apart from those that open and close a text.
    let mut tokens = vec![0u32; text.len() + 3];
    // SAFETY: each pointer is checked before it is used, and each buffer is passed with its length.
    unsafe {
        llama_log_set(Some(show_errors), ptr::null_mut());
        llama_backend_init();
        let model = llama_model_load_from_file(path.as_ptr(), llama_model_default_params());
        if model.is_null() {
            return Err("llama.cpp cannot load the model".into());
        }
        let mut settings = llama_context_default_params();
        (settings.n_ctx, settings.n_threads, settings.n_threads_batch) = (CONTEXT as u32, threads, threads);
        let (context, vocab) = (llama_init_from_model(model, settings), llama_model_get_vocab(model));
        if context.is_null() {
            return Err("llama.cpp cannot make a context".into());
        }
        let (out, room) = (tokens.as_mut_ptr().cast(), tokens.len().try_into()?);
        tokens.truncate(llama_tokenize(vocab, text.as_ptr().cast(), len, out, room, true, false).try_into()?);
        let bos = llama_vocab_get_add_bos(vocab).then(|| llama_vocab_bos(vocab) as u32);
        engine::serve(Llama { context, vocab: llama_vocab_n_tokens(vocab).try_into()? }, &tokens, bos)
    }
}

unsafe extern "C" fn show_errors(level: ggml_log_level, message: *const c_char, _: *mut c_void) {
    if level == GGML_LOG_LEVEL_ERROR {
        // SAFETY: llama.cpp passes a C string.
        eprint!("{}", unsafe { CStr::from_ptr(message) }.to_string_lossy());
    }
}

impl Llama {
    /// Without `wanted`, only the last token gets logits.
    fn decode(&mut self, tokens: &[u32], wanted: Option<&mut [i8]>) -> Result<()> {
        // SAFETY: llama.cpp only reads the tokens, and callers give a flag for each.
        let status = unsafe {
            let batch = llama_batch_get_one(tokens.as_ptr().cast_mut().cast(), tokens.len().try_into()?);
            llama_decode(self.context, llama_batch { logits: wanted.map_or(batch.logits, <[i8]>::as_mut_ptr), ..batch })
        };
        if status == 0 { Ok(()) } else { Err(format!("llama_decode gave {status}").into()) }
    }

    fn logits(&self, index: usize) -> Result<&[f32]> {
        // SAFETY: the pointer is null, or to a logit for each token of the vocabulary until the next `decode`.
        unsafe {
            let logits = llama_get_logits_ith(self.context, index.try_into()?);
            if logits.is_null() { Err("no logits".into()) } else { Ok(slice::from_raw_parts(logits, self.vocab)) }
        }
    }
}

impl Engine for Llama {
    fn clear(&mut self) {
        // SAFETY: the context is alive.
        unsafe { llama_memory_clear(llama_get_memory(self.context), false) }
    }

    fn append(&mut self, tokens: &[u32]) -> Result<u32> {
        self.decode(tokens, None)?;
        let better = |best: (u32, f32), (token, &logit)| if logit > best.1 { (token, logit) } else { best };
        Ok((0..).zip(self.logits(tokens.len() - 1)?).fold((0, f32::MIN), better).0)
    }

    fn append_with(&mut self, tokens: &[u32], mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        self.decode(tokens, Some(&mut vec![1; tokens.len()]))?;
        (0..tokens.len()).try_for_each(|index| self.logits(index).map(|logits| visit(index, logits)))
    }
}
