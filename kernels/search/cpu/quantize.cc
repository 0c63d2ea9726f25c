#include "kernels/search/quantize.h"

#include <algorithm>

#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/simd_targets.h"
#include "kernels/search/cpu/coarse.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/search/cpu/quantize.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::HWY_NAMESPACE {

struct OneThread {
  static constexpr int lane = 0;  // NOLINT(readability-identifier-naming)
  static constexpr int size = 1;  // NOLINT(readability-identifier-naming)

  void Prefetch(const void* /*vector*/, int /*bytes*/) const {}
  template <typename T>
  T Sum(T value) const {
    return value;
  }
  float Max(float value) const { return value; }
};

HWY_FLATTEN void SketchSomeRows(const SketchRows& args, int64_t begin, int64_t end) {
  VisitDType(args.corpus.dtype, [&]<typename Element>(Element) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) SketchRow<Element>(OneThread(), args, i);
  });
}

HWY_FLATTEN void SketchSomeQueries(const SketchQueries& args, int64_t begin, int64_t end) {
  VisitDType(args.dtype, [&]<typename Element>(Element) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) {
      args.sketch.coarse ? SketchQuery<Element, cpu::CoarseStep>(OneThread(), args, i)
                         : SketchQuery<Element>(OneThread(), args, i);
    }
  });
}

}  // namespace vecreduce::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels {
namespace {

HWY_EXPORT(SketchSomeRows);
HWY_EXPORT(SketchSomeQueries);

template <typename Args>
void InTurns(void (*sketch)(const Args&, int64_t, int64_t), const Args& args, int64_t vectors,
             cpu::Context& context) {
  const int64_t each = CeilDiv(int64_t{1} << 16, args.sketch.pitch);
  context.Start(CeilDiv(vectors, each), [&](int64_t turn, int /*worker*/) {
    sketch(args, turn * each, std::min((turn + 1) * each, vectors));
  });
}

}  // namespace

void Launch(const SketchRows& args, cpu::Context& context) {
  InTurns(HWY_DYNAMIC_DISPATCH(SketchSomeRows), args, args.rows.count, context);
}

void Launch(const SketchQueries& args, cpu::Context& context) {
  InTurns(HWY_DYNAMIC_DISPATCH(SketchSomeQueries), args, args.queries.count(), context);
}

}  // namespace vecreduce::kernels
#endif
