#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/matmul/codes.cuh"
#include "kernels/cuda/matmul/widener.h"

namespace longleaf {
namespace {

constexpr int kThreads = 256;
constexpr int kRunLines = ScaleLayout::kRunLines;

int64_t RunBytes(int inputs) { return int64_t{kRunLines} * inputs * SizeOf(DType::kBF16); }

// A thread writes eight neighbours, in each of two lines whose scales share a word.
template <class Codes>
__global__ void __launch_bounds__(kThreads) WidenKernel(MatmulProblem p, Range lines, uint4* out) {
  constexpr int kPieceOctets = 2 * Codes::kPieceSlices;
  const int octet = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  if (8 * octet >= p.inputs) return;
  const int first = lines.begin + static_cast<int>(blockIdx.x / 8 * kRunLines + blockIdx.x % 8);
  ThreadScales<Codes> scales;
  scales.Load(p.group_scales + p.scale_layout.RunOf(0, first, 8 * octet) + first % 8,
              p.scale_layout);
  const auto line_of = [&](int i) { return int64_t{min(first + 8 * i, lines.end - 1)}; };
  const auto load = [&](int i) {
    const auto* pieces = static_cast<const uint4*>(p.weights);
    return __ldg(pieces + line_of(i) * (p.line_bytes / 16) + octet / kPieceOctets);
  };
  const uint4 pieces[2] = {load(0), load(1)};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (first + 8 * i >= lines.end) return;
    const Bf16Pair power =
        __float2bfloat162_rn(p.scales != nullptr ? __ldg(p.scales + line_of(i)) : 1);
    const auto widen = [&](uint32_t codes) {
      return BitsOf(__hmul2_rn(AsPair(scales.Widen(codes, octet % kPieceOctets, i)), power));
    };
    out[(line_of(i) - lines.begin) * (p.inputs / 8) + octet] = {
        widen(pieces[i].x), widen(pieces[i].y), widen(pieces[i].z), widen(pieces[i].w)};
  }
}

// It keeps the whole problem's parts, and so its bits.
MatmulProblem ShareOf(MatmulProblem p, Range lines, const void* widened) {
  const int per_output = p.gated ? 2 : 1;
  p.weights = widened;
  p.element = Element::kFloat;
  p.line_bytes = p.inputs * SizeOf(DType::kBF16);
  p.scales = nullptr;
  p.group_scales = nullptr;
  if (p.bias != nullptr) p.bias += lines.begin;
  p.lines = lines.size();
  p.out =
      p.out.Columns({lines.begin / per_output, std::min(lines.end / per_output, p.out.columns)});
  return p;
}

}  // namespace

absl::Status Widener::PrepareFor(const MatrixShape& weights) {
  if (!IsWidened(weights.format.element) || weights.experts > 1) return absl::OkStatus();
  const int64_t bytes =
      std::min(most_bytes_, CeilDiv(CountLines(weights), kRunLines) * RunBytes(weights.inputs));
  if (bytes <= bytes_) return absl::OkStatus();
  scratch_.reset();
  bytes_ = 0;
  ASSIGN_OR_RETURN(scratch_, device_->Allocate(bytes, "widened weights"));
  bytes_ = bytes;
  return absl::OkStatus();
}

bool Widener::Takes(const MatmulProblem& p) const {
  return IsWidened(p.element) && !p.routed() && p.out.rows > 64 && p.inputs > 0 &&
         RunBytes(p.inputs) <= bytes_;
}

void Widener::Queue(const MatmulProblem& p,
                    absl::FunctionRef<void(const MatmulProblem&)> multiply) {
  const auto kernel =
      WithWidenedCodes(p.element, []<class Codes>(Codes) { return WidenKernel<Codes>; });
  const int runs = p.scale_layout.runs;
  const int passes = CeilDiv(runs, static_cast<int>(bytes_ / RunBytes(p.inputs)));
  for (int pass = 0; pass < passes; ++pass) {
    const Range share = Share(runs, pass, passes);
    const Range lines{share.begin * kRunLines, std::min(share.end * kRunLines, p.lines)};
    // A plain launch, since the kernel before may still be reading the scratch.
    const LaunchShape shape{dim3(8 * share.size(), CeilDiv(p.inputs / 8, kThreads)), dim3(kThreads),
                            0, device_->stream()};
    device_->Check(Launch(kernel, shape, p, lines, reinterpret_cast<uint4*>(scratch_.get())),
                   "widening weights");
    multiply(ShareOf(p, lines, scratch_.get()));
  }
}

}  // namespace longleaf
