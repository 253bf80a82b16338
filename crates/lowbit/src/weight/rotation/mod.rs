//! ParoQuant's rotations, laid out for one device.

mod lanes;

use std::fmt;

use lowbit_formats::paro::GROUP;
use lowbit_gpu::{Buffer, In};

use crate::stream::Queue;
use crate::{Device, Result, RotationData, Stream};

/// The channel scales and pairwise rotations that a ParoQuant weight expects of its activations, for
/// [`Linear::rotation`](crate::Linear::rotation).
///
/// ```
/// # use lowbit::{Activations, DType, Device, Format, Linear, Rotation, RotationData, Tensor, TensorData, Weight};
/// # let stream = Device::cpu().stream()?;
/// let values = TensorData::new("up", Format::F32, &[8, 128], bytemuck::cast_slice(&[0.5f32; 8 * 128]))?;
/// let fitted = RotationData::fit(&[values], None)?;
/// let weight = Weight::load(&stream, fitted.encode(values, Format::Int4, None)?.data())?;
/// let rotation = Rotation::load(&stream, &fitted)?;
///
/// let (x, mut y) = (Tensor::from_slice(&stream, &[1f32; 128], [1, 128])?, Tensor::zeros(&stream, DType::F32, [1, 8])?);
/// Linear::new(&weight).rotation(&rotation).activations(Activations::Int8Group).run(&stream, &x, &mut y)?;
/// assert!(y.view().to_vec::<f32>(&stream)?.iter().all(|y| (y - 64.0).abs() < 2.0));
/// # Ok::<(), lowbit::Error>(())
/// ```
pub struct Rotation {
    columns: usize,
    rounds: usize,
    form: Form,
}

enum Form {
    Cpu(RotationData),
    /// Each group's table, as `lanes` makes it.
    Gpu(Buffer),
}

impl Rotation {
    /// Lays it out for the stream's device. When this returns, any stream may use it.
    pub fn load(stream: &Stream, data: &RotationData) -> Result<Self> {
        let columns = data.channel_scales().len();
        let rounds = data.rounds(0).len();
        let form = match &stream.queue {
            Queue::Cpu(_) => Form::Cpu(data.clone()),
            Queue::Gpu(queue) => {
                let words = Vec::from_iter((0..columns / GROUP).flat_map(|group| lanes::table(data, group)));
                let buffer = queue.alloc(size_of_val(&words[..]))?;
                queue.upload(&buffer, 0, bytemuck::cast_slice(&words))?;
                // Kernels read it before they wait for earlier work, on whichever stream they run.
                queue.record()?.synchronize()?;
                Form::Gpu(buffer)
            }
        };
        Ok(Self { columns, rounds, form })
    }

    /// K, the number of channels.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The device that it is laid out for.
    pub fn device(&self) -> Device {
        Device(self.gpu().cloned())
    }

    pub(crate) fn gpu(&self) -> Option<&lowbit_gpu::Gpu> {
        match &self.form {
            Form::Cpu(_) => None,
            Form::Gpu(buffer) => Some(buffer.gpu()),
        }
    }

    /// For a rotation that is known to be on the CPU.
    pub(crate) fn host(&self) -> &RotationData {
        let Form::Cpu(data) = &self.form else { unreachable!("the device was checked") };
        data
    }

    /// For one that is known to be on this stream's GPU: its tables, and the rounds in each, with the two idle ones.
    pub(crate) fn tables(&self, stream: &lowbit_gpu::Stream) -> (In, u32) {
        let Form::Gpu(buffer) = &self.form else { unreachable!("the device was checked") };
        (stream.input(buffer, 0), self.rounds as u32 + 2)
    }
}

impl fmt::Debug for Rotation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} rounds on {} channels on {}", self.rounds, self.columns, self.device())
    }
}
