// What both kernels of the dense GEMM need to find their elements. mod.rs explains the terms.

#pragma once

#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/walk.cuh"

template <class T>
using AccOf = Either<SAME<T, f64>, f64, f32>;

// A row: where its window starts, which may be outside the image, and where its results go.
struct Window {
  u64 start, out;
  u32 y, x;

  Window() = default;
  DEV Window(const GemmArgs& args, u64 row, bool has_axes) {
    const WindowAxis &down = args.axes[0], &across = args.axes[1];
    const u32 j = has_axes ? take_digit(row, across.places) : 0, i = has_axes ? take_digit(row, down.places) : 0;
    y = down.origin + i * down.stride, x = across.origin + j * across.stride;
    start = row * args.sides[0].line_step + (has_axes ? (i32)y * down.steps[0] + (i32)x * across.steps[0] : 0);
    out = row * args.out_image_step + i * down.steps[2] + j * across.steps[2];
  }
};

struct Tap {
  u32 i = 0, j = 0;

  DEV void advance(const GemmArgs& args) {
    if (++j == args.axes[1].taps) j = 0, i++;
  }
  DEV bool exists(const GemmArgs& args) const { return i < args.axes[0].taps && j < args.axes[1].taps; }
  DEV bool is_inside(const GemmArgs& args, const Window& window) const {
    const WindowAxis &down = args.axes[0], &across = args.axes[1];
    return window.y + i * down.dilation < down.len && window.x + j * across.dilation < across.len;
  }
  // From a window's start in a, or from a column's in b.
  DEV u64 offset(const GemmArgs& args, int side) const {
    const auto along = [&](const WindowAxis& axis, u32 tap) {
      return (i32)(side == 0 ? tap * axis.dilation : tap) * axis.steps[side];
    };
    return along(args.axes[0], i) + along(args.axes[1], j);
  }
};

template <class C>
DEV C bias_of(const GemmArgs& args, u64 start, u64 column) {
  return args.bias.data ? get<C>(args.bias, start + column * args.bias.step) : 0;
}
template <class C>
DEV C finish(const GemmArgs& args, C sum, C bias) {
  return args.relu ? max<C>(sum + bias, 0) : sum + bias;
}
