// The tables that say which tokens each expert multiplies. A route is a token with one of its experts.

#pragma once

// A run of the sorted routes, all to one expert.
struct alignas(16) Segment {
  u32 expert, first, tokens;
};

// The segments follow their count.
struct alignas(16) Segments {
  u32 count;

  DEV Segment& at(u32 index) const { return ((Segment*)(this + 1))[index]; }
};

template <class Args>
DEV const u32* id_of(const Args& args, u32 route) {
  return (const u32*)args.ids + route / args.top * args.id_strides[0] + route % args.top * args.id_strides[1];
}

// Reports an expert that does not exist, unless the fault's code is zero.
template <class Args>
DEV bool is_known(const Args& args, u32 expert) {
  if (expert >= args.experts && args.fault) *(u32*)args.fault_word = args.fault;
  return expert < args.experts;
}
