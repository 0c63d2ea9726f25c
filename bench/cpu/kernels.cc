// Times one job on the CPU backend's kernels, for bench/cpu/run.py, which makes the input and
// checks the output. Files hold raw FLOAT32 or INT64 elements. Prints the best time in seconds.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "kernels/core/cpu/context.h"
#include "kernels/reduce/segmented.h"
#include "server/device/device.h"
#include "server/device/workspace.h"

ABSL_FLAG(std::string, job, "sum", "normalize, argmax or sum");
ABSL_FLAG(std::string, folder, ".", "holds `input` and, if needed, `offsets`");
ABSL_FLAG(int64_t, length, 0, "of each vector; 0 reads `offsets`");
ABSL_FLAG(int64_t, inner, 1, "columns, to fold down them");
ABSL_FLAG(int, repeats, 10, "times to run it");

namespace vecreduce {
namespace {

using device::Workspace;

std::filesystem::path PathOf(const char* name) {
  return std::filesystem::path(absl::GetFlag(FLAGS_folder)) / name;
}

template <typename T>
std::span<T> Allocate(Workspace& memory, int64_t count) {
  return {memory.Scratch<T>(count), static_cast<size_t>(count)};
}

template <typename T>
std::span<T> Read(Workspace& memory, const char* name) {
  const auto elements = Allocate<T>(memory, std::filesystem::file_size(PathOf(name)) / sizeof(T));
  std::ifstream(PathOf(name), std::ios::binary)
      .read(reinterpret_cast<char*>(elements.data()), std::ssize(std::as_bytes(elements)));
  return elements;
}

template <typename T>
void Write(const char* name, std::span<T> elements) {
  std::ofstream(PathOf(name), std::ios::binary)
      .write(reinterpret_cast<const char*>(elements.data()), std::ssize(std::as_bytes(elements)));
}

template <typename Args>
double BestSeconds(Workspace& workspace, const Args& args) {
  kernels::cpu::ThreadPool threads(1);
  kernels::cpu::Context context{workspace, threads};
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int i = 0; i < absl::GetFlag(FLAGS_repeats); ++i) {
    const Workspace::ScratchScope scope(workspace);
    const auto start = std::chrono::steady_clock::now();
    Launch(args, context);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

double TimeFold(Workspace& workspace, kernels::Fold fold) {
  const std::span input = Read<float>(workspace, "input");
  kernels::SegmentedTask task{.fold = fold,
                              .input = input.data(),
                              .rows = std::ssize(input) / absl::GetFlag(FLAGS_inner),
                              .inner = absl::GetFlag(FLAGS_inner),
                              .length = absl::GetFlag(FLAGS_length)};
  if (task.length > 0) {
    task.segments = task.rows / task.length;
  } else {
    const std::span offsets = Read<int64_t>(workspace, "offsets");
    task.offsets = offsets.data();
    task.segments = std::ssize(offsets) - 1;
  }
  const std::span values = Allocate<float>(workspace, task.segments * task.inner);
  const std::span indices = Allocate<int64_t>(workspace, std::ssize(values));
  const std::span normalized = Allocate<float>(workspace, std::ssize(input));
  task.values = values.data();
  task.indices = indices.data();
  if (fold == kernels::Fold::kNormL2) task.normalized = normalized.data();

  const double seconds = BestSeconds(workspace, kernels::Segmented{DType::kFloat32, {&task, 1}});
  if (fold == kernels::Fold::kArgMax) {
    Write("output", indices);
  } else {
    Write("output", task.normalized ? normalized : values);
  }
  return seconds;
}

double TimeJob(Workspace& workspace, const std::string& job) {
  if (job == "normalize") return TimeFold(workspace, kernels::Fold::kNormL2);
  return TimeFold(workspace, job == "argmax" ? kernels::Fold::kArgMax : kernels::Fold::kSum);
}

}  // namespace
}  // namespace vecreduce

int main(int argc, char** argv) {
  namespace device = vecreduce::device;
  absl::ParseCommandLine(argc, argv);
  const auto cpu =
      device::Device::Open({.backend = device::Backend::kCpu, .cpu_threads = 1}).value();
  device::Workspace workspace(*cpu);
  std::printf("%.9f\n", vecreduce::TimeJob(workspace, absl::GetFlag(FLAGS_job)));
}
