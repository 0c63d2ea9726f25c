#include "kernels/group/partial.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace vecreduce::kernels {
namespace {

template <typename T>
T Load(const void* tallies, int64_t cell) {
  T tally;
  std::memcpy(&tally, static_cast<const char*>(tallies) + cell * sizeof(T), sizeof(T));
  return tally;
}

}  // namespace

int TallyWords(DType number, Pass pass) {
  int words = 0;
  VisitTally(number, pass, [&](const auto& tally) { words = sizeof(tally) / sizeof(uint64_t); });
  return words;
}

int ExactSumWords(DType number, Pass pass) {
  int words = 0;
  VisitExactTally(number, pass,
                  [&]<typename T>(const T& /*type*/) { words = ExactWords<T>::kSize; });
  return words;
}

MergedTallies::MergedTallies(DType number, Pass pass, bool weighted, int64_t cells)
    : number_(number),
      pass_(pass),
      weighted_(weighted),
      cells_(cells),
      words_(cells * TallyWords(number, pass)) {}

void MergedTallies::Add(const char* tallies, std::span<const int64_t> places) {
  VisitTally(number_, pass_, [&]<typename T>(const T& /*type*/) {
    for (int64_t i = 0; i < std::ssize(places); ++i) {
      const T part = Load<T>(tallies, i);
      T all = Load<T>(words_.data(), places[i]);
      all.Merge(part, weighted_);
      if constexpr (T::kPass == Pass::kPlain) all.count += part.count;
      std::memcpy(&words_[places[i] * sizeof(T) / sizeof(uint64_t)], &all, sizeof(T));
    }
  });
}

std::vector<int64_t> MergedTallies::Finish(const Answers& answers) const {
  std::vector<int64_t> unsettled;
  VisitTally(number_, pass_, [&]<typename T>(const T& /*type*/) {
    for (int64_t cell = 0; cell < cells_; ++cell) {
      const bool settled = Load<T>(words_.data(), cell).Finish(answers, cell, cell, weighted_);
      if (!settled && !T::kWhole) unsettled.push_back(cell);
    }
  });
  return unsettled;
}

void MergedTallies::Settle(int64_t cell, const int64_t* words, const Answers& answers) const {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  VisitExactTally(number_, pass_, [&]<typename T>(const T& /*type*/) {
    using Words = ExactWords<T>;
    Bounds bounds[T::kSums];
    for (int sum = 0; sum < T::kSums; ++sum) {
      const int64_t* const own = words + sum * Words::kPerSum;
      typename T::Exact exact;
      std::copy_n(own, T::Exact::kLimbs, exact.limbs);
      const double not_finite = (own[Words::kInfinite] != 0 ? kInfinity : 0) -
                                (own[Words::kMinusInfinite] != 0 ? kInfinity : 0);
      bounds[sum] = not_finite != 0 ? Bounds{not_finite, not_finite}
                                    : exact.template Round<typename T::Summed>();
    }
    T::Settle(bounds, words[Words::kCount], answers, cell, cell, weighted_);
  });
}

}  // namespace vecreduce::kernels
