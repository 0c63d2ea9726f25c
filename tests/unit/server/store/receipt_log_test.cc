#include "server/store/sqlite/receipt_log.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <string>
#include <vector>

#include "tests/support/temp_folder.h"

namespace vecreduce::store::receipt_log_test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

class ReceiptLogTest : public testing::Test {
 protected:
  // One run of a server, which adds the ids from `first` up to `end`.
  void Serve(int64_t first, int64_t end) {
    ReceiptLog log(folder_.path());
    ASSERT_TRUE(log.Read().ok());
    for (int64_t id = first; id < end; ++id) log.Add({std::to_string(id), "D x;0", {"x"}});
  }

  std::vector<std::string> Ids() {
    const std::vector<Receipt> receipts = ReceiptLog(folder_.path()).Read().value();
    std::vector<std::string> ids;
    ids.reserve(receipts.size());
    for (const Receipt& receipt : receipts) ids.push_back(receipt.id);
    return ids;
  }

  const test::TempFolder folder_;
  const fs::path path_ = fs::path(folder_.path()) / "receipts.log";
};

TEST_F(ReceiptLogTest, ALineThatWasCutShortCostsNoOther) {
  Serve(1, 3);
  fs::resize_file(path_, fs::file_size(path_) - 1);
  Serve(3, 4);
  EXPECT_THAT(Ids(), ElementsAre("1", "3"));
}

TEST_F(ReceiptLogTest, KeepsTheLatestAndForgetsTheOldest) {
  Serve(0, kMaxReceipts);
  Serve(kMaxReceipts, 2 * kMaxReceipts);
  Serve(0, 1);
  const std::vector<std::string> ids = Ids();
  ASSERT_EQ(std::ssize(ids), kMaxReceipts + 1);
  EXPECT_EQ(ids.front(), std::to_string(kMaxReceipts));
  EXPECT_EQ(ids.back(), "0");
}

TEST_F(ReceiptLogTest, WorksAgainAfterAFailure) {
  ReceiptLog log(folder_.path());
  fs::create_directory(path_);
  log.Add({"lost"});
  fs::remove(path_);
  log.Add({"kept"});
  EXPECT_THAT(Ids(), ElementsAre("kept"));
}

}  // namespace
}  // namespace vecreduce::store::receipt_log_test
