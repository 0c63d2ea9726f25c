#include <gtest/gtest.h>

#include <random>

#include "tools/load/histogram.h"

namespace vecreduce::load::load_histogram_test {
namespace {

TEST(LoadHistogramTest, QuantilesAreJustAboveThoseOfTheSortedSamples) {
  std::mt19937_64 random(1);
  std::vector<int64_t> samples(4096);
  Histogram even;
  Histogram odd;
  for (size_t i = 0; i < samples.size(); ++i) {
    const uint64_t shift = 1 + (i % 63);
    samples[i] = static_cast<int64_t>(random() >> shift);
    (i % 2 == 0 ? even : odd).Add(std::chrono::nanoseconds(samples[i]));
  }
  even.Merge(odd);
  std::ranges::sort(samples);
  for (size_t rank = 16; rank <= samples.size(); rank += 16) {
    const double exact = static_cast<double>(samples[rank - 1]) * 1e-9;
    const double found = even.QuantileSeconds(static_cast<double>(rank) / 4096);
    EXPECT_GE(found, exact) << rank;
    EXPECT_LE(found, exact * 1.004) << rank;
  }
  EXPECT_EQ(Histogram().QuantileSeconds(0.5), 0);
}

}  // namespace
}  // namespace vecreduce::load::load_histogram_test
