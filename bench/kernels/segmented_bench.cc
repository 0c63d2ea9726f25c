// Times the CUDA segmented kernel, CUB and a plain copy, and prints a line of JSON for each case.
#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <ranges>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "bench/kernels/device_helpers.h"
#include "kernels/core/cuda/context.h"
#include "kernels/select/select.h"
#include "server/device/device.h"
#include "server/device/workspace.h"

ABSL_FLAG(std::vector<std::string>, only, {}, "Run the cases whose names contain one of these");
ABSL_FLAG(int, repeats, 15, "Timed runs of each case; the median counts");

namespace vecreduce::bench {
namespace {

using kernels::Fold;
using kernels::SegmentedTask;

constexpr int64_t kGiB = int64_t{1} << 30;
constexpr int64_t kPareto = 0;  // as a length

// `segments` by `inner` vectors of `length`.
struct Case {
  std::string name;
  Fold fold;
  DType dtype;
  int64_t length;
  int64_t segments;
  int64_t inner = 1;
  bool weighted = false;  // with weights of 1 along the vectors
  int64_t k = 0;          // if not 0, the k best are selected in place of a fold
};

std::vector<Case> Cases() {
  std::vector<Case> cases;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    for (const auto& [op, fold] :
         {std::pair{"normalize", Fold::kNormL2}, {"argmax", Fold::kArgMax}, {"sum", Fold::kSum}}) {
      const std::string name = absl::StrCat(op, "/", NameOf(dtype), "/");
      for (const int64_t length : {4, 25, 128, 400, 769, 4096, 65'536, 1 << 24}) {
        cases.push_back(
            {absl::StrCat(name, length), fold, dtype, length, kGiB / SizeOf(dtype) / length});
      }
      cases.push_back({name + "pareto", fold, dtype, kPareto, 0});
    }
  }
  for (const DType dtype : {DType::kFloat16, DType::kFloat64, DType::kInt8, DType::kInt64}) {
    for (const auto& [op, fold] :
         {std::pair{"sum", Fold::kSum}, {"max", Fold::kMax}, {"var", Fold::kVariance}}) {
      const std::string name = absl::StrCat("dtypes/", op, "/", NameOf(dtype), "/");
      const int64_t rows = kGiB / SizeOf(dtype) / 769;
      cases.push_back({name + "axis0", fold, dtype, rows, 1, 769});
      cases.push_back({name + "axis1", fold, dtype, 769, rows});
    }
  }
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    const std::string name = absl::StrCat("weighted/", NameOf(dtype), "/");
    cases.push_back({name + "2048x128x768/axis1", Fold::kSum, dtype, 128, 2048, 768, true});
    cases.push_back({name + "262144x768/axis1", Fold::kSum, dtype, 768, 262'144, 1, true});
  }
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    for (const auto& [rows, length, k] : std::initializer_list<std::array<int64_t, 3>>{
             {1'600'000, 118, 59},   {1'600'000, 118, 1},    {4'000'000, 16, 4},
             {500'000, 256, 8},      {100'000, 1000, 1},     {100'000, 1000, 10},
             {100'000, 1000, 100},   {100'000, 1000, 500},   {10'000, 10'000, 32},
             {10'000, 10'000, 256},  {1000, 100'000, 1000},  {1, 1 << 26, 1},
             {1, 1 << 26, 10},       {1, 1 << 26, 100},      {1, 1 << 26, 1000},
             {1, 1 << 26, 16'000},   {1, 1 << 20, 1000},     {1000, 20'000, 4096},
             {1000, 20'000, 16'000}, {100, 1'000'000, 4096}, {100, 1'000'000, 16'000},
             {4, 1'000'000, 4096},   {4, 1'000'000, 16'000}, {4, 1'000'000, 100'000}}) {
      cases.push_back({absl::StrCat("top/", NameOf(dtype), "/", k, "of", rows, "x", length),
                       Fold::kArgMax, dtype, length, std::min(rows, kGiB / SizeOf(dtype) / length),
                       1, false, k});
    }
  }
  // Row-major matrices. A column-major one is the same bytes with the axes exchanged.
  const auto add_matrix = [&](const char* op, Fold fold, int64_t rows, int64_t columns) {
    const std::string name = absl::StrCat("matrix/", op, "/", rows, "x", columns, "/");
    cases.push_back({name + "axis0", fold, DType::kFloat32, rows, 1, columns});
    cases.push_back({name + "axis1", fold, DType::kFloat32, columns, rows});
    cases.push_back({name + "all", fold, DType::kFloat32, rows * columns, 1});
  };
  add_matrix("sum", Fold::kSum, 16'384, 16'384);
  add_matrix("max", Fold::kMax, 16'384, 16'384);
  add_matrix("var", Fold::kVariance, 16'384, 16'384);
  add_matrix("sum", Fold::kSum, 1 << 25, 8);
  for (const int rows : {1, 2, 7, 42, 666, 2048}) {
    for (const int columns : {1, 2, 7, 42, 666, 2048}) add_matrix("sum", Fold::kSum, rows, columns);
  }
  return cases;
}

DType AccumulatorOf(Fold fold, DType dtype) {
  if (IsFloat(dtype)) return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  return fold == Fold::kVariance ? DType::kFloat64 : DType::kInt64;
}

// Lengths from 8 to 2^24 with alpha 1, or all of one length.
std::vector<int64_t> Offsets(int64_t rows, int64_t length) {
  std::mt19937_64 random(1);
  std::uniform_real_distribution<double> uniform(0x1p-21, 1);
  std::vector<int64_t> offsets{0};
  while (offsets.back() < rows) {
    const int64_t next = length == kPareto ? static_cast<int64_t>(8 / uniform(random)) : length;
    offsets.push_back(std::min(rows, offsets.back() + next));
  }
  return offsets;
}

class Bench {
 public:
  explicit Bench(device::Device& device)
      : workspace_(device),
        stream_(workspace_.cuda_context().stream),
        input_(device.device_pool().Take(kGiB)),
        output_(device.device_pool().Take(kGiB)) {
    FillElements(input_.data(), DType::kFloat32, kGiB / 4, stream_);
    const auto copy = [&] {
      cudaMemcpyAsync(output_.data(), input_.data(), kGiB, cudaMemcpyDeviceToDevice, stream_);
    };
    Report("copy", device.name(), MedianSeconds(copy, false), 2 * kGiB);
  }

  void Run(const Case& c) {
    if (c.k > 0) return RunSelect(c);
    const int size = SizeOf(c.dtype);
    SegmentedTask task{.fold = c.fold,
                       .input = input_.data(),
                       .dtype = c.dtype,
                       .rows = c.length == kPareto ? kGiB / size : c.segments * c.length,
                       .inner = c.inner,
                       .segments = c.segments,
                       .length = c.length};
    const bool with_cub = absl::StartsWith(c.name, "sum/FLOAT32");
    std::vector<int64_t> offsets;
    if (c.length == kPareto || with_cub) offsets = Offsets(task.rows, c.length);
    const int64_t* device_offsets = offsets.empty() ? nullptr : workspace_.Upload(offsets);
    if (c.length == kPareto) {
      task.offsets = device_offsets;
      task.segments = std::ssize(offsets) - 1;
    }
    const int64_t vectors = task.segments * task.inner;
    const int64_t elements = task.rows * task.inner;
    const DType accumulator = AccumulatorOf(c.fold, c.dtype);
    task.values = workspace_.ScratchBytes(vectors * SizeOf(accumulator));
    if (c.fold == Fold::kArgMax) task.indices = workspace_.Scratch<int64_t>(vectors);
    task.overflow = workspace_.ZeroedScratch<int32_t>(1);
    if (c.fold == Fold::kNormL2) task.normalized = output_.data();
    if (c.weighted) {
      const bool rows = c.inner > 1;
      task.weights = workspace_.Upload(std::vector<float>(rows ? task.rows : c.length, 1));
      task.weights_layout =
          rows ? SegmentedTask::Weights::kPerRow : SegmentedTask::Weights::kPerPosition;
    }
    FillElements(input_.data(), c.dtype, elements, stream_);

    // Each input read once and each output written once.
    const int64_t bytes = elements * size * (task.normalized != nullptr ? 2 : 1) +
                          vectors * (SizeOf(accumulator) + (task.indices != nullptr ? 8 : 0)) +
                          (task.offsets != nullptr ? vectors * 8 : 0);
    const auto measure = [&](const char* who, absl::FunctionRef<void()> launch) {
      workspace_.Fill(task.values, 0xff, vectors * SizeOf(accumulator));
      launch();
      for (const int64_t vector : {int64_t{0}, vectors / 3, vectors - 1}) {
        if (!IsRight(task, offsets, vector)) {
          throw std::runtime_error(absl::StrCat(c.name, ": ", who, " is wrong at ", vector));
        }
      }
      const uint32_t digest = Digest(task.values, vectors * SizeOf(accumulator));
      Report(c.name, who, MedianSeconds(launch, bytes < kGiB / 2), bytes, digest);
    };
    measure("vecreduce", [&] {
      const device::Workspace::ScratchScope scope(workspace_);
      workspace_.Launch(kernels::Segmented{accumulator, {&task, 1}});
    });
    if (with_cub) {
      task.offsets = device_offsets;
      measure("cub", [&] { CubSegmentedSum(task, output_.data(), kGiB, stream_); });
    }
    workspace_.Reset();
  }

 private:
  void RunSelect(const Case& c) {
    const int64_t results = c.segments * c.k;
    const kernels::SelectTask task{.input = input_.data(),
                                   .elements = c.segments * c.length,
                                   .vectors = c.segments,
                                   .length = c.length,
                                   .k = c.k,
                                   .values = workspace_.ScratchBytes(results * SizeOf(c.dtype)),
                                   .indices = workspace_.ZeroedScratch<int64_t>(results)};
    FillElements(input_.data(), c.dtype, task.elements, stream_);
    const int64_t bytes = task.elements * SizeOf(c.dtype) + results * (SizeOf(c.dtype) + 8);
    const double seconds = MedianSeconds(
        [&] {
          const device::Workspace::ScratchScope scope(workspace_);
          workspace_.Launch(kernels::Select{c.dtype, {&task, 1}});
        },
        bytes < kGiB / 2);

    // The last vector, against a heap.
    const auto got = workspace_.Read(task.indices + results - c.k, c.k);
    workspace_.Wait();
    std::vector<std::pair<float, int64_t>> best(c.k);
    std::ranges::partial_sort_copy(
        std::views::iota(int64_t{0}, c.length) | std::views::transform([&](int64_t i) {
          return std::pair(-Element<float>(task.elements - c.length + i), i);
        }),
        best);
    if (!std::ranges::equal(got, best | std::views::values)) {
      throw std::runtime_error(absl::StrCat(c.name, " is wrong"));
    }
    Report(c.name, "vecreduce", seconds, bytes, Digest(task.indices, 8 * results));
    workspace_.Reset();
  }

  // Small inputs would stay in the L2 cache, so it is overwritten before each run.
  double MedianSeconds(absl::FunctionRef<void()> launch, bool clear_cache) {
    std::vector<std::array<cudaEvent_t, 2>> events(absl::GetFlag(FLAGS_repeats));
    launch();
    for (auto& [start, stop] : events) {
      cudaEventCreate(&start);
      cudaEventCreate(&stop);
      if (clear_cache) cudaMemsetAsync(output_.data(), 0, kGiB / 4, stream_);
      cudaEventRecord(start, stream_);
      launch();
      cudaEventRecord(stop, stream_);
    }
    workspace_.Wait();
    std::vector<float> milliseconds;
    for (const auto& [start, stop] : events) {
      cudaEventElapsedTime(&milliseconds.emplace_back(), start, stop);
      cudaEventDestroy(start);
      cudaEventDestroy(stop);
    }
    std::ranges::sort(milliseconds);
    return milliseconds[milliseconds.size() / 2] / 1e3;
  }

  double Fetch(const void* array, DType dtype, int64_t index) {
    return VisitDType(dtype, [&]<typename T>(T) {
      const auto value = workspace_.Read(static_cast<const T*>(array) + index, 1);
      workspace_.Wait();
      return Cast<double>(value[0]);
    });
  }

  // Of the first results, to show whether a change has moved a bit.
  uint32_t Digest(const void* results, int64_t bytes) {
    const auto first =
        workspace_.Read(static_cast<const char*>(results), std::min<int64_t>(bytes, 1 << 20));
    workspace_.Wait();
    return std::hash<std::string_view>()({first.data(), first.size()});
  }

  // Compares one vector's results with a float64 loop.
  bool IsRight(const SegmentedTask& task, const std::vector<int64_t>& offsets, int64_t vector) {
    const int64_t segment = vector / task.inner;
    const int64_t begin = offsets.empty() ? segment * task.length : offsets[segment];
    const int64_t end = offsets.empty() ? begin + task.length : offsets[segment + 1];
    const auto at = [&](int64_t row) {
      return VisitDType(task.dtype, [&]<typename T>(T) {
        return Cast<double>(Element<T>(row * task.inner + vector % task.inner));
      });
    };
    double sum = 0;
    double squares = 0;
    double most = at(begin);
    int64_t best = 0;
    for (int64_t row = begin; row < end; ++row) {
      const double x = at(row);
      sum += x;
      squares += x * x;
      if (x > most) best = row - begin;
      most = std::max(most, x);
    }
    const auto n = static_cast<double>(end - begin);
    const double got = Fetch(task.values, AccumulatorOf(task.fold, task.dtype), vector);
    const auto near = [](double a, double b, double scale) { return std::abs(a - b) <= scale; };
    if (task.fold == Fold::kSum) return near(got, sum, 1e-5 * std::sqrt(squares));
    const double variance = (squares - sum * sum / n) / n;
    if (task.fold == Fold::kVariance) return near(got, variance, 3e-6 * variance);
    if (task.fold == Fold::kMax) return got == most;
    if (task.fold == Fold::kArgMax) return Fetch(task.indices, DType::kInt64, vector) == best;
    const double norm = std::sqrt(squares);
    const double last = Fetch(task.normalized, task.dtype, end - 1);
    const bool half = task.dtype == DType::kFloat16;
    return near(got, norm, 2e-6 * norm) && near(last * norm, at(end - 1), half ? 2e-3 : 2e-6);
  }

  static void Report(const std::string& name, const std::string& who, double seconds, int64_t bytes,
                     uint32_t digest = 0) {
    const nlohmann::ordered_json line{
        {"case", name}, {"who", who}, {"seconds", seconds}, {"bytes", bytes}, {"digest", digest}};
    std::cout << line << '\n';
  }

  device::Workspace workspace_;
  cudaStream_t stream_;
  device::PooledBlock input_;
  device::PooledBlock output_;
};

}  // namespace
}  // namespace vecreduce::bench

int main(int argc, char** argv) try {
  absl::ParseCommandLine(argc, argv);
  const auto device = vecreduce::device::Device::Open({vecreduce::device::Backend::kCuda});
  if (!device.ok()) throw std::runtime_error(device.status().ToString());
  vecreduce::bench::Bench bench(**device);
  const std::vector<std::string> only = absl::GetFlag(FLAGS_only);
  for (const auto& c : vecreduce::bench::Cases()) {
    const auto names = [&](const std::string& part) { return absl::StrContains(c.name, part); };
    if (only.empty() || std::ranges::any_of(only, names)) bench.Run(c);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
