//! Times ggml's matmuls on the cases of `lowbit bench --json`, which it reads from standard input.
//!
//! The method is lowbit's: the median run of a graph of many calls, which go round enough weights that no cache holds
//! them. ggml takes and gives f32, and encodes the activations inside each call.

use std::error::Error;
use std::ffi::CStr;
use std::time::Instant;
use std::{io, ptr};

use llama_cpp_sys_2::*;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const COLD_BYTES: usize = 200 << 20;
/// The mixture of `lowbit bench experts`.
const EXPERTS: usize = 128;
const TOP: usize = 8;
/// Of a graph, and of the tensors that it takes.
const MAX_NODES: usize = 2048;

#[derive(Clone, Copy)]
struct Case {
    format: ggml_type,
    shape: [usize; 3],
    is_routed: bool,
}

fn main() -> Result<()> {
    fastrand::seed(0);
    // SAFETY: these have no preconditions, and the back end lives until the process ends.
    let backend = unsafe { ggml_backend_init_best().as_mut() }.ok_or("ggml has no back end")?;
    // SAFETY: the back end is alive, and its name is a C string.
    let name = unsafe { CStr::from_ptr(ggml_backend_name(backend)) }.to_string_lossy();
    if cfg!(feature = "cuda") && !name.starts_with("CUDA") {
        return Err(format!("ggml found no GPU, and would run on its back end {name}").into());
    }
    for line in io::stdin().lines() {
        let line: Value = serde_json::from_str(&line?)?;
        if let Some(case) = Case::of(&line) {
            // SAFETY: the back end is alive, and `of` has checked the shape.
            let (us, [m, n, k]) = (unsafe { case.microseconds(backend) }?, case.shape);
            let (op, format) = (&line["op"], &line["format"]);
            println!("{}", json!({ "op": op, "format": format, "m": m, "n": n, "k": k, "peer": "ggml", "us": us }));
        }
    }
    Ok(())
}

fn noise(count: usize) -> Vec<f32> {
    (0..count).map(|_| (0..4).map(|_| fastrand::f32() - 0.5).sum()).collect()
}

/// # Safety
/// The tensor has memory, of a multiple of these values' bytes.
unsafe fn fill<T>(tensor: *mut ggml_tensor, values: &[T]) {
    let len = size_of_val(values);
    // SAFETY: each copy ends inside the tensor.
    unsafe {
        for at in (0..ggml_nbytes(tensor)).step_by(len) {
            ggml_backend_tensor_set(tensor, values.as_ptr().cast(), at, len);
        }
    }
}

impl Case {
    /// None if ggml has no such matmul.
    fn of(line: &Value) -> Option<Self> {
        let is_routed = line["op"] == "moe_linear";
        let format =
            line["format"].as_str().filter(|_| is_routed || line["op"] == "linear" || line["op"] == "linear_a4")?;
        let [m, n, k] =
            ["m", "n", "k"].map(|key| line[key].as_u64().filter(|&size| size > 0).map(|size| size as usize));
        // SAFETY: each type below the count has traits, whose name is null or a C string.
        let fits = |&id: &ggml_type| unsafe {
            let traits = &*ggml_get_type_traits(id);
            let is_named = || CStr::from_ptr(traits.type_name).to_bytes().eq_ignore_ascii_case(format.as_bytes());
            traits.to_float.is_some() && is_named() && k.is_some_and(|k| k % traits.blck_size as usize == 0)
        };
        Some(Self { format: (0..GGML_TYPE_COUNT).find(fits)?, shape: [m?, n?, k?], is_routed })
    }

    /// Up to 16 rows that divide a weight. A kernel's speed depends on its codes, so they are ggml's own of noise.
    fn encoded_rows(self) -> Vec<u8> {
        let [_, n, k] = self.shape;
        let (rows, importance) = (1 << n.trailing_zeros().min(4), vec![1.0; k]);
        let (values, rows, k) = (noise(rows * k), rows as i64, k as i64);
        // SAFETY: each buffer has so many rows of `k`, which the format's block divides.
        unsafe {
            let mut bytes = vec![0u8; ggml_row_size(self.format, rows * k)];
            ggml_quantize_chunk(
                self.format,
                values.as_ptr(),
                bytes.as_mut_ptr().cast(),
                0,
                rows,
                k,
                importance.as_ptr(),
            );
            bytes
        }
    }

    /// # Safety
    /// The back end is alive.
    unsafe fn microseconds(self, backend: ggml_backend_t) -> Result<f64> {
        let ([m, n, k], experts) = (self.shape.map(|size| size as i64), if self.is_routed { EXPERTS } else { 1 });
        // SAFETY: the contexts have room for all their tensors, each of which has memory before it is written, and
        // nothing is used after it is freed.
        unsafe {
            let mem_size = MAX_NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(MAX_NODES, false);
            let [inputs, outputs] =
                [(); 2].map(|()| ggml_init(ggml_init_params { mem_size, mem_buffer: ptr::null_mut(), no_alloc: true }));
            let copies = COLD_BYTES.div_ceil(ggml_row_size(self.format, n * k) * experts).clamp(2, 256);
            let weights =
                Vec::from_iter((0..copies).map(|_| ggml_new_tensor_3d(inputs, self.format, k, n, experts as i64)));
            let calls = if m < 512 { 64usize.next_multiple_of(copies) } else { copies };
            // Calls that follow each other read different activations, or ggml could encode them once for both.
            let [rows, tokens] = if self.is_routed { [1, m] } else { [m, 1] };
            let xs = [(); 2].map(|()| ggml_new_tensor_3d(inputs, GGML_TYPE_F32, k, rows, tokens));
            let ids = Vec::from_iter((0..calls).map(|_| ggml_new_tensor_2d(inputs, GGML_TYPE_I32, TOP as i64, m)));
            let graph = ggml_new_graph_custom(outputs, MAX_NODES, false);
            for (call, &ids) in ids.iter().enumerate() {
                let (weight, x) = (weights[call % copies], xs[call % 2]);
                let y = if self.is_routed {
                    ggml_mul_mat_id(outputs, weight, x, ids)
                } else {
                    ggml_mul_mat(outputs, weight, x)
                };
                ggml_build_forward_expand(graph, y);
            }

            let last = ggml_graph_node(graph, -1);
            let buffers = [
                ggml_backend_alloc_ctx_tensors(inputs, backend),
                ggml_backend_alloc_buffer(backend, ggml_nbytes(last) + 1024),
            ];
            if buffers.iter().any(|buffer| buffer.is_null()) {
                return Err(format!("ggml has no memory for the shape {:?}", self.shape).into());
            }
            ggml_backend_buffer_set_usage(buffers[0], GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
            // As in lowbit's runs, all calls write the same output.
            for node in 0..ggml_graph_n_nodes(graph) {
                ggml_backend_tensor_alloc(
                    buffers[1],
                    ggml_graph_node(graph, node),
                    ggml_backend_buffer_get_base(buffers[1]),
                );
            }
            fill(weights[0], &self.encoded_rows());
            weights[1..].iter().for_each(|&copy| ggml_backend_tensor_copy(weights[0], copy));
            xs.iter().for_each(|&x| fill(x, &noise(ggml_nelements(x) as usize)));
            let routes = || (0..m).flat_map(|_| fastrand::choose_multiple(0..EXPERTS as i32, TOP));
            ids.iter().for_each(|&ids| fill(ids, &Vec::from_iter(routes())));

            let time = |runs: usize| {
                let start = Instant::now();
                let succeeds =
                    (0..runs).all(|_| ggml_backend_graph_compute_async(backend, graph) == GGML_STATUS_SUCCESS);
                ggml_backend_synchronize(backend);
                succeeds.then(|| start.elapsed().as_secs_f64() * 1e6 / runs as f64).ok_or("ggml failed to compute")
            };
            // CUDA's back end captures a graph only after it has seen it unchanged.
            time(3)?;
            let runs = (5000.0 / time(1)?).ceil() as usize;
            let mut times = (0..9).map(|_| time(runs)).collect::<std::result::Result<Vec<_>, _>>()?;
            buffers.into_iter().for_each(|buffer| ggml_backend_buffer_free(buffer));
            [inputs, outputs].into_iter().for_each(|context| ggml_free(context));
            times.sort_by(f64::total_cmp);
            Ok(times[times.len() / 2] / calls as f64)
        }
    }
}
