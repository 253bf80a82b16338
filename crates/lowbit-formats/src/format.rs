//! The table of formats.

use std::{fmt, str::FromStr};

use crate::codec::{
    self, BlockCodec, DenseCodec, MAX_BLOCK, Scale, float4, float8, k, lattice, small, ternary, zero_point,
};
use crate::error::{Error, Result, ensure, expect_len};

struct Row {
    name: &'static str,
    ggml_id: Option<u32>,
    block_len: usize,
    block_bytes: usize,
    codec: Kind,
}

enum Kind {
    Dense(DenseCodec),
    Block(BlockCodec),
}

macro_rules! formats {
    ($($variant:ident $name:literal $id:tt $len:literal $bytes:literal $kind:ident($codec:ty);)*) => {
        /// How a tensor's values are stored. Displayed in lower case (`q4_k`) and parsed in any case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Format {
            $(#[doc = concat!("`", $name, "`: ", $len, " to a block of ", $bytes, " bytes.")] $variant,)*
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }

        static TABLE: &[Row] = &[$(Row {
            name: $name,
            ggml_id: formats!(@id $id),
            block_len: $len,
            block_bytes: $bytes,
            codec: Kind::$kind(formats!(@$kind $codec, $len, $bytes)),
        }),*];
    };
    (@id -) => { None };
    (@id $id:literal) => { Some($id) };
    (@Dense $codec:ty, $len:literal, $bytes:literal) => { DenseCodec::of::<$codec, $bytes>() };
    (@Block $codec:ty, $len:literal, $bytes:literal) => { BlockCodec::of::<$codec, $len, $bytes>() };
}

formats! {
//  variant name       id  values bytes  codec
    F32     "f32"       0     1     4    Dense(f32);
    F16     "f16"       1     1     2    Dense(half::f16);
    Bf16    "bf16"     30     1     2    Dense(half::bf16);
    Q4_0    "q4_0"      2    32    18    Block(small::Centred<4>);
    Q4_1    "q4_1"      3    32    20    Block(small::Shifted<4>);
    Q5_0    "q5_0"      6    32    22    Block(small::Centred<5>);
    Q5_1    "q5_1"      7    32    24    Block(small::Shifted<5>);
    Q8_0    "q8_0"      8    32    34    Block(small::Q8<false>);
    Q8_1    "q8_1"      9    32    36    Block(small::Q8<true>);
    Q2K     "q2_k"     10   256    84    Block(k::Q2);
    Q3K     "q3_k"     11   256   110    Block(k::Q3);
    Q4K     "q4_k"     12   256   144    Block(k::Shifted<4>);
    Q5K     "q5_k"     13   256   176    Block(k::Shifted<5>);
    Q6K     "q6_k"     14   256   210    Block(k::Q6);
    Iq1S    "iq1_s"    19   256    50    Block(lattice::Iq1S);
    Iq1M    "iq1_m"    29   256    56    Block(lattice::Iq1M);
    Iq2Xxs  "iq2_xxs"  16   256    66    Block(lattice::Iq2Xxs);
    Iq2Xs   "iq2_xs"   17   256    74    Block(lattice::Iq2Xs);
    Iq2S    "iq2_s"    22   256    82    Block(lattice::Iq2S);
    Iq3Xxs  "iq3_xxs"  18   256    98    Block(lattice::Iq3Xxs);
    Iq3S    "iq3_s"    21   256   110    Block(lattice::Iq3S);
    Iq4Nl   "iq4_nl"   20    32    18    Block(small::Iq4Nl);
    Iq4Xs   "iq4_xs"   23   256   136    Block(k::Iq4Xs);
    Tq1_0   "tq1_0"    34   256    54    Block(ternary::Tq1);
    Tq2_0   "tq2_0"    35   256    66    Block(ternary::Tq2);
    Mxfp4   "mxfp4"    39    32    17    Block(float4::Mxfp4);
    Nvfp4   "nvfp4"    40    64    36    Block(float4::Nvfp4);
    Q1_0    "q1_0"     41   128    18    Block(small::Q1);
    Q2_0    "q2_0"     42    64    18    Block(small::Q2);
    Int4    "int4"      -   128    67    Block(zero_point::ZeroPoint<4>);
    Int5    "int5"      -   128    83    Block(zero_point::ZeroPoint<5>);
    Int8    "int8"      -    32    37    Block(zero_point::Int8);
    Fp8     "fp8"       -    64    68    Block(float8::Fp8);
    Nvfp4Scaled "nvfp4_scaled" - 64 40   Block(float4::Nvfp4Scaled);
}

impl Format {
    const fn row(self) -> &'static Row {
        &TABLE[self as usize]
    }

    pub(crate) fn names() -> String {
        TABLE.iter().map(|row| row.name).collect::<Vec<_>>().join(", ")
    }

    /// The lower-case name, such as `q4_k`.
    pub const fn name(self) -> &'static str {
        self.row().name
    }

    /// The type id in a GGUF file. The formats of other quantizers, such as `int4` and `fp8`, have none.
    pub const fn ggml_id(self) -> Option<u32> {
        self.row().ggml_id
    }

    /// The format that a GGUF type id stands for.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.ggml_id() == Some(id))
    }

    /// Values in a block: 1 for a dense format, and at most 256.
    pub const fn block_len(self) -> usize {
        self.row().block_len
    }

    /// Bytes in a block.
    pub const fn block_bytes(self) -> usize {
        self.row().block_bytes
    }

    /// Stored bits for each value, scales included.
    pub const fn bits_per_value(self) -> f64 {
        (8 * self.block_bytes()) as f64 / self.block_len() as f64
    }

    /// Whether values are plain floats rather than codes and scales.
    pub const fn is_dense(self) -> bool {
        matches!(self.row().codec, Kind::Dense(_))
    }

    /// Whether a value is a small integer times a scale, as in every block format but `fp8`.
    pub const fn has_integer_codes(self) -> bool {
        matches!(&self.row().codec, Kind::Block(codec) if codec.has_integer_codes)
    }

    /// Values that share a [`Scale`]: 16 or 32, and 1 for a dense format.
    pub const fn group_len(self) -> usize {
        match &self.row().codec {
            Kind::Dense(_) => 1,
            Kind::Block(codec) => codec.group_len,
        }
    }

    /// Whether [`Scale::offset`] can be anything but zero.
    pub const fn has_offset(self) -> bool {
        matches!(&self.row().codec, Kind::Block(codec) if codec.has_offset)
    }

    /// Bytes that `len` values take. Fails unless they are a whole number of blocks.
    pub fn row_bytes(self, len: usize) -> Result<usize> {
        if !len.is_multiple_of(self.block_len()) {
            return Err(Error::PartialBlock { format: self, len });
        }
        (len / self.block_len()).checked_mul(self.block_bytes()).ok_or_else(|| Error::Overflow(vec![len]))
    }

    /// Splits whole blocks into a signed code for each value, in element order, and a [`Scale`] for each
    /// [`group_len`](Self::group_len) values. Fails unless the format [has such codes](Self::has_integer_codes).
    pub fn unpack(self, bytes: &[u8], codes: &mut [i8], scales: &mut [Scale]) -> Result<()> {
        let codec = self.integer_codec()?;
        expect_len("bytes", self.row_bytes(codes.len())?, bytes.len())?;
        expect_len("scales", codes.len() / codec.group_len, scales.len())?;
        (codec.unpack)(bytes, codes, scales);
        Ok(())
    }

    /// The scales alone of [`unpack`](Self::unpack), which is quicker.
    pub fn unpack_scales(self, bytes: &[u8], scales: &mut [Scale]) -> Result<()> {
        let codec = self.integer_codec()?;
        expect_len("bytes", self.row_bytes(scales.len() * codec.group_len)?, bytes.len())?;
        (codec.scales)(bytes, scales);
        Ok(())
    }

    fn integer_codec(self) -> Result<&'static BlockCodec> {
        let Kind::Block(codec) = &self.row().codec else { return Err(Error::Dense(self)) };
        ensure!(codec.has_integer_codes, "the codes of {self} are floats, and cannot be unpacked to integers");
        Ok(codec)
    }

    /// Decodes whole blocks to the same bits as ggml.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) -> Result<()> {
        expect_len("bytes", self.row_bytes(out.len())?, bytes.len())?;
        self.decode_blocks(bytes, out);
        Ok(())
    }

    /// Encodes whole blocks on the calling thread, seeking the least squared error.
    ///
    /// A dense format rounds to nearest even. A block that holds a NaN or an infinity, or whose scale overflows, gets a
    /// NaN scale; [`TensorData::encode`](crate::TensorData::encode) refuses such values instead.
    pub fn encode(self, values: &[f32], out: &mut [u8]) -> Result<()> {
        expect_len("bytes", self.row_bytes(values.len())?, out.len())?;
        self.encode_blocks(values, None, out);
        Ok(())
    }

    /// [`decode`](Self::decode), for lengths that are known to agree.
    pub(crate) fn decode_blocks(self, bytes: &[u8], out: &mut [f32]) {
        match &self.row().codec {
            Kind::Dense(codec) => (codec.decode)(bytes, out),
            Kind::Block(BlockCodec { decode: Some(decode), .. }) => {
                let blocks = bytes.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(self.block_len()));
                blocks.for_each(|(bytes, out)| decode(bytes, out));
            }
            Kind::Block(codec) => {
                let (mut codes, mut scales) = ([0; MAX_BLOCK], [Scale::default(); MAX_BLOCK / 16]);
                let step = MAX_BLOCK / self.block_len() * self.block_bytes();
                for (bytes, out) in bytes.chunks(step).zip(out.chunks_mut(MAX_BLOCK)) {
                    (codec.unpack)(bytes, &mut codes, &mut scales);
                    codec::dequantize(&codes, &scales, codec.group_len, out);
                }
            }
        }
    }

    /// [`encode`](Self::encode), for lengths that are known to agree. Returns the first block that it cannot hold.
    pub(crate) fn encode_blocks(self, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) -> Option<usize> {
        match &self.row().codec {
            Kind::Dense(codec) => (codec.encode)(values, out),
            Kind::Block(codec) => (codec.encode)(values, importance, out),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::UnknownFormat(name.into()))
    }
}
