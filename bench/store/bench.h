// What the store's benchmarks share. They throw if a step fails or an answer is wrong.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "server/device/device.h"
#include "server/device/workspace.h"
#include "server/service/service.h"
#include "server/store/store.h"
#include "server/store/writer.h"

namespace vecreduce::bench {

using Json = nlohmann::ordered_json;

struct Setup {
  service::Service& service;
  device::Device& device;
  store::Store& store;
  int64_t width;
  bool persist;
};

// The cost of writing 1,000 rows into a corpus of `rows`.
Json MeasureWrites(const Setup& setup, int64_t rows);

// Grows a corpus to `bytes` by appends, and searches it.
Json FillAndSearch(const Setup& setup, int64_t bytes);

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename Work>
double Seconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline std::vector<Float16> RandomRows(int64_t rows, int64_t width, std::mt19937_64& random) {
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<Float16> values(rows * width);
  for (Float16& value : values) value = Float16(uniform(random));
  return values;
}

// Adds `rows` rows to a Put: `block` over and over, crossing to the device once.
inline void AddRepeated(store::Writer& writer, const std::vector<Float16>& block, int64_t rows,
                        int64_t width) {
  Check(
      writer.Add(DType::kFloat16, {rows, width}, [&](device::Workspace& workspace, std::byte* to) {
        const size_t total = rows * width * sizeof(Float16);
        size_t done = std::min(total, block.size() * sizeof(Float16));
        workspace.Copy(to, workspace.Upload(block), done);
        for (; done < total; done *= 2) workspace.Copy(to + done, to, std::min(done, total - done));
        return absl::OkStatus();
      }));
}

}  // namespace vecreduce::bench
