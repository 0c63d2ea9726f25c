// Times whole calls of ArgMax with k and of ScoreFeatures, with resident inputs and stored results.
// Checks each answer, and prints a line of JSON for each case.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "bench/keys/bench_client.h"

ABSL_FLAG(vecreduce::device::Backend, backend, vecreduce::device::Backend::kAuto,
          "auto, cuda or cpu");
ABSL_FLAG(int, threads, 0, "For the CPU backend; 0 means every core");
ABSL_FLAG(std::vector<std::string>, only, {}, "Run the cases whose names contain one of these");
ABSL_FLAG(int, repeats, 9, "Timed runs of each case; the median counts");

namespace vecreduce::bench {
namespace {

constexpr int64_t kValues = 1 << 26;

bool Wanted(const std::string& name) {
  const std::vector<std::string> only = absl::GetFlag(FLAGS_only);
  return only.empty() ||
         std::ranges::any_of(only, [&](const auto& part) { return absl::StrContains(name, part); });
}

// Uniform from 0 up to `limit`, by a linear congruence, which is fast enough for gigabytes.
template <typename T>
std::vector<T> Uniform(int64_t count, double limit, uint64_t seed) {
  std::vector<T> values(count);
  for (T& value : values) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    value = static_cast<T>(static_cast<double>(seed >> 32) * 0x1p-32 * limit);
  }
  return values;
}

void Store(const std::vector<std::string>& fields, v1::Output& output) {
  for (const std::string& field : fields) (*output.mutable_store())[field] = "out." + field;
}

template <typename Request>
void Measure(BenchClient& service, const std::string& name, const Request& request,
             absl::FunctionRef<bool()> is_right) {
  service.Call(request);
  if (!is_right()) throw std::runtime_error(name + " gave a wrong answer");
  std::vector<double> times;
  for (int i = 0; i < std::max(absl::GetFlag(FLAGS_repeats), 1); ++i) {
    const auto start = std::chrono::steady_clock::now();
    service.Call(request);
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    times.push_back(time.count());
  }
  std::ranges::sort(times);
  std::cout
      << absl::StrFormat(
             R"({"case": "%s", "by": "vecreduce", "device": "%s", "ms": %.3f, "min_ms": %.3f})",
             name, service.device_name(), times[times.size() / 2], times[0])
      << std::endl;
}

void TopK(BenchClient& service, const std::vector<float>& values, int64_t length, int k) {
  const std::string name = absl::StrCat("top_k/", length, "/", k);
  if (!Wanted(name)) return;
  const int64_t vectors = kValues / length;
  v1::ArgMaxRequest request;
  request.mutable_input()->set_name("values");
  request.mutable_input()->add_shape(vectors);
  request.mutable_input()->add_shape(length);
  request.set_k(k);
  Store({"values", "indices"}, *request.mutable_output());
  Measure(service, name, request, [&] {
    const auto indices = service.Get<int64_t>("out.indices");
    for (int64_t v = vectors - 1; v >= 0; v -= vectors / 8 + 1) {
      const int64_t* best = &indices[v * k];
      const auto before = [own = &values[v * length]](int64_t a, int64_t b) {
        return own[a] > own[b] || (own[a] == own[b] && a < b);
      };
      int64_t ahead = 0;
      for (int64_t i = 0; i < length; ++i) ahead += before(i, best[k - 1]) ? 1 : 0;
      const auto out_of_order = [&](int64_t a, int64_t b) { return !before(a, b); };
      if (ahead != k - 1 || std::adjacent_find(best, best + k, out_of_order) != best + k)
        return false;
    }
    return true;
  });
}

void ScoreFeatures(BenchClient& service) {
  constexpr int64_t kSamples = 30'000;
  constexpr int64_t kColumns = 9216;
  constexpr int64_t kFeatures = 10'000;
  constexpr int64_t kSide = 5;
  const std::string name = "score_features";
  if (!Wanted(name)) return;
  const auto samples = Uniform<uint8_t>(kSamples * kColumns, 256, 1);
  const auto high = Uniform<int64_t>(kFeatures * kSide, kColumns, 2);
  const auto low = Uniform<int64_t>(kFeatures * kSide, kColumns, 3);
  const auto labels = Uniform<uint8_t>(kSamples, 2, 4);
  const auto weights = Uniform<float>(kSamples, 1, 5);
  v1::ScoreFeaturesRequest request;
  *request.mutable_samples() = service.Put("samples", DType::kUint8, {kSamples, kColumns}, samples);
  *request.mutable_labels() = service.Put("labels", DType::kUint8, {kSamples}, labels);
  // As in boosting, the features and the weights are new in each call.
  request.mutable_weights()->mutable_floats()->Assign(weights.begin(), weights.end());
  for (const auto& [tensor, side] :
       {std::pair{request.mutable_high(), &high}, {request.mutable_low(), &low}}) {
    tensor->add_shape(kFeatures);
    tensor->add_shape(kSide);
    tensor->mutable_ints()->Assign(side->begin(), side->end());
  }
  Store({"errors"}, *request.mutable_output());
  Measure(service, name, request, [&] {
    const auto errors = service.Get<float>("out.errors");
    for (int64_t f = 0; f < kFeatures; f += 1111) {
      double expected = 0;
      for (int64_t row = 0; row < kSamples; ++row) {
        uint8_t least = 255;
        uint8_t greatest = 0;
        for (int64_t i = f * kSide; i < (f + 1) * kSide; ++i) {
          least = std::min(least, samples[row * kColumns + high[i]]);
          greatest = std::max(greatest, samples[row * kColumns + low[i]]);
        }
        if ((least > greatest) != (labels[row] > 0)) expected += weights[row];
      }
      if (!(std::abs(errors[f] - expected) <= 2e-6 * expected)) return false;
    }
    return true;
  });
}

void RunCases() {
  BenchClient service(
      {.backend = absl::GetFlag(FLAGS_backend), .cpu_threads = absl::GetFlag(FLAGS_threads)});
  ScoreFeatures(service);
  const std::vector<float> values = Uniform<float>(kValues, 1, 1);
  service.Put("values", DType::kFloat32, {kValues}, values);
  for (const auto& [length, k] : {std::pair{16, 2},
                                  {1024, 10},
                                  {4096, 100},
                                  {1 << 20, 10},
                                  {1 << 20, 1000},
                                  {1 << 26, 10},
                                  {1 << 26, 65'536}}) {
    TopK(service, values, length, k);
  }
}

}  // namespace
}  // namespace vecreduce::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  try {
    vecreduce::bench::RunCases();
  } catch (const std::exception& error) {
    std::cerr << "bench-keys: " << error.what() << "\n";
    return 1;
  }
}
