//! The general ops on elements, rows and indices, for `lowbit.tensor`.

use lowbit::{Binary, DType, Gelu, Reduce, Sort, Unary};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::{Returned, Type, broadcast, kind_of};
use crate::array::Array;
use crate::call::{Call, Operand};
use crate::error::{Result, require};
use crate::library::Kind;

/// The entry of that name, in any letter case.
pub fn named<T: Copy>(op: &str, name: &str, table: &[(&str, T)]) -> Result<T> {
    let found = table.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, entry)| entry);
    let names = || Vec::from_iter(table.iter().map(|&(name, _)| name)).join(", ");
    Ok(found.ok_or_else(|| PyValueError::new_err(format!("{op}: `{name}` is none of {}", names())))?)
}

/// A negative dimension counts from the end.
fn dimension(op: &str, x: &Array, dim: isize) -> Result<usize> {
    let rank = x.shape.len() as isize;
    require!((-rank..rank).contains(&dim), PyValueError, "{op}: there is no dimension {dim} in {:?}", x.shape);
    Ok(dim.rem_euclid(rank) as usize)
}

fn resized(x: &Array, dim: usize, len: usize) -> Vec<usize> {
    [&x.shape[..dim], &[len], &x.shape[dim + 1..]].concat()
}

/// A contiguous copy of `x`, cast to `dtype`.
#[pyfunction]
#[pyo3(signature = (x, *, dtype = None))]
pub fn copy<'py>(x: Array<'py>, dtype: Type<'py>) -> Returned<'py> {
    let mut call = Call::new("copy", &x, None)?;
    let input = call.input("x", &x)?;
    call.produce(kind_of(&x, &dtype), &x.shape, |stream, out| lowbit::copy(stream, input.view(), out))
}

/// The function of this name of each element. `alpha`, 1 by default, is the α of `elu`, the exponent of `powf` and the
/// scale of `affine`, whose shift is `beta`.
#[pyfunction]
#[pyo3(signature = (name, x, *, alpha = None, beta = None, dtype = None))]
pub fn unary<'py>(name: &str, x: Array<'py>, alpha: Option<f64>, beta: Option<f64>, dtype: Type<'py>) -> Returned<'py> {
    use Unary::{Abs, Ceil, Cos, Erf, Exp, Floor, Log, Neg, Recip, Relu, Round, Sigmoid, Sign, Silu, Sin, Sqr, Sqrt};
    let (given, alpha, beta) = ([alpha, beta], alpha.unwrap_or(1.0), beta.unwrap_or(0.0));
    #[rustfmt::skip]
    let op = named("unary", name, &[
        ("neg", Neg), ("abs", Abs), ("sign", Sign), ("sqr", Sqr), ("floor", Floor), ("ceil", Ceil), ("round", Round),
        ("relu", Relu), ("affine", Unary::Affine { scale: alpha, shift: beta }), ("recip", Recip), ("sqrt", Sqrt),
        ("exp", Exp), ("log", Log), ("sin", Sin), ("cos", Cos), ("tanh", Unary::Tanh), ("erf", Erf),
        ("elu", Unary::Elu(alpha)), ("gelu", Unary::Gelu(Gelu::Erf)), ("gelu_tanh", Unary::Gelu(Gelu::Tanh)),
        ("silu", Silu), ("sigmoid", Sigmoid), ("powf", Unary::Powf(alpha)),
    ])?;
    let is_affine = matches!(op, Unary::Affine { .. });
    let has_alpha = is_affine || matches!(op, Unary::Elu(_) | Unary::Powf(_));
    require!(has_alpha || given[0].is_none(), PyValueError, "unary: {name} takes no alpha");
    require!(is_affine || given[1].is_none(), PyValueError, "unary: {name} takes no beta");
    let mut call = Call::new("unary", &x, None)?;
    let input = call.input("x", &x)?;
    call.produce(kind_of(&x, &dtype), &x.shape, |stream, out| op.run(stream, input.view(), out))
}

/// The function of this name of each pair of elements, with broadcasting. `axpy` is `a + alpha * b`, `div` into
/// integers rounds towards zero, and a comparison gives uint8 by default.
#[pyfunction]
#[pyo3(signature = (name, a, b, *, alpha = None, dtype = None))]
pub fn binary<'py>(name: &str, a: Array<'py>, b: Array<'py>, alpha: Option<f64>, dtype: Type<'py>) -> Returned<'py> {
    use Binary::*;
    #[rustfmt::skip]
    let op = named("binary", name, &[
        ("add", Add), ("sub", Sub), ("mul", Mul), ("div", Div), ("pow", Pow), ("min", Min), ("max", Max),
        ("axpy", Axpy(alpha.unwrap_or(1.0))), ("relu_gradient", ReluGradient),
        ("eq", Eq), ("ne", Ne), ("lt", Lt), ("le", Le), ("gt", Gt), ("ge", Ge),
    ])?;
    require!(alpha.is_none() || matches!(op, Axpy(_)), PyValueError, "binary: {name} takes no alpha; axpy does");
    let compares = dtype.is_none() && matches!(op, Eq | Ne | Lt | Le | Gt | Ge);
    let (mut call, kind) =
        (Call::new("binary", &a, None)?, if compares { Kind::Fixed(DType::U8) } else { kind_of(&a, &dtype) });
    let (left, right, shape) = (call.input("a", &a)?, call.input("b", &b)?, broadcast(&[&a.shape, &b.shape]));
    call.produce(kind, &shape, |stream, out| op.run(stream, left.view(), right.view(), out))
}

/// `a` where `condition` is not zero, and elsewhere `b`, with broadcasting.
#[pyfunction]
#[pyo3(name = "where", signature = (condition, a, b, *, dtype = None))]
pub fn where_cond<'py>(condition: Array<'py>, a: Array<'py>, b: Array<'py>, dtype: Type<'py>) -> Returned<'py> {
    let (mut call, shape) = (Call::new("where", &a, None)?, broadcast(&[&condition.shape, &a.shape, &b.shape]));
    let (test, yes, no) = (call.input("condition", &condition)?, call.input("a", &a)?, call.input("b", &b)?);
    call.produce(kind_of(&a, &dtype), &shape, |stream, out| {
        lowbit::where_cond(stream, test.view(), yes.view(), no.view(), out)
    })
}

/// The parts, one after another along `dim`.
#[pyfunction]
#[pyo3(signature = (parts, dim = 0, *, dtype = None))]
pub fn concat<'py>(parts: Vec<Array<'py>>, dim: isize, dtype: Type<'py>) -> Returned<'py> {
    let first = parts.first().ok_or_else(|| PyValueError::new_err("concat: there are no parts"))?;
    let (mut call, dim) = (Call::new("concat", first, None)?, dimension("concat", first, dim)?);
    let inputs = parts.iter().map(|part| call.input("a part", part)).collect::<Result<Vec<_>>>()?;
    let shape = resized(
        first,
        dim,
        parts.iter().flat_map(|part| part.shape.get(dim)).fold(0, |sum, &len| len.saturating_add(sum)),
    );
    call.produce(kind_of(first, &dtype), &shape, |stream, out| {
        lowbit::concat(stream, &Vec::from_iter(inputs.iter().map(Operand::view)), dim, out)
    })
}

/// The reduction of this name over `dims`, or over all. By default `argmin`, `argmax` and a sum of integers give
/// int64.
#[pyfunction]
#[pyo3(signature = (name, x, dims = None, *, dtype = None))]
pub fn reduce<'py>(name: &str, x: Array<'py>, dims: Option<Vec<isize>>, dtype: Type<'py>) -> Returned<'py> {
    use Reduce::*;
    #[rustfmt::skip]
    let op = named("reduce", name, &[
        ("sum", Sum), ("mean", Mean), ("min", Min), ("max", Max), ("absmax", AbsMax), ("argmin", ArgMin), ("argmax", ArgMax),
    ])?;
    let dims = dims.unwrap_or_else(|| (0..x.shape.len() as isize).collect());
    let dims = dims.into_iter().map(|dim| dimension("reduce", &x, dim)).collect::<Result<Vec<_>>>()?;
    let shape = Vec::from_iter((0..x.shape.len()).filter(|dim| !dims.contains(dim)).map(|dim| x.shape[dim]));
    let is_wide = dtype.is_none() && (matches!(op, ArgMin | ArgMax) || op == Sum && x.dtype.is_integer());
    let (mut call, kind) =
        (Call::new("reduce", &x, None)?, if is_wide { Kind::Fixed(DType::I64) } else { kind_of(&x, &dtype) });
    let input = call.input("x", &x)?;
    call.produce(kind, &shape, |stream, out| op.run(stream, input.view(), dims, out))
}

/// A stable sort along `dim`, or its first `k`: the values, and their int64 places.
#[pyfunction]
#[pyo3(signature = (x, dim = -1, *, descending = false, k = None))]
pub fn sort<'py>(
    x: Array<'py>,
    dim: isize,
    descending: bool,
    k: Option<usize>,
) -> Result<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (mut call, dim) = (Call::new("sort", &x, None)?, dimension("sort", &x, dim)?);
    let (len, op) = (x.shape[dim], if descending { Sort::Descending } else { Sort::Ascending });
    let k = k.unwrap_or(len);
    require!(k <= len, PyValueError, "sort: cannot choose {k} of {len}");
    let (input, shape) = (call.input("x", &x)?, resized(&x, dim, k));
    let (mut values, mut places) = (call.output(Kind::Same, &shape)?, call.output(Kind::Fixed(DType::I64), &shape)?);
    call.run(|stream| op.run_with_values(stream, input.view(), dim, (values.view_mut()?, places.view_mut()?)))?;
    Ok((call.finish(values)?, call.finish(places)?))
}

macro_rules! gathers {
    ($($doc:literal $name:ident $shape:expr;)+) => {$(
        #[doc = $doc]
        #[pyfunction]
        pub fn $name<'py>(x: Array<'py>, dim: isize, ids: Array<'py>) -> Returned<'py> {
            let (mut call, dim) = (Call::new(stringify!($name), &x, None)?, dimension(stringify!($name), &x, dim)?);
            let (input, places) = (call.input("x", &x)?, call.input("ids", &ids)?);
            let shape: fn(&Array, usize, &[usize]) -> Vec<usize> = $shape;
            call.produce(Kind::Same, &shape(&x, dim, &ids.shape), |stream, out| {
                lowbit::$name(stream, input.view(), dim, places.view(), out)
            })
        }
    )+};
}

gathers! {
    "The elements of `x` that `ids` name along `dim`, in the shape of `ids`." gather |_, _, ids| ids.to_vec();
    "The slices of `x` along `dim` that the vector `ids` names." index_select |x, dim, ids| resized(x, dim, ids.iter().product());
}

macro_rules! scatters {
    ($($doc:literal $name:ident;)+) => {$(
        #[doc = $doc]
        #[pyfunction]
        // By position it would read like PyTorch's, where what is written comes first.
        #[pyo3(signature = (x, dim, ids, *, out))]
        pub fn $name(x: Array, dim: isize, ids: Array, out: Array) -> Result<()> {
            let (mut call, dim) = (Call::new(stringify!($name), &x, None)?, dimension(stringify!($name), &x, dim)?);
            let (input, places, mut out) = (call.input("x", &x)?, call.input("ids", &ids)?, call.in_place("out", &out)?);
            call.run(|stream| lowbit::$name(stream, input.view(), dim, places.view(), out.view_mut()?))?;
            call.write_back(out)
        }
    )+};
}

scatters! {
    "Writes each element of `x` to the place in `out` that `ids` names along `dim`. The last for a place wins." scatter;
    "Like `scatter`, but adds to `out`, in order." scatter_add;
    "Adds each slice of `x` along `dim` to the slice of `out` that the vector `ids` names." index_add;
}
