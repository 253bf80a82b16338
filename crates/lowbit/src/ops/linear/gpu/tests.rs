//! An epilogue that no op has yet, to show that the main loops take any.

use lowbit_gpu::{Param, Source, Template};

use super::{Launch, LinearArgs, Problem};
use crate::kernel::template;
use crate::ops::linear::cases::reference;
use crate::ops::linear::operand::Operand;
use crate::ops::linear::prologue::prepare::Rows;
use crate::testing::{Random, relative_error};
use crate::weight::{GATE_RUN, Placed};
use crate::{DType, Device, Format, Tensor, TensorData, Weight};

const EPILOGUE: &str = r#"
#include "ops/linear/gpu/gemm_portable.cu"

template <class Y>
struct ClampedReGlu : WithBias<Y> {
  static constexpr Gating GATING = Gating::INTERLEAVED;
  static DEV f32 gate(const LinearArgs&, f32 gate, f32 up) { return max(gate, 0.f) * up; }
  static DEV f32 activate(f32 value) { return min(value, 0.5f); }
};
"#;

static KERNEL: Template = Template {
    source: Source { name: "test.cu", text: EPILOGUE },
    ..template("GemmPortable", "ops/linear/gpu/gemm_portable.cu", LinearArgs::DECL)
};

#[test]
fn a_new_epilogue_is_a_few_lines() {
    let [m, n, k] = [5, 24, 128];
    let mut random = Random::named("epilogue");
    let [x, gate, up, bias] = [m * k, n * k, n * k, 2 * n].map(|len| random.gaussian(len, DType::F32));

    let stream = Device::simulator("sm_80").unwrap().stream().unwrap();
    let data =
        |values| TensorData::new("weight", Format::F32, &[n, k], bytemuck::cast_slice::<f32, u8>(values)).unwrap();
    let weight = Weight::load_gated(&stream, data(&gate), data(&up)).unwrap();
    let Ok(Placed::Gpu(queue, packed)) = weight.on(&stream, "test") else { panic!("not on the GPU") };
    let device_x = Tensor::from_slice(&stream, &x, [m, k]).unwrap();
    let device_bias = Tensor::from_slice(&stream, &bias, [2 * n]).unwrap();
    let mut y = Tensor::zeros(&stream, DType::F32, [m, n]).unwrap();

    let problem = Problem::new(queue.gpu(), packed, m, Operand::Float(DType::F32));
    let launch = Launch::new(&problem, problem.choose());
    let rows = Rows::of(&device_x.view(), device_x.view().input(queue)).unwrap();
    let mut args = LinearArgs::new(queue, packed, &problem, &rows, &y.view_mut());
    args.set_bias(queue, device_bias.view());
    let axes = [
        packed.layout.decoder.into(),
        problem.operand.into(),
        Param::Applied("ClampedReGlu", "f32"),
        "DenseTiles".into(),
    ];
    let kernel = queue.gpu().kernel(&KERNEL, &[&axes[..], &launch.params].concat()).unwrap();
    // SAFETY: the arguments describe the tensors, and the bias has an element for each packed row.
    unsafe { queue.launch(&kernel, launch.blocks as u64, &args) }.unwrap();

    let [gates, ups] = [&gate, &up].map(|weight| reference(&x, weight, [m, n, k]));
    let want = Vec::from_iter((0..m * n).map(|at| {
        let gate_row = at % n / GATE_RUN * 2 * GATE_RUN + at % n % GATE_RUN;
        let gate = gates[at] + f64::from(bias[gate_row]);
        let up = ups[at] + f64::from(bias[gate_row + GATE_RUN]);
        (gate.max(0.0) * up).min(0.5)
    }));
    assert!(want.contains(&0.5) && want.iter().any(|&value| value < 0.0));
    assert!(relative_error(&y.view().to_f32_vec(&stream).unwrap(), &want) < 1e-5);
}
