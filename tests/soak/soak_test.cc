// Mixed calls from many callers for a long time, with every reply checked and memory watched.
//
//   VECREDUCE_TEST_BACKEND=cuda build/bin/soak_test --calls=1000000
#include <gtest/gtest.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "server/store/write.h"
#include "tests/soak/own_table.h"
#include "tests/support/random_calls.h"
#include "tests/support/temp_folder.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

ABSL_FLAG(int64_t, calls, 1'000'000, "How many calls to make.");
ABSL_FLAG(int, callers, 16, "Threads that call, each one call at a time.");
ABSL_FLAG(absl::Duration, pause, absl::ZeroDuration(), "What each caller waits between turns.");

namespace vecreduce::test {
namespace {

// One caller in so many keeps its tensor and its table on disk.
constexpr int kDurableEvery = 16;

v1::Tensor Keep(const v1::Tensor& tensor) {
  const std::string name = "fixed" + NewWriteId();
  EXPECT_TRUE(IsOk(soaked->Put(name, tensor)));
  return Named(name);
}

// A call that must always get the bits that it got from the idle server.
using Repeat = std::function<void()>;

template <typename Request>
Repeat RepeatOf(const Request& request) {
  return [expected = Call(request).SerializeAsString(), request] {
    EXPECT_TRUE(Call(request).SerializeAsString() == expected) << request.GetTypeName();
  };
}

std::vector<Repeat> Repeats() {
  RandomCalls calls(/*seed=*/1, {.max_length = 20'000, .place = Keep});
  const v1::Tensor corpus = Keep(Random(DType::kFloat16, {20'000, 64}, 1));
  std::vector<Repeat> repeats;
  for (int i = 0; i < 60; ++i) {
    repeats.push_back(RepeatOf(calls.Next<v1::NormalizeRequest>()));
    repeats.push_back(RepeatOf(calls.Next<v1::ReduceByKeyRequest>()));
    repeats.push_back(RepeatOf(calls.Next<v1::ArgMaxRequest>()));
    repeats.push_back(RepeatOf(calls.Next<v1::SimilarityRequest>()));
    repeats.push_back(RepeatOf(calls.Next<v1::ReduceRequest>()));
    if (i % 4 == 0) repeats.push_back(RepeatOf(calls.Next<v1::ClusterRequest>()));
    if (i % 4 == 0) repeats.push_back(RepeatOf(calls.Next<v1::ScoreFeaturesRequest>()));
    v1::SimilarityRequest search;
    *search.mutable_queries() = Random(DType::kFloat32, {1 + (i % 3), 64}, i);
    *search.mutable_corpus() = corpus;
    search.set_top_k(1 + i);
    repeats.push_back(RepeatOf(search));
  }
  return repeats;
}

// One caller's own tensor, and what it should hold. Its values are small integers, so that every
// answer about it is exact.
class OwnTensor {
 public:
  OwnTensor(int caller, bool durable)
      : name_(absl::StrFormat("soak%d", caller)), durable_(durable), random_(caller) {}

  void ChangeAndCheck() {
    Change();
    CheckStoredSums();
    CheckSearch();
  }

 private:
  static constexpr int64_t kWidth = 16;

  int64_t rows() const { return std::ssize(values_) / kWidth; }

  std::vector<double> NewRows(int64_t count) {
    const std::vector<int64_t> values = RandomInts(count * kWidth, -9, 10, random_());
    return {values.begin(), values.end()};
  }

  void Change() {
    v1::PutRequest put;
    put.set_name(name_);
    put.set_persist(durable_);
    put.set_write_id(NewWriteId());
    const bool overwrite = rows() > 0 && random_() % 3 == 0;
    const std::vector<double> block = NewRows(overwrite ? 1 : 1 + (random_() % 200));
    *put.mutable_rows() = Raw(DType::kFloat32, {std::ssize(block) / kWidth, kWidth}, block);
    if (overwrite) {
      const auto row = static_cast<int64_t>(random_() % rows());
      *put.mutable_at_rows() = Ints({row});
      std::ranges::copy(block, values_.begin() + (row * kWidth));
    } else if (rows() < 1500) {
      put.set_append(true);
      values_.insert(values_.end(), block.begin(), block.end());
    } else {
      v1::DeleteRequest drop;
      drop.set_name(name_);
      if (random_() % 2 == 0) Call(drop);
      values_ = block;
    }
    const absl::StatusOr<v1::PutResponse> reply = soaked->Put({put});
    ASSERT_TRUE(IsOk(reply));
    EXPECT_EQ(reply->info().shape(0), rows());
    ++replies_checked;
  }

  std::vector<double> DotsWith(const std::vector<double>& query) const {
    std::vector<double> dots;
    for (auto row = values_.begin(); row != values_.end(); row += kWidth) {
      dots.push_back(std::inner_product(query.begin(), query.end(), row, 0.0));
    }
    return dots;
  }

  void CheckStoredSums() const {
    v1::ReduceRequest sum;
    *sum.mutable_input() = Named(name_);
    (*sum.mutable_output()->mutable_store())["values"] = name_ + ".sums";
    EXPECT_EQ(Call(sum).values().name(), name_ + ".sums");
    v1::GetRequest get;
    get.set_name(name_ + ".sums");
    const auto blocks = soaked->Get(get);
    ASSERT_TRUE(IsOk(blocks));
    EXPECT_TRUE(Near(blocks->at(0).rows(), DotsWith(std::vector(kWidth, 1.0))));
    ++replies_checked;
  }

  void CheckSearch() {
    const std::vector<double> query = NewRows(1);
    v1::SimilarityRequest search;
    *search.mutable_queries() = Raw(DType::kFloat32, {kWidth}, query);
    *search.mutable_corpus() = Named(name_);
    search.set_metric(v1::METRIC_DOT);
    search.set_top_k(1);
    const v1::SimilarityResponse found = Call(search);
    const std::vector<double> dots = DotsWith(query);
    const auto best = std::ranges::max_element(dots);
    EXPECT_TRUE(Near(found.scores(), {*best}));
    EXPECT_EQ(ToInts(found.indices()), std::vector<int64_t>{best - dots.begin()});
  }

  const std::string name_;
  const bool durable_;
  std::mt19937_64 random_;
  std::vector<double> values_;
};

struct Memory {
  double host_mib;    // of this process, callers included
  double heap_mib;    // the part that is allocated, which tells a leak from fragmentation
  double pinned_mib;  // the part in the pinned pool
  double device_mib;  // the device pool and the resident tensors
};

Memory MemoryNow() {
  double size_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> size_pages >> resident_pages;
  TestServer& server = *soaked;
  const double device_bytes = server.Metric("vecreduce_pool_bytes", "pool=\"device\"") +
                              server.Metric("vecreduce_resident_bytes");
  const struct mallinfo2 heap = mallinfo2();
  return {.host_mib = resident_pages * static_cast<double>(sysconf(_SC_PAGE_SIZE)) / (1 << 20),
          .heap_mib = static_cast<double>(heap.uordblks + heap.hblkhd) / (1 << 20),
          .pinned_mib = server.Metric("vecreduce_pool_bytes", "pool=\"pinned\"") / (1 << 20),
          .device_mib = device_bytes / (1 << 20)};
}

Memory Report(const std::string& when) {
  const Memory memory = MemoryNow();
  std::cout << absl::StrFormat("%s: host %.1f MiB (heap %.1f, pinned %.1f), device %.1f MiB\n",
                               when, memory.host_mib, memory.heap_mib, memory.pinned_mib,
                               memory.device_mib)
            << std::flush;
  return memory;
}

// The server remembers so many writes to memory, and then forgets one for each that it adds.
void FillReceipts() {
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) {
    thread = std::jthread([count = store::kMaxReceipts / std::ssize(threads)] {
      v1::DeleteRequest request;
      request.set_name("absent");
      for (int64_t i = 0; i < count && !testing::Test::HasFailure(); ++i) {
        request.set_write_id(NewWriteId());
        Call(request);
      }
    });
  }
}

TEST(SoakTest, NoWrongAnswerAndFlatMemory) {
  const TempFolder folder;
  ServerOptions options = TestServer::DefaultOptions();
  options.data_dir = folder.path();
  options.rpc_threads = 0;  // each has a heap, so have as many as a real server
  TestServer server(options);
  soaked = &server;
  const std::vector<Repeat> repeats = Repeats();
  const int64_t calls = absl::GetFlag(FLAGS_calls);
  const bool long_enough = calls >= 300'000;
  if (long_enough) {
    Report("at the start");
    FillReceipts();
    Report("with all the receipts that it keeps");
  }

  replies_checked = 0;
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < absl::GetFlag(FLAGS_callers); ++caller) {
    callers.emplace_back([&repeats, caller](const std::stop_token& stop) {
      std::mt19937 random(caller);
      OwnTensor tensor(caller, caller % kDurableEvery == 0);
      OwnTable table(caller, caller % kDurableEvery == 0);
      while (!stop.stop_requested() && !HasFailure()) {
        if (const auto choice = random() % 20; choice < 3) {
          choice == 0 ? tensor.ChangeAndCheck() : table.ChangeAndCheck();
        } else {
          repeats[random() % repeats.size()]();
        }
        absl::SleepFor(absl::GetFlag(FLAGS_pause));
      }
    });
  }

  constexpr int kSamples = 10;
  std::vector<Memory> samples;
  for (int i = 1; i <= kSamples && !HasFailure(); ++i) {
    while (replies_checked < calls * i / kSamples && !HasFailure()) {
      absl::SleepFor(absl::Milliseconds(10));
    }
    samples.push_back(Report(absl::StrFormat("%d calls", calls * i / kSamples)));
  }
  callers.clear();
  ASSERT_FALSE(HasFailure());
  if (!long_enough) {
    std::cout << "Skipped the check for flat memory, which needs --calls=300000 or more.\n";
    return;
  }
  // The pools and the heaps find their size in the first half. The process swings by some MiB as
  // its heaps are trimmed, so peaks are compared.
  const auto growth = [&](double Memory::* part) {
    const auto middle = samples.begin() + (kSamples / 2);
    return (*std::ranges::max_element(middle, samples.end(), {}, part)).*part -
           (*std::ranges::max_element(samples.begin(), middle, {}, part)).*part;
  };
  EXPECT_LE(growth(&Memory::host_mib), 16);
  EXPECT_LE(growth(&Memory::heap_mib), 8);
  EXPECT_LE(growth(&Memory::device_mib), 8);
}

}  // namespace
}  // namespace vecreduce::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  absl::ParseCommandLine(argc, argv);
  return RUN_ALL_TESTS();
}
