//! Trains a network of two layers in f16, with f32 master weights and a loss scale. On a GPU a round is one graph.
//!
//!     cargo run --release --example train [DEVICE]
//!
//! One batch is made to overflow. The losses are held against those of `pytorch.py`, which trains the same network.

use lowbit::DType::{F16, F32, U32};
use lowbit::{
    Adam, Binary, Device, DeviceKind, LossScale, Matmul, Parameter, Reduce, Result, SquaredError, Stream, Tensor,
    cast_all,
};

const BATCH: usize = 64;
const WIDTHS: [usize; 3] = [16, 32, 8];
const ROUNDS: usize = 101;
const OVERFLOWING_ROUND: usize = 25;
/// At every tenth round.
const PYTORCH: [f32; 11] =
    [0.5554, 0.25035, 0.127, 0.073945, 0.044157, 0.027259, 0.017916, 0.012271, 0.0091198, 0.0069973, 0.0055621];

/// Values from −1 to 1 that any language can repeat.
fn pattern(count: usize, seed: usize, factor: f32) -> Vec<f32> {
    (0..count).map(|i| ((i * i * 31 + i * seed) % 257) as f32 / 128.0 - 1.0).map(|value| value * factor).collect()
}

/// One tensor of weights, with all that training keeps for it.
struct Trained {
    half: Tensor,
    scaled_gradient: Tensor,
    master: Tensor,
    gradient: Tensor,
    moments: [Tensor; 2],
}

struct Network {
    /// Each layer's matrix, and then its bias.
    weights: [Trained; 4],
    /// The hidden layer and the output, and the loss's gradients with respect to them.
    values: [Tensor; 2],
    slopes: [Tensor; 2],
    loss: Tensor,
    scale: LossScale,
    steps: Tensor,
}

impl Network {
    fn new(stream: &Stream) -> Result<Self> {
        let trained = |shape: &[usize], seed| -> Result<_> {
            let master = Tensor::from_slice(stream, &pattern(shape.iter().product(), seed, 0.25), shape)?;
            let zeros = |dtype| Tensor::zeros(stream, dtype, shape);
            let half = zeros(F16)?;
            let scaled_gradient = zeros(F16)?;
            let moments = [zeros(F32)?, zeros(F32)?];
            Ok(Trained { half, scaled_gradient, master, gradient: zeros(F32)?, moments })
        };
        let [inputs, hidden, outputs] = WIDTHS;
        let mut weights = [
            trained(&[inputs, hidden], 3)?,
            trained(&[hidden], 5)?,
            trained(&[hidden, outputs], 7)?,
            trained(&[outputs], 11)?,
        ];
        cast_all(stream, weights.iter_mut().map(|w| (w.master.view(), w.half.view_mut())))?;
        let layers = || -> Result<_> {
            Ok([Tensor::zeros(stream, F16, [BATCH, hidden])?, Tensor::zeros(stream, F16, [BATCH, outputs])?])
        };
        let (loss, steps) = (Tensor::zeros(stream, F32, [])?, Tensor::zeros(stream, U32, [])?);
        Ok(Self {
            weights,
            values: layers()?,
            slopes: layers()?,
            loss,
            scale: LossScale::new(stream, 1024.0, 40)?,
            steps,
        })
    }

    fn round(&mut self, stream: &Stream, x: &Tensor, target: &Tensor) -> Result<()> {
        let Self { weights, values: [hidden, y], slopes: [d_hidden, d_y], loss, scale, steps } = self;
        let [w1, b1, w2, b2] = &mut *weights;
        Matmul::new().bias(&b1.half).relu().run(stream, x, &w1.half, &mut *hidden)?;
        Matmul::new().bias(&b2.half).run(stream, &*hidden, &w2.half, &mut *y)?;
        SquaredError::new().scale(scale.scale()).run(stream, &*y, target, (loss, &mut *d_y))?;

        Matmul::new().run(stream, &*d_y, w2.half.view().transpose(0, 1)?, &mut *d_hidden)?;
        Binary::ReluGradient.run_in_place(stream, &*hidden, &mut *d_hidden)?;
        for (input, slope, matrix, bias) in [(x, &*d_hidden, w1, b1), (&*hidden, &*d_y, w2, b2)] {
            Matmul::new().run(stream, input.view().transpose(0, 1)?, slope, &mut matrix.scaled_gradient)?;
            Reduce::Sum.run(stream, slope, [0], &mut bias.scaled_gradient)?;
        }

        scale.unscale(stream, weights.iter_mut().map(|w| (w.scaled_gradient.view(), w.gradient.view_mut())))?;
        let parameters =
            weights.iter_mut().map(|Trained { half, master, gradient, moments: [first, second], .. }| {
                Parameter::new(&*gradient, master).moments(first, second).copy_to(half)
            });
        Adam::new(0.01).decoupled_weight_decay(0.01).skip_if(scale.overflow()).run(stream, parameters, steps)?;
        scale.update(stream)
    }
}

fn train(device: &str) -> Result<()> {
    let stream = device.parse::<Device>()?.stream()?;
    let inputs = pattern(BATCH * WIDTHS[0], 13, 1.0);
    let targets = Vec::from_iter(inputs.chunks(2).map(|pair| pair[0] * pair[1] + pair[0]));
    let mut x = Tensor::zeros(&stream, F16, [BATCH, WIDTHS[0]])?;
    let target = Tensor::from_f32(&stream, F16, &targets, [BATCH, WIDTHS[2]])?;
    let mut network = Network::new(&stream)?;
    let has_graphs = stream.device().kind() != DeviceKind::Cpu;
    let graph = has_graphs.then(|| stream.capture(|| network.round(&stream, &x, &target))).transpose()?;

    for round in 0..ROUNDS {
        let factor = if round == OVERFLOWING_ROUND { 30_000.0 } else { 1.0 };
        x.view_mut().copy_from_f32(&stream, &Vec::from_iter(inputs.iter().map(|input| input * factor)))?;
        match &graph {
            Some(graph) => stream.replay(graph)?,
            None => network.round(&stream, &x, &target)?,
        }
        if round % 10 == 0 {
            let loss = network.loss.view().to_f32_vec(&stream)?[0];
            let wanted = PYTORCH[round / 10];
            let scale = network.scale.scale().to_f32_vec(&stream)?[0];
            println!("round {round:3}: the loss is {loss:.5}, and PyTorch's {wanted:.5}; the scale is {scale}");
            assert!((loss - wanted).abs() < 0.02 * wanted, "the loss is over 2 % from PyTorch's");
        }
    }
    assert_eq!(network.steps.view().to_vec::<u32>(&stream)?, [ROUNDS as u32 - 1], "one step is skipped");
    Ok(())
}

fn main() -> Result<()> {
    train(&std::env::args().nth(1).unwrap_or("cpu".into()))
}

#[test]
fn it_follows_pytorch_on_the_cpu_and_in_a_graph() -> Result<()> {
    ["cpu", "sim:gfx942"].into_iter().try_for_each(train)
}
