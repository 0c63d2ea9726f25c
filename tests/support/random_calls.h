// Seeded, valid requests of every kind, for tests that compare one run of a call with another.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <utility>

#include "base/dtype.h"
#include "base/shape.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::test {

class RandomCalls {
 public:
  struct Options {
    // Only what is promised to share a single launch: FLOAT32, short vectors, no keys and no
    // selection. Otherwise any dtype, form and option, with empty groups and padded replies.
    bool one_launch = false;
    int64_t max_length = 800;
    // If set, some inputs pass through it, so that it can make them resident.
    std::function<v1::Tensor(const v1::Tensor&)> place;
  };

  RandomCalls(uint64_t seed, Options options) : random_(seed), options_(std::move(options)) {}

  template <typename Request>
  Request Next() {
    Request request;
    Fill(request);
    request.mutable_output()->set_raw(Coin());
    return request;
  }

 private:
  void Fill(v1::NormalizeRequest& request);
  void Fill(v1::ReduceByKeyRequest& request);
  void Fill(v1::ArgMaxRequest& request);
  void Fill(v1::SimilarityRequest& request);
  void Fill(v1::ReduceRequest& request);
  void Fill(v1::ClusterRequest& request);
  void Fill(v1::ScoreFeaturesRequest& request);

  // Sets `input`, `along` and perhaps `weights`.
  template <typename Request>
  DType FillVectors(Request& request);  // returns the input's
  void FillSelection(v1::SimilarityRequest& request, int64_t rows);

  // Both ends included.
  int64_t Between(int64_t low, int64_t high);
  bool Coin() { return Between(0, 1) == 1; }
  // Never under `one_launch`.
  bool Sometimes() { return !options_.one_launch && Between(0, 3) == 0; }
  int64_t Length();
  DType AnyDType();
  v1::Tensor Values(DType dtype, const Shape& shape);
  v1::Tensor Indices(const Shape& shape, int64_t low, int64_t high);
  v1::Tensor Offsets(int64_t total);

  std::mt19937_64 random_;
  Options options_;
};

}  // namespace vecreduce::test
