//! The one-shot all-reduce, between two streams of one GPU and between two processes.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use lowbit::{
    Activations, DType, Device, Error, Format, Graph, Linear, Link, LinkOffer, MergedLinear, Producer, Result, RmsNorm,
    Rotation, RotationData, Stream, Tensor, Weight, add,
};

const PATIENCE: Duration = Duration::from_secs(120);
const K: usize = 1152;
const N: usize = 16;
const KIND: (DType, Activations) = (DType::Bf16, Activations::Fp8);
/// In the process that is the second rank, its device.
const SECOND_RANK: &str = "LOWBIT_TEST_SECOND_RANK";

#[test]
fn a_simulated_link_gives_the_bits_of_the_separate_steps() -> Result<()> {
    gives_the_bits_of_the_separate_steps(&Device::simulator("sm_80")?, &[KIND], 3)?;
    gives_the_bits_of_the_separate_steps(&Device::simulator("gfx942")?, &[KIND], 3)
}

#[test]
fn a_simulated_link_breaks() -> Result<()> {
    breaks(&Device::simulator("sm_80")?)?;
    breaks(&Device::simulator("gfx1100")?)
}

/// On the GPU that `LOWBIT_TEST_DEVICE` names, or else a simulated one. The second process runs this test too.
#[test]
fn two_processes_give_the_bits_of_the_separate_steps() -> Result<()> {
    if let Ok(device) = env::var(SECOND_RANK) {
        return one_of_two_processes(&device, 1, io::stdin(), io::stderr());
    }
    let named = env::var("LOWBIT_TEST_DEVICE").unwrap_or_default();
    let is_gpu = |name: &&str| name.starts_with("cuda") || name.starts_with("hip");
    let device = named.split(',').find(is_gpu).unwrap_or("sim:sm_80");
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("two_processes_give").env(SECOND_RANK, device);
    let mut second = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let first = one_of_two_processes(device, 0, second.stderr.take().unwrap(), second.stdin.take().unwrap());
    let second = second.wait_with_output().unwrap();
    assert!(second.status.success(), "{first:?}, and then: {}", String::from_utf8_lossy(&second.stdout));
    first
}

fn one_of_two_processes(device: &str, rank: usize, mut from: impl Read, mut to: impl Write) -> Result<()> {
    let mut exchange = |mut bytes: [u8; 128]| {
        to.write_all(&bytes)
            .and_then(|()| from.read_exact(&mut bytes))
            .map(|()| bytes)
            .expect("the other rank is there")
    };
    let device: Device = device.parse()?;
    let stream = device.stream()?;
    let offer = |tokens| LinkOffer::new(&stream, [tokens, K], PATIENCE);
    let unequal = offer(1 + rank)?;
    let theirs = exchange(unequal.handle());
    assert_refused(unequal.join(theirs), "but the other for");

    let own = offer(5)?;
    let theirs = exchange(own.handle());
    let mut link = own.join(theirs)?;
    for stream in [stream, device.stream()?] {
        link.move_to(&stream)?;
        let calls = Calls::new(&stream, &mut link, rank, KIND)?;
        calls.replay(&stream, 3)?;
        calls.check(&stream)?;
    }
    // Neither ends while the other may write to it.
    exchange(theirs);
    Ok(())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    assert!(result.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{result:?} for {cause}");
}

/// One test, because other work on the GPU could hold a rank up.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_gpu() -> Result<()> {
    use Activations::*;
    let kinds = [(DType::Bf16, Fp8), (DType::F16, Int8Token), (DType::F32, Int8Group), (DType::F16, Native)];
    gives_the_bits_of_the_separate_steps(&Device::cuda(0)?, &kinds, 500)?;
    let crowded = Link::pair([&Device::cuda(0)?.stream()?, &Device::cuda(0)?.stream()?], [512, 8], PATIENCE);
    assert!(crowded.is_err_and(|error| error.to_string().contains("both ranks on cuda:0")));
    breaks(&Device::cuda(0)?)
}

#[test]
fn what_a_link_cannot_do_is_refused() -> Result<()> {
    for devices in [["cpu", "cpu"], ["sim:gfx942", "sim:sm_80"], ["sim:sm_80", "sim:sm_89"]] {
        let [a, b] = devices.map(|name| name.parse::<Device>()?.stream());
        assert!(matches!(Link::pair([&a?, &b?], [1, 8], PATIENCE), Err(Error::Unsupported { .. })));
    }
    let [(a, mut link), (b, _)] = ends(&Device::simulator("sm_80")?, PATIENCE)?;
    let x = values(&a, DType::F32, [6, K], 0)?;
    let mut out = values(&a, DType::F32, [6, K], 0)?;
    let norm = || Producer::rms_norm(RmsNorm::new(0.0), &x);
    let offer = || LinkOffer::new(&a, [1, 8], PATIENCE);
    let refusals = [
        (LinkOffer::new(&Device::cpu().stream()?, [1, 8], PATIENCE).map(drop), "does not support links"),
        (offer()?.join([7; 128]).map(drop), "not the handle of a link"),
        (offer()?.join(offer()?.handle()).map(drop), "from this process"),
        (link.move_to(&Device::simulator("sm_89")?.stream()?), "but the stream on"),
        (Link::pair([&a, &a], [1, 8], PATIENCE).map(drop), "one stream"),
        (Link::pair([&a, &b], [usize::MAX, 8], PATIENCE).map(drop), "the limit is"),
        (norm().summed_over(&mut link).run(&a, &mut out), "room for [5, 1152]"),
        (norm().summed_over(&mut link).run(&b, &mut out), "another stream's"),
        (
            Producer::rms_norm(RmsNorm::new(0.0), x.view().narrow(0, 0..0)?)
                .summed_over(&mut link)
                .run(&a, out.view_mut().narrow(0, 0..0)?),
            "cannot sum nothing",
        ),
        (Producer::silu_mul(&x, &x).summed_over(&mut link).run(&a, &mut out), "only the norm"),
    ];
    for (result, cause) in refusals {
        assert_refused(result, cause);
    }
    Ok(())
}

fn ends(device: &Device, patience: Duration) -> Result<[(Stream, Link); 2]> {
    let (a, b) = (device.stream()?, device.stream()?);
    let [near, far] = Link::pair([&a, &b], [5, K], patience)?;
    Ok([(a, near), (b, far)])
}

fn numbers(count: usize, seed: usize) -> Vec<f32> {
    Vec::from_iter((0..count).map(|at| ((at * at % 1009 + 31 * seed) as f32).sin()))
}

fn values(stream: &Stream, dtype: DType, shape @ [m, k]: [usize; 2], seed: usize) -> Result<Tensor> {
    Tensor::from_f32(stream, dtype, &numbers(m * k, seed), shape)
}

/// Runs `rank` for both at once.
fn together<T: Send, R: Send>(ranks: [T; 2], rank: impl Fn(T) -> Result<R> + Sync) -> Result<[R; 2]> {
    let [a, b] = thread::scope(|scope| ranks.map(|it| scope.spawn(|| rank(it))).map(|thread| thread.join().unwrap()));
    Ok([a?, b?])
}

/// A layer's norm, two rotations and two matmuls.
struct Layer {
    weight: Weight,
    rotations: [Rotation; 2],
    activations: Activations,
    residual: Tensor,
    /// The new residual, the norm and the matmuls.
    results: [Tensor; 3],
}

impl Layer {
    fn new(stream: &Stream, (dtype, activations): (DType, Activations), m: usize) -> Result<Self> {
        let pairs = Vec::from_iter((0..K).map(|at| (at * 5 % 128) as i16));
        let rotation = |seed| Rotation::load(stream, &RotationData::new(&[1.5; K], &pairs, &numbers(K / 2, seed))?);
        let zeros = |k| Tensor::zeros(stream, dtype, [m, k]);
        Ok(Self {
            weight: Weight::quantize(stream, &numbers(N * K, 1), [N, K], Format::Int4)?,
            rotations: [rotation(2)?, rotation(3)?],
            activations,
            residual: values(stream, dtype, [m, K], 4)?,
            results: [zeros(K)?, zeros(K)?, zeros(2 * N)?],
        })
    }

    fn run(&mut self, stream: &Stream, x: &Tensor, link: Option<&mut Link>) -> Result<()> {
        let linear = Linear::new(&self.weight).activations(self.activations);
        let parts = self.rotations.each_ref().map(|it| linear.rotation(it));
        let [sum, normed, y] = &mut self.results;
        let matmul = MergedLinear::new(&parts);
        let norm = Producer::add_rms_norm(RmsNorm::new(1e-5), x, &self.residual, sum);
        match link {
            Some(link) => matmul.run_after(stream, norm.summed_over(link), normed, y),
            None => norm.run(stream, &mut *normed).and_then(|()| matmul.run(stream, &*normed, y)),
        }
    }

    fn bytes(&self, stream: &Stream) -> Result<Vec<Vec<u8>>> {
        self.results.iter().map(|result| result.view().to_bytes(stream)).collect()
    }
}

/// A rank's graph of three calls with different inputs. It is replayed, so that each call uses both of a token's slots.
struct Calls {
    graph: Graph,
    /// The input of each, its layer, and the bytes that the separate steps give.
    calls: Vec<(Tensor, Layer, Vec<Vec<u8>>)>,
}

impl Calls {
    fn new(stream: &Stream, link: &mut Link, rank: usize, kind @ (dtype, _): (DType, Activations)) -> Result<Self> {
        let mut calls = Vec::new();
        for (call, m) in [5, 1, 2].into_iter().enumerate() {
            let [own, other] = [rank, 1 - rank].map(|rank| values(stream, dtype, [m, K], 10 + 2 * call + rank));
            let own = own?;
            let mut separate = Layer::new(stream, kind, m)?;
            let mut total = Tensor::zeros(stream, dtype, [m, K])?;
            add(stream, &own, &other?, &mut total)?;
            separate.run(stream, &total, None)?;
            calls.push((own, Layer::new(stream, kind, m)?, separate.bytes(stream)?));
        }
        let graph =
            stream.capture(|| calls.iter_mut().try_for_each(|(x, layer, _)| layer.run(stream, x, Some(link))))?;
        Ok(Self { graph, calls })
    }

    fn replay(&self, stream: &Stream, times: usize) -> Result<()> {
        (0..times).try_for_each(|_| stream.replay(&self.graph))?;
        stream.synchronize()
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        for (x, layer, wanted) in &self.calls {
            assert!(layer.bytes(stream)? == *wanted, "{:?} of {}, {:?}", x.shape(), x.dtype(), layer.activations);
        }
        Ok(())
    }
}

fn gives_the_bits_of_the_separate_steps(device: &Device, kinds: &[(DType, Activations)], replays: usize) -> Result<()> {
    let mut ends = ends(device, PATIENCE)?;
    for &kind in kinds {
        // All is loaded and allocated first: on a shared GPU, that may wait for the other rank's kernel.
        let [(a, near), (b, far)] = &mut ends;
        let (first, second) = (Calls::new(a, near, 0, kind)?, Calls::new(b, far, 1, kind)?);
        let ranks = together([(a, first), (b, second)], |(stream, calls)| {
            calls.replay(stream, replays).map(|()| (stream, calls))
        })?;
        ranks.iter().try_for_each(|(stream, calls)| calls.check(stream))?;
    }
    Ok(())
}

/// Without a peer, and with one whose rows are of another type.
fn breaks(device: &Device) -> Result<()> {
    let rank = |(stream, link): (Stream, Link)| -> Result<_> {
        // Transposed, so that one kernel serves both types.
        let x = values(&stream, DType::F16, [77, 2], 0)?;
        let out = Tensor::zeros(&stream, DType::F32, [2, 77])?;
        stream.synchronize().map(|()| (stream, link, x, out))
    };
    let call = |(stream, link, x, out): &mut (Stream, Link, Tensor, Tensor)| {
        Producer::rms_norm(RmsNorm::new(0.0), x.view().transpose(0, 1)?).summed_over(link).run(stream, &mut *out)?;
        Ok(stream.synchronize())
    };
    let is_broken = |outcome: Result<()>, (stream, _, _, out): &(Stream, Link, Tensor, Tensor)| -> Result<bool> {
        Ok(matches!(outcome, Err(Error::LinkBroken)) && out.view().to_f32_vec(stream)?.iter().all(|it| it.is_nan()))
    };

    for end in ends(device, Duration::from_millis(20))? {
        let mut late = rank(end)?;
        assert!(is_broken(call(&mut late)?, &late)?);
    }

    let [a, b] = ends(device, PATIENCE)?;
    let start = Instant::now();
    let mut ranks = [rank(a)?, rank(b)?];
    together(ranks.each_mut(), call)?.into_iter().collect::<Result<()>>()?;
    let outs = [0, 1].map(|at| ranks[at].3.view().to_f32_vec(&ranks[at].0).unwrap());
    assert!(outs[0] == outs[1] && (outs[0].iter().map(|it| it * it).sum::<f32>() - 154.0).abs() < 0.01);

    ranks[1].2 = Tensor::zeros(&ranks[1].0, DType::Bf16, [77, 2])?;
    for (outcome, rank) in together(ranks.each_mut(), call)?.into_iter().zip(&ranks) {
        assert!(is_broken(outcome, rank)?);
    }
    assert!(is_broken(call(&mut ranks[0])?, &ranks[0])? && start.elapsed() < PATIENCE);
    Ok(())
}
