//! The forward pass in plain f64, on a folder's own names and layouts. It shares nothing with the runner.

use std::f64::consts::PI;

use crate::tiny::{EXPERTS, LAYERS, Tiny, VOCAB};

type Rows = Vec<Vec<f64>>;

/// The logits after each token.
pub fn logits(model: &Tiny, tokens: &[u32]) -> Rows {
    if model.config["model_type"] == "gpt2" { gpt2(model, tokens) } else { llama(model, tokens).0 }
}

/// A token's way through one of its experts.
pub struct Route {
    pub expert: usize,
    pub input: Vec<f64>,
    pub activated: Vec<f64>,
}

/// The routes of the last layer.
pub fn last_routes(model: &Tiny, tokens: &[u32]) -> Vec<Route> {
    llama(model, tokens).1
}

fn gpt2(model: &Tiny, tokens: &[u32]) -> Rows {
    let mut x = lookup(model, "transformer.wte", tokens.iter().map(|&token| token as usize));
    let positions = lookup(model, "transformer.wpe", 0..tokens.len());
    x = zip(&x, &positions, |a, b| a + b);
    let width = x[0].len();
    for layer in 0..LAYERS {
        let name = |part: &str| format!("transformer.h.{layer}.{part}");
        let qkv = linear(model, &name("attn.c_attn"), &norm(model, &name("ln_1"), &x));
        let [q, k, v] = [0, 1, 2].map(|i| qkv.iter().map(|row| row[i * width..][..width].to_vec()).collect());
        x = zip(&x, &linear(model, &name("attn.c_proj"), &attention(&q, &k, &v, 64, 0.125)), |a, b| a + b);
        let up = linear(model, &name("mlp.c_fc"), &norm(model, &name("ln_2"), &x));
        let gelu = zip(&up, &up, |u, _| 0.5 * u * (1.0 + ((2.0 / PI).sqrt() * (u + 0.044715 * u.powi(3))).tanh()));
        x = zip(&x, &linear(model, &name("mlp.c_proj"), &gelu), |a, b| a + b);
    }
    unembed(model, "transformer.wte", &norm(model, "transformer.ln_f", &x))
}

fn llama(model: &Tiny, tokens: &[u32]) -> (Rows, Vec<Route>) {
    let mut routes = Vec::new();
    let head = model.config["head_dim"].as_u64().unwrap() as usize;
    let factor = |key: &str| model.config[key].as_f64().unwrap_or(1.0);
    let score_factor = model.config["attention_multiplier"].as_f64().unwrap_or(1.0 / (head as f64).sqrt());
    let add = |sum: f64, update: f64| sum + factor("residual_multiplier") * update;
    let embedded = lookup(model, "model.embed_tokens", tokens.iter().map(|&token| token as usize));
    let mut x = zip(&embedded, &embedded, |x, _| x * factor("embedding_multiplier"));
    for layer in 0..LAYERS {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let normed = norm(model, &name("input_layernorm"), &x);
        let [q, k, v] = ["q", "k", "v"].map(|part| {
            let projected = linear(model, &name(&format!("self_attn.{part}_proj")), &normed);
            let head_norm = name(&format!("self_attn.{part}_norm"));
            if tensor(model, &head_norm, "weight").is_some() { norm(model, &head_norm, &projected) } else { projected }
        });
        let attended = attention(&rope(model, q, head), &rope(model, k, head), &v, head, score_factor);
        x = zip(&x, &linear(model, &name("self_attn.o_proj"), &attended), add);
        let normed = norm(model, &name("post_attention_layernorm"), &x);
        routes.clear();
        x = zip(&x, &normed.iter().map(|x| feed_forward(model, layer, x, &mut routes)).collect(), add);
    }
    let output = if model.config["tie_word_embeddings"] == true { "model.embed_tokens" } else { "lm_head" };
    let logits = unembed(model, output, &norm(model, "model.norm", &x));
    (zip(&logits, &logits, |logit, _| logit / factor("logits_scaling")), routes)
}

fn feed_forward(model: &Tiny, layer: usize, x: &[f64], routes: &mut Vec<Route>) -> Vec<f64> {
    let stacked = model.config["model_type"] == "granitemoe";
    // One of the `count` matrices that a tensor holds.
    let multiply = |name: &str, [index, count]: [usize; 2], x: &[f64]| {
        let values = &model.tensors[&format!("model.layers.{layer}.{name}.weight")].1;
        let rows = values.chunks(values.len() / count).nth(index).unwrap().chunks(x.len());
        Vec::from_iter(rows.map(|row| row.iter().zip(x).map(|(&w, x)| f64::from(w) * x).sum::<f64>()))
    };
    let network = |expert: Option<usize>| {
        let part = |part: &str, x: &[f64]| match (expert, part) {
            (None, _) => multiply(&format!("mlp.{part}_proj"), [0, 1], x),
            (Some(e), _) if !stacked => multiply(&format!("mlp.experts.{e}.{part}_proj"), [0, 1], x),
            (Some(e), "down") => multiply("block_sparse_moe.output_linear", [e, EXPERTS], x),
            (Some(e), _) => {
                multiply("block_sparse_moe.input_linear", [2 * e + usize::from(part == "up"), 2 * EXPERTS], x)
            }
        };
        let pairs = part("gate", x).into_iter().zip(part("up", x));
        let activated = Vec::from_iter(pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));
        (part("down", &activated), activated)
    };
    let Some(used) = model.config["num_experts_per_tok"].as_u64().map(|used| used as usize) else {
        return network(None).0;
    };

    let scores = multiply(if stacked { "block_sparse_moe.router.layer" } else { "mlp.gate" }, [0, 1], x);
    let mut best = Vec::from_iter(0..EXPERTS);
    best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let sharing = if model.config["norm_topk_prob"] == false { EXPERTS } else { used };
    let total: f64 = best[..sharing].iter().map(|&expert| scores[expert].exp()).sum();
    let mut sum = vec![0.0; x.len()];
    for &expert in &best[..used] {
        let (output, activated) = network(Some(expert));
        sum.iter_mut().zip(output).for_each(|(sum, y)| *sum += scores[expert].exp() / total * y);
        routes.push(Route { expert, input: x.into(), activated });
    }
    sum
}

fn tensor(model: &Tiny, name: &str, part: &str) -> Option<(Vec<usize>, Vec<f64>)> {
    let (shape, values) = model.tensors.get(&format!("{name}.{part}"))?;
    Some((shape.clone(), values.iter().map(|&value| value.into()).collect()))
}

fn zip(a: &Rows, b: &Rows, f: impl Fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn lookup(model: &Tiny, name: &str, ids: impl Iterator<Item = usize>) -> Rows {
    let (shape, table) = tensor(model, name, "weight").unwrap();
    ids.map(|id| table[id * shape[1]..][..shape[1]].to_vec()).collect()
}

fn unembed(model: &Tiny, name: &str, x: &Rows) -> Rows {
    let table = lookup(model, name, 0..VOCAB);
    x.iter().map(|x| table.iter().map(|row| dot(x, row)).collect()).collect()
}

fn linear(model: &Tiny, name: &str, x: &Rows) -> Rows {
    let ((_, weight), bias) = (tensor(model, name, "weight").unwrap(), tensor(model, name, "bias"));
    let (k, n) = (x[0].len(), weight.len() / x[0].len());
    let (row_step, column_step) = if model.config["model_type"] == "gpt2" { (1, n) } else { (k, 1) };
    let output = |x: &[f64], row: usize| {
        let sum: f64 = (0..k).map(|column| x[column] * weight[row * row_step + column * column_step]).sum();
        sum + bias.as_ref().map_or(0.0, |(_, bias)| bias[row])
    };
    x.iter().map(|x| (0..n).map(|row| output(x, row)).collect()).collect()
}

/// LayerNorm if there is a bias and RMSNorm if not, over each stretch that is as long as the weight.
fn norm(model: &Tiny, name: &str, x: &Rows) -> Rows {
    let ((_, weight), bias) = (tensor(model, name, "weight").unwrap(), tensor(model, name, "bias"));
    let normed = |x: &[f64]| {
        let mean = if bias.is_some() { x.iter().sum::<f64>() / x.len() as f64 } else { 0.0 };
        let spread = (x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64 + 1e-5).sqrt();
        Vec::from_iter((0..x.len()).map(|i| (x[i] - mean) / spread * weight[i] + bias.as_ref().map_or(0.0, |b| b.1[i])))
    };
    x.iter().map(|row| row.chunks(weight.len()).flat_map(normed).collect()).collect()
}

fn rope(model: &Tiny, mut x: Rows, head: usize) -> Rows {
    let frequency = |pair: usize| {
        let plain = model.config["rope_theta"].as_f64().unwrap().powf(-2.0 * pair as f64 / head as f64);
        let keys = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"];
        let [Some(factor), Some(low), Some(high), Some(context)] =
            keys.map(|key| model.config["rope_scaling"][key].as_f64())
        else {
            return plain;
        };
        match 2.0 * PI / plain {
            wavelength if wavelength < context / high => plain,
            wavelength if wavelength > context / low => plain / factor,
            wavelength => plain / factor + (plain - plain / factor) * (context / wavelength - low) / (high - low),
        }
    };
    for (position, row) in x.iter_mut().enumerate() {
        for (first, second) in row.chunks_mut(head).map(|head| head.split_at_mut(head.len() / 2)) {
            for (pair, (a, b)) in first.iter_mut().zip(second).enumerate() {
                let (sin, cos) = (position as f64 * frequency(pair)).sin_cos();
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
    }
    x
}

fn attention(q: &Rows, k: &Rows, v: &Rows, head: usize, factor: f64) -> Rows {
    let group = q[0].len() / k[0].len();
    let attend = |position: usize, index: usize, query: &[f64]| {
        let at = index / group * head;
        let weights = Vec::from_iter(k[..=position].iter().map(|k| (dot(query, &k[at..]) * factor).exp()));
        let total: f64 = weights.iter().sum();
        Vec::from_iter((at..at + head).map(|i| weights.iter().zip(v).map(|(w, v)| w * v[i]).sum::<f64>() / total))
    };
    let row = |(position, q): (usize, &Vec<f64>)| {
        q.chunks(head).enumerate().flat_map(|(index, query)| attend(position, index, query)).collect()
    };
    q.iter().enumerate().map(row).collect()
}
