// hipBLASLt for hip_stand_in.cpp, which includes it: plain loops, behind the library's own signatures and constants.
// It proposes two algorithms, of which the second needs a workspace, and has none for f64.

namespace {

struct Layout {
  hipDataType type;
  uint64_t rows, columns;
  int64_t leading, batch_stride = 0;
  int32_t batches = 1;
};
struct Operation {
  int32_t operations[2] = {111, 111};
  uint32_t epilogue = 1;
  void* bias = nullptr;
};
struct Algorithm {
  uint8_t data[16];
  size_t max_workspace_bytes;
};
struct Proposal {
  Algorithm algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};
constexpr int INVALID_VALUE = 3, NOT_SUPPORTED = 7;

template <class T>
int assign(T& attribute, const void* value, size_t bytes) {
  return bytes == sizeof(T) ? (attribute = *(const T*)value, 0) : INVALID_VALUE;
}

float element(const void* values, hipDataType type, size_t at) {
  if (type == HIP_R_16BF) return std::bit_cast<float>((uint32_t)((const uint16_t*)values)[at] << 16);
  return type == HIP_R_16F ? (float)((const _Float16*)values)[at] : ((const float*)values)[at];
}

void set_element(void* values, hipDataType type, size_t at, float value) {
  if (type == HIP_R_16BF) ((uint16_t*)values)[at] = stand_in::round_to_bf16(value) >> 16;
  if (type == HIP_R_16F) ((_Float16*)values)[at] = value;
  if (type == HIP_R_32F) ((float*)values)[at] = value;
}

}  // namespace

extern "C" {

int hipblasLtCreate(int** gpu) { return is_forbidden() ? INVALID_VALUE : (*gpu = new int(current_gpu), 0); }

int hipblasLtMatmulDescCreate(Operation** operation, int compute, hipDataType scalars) {
  return compute == (scalars == HIP_R_64F ? 7 : 2) ? (*operation = new Operation, 0) : INVALID_VALUE;
}
int hipblasLtMatmulDescSetAttribute(Operation* of, int attribute, const void* value, size_t bytes) {
  if (attribute < 2) return assign(of->operations[attribute], value, bytes);
  return attribute == 2   ? assign(of->epilogue, value, bytes)
         : attribute == 3 ? assign(of->bias, value, bytes)
                          : INVALID_VALUE;
}
int hipblasLtMatmulDescDestroy(Operation* operation) { return delete operation, 0; }

int hipblasLtMatrixLayoutCreate(Layout** layout, hipDataType type, uint64_t rows, uint64_t columns, int64_t leading) {
  return leading < (int64_t)rows ? INVALID_VALUE : (*layout = new Layout{type, rows, columns, leading}, 0);
}
int hipblasLtMatrixLayoutSetAttribute(Layout* of, int attribute, const void* value, size_t bytes) {
  return attribute == 0   ? assign(of->batches, value, bytes)
         : attribute == 1 ? assign(of->batch_stride, value, bytes)
                          : INVALID_VALUE;
}
int hipblasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, 0; }

int hipblasLtMatmulPreferenceCreate(uint64_t** workspace) { return *workspace = new uint64_t(0), 0; }
int hipblasLtMatmulPreferenceSetAttribute(uint64_t* workspace, int attribute, const void* value, size_t bytes) {
  return attribute == 1 ? assign(*workspace, value, bytes) : INVALID_VALUE;
}
int hipblasLtMatmulPreferenceDestroy(uint64_t* workspace) { return delete workspace, 0; }

int hipblasLtMatmulAlgoGetHeuristic(int*, Operation*, Layout* a, Layout*, Layout*, Layout*, uint64_t* workspace,
                                    int most, Proposal* proposals, int* count) {
  if (a->type == HIP_R_64F) return NOT_SUPPORTED;
  for (*count = 0; *count < std::min(most, 2); ++*count) {
    const size_t bytes = *count * *workspace / 8;
    proposals[*count] = {{{42}, bytes}, bytes, 0, 1};
  }
  return 0;
}

int hipblasLtMatmul(int* gpu, Operation* operation, const float* alpha, const void* a, Layout* of_a, const void* b,
                    Layout* of_b, const float* beta, const void*, Layout*, void* out, Layout* of_out,
                    const Algorithm* algorithm, void* workspace, size_t bytes, hipStream_t stream) {
  const bool flip_a = operation->operations[0] == 112, flip_b = operation->operations[1] == 112;
  const uint64_t depth = flip_a ? of_a->rows : of_a->columns;
  const bool fits = (flip_a ? of_a->columns : of_a->rows) == of_out->rows &&
                    (flip_b ? of_b->columns : of_b->rows) == depth &&
                    (flip_b ? of_b->rows : of_b->columns) == of_out->columns;
  const bool known = algorithm->data[0] == 42 && bytes >= algorithm->max_workspace_bytes;
  if (*gpu != current_gpu || !fits || !known || *alpha != 1 || *beta != 0) return INVALID_VALUE;
  return enqueue(stream, [=, op = *operation, la = *of_a, lb = *of_b, lo = *of_out] {
    memset(workspace, 0xFF, bytes);
    for (size_t index = 0; index < lo.batches * lo.columns * lo.rows; index++) {
      const size_t i = index % lo.rows, j = index / lo.rows % lo.columns, batch = index / lo.rows / lo.columns;
      const auto at = [&](const Layout& of, bool flipped, size_t row, size_t column) {
        return batch * of.batch_stride + (flipped ? row * of.leading + column : column * of.leading + row);
      };
      double sum = op.epilogue == 4 ? element(op.bias, lo.type, i) : 0;
      for (size_t k = 0; k < depth; k++) {
        sum += (double)element(a, la.type, at(la, flip_a, i, k)) * element(b, lb.type, at(lb, flip_b, k, j));
      }
      set_element(out, lo.type, at(lo, false, i, j), sum);
    }
  });
}
}
