//! The model runner, for many prompts at once.

use std::collections::HashMap;
use std::path::PathBuf;

use lowbit::{DType, Device, Stream};
use lowbit_model::{
    ChatOptions, Checkpoint, Engine, EngineOptions, Hub, LoadOptions, Message, Part, Recipe, Reply, Request, Sampler,
    Syntax, Tokenizer, ToolUse,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::error::{Result, require};
use crate::named::{Named, Where};
use crate::streams::Lease;

/// The most prompts that run at once. The others wait for their turn.
const MAX_PARALLEL: usize = 128;

/// A language model on lowbit's own runner, as in `lowbit run`.
///
/// `model` is a GGUF file, a Hugging Face folder or a name on the hub. `device` is by default the best that there is.
/// `quant`, such as `"q4_k_m"`, encodes the weights as they are loaded. `dtype` and `kv_type` name the types of the
/// activations and of the KV cache. `lora` is a folder with a PEFT adapter, which is merged into the weights.
#[pyclass(frozen, module = "lowbit")]
pub struct Model {
    model: lowbit_model::Model,
    tokenizer: Tokenizer,
    syntax: Syntax,
    device: Device,
}

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (model, *, device = None, quant = None, dtype = None, kv_type = None, lora = None))]
    fn new(
        py: Python,
        model: PathBuf,
        device: Option<Where>,
        quant: Option<Named<Recipe>>,
        dtype: Option<Named<DType>>,
        kv_type: Option<Named<DType>>,
        lora: Option<PathBuf>,
    ) -> Result<Self> {
        let recipe = quant.map(|named| named.0);
        if let Some(recipe) = recipe {
            require!(
                !recipe.needs_imatrix(),
                PyValueError,
                "{recipe} needs an importance matrix: use `lowbit quantize`"
            );
        }
        let options = LoadOptions::given(recipe, dtype.map(|named| named.0), kv_type.map(|named| named.0));
        let device = device.map_or_else(Device::auto, |Where(device)| Ok(device))?;
        let load = |stream: &Stream| -> Result<_> {
            let mut checkpoint = Checkpoint::open(Hub::from_env().resolve(&model, &())?)?;
            if let Some(adapter) = &lora {
                checkpoint.merge_lora(adapter)?;
            }
            let tokenizer = checkpoint.tokenizer()?;
            Ok((lowbit_model::Model::load(stream, &checkpoint, options, &())?, tokenizer))
        };
        let (model, tokenizer) = Lease::new(py, &device)?.detach_with_encoders(|stream| Ok(load(stream)))??;
        Ok(Self { model, syntax: Syntax::of(&tokenizer), tokenizer, device })
    }

    /// The reply to each of `prompts`, which run together.
    ///
    /// A text is continued as it is. A chat, which is a list of messages such as `{"role": "user", "content": "Hi"}`,
    /// goes through the model's template, with `chat_template_kwargs`. A reply ends with an end token, before one of
    /// `stop`, after `max_tokens`, or with the context. A `temperature` of zero is greedy. With a `seed`, prompt `i`
    /// draws as it would alone with `seed + i`. Of a reply in channels, as gpt-oss and Gemma 4 write them, it gives the answer.
    #[pyo3(signature = (
        prompts, *, max_tokens = 512, temperature = 0.0, top_p = 0.95, top_k = 0, min_p = 0.0, repetition_penalty = 1.0,
        seed = None, stop = Vec::new(), chat_template_kwargs = None,
    ))]
    fn generate(
        &self,
        py: Python,
        prompts: Bound<PyAny>,
        max_tokens: usize,
        temperature: f32,
        top_p: f32,
        top_k: u32,
        min_p: f32,
        repetition_penalty: f32,
        seed: Option<u64>,
        stop: Vec<String>,
        chat_template_kwargs: Option<Bound<PyDict>>,
    ) -> Result<Vec<String>> {
        let options = match chat_template_kwargs {
            Some(settings) => to_json(&settings)?.parse()?,
            None => ChatOptions::default(),
        };
        require!(!prompts.is_instance_of::<PyString>(), PyTypeError, "prompts is a list; put a single str in one");
        let prompts: Vec<Bound<PyAny>> = prompts.extract()?;
        let mut requests = Vec::new();
        for (index, prompt) in prompts.iter().enumerate() {
            let mut request = Request::new(self.encode(prompt, &options)?, max_tokens);
            let sampler = Sampler::new(temperature, top_p, seed.map(|seed| seed.wrapping_add(index as u64)))?;
            request.sampler = sampler.top_k(top_k).min_p(min_p)?.repetition_penalty(repetition_penalty)?;
            request.end_tokens = self.tokenizer.end_tokens().collect();
            let mut reply = Reply::new(&self.tokenizer, stop.clone());
            if self.syntax.has_channels() && !prompt.is_instance_of::<PyString>() {
                reply = reply.in_chat(&self.syntax, &request.prompt, ToolUse::None);
            }
            requests.push((request, reply));
        }
        Lease::new(py, &self.device)?.detach(|stream| Ok(self.run(stream, requests)))?
    }
}

impl Model {
    fn encode(&self, prompt: &Bound<PyAny>, options: &ChatOptions) -> Result<Vec<u32>> {
        if let Ok(text) = prompt.extract::<&str>() {
            return Ok(self.tokenizer.encode_with_controls(text)?);
        }
        let messages: Vec<Message> = serde_json::from_str(&to_json(prompt)?)
            .map_err(|cause| PyValueError::new_err(format!("a prompt is a text or a list of messages: {cause}")))?;
        require!(!messages.is_empty(), PyValueError, "a chat has no messages");
        Ok(self.tokenizer.encode_chat_with(&messages, options)?)
    }

    fn run(&self, stream: &Stream, requests: Vec<(Request, Reply)>) -> Result<Vec<String>> {
        let lengths = requests.iter().map(|(request, _)| request.prompt.len().saturating_add(request.max_tokens));
        let lengths = lengths.map(|len| len.max(2).min(self.model.config().context));
        let Some(context) = lengths.clone().max() else { return Ok(Vec::new()) };
        let options = EngineOptions::default().context(context).parallel(requests.len().min(MAX_PARALLEL));
        let mut engine = Engine::new(&self.model, stream, options.total_tokens(lengths.sum()))?;

        let mut texts = vec![String::new(); requests.len()];
        let mut replies = HashMap::new();
        for (index, (request, reply)) in requests.into_iter().enumerate() {
            replies.insert(engine.add(request)?, (index, reply));
        }
        while !engine.is_idle() {
            Python::attach(|py| py.check_signals())?;
            for event in engine.step()? {
                let request = event.request;
                let Some((index, reply)) = replies.get_mut(&request) else { continue };
                let addition = reply.push_event(event)?;
                texts[*index] += &Part::content_of(addition.parts);
                if addition.ending.is_some() {
                    engine.cancel(request);
                    replies.remove(&request);
                }
            }
        }
        Ok(texts)
    }
}

fn to_json(object: &Bound<PyAny>) -> PyResult<String> {
    object.py().import("json")?.call_method1("dumps", (object,))?.extract()
}
