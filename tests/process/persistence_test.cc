// --data_dir and --preload_dir, with servers that really die.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <atomic>
#include <csignal>
#include <numeric>
#include <optional>
#include <random>
#include <thread>

#include "tests/support/grpc_calls.h"
#include "tests/support/npy_file.h"
#include "tests/support/server_process.h"
#include "tests/support/temp_folder.h"
#include "tests/support/tensor_service.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::persistence_test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr int64_t kRowBytes = 1000;

// UINT8 rows, or nothing for a missing tensor.
using Contents = std::optional<std::string>;

v1::Tensor RowsOf(const std::string& bytes) {
  v1::Tensor rows;
  rows.set_dtype(v1::DATA_TYPE_UINT8);
  rows.add_shape(std::ssize(bytes) / kRowBytes);
  rows.add_shape(kRowBytes);
  rows.set_data(bytes);
  return rows;
}

absl::Status Persist(const Channel& channel, const v1::PutRequest& request) {
  Context context;
  return PutOne(channel, context, request);
}

Contents Download(const Channel& channel, const std::string& name) {
  Context context;
  const auto stream = v1::TensorService::NewStub(channel)->Get(&context, GetOf(name));
  std::string bytes;
  for (v1::GetResponse block; stream->Read(&block);) bytes += block.rows().data();
  const absl::Status status = ToAbsl(stream->Finish());
  if (absl::IsNotFound(status)) return std::nullopt;
  EXPECT_TRUE(IsOk(status));
  return bytes;
}

// Changes one tensor at random, and knows the two things that it may be after a crash.
class Scribe {
 public:
  explicit Scribe(int number) : name_("tensor" + std::to_string(number)), random_(number) {}

  void WriteUntilFailure(const Channel& channel, std::atomic<int>& writes) {
    absl::Status status;
    while ((status = WriteOnce(channel)).ok()) {
      acknowledged_ = attempted_;
      ++writes;
    }
    EXPECT_EQ(status.code(), absl::StatusCode::kUnavailable) << status;
  }

  void Recover(const Channel& channel) {
    const Contents found = Download(channel, name_);
    EXPECT_TRUE(found == acknowledged_ || found == attempted_)
        << name_ << " has " << found.value_or("").size() << " bytes, and is neither the "
        << acknowledged_.value_or("").size() << " acknowledged nor the "
        << attempted_.value_or("").size() << " attempted";
    acknowledged_ = attempted_ = found;
  }

 private:
  std::string NewRows(size_t count) {
    std::string rows;
    for (size_t i = 0; i < count; ++i) rows.append(kRowBytes, static_cast<char>(random_()));
    return rows;
  }

  absl::Status WriteOnce(const Channel& channel) {
    const unsigned choice = random_() % 20;
    if (!attempted_ || choice < 2) {
      attempted_ = NewRows(50 + random_() % 1000);
      return Persist(channel, PutOf(name_, RowsOf(*attempted_)));
    }
    if (choice == 2) {
      attempted_.reset();
      Context context;
      v1::DeleteResponse response;
      return ToAbsl(
          v1::TensorService::NewStub(channel)->Delete(&context, DeleteOf(name_), &response));
    }
    const std::string rows = NewRows(1 + random_() % 50);
    if (choice < 11) {
      *attempted_ += rows;
      return Persist(channel, AppendOf(name_, RowsOf(rows)));
    }
    std::vector<int64_t> at(attempted_->size() / kRowBytes);
    std::iota(at.begin(), at.end(), 0);
    std::shuffle(at.begin(), at.end(), random_);
    at.resize(rows.size() / kRowBytes);
    for (size_t i = 0; i < at.size(); ++i) {
      attempted_->replace(at[i] * kRowBytes, kRowBytes, rows, i * kRowBytes, kRowBytes);
    }
    return Persist(channel, OverwriteOf(name_, at, RowsOf(rows)));
  }

  std::string name_;
  std::mt19937 random_;
  Contents acknowledged_;
  Contents attempted_;
};

class Persistence : public testing::Test {
 protected:
  // Leaves the tensor "x" in the folder.
  void Populate() {
    ServerProcess server(flags_);
    ASSERT_TRUE(IsOk(Persist(Connect(server.address()), PutOf("x", RowsOf(rows_)))));
    ASSERT_EQ(server.Stop(), 0);
  }

  void ExpectNoStart(const std::string& words) {
    const std::string before = folder_.Read("tensors.db");
    ServerProcess server(flags_);
    EXPECT_GT(server.Wait(), 0);
    EXPECT_THAT(server.output(), AllOf(HasSubstr(folder_.path()), HasSubstr(words)));
    EXPECT_TRUE(folder_.Read("tensors.db") == before);
  }

  const TempFolder folder_;
  const std::vector<std::string> flags_ = {"--data_dir=" + folder_.path()};
  const std::string rows_ = std::string(20 * kRowBytes, 'r');
};

TEST_F(Persistence, FiftyKillsDuringWritesLoseNoAcknowledgedRow) {
  constexpr int kKills = 50;
  std::vector<Scribe> scribes = {Scribe(1), Scribe(2), Scribe(3)};
  std::mt19937 random(4);
  int torn_commits = 0;
  for (int round = 0; round <= kKills && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    ServerProcess server(flags_);
    ASSERT_TRUE(server.Running());
    const Channel channel = Connect(server.address());
    for (Scribe& scribe : scribes) scribe.Recover(channel);
    if (round == kKills) break;

    std::atomic<int> writes = 0;
    std::vector<std::thread> threads;
    for (Scribe& scribe : scribes) {
      threads.emplace_back([&] { scribe.WriteUntilFailure(channel, writes); });
    }
    EXPECT_TRUE(Eventually([&] { return writes >= 3; }));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 10'000));
    server.Signal(SIGKILL);
    EXPECT_EQ(server.Wait(), -SIGKILL);
    for (std::thread& thread : threads) thread.join();
    // A journal's header is zero unless there is something to roll back.
    torn_commits += folder_.Read("tensors.db-journal")[0] != 0 ? 1 : 0;
  }
  RecordProperty("kills_within_a_commit", torn_commits);
}

TEST_F(Persistence, ACancelledPutLeavesTheOldTensor) {
  Populate();
  ServerProcess server(flags_);
  const Channel channel = Connect(server.address());
  const double bytes = server.Metric("vecreduce_resident_bytes");
  for (const v1::PutRequest& request :
       {PutOf("x", RowsOf(std::string(kRowBytes, 'n'))),
        AppendOf("x", RowsOf(std::string(kRowBytes, 'n'))),
        OverwriteOf("x", {0}, RowsOf(std::string(kRowBytes, 'n')))}) {
    Context context;
    v1::PutResponse response;
    const auto stream = v1::TensorService::NewStub(channel)->Put(&context, &response);
    ASSERT_TRUE(stream->Write(request));
    ASSERT_TRUE(Eventually([&] { return server.Metric("vecreduce_resident_bytes") > bytes; }));
    context.TryCancel();
    EXPECT_EQ(stream->Finish().error_code(), grpc::CANCELLED);
    ASSERT_TRUE(Eventually([&] { return server.Metric("vecreduce_resident_bytes") == bytes; }));
    EXPECT_TRUE(Download(channel, "x") == rows_);
  }
}

TEST_F(Persistence, AFullDiskFailsThePutAndNotTheServer) {
  Populate();
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small{200 * kRowBytes, usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  ServerProcess limited(flags_);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);

  const Channel channel = Connect(limited.address());
  EXPECT_TRUE(Fails(Persist(channel, AppendOf("x", RowsOf(std::string(300 * kRowBytes, 'n')))),
                    absl::StatusCode::kResourceExhausted, {"disk is full", "--data_dir"}));
  EXPECT_TRUE(IsOk(Persist(channel, AppendOf("x", RowsOf(rows_)))));
  EXPECT_TRUE(Download(channel, "x") == rows_ + rows_);
  limited.Signal(SIGKILL);
  limited.Wait();

  ServerProcess server(flags_);
  EXPECT_TRUE(Download(Connect(server.address()), "x") == rows_ + rows_);
}

TEST_F(Persistence, ASecondServerIsRefused) {
  Populate();
  ServerProcess first(flags_);
  ExpectNoStart("in use by another server");
  EXPECT_TRUE(IsOk(Persist(Connect(first.address()), AppendOf("x", RowsOf(rows_)))));
}

TEST_F(Persistence, ADamagedOrNewerFileStopsTheStartAndIsLeftAlone) {
  Populate();
  const std::string sound = folder_.Read("tensors.db");
  std::string bytes = sound;
  bytes[bytes.rfind("rrrr")] = 's';  // the first may be a leftover in a page's unused part
  folder_.Write("tensors.db", bytes);
  ExpectNoStart("the tensor x fails its checksum");

  constexpr size_t kLowByteOfUserVersion = 63;
  bytes = sound;
  bytes[kLowByteOfUserVersion] = 4;
  folder_.Write("tensors.db", bytes);
  ExpectNoStart("format version 4");
}

TEST(Preload, ReplicasShareAFolderAndABadFileStopsTheStart) {
  const TempFolder folder;
  const std::vector<std::string> flags = {"--preload_dir=" + folder.path()};
  folder.Write("docs.npy", NpyFile("|u1", "(2, 3)", "adbecf", /*fortran_order=*/true));
  ServerProcess first(flags);
  ServerProcess second(flags);
  for (const ServerProcess* replica : {&first, &second}) {
    const Channel channel = Connect(replica->address());
    EXPECT_TRUE(Fails(PutOne(channel, "docs", Floats({1})), absl::StatusCode::kFailedPrecondition,
                      {"read-only"}));
    EXPECT_EQ(Download(channel, "docs"), "abcdef");
  }

  folder.Write("bad.npy", NpyFile("<f4", "(2,)", "1234"));
  ServerProcess third(flags);
  EXPECT_GT(third.Wait(), 0);
  EXPECT_THAT(third.output(), AllOf(HasSubstr(folder.PathOf("bad.npy")), HasSubstr("cut short")));
}

}  // namespace
}  // namespace vecreduce::test::persistence_test
