//! The functions that a map can apply. host.rs and map.cu say what each computes.

use crate::DType;

/// What decides whether a function computes in floats or in integers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Domain {
    /// Always floats.
    Real,
    /// Integers if the inputs are.
    OfInputs,
    /// Integers if the inputs, the scalars and the output all are.
    OfOutput,
    /// Integers if the inputs and the scalars are. A float's result may go to an integer output.
    Casting,
}

macro_rules! functions {
    ($($domain:ident: $($name:ident),+;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) enum Function {
            $($($name),+),+
        }

        impl Function {
            pub fn domain(self) -> Domain {
                match self {
                    $($(Self::$name)|+ => Domain::$domain),+
                }
            }

            pub fn device_name(self) -> &'static str {
                match self {
                    $($(Self::$name => concat!("Function::", stringify!($name))),+),+
                }
            }
        }
    };
}

functions! {
    Casting: Copy, Fill, Eq, Ne, Lt, Le;
    OfInputs: Neg, Abs, Sign, Sqr, Floor, Ceil, Round, Relu, Add, Sub, Mul, Pow, Min, Max, AddRelu, ReluGradient, Select;
    OfOutput: Div, Affine, Axpy;
    Real: Recip, Sqrt, Exp, Log, Sin, Cos, Tanh, Erf, Elu, Sigmoid, Powf, Silu, GeluTanh, GeluErf, ClampedSwiGlu,
        FatRelu;
}

#[derive(Clone, Copy)]
pub(super) enum Scalar {
    Real(f64),
    Whole(i64),
}

impl Scalar {
    pub fn is_whole(self) -> bool {
        self.whole() as f64 == self.real()
    }

    pub fn real(self) -> f64 {
        match self {
            Self::Real(value) => value,
            Self::Whole(value) => value as f64,
        }
    }

    pub fn whole(self) -> i64 {
        match self {
            Self::Real(value) => value as i64,
            Self::Whole(value) => value,
        }
    }

    /// For `scalar` in elements.cuh.
    pub fn bits(self, compute: DType) -> u64 {
        if compute.is_integer() { self.whole() as u64 } else { self.real().to_bits() }
    }
}
