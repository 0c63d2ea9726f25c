#include <sqlite3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <numeric>
#include <random>

#include "tests/support/npy_file.h"
#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::store::store_disk_test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

// Stands between SQLite and the disk. It counts writes, and lets the files of a folder grow only by
// `room` beyond what they hold now.
class Disk {
 public:
  explicit Disk(const std::string& path, int64_t room = INT32_MAX) {
    folder = path;
    capacity = Used() + room;
    written = 0;
    Hook(reinterpret_cast<sqlite3_syscall_ptr>(&Write));
  }
  ~Disk() { Hook(nullptr); }

  static inline int64_t written = 0;

 private:
  // SQLite uses one of the two, depending on how it was built.
  static void Hook(sqlite3_syscall_ptr call) {
    sqlite3_vfs* files = sqlite3_vfs_find(nullptr);
    for (const char* name : {"pwrite", "pwrite64"}) files->xSetSystemCall(files, name, call);
  }

  static int64_t Used() {
    int64_t bytes = 0;
    for (const auto& file : fs::directory_iterator(folder))
      bytes += static_cast<int64_t>(file.file_size());
    return bytes;
  }

  static ssize_t Write(int file, const void* data, size_t bytes, off_t offset) {
    struct stat status{};
    fstat(file, &status);
    const int64_t growth = offset + static_cast<int64_t>(bytes) - status.st_size;
    if (growth > 0 && Used() + growth > capacity) {
      errno = ENOSPC;
      return -1;
    }
    written += static_cast<int64_t>(bytes);
    return pwrite(file, data, bytes, offset);
  }

  static inline std::string folder;
  static inline int64_t capacity = 0;
};

// Elements that are easy to find in a file.
Matrix Marked(int64_t rows, int64_t width, int mark) {
  return Matrix::Filled(rows, width, 1234.567F + static_cast<float>(mark));
}

class StoreDiskTest : public StoreFixture {
 protected:
  StoreDiskTest() { options_.data_dir = folder_.path(); }

  std::string path() const { return folder_.PathOf("tensors.db"); }

  void Execute(const std::string& sql) {
    namespaces_.reset();
    sqlite3* database = nullptr;
    ASSERT_EQ(sqlite3_open(path().c_str(), &database), SQLITE_OK);
    EXPECT_EQ(sqlite3_exec(database, sql.c_str(), nullptr, nullptr, nullptr), SQLITE_OK) << sql;
    sqlite3_close(database);
  }

  void CopyFormat1() {
    namespaces_.reset();
    for (const char* name : {"tensors.db", "tensors.db-journal"}) {
      fs::copy_file(fs::path("tests/data/format1") / name, folder_.PathOf(name),
                    fs::copy_options::overwrite_existing);
    }
  }

  std::string AllFiles() const {
    std::string bytes;
    for (const auto& file : fs::directory_iterator(folder_.path()))
      bytes += folder_.Read(file.path().filename());
    return bytes;
  }

  static bool Holds(const std::string& files, int mark) {
    return files.find(test::BytesOf(Marked(1, 2, mark).values)) != std::string::npos;
  }

  void ExpectRefusedUntouched(StatusCode code, const std::string& words) {
    const std::string before = folder_.Read("tensors.db");
    const absl::Status status = Reopen();
    EXPECT_TRUE(Refused(status, code, words));
    EXPECT_TRUE(Refused(status, code, path()));
    EXPECT_TRUE(folder_.Read("tensors.db") == before);
  }
};

TEST_F(StoreDiskTest, Format1OpensWholeAndLosesItsDeletedRows) {
  CopyFormat1();
  ASSERT_NE(AllFiles().find("SECRET"), std::string::npos);
  Matrix docs = Matrix::Counting(300, 20);
  for (int start = 0; start < 2; ++start) {
    ASSERT_TRUE(Ok(Reopen()));
    EXPECT_EQ(AllFiles().find("SECRET"), std::string::npos);
    ASSERT_EQ(store_->List().size(), 11U);
    for (const TensorInfo& tensor : store_->List()) EXPECT_TRUE(tensor.persistent);
    for (int number = 1; number <= 8; ++number) {
      const Pin pin = store_->Find("dtype" + std::to_string(number));
      ASSERT_EQ(pin->dtype, static_cast<DType>(number));
      EXPECT_EQ(pin->shape, (Shape{3, 5}));
      EXPECT_EQ(pin->number, 1U);
      std::vector<uint8_t> expected(15 * SizeOf(pin->dtype));
      std::iota(expected.begin(), expected.end(), 1);
      EXPECT_EQ(test::BytesOf(Reader(*store_, pin, std::nullopt).Next(3).value()),
                test::BytesOf(expected));
    }
    EXPECT_EQ(store_->Find("empty")->shape, (Shape{0, 4, 2}));
    EXPECT_EQ(Read("replaced"), Matrix::Counting(2, 2));
    EXPECT_EQ(Read("docs"), docs);
    ASSERT_TRUE(Ok(Put({"docs", Verb::kAppend}, Matrix::Filled(1, 20, 7))));
    docs.Append(Matrix::Filled(1, 20, 7));
  }
}

TEST_F(StoreDiskTest, AnUpgradeThatRunsOutOfRoomLosesNothing) {
  for (int64_t room = 0; room < 60'000; room += 12'000) {
    CopyFormat1();
    {
      const Disk disk(folder_.path(), room);
      const absl::Status status = Reopen();
      EXPECT_TRUE(status.ok() || absl::IsResourceExhausted(status)) << status;
      namespaces_.reset();
    }
    ASSERT_TRUE(Ok(Reopen()));
    EXPECT_EQ(Read("docs"), Matrix::Counting(300, 20));
  }
}

TEST_F(StoreDiskTest, ANewerFileIsLeftAlone) {
  Execute("PRAGMA user_version = 4; DROP TABLE tensors; PRAGMA journal_mode = WAL");
  ExpectRefusedUntouched(StatusCode::kFailedPrecondition, "format version 4");
}

TEST_F(StoreDiskTest, DamageToWhatFormat2AddedIsNamed) {
  ASSERT_TRUE(Ok(Put({.name = "x", .columns = {"a", "b"}}, Matrix::Counting(2, 2))));
  ASSERT_TRUE(Ok(Put({"y"}, Matrix::Counting(2, 2))) && Ok(store_->Delete("y", false, "id")));
  namespaces_.reset();
  const std::string sound = folder_.Read("tensors.db");
  for (const char* sql : {"UPDATE tensors SET version = 5", "UPDATE tensors SET columns = 'b\na\n'",
                          "UPDATE receipts SET write_id = 'ie'"}) {
    folder_.Write("tensors.db", sound);
    Execute(sql);
    ExpectRefusedUntouched(StatusCode::kDataLoss, "fails its check");
  }
}

TEST_F(StoreDiskTest, DamagedContentsAreNamed) {
  for (const auto& [sql, words] : std::initializer_list<std::pair<const char*, const char*>>{
           {"UPDATE chunks_1 SET data = zeroblob(60)", "tensor dtype1 fails its checksum"},
           {"UPDATE chunks_1 SET data = NULL", "wrong size"},
           {"DELETE FROM chunks_13 WHERE number = 0", "chunk 0 of the tensor docs is missing"},
           {"DELETE FROM chunks_13 WHERE number = 5", "chunk 5 of the tensor docs is missing"},
           {"INSERT INTO chunks_9 VALUES (0, 0, X'00')", "too many chunks"},
           {"UPDATE tensors SET shape = '5,3' WHERE id = 1", "entry of tensor 1"},
           {"DELETE FROM tensors WHERE id = 5", "lists 10 tensors but holds 11"},
           {"DROP TABLE tensors", "no such table"},
           {"PRAGMA application_id = 7", "not a vecreduce database"}}) {
    SCOPED_TRACE(sql);
    CopyFormat1();
    Execute(sql);
    ExpectRefusedUntouched(StatusCode::kDataLoss, words);
  }
}

TEST_F(StoreDiskTest, ACutOrForeignFileIsLeftAlone) {
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Counting(100, 100))));
  namespaces_.reset();
  const std::string whole = folder_.Read("tensors.db");
  for (const std::string& bytes : {std::string(), whole.substr(0, 50), whole.substr(0, 8192),
                                   whole.substr(0, whole.size() - 100), std::string(5000, 'x')}) {
    SCOPED_TRACE(bytes.size());
    folder_.Write("tensors.db", bytes);
    ExpectRefusedUntouched(StatusCode::kDataLoss, "damaged");
  }
}

TEST_F(StoreDiskTest, AFlippedBitIsNoticedOrHarmless) {
  const Matrix expected = Matrix::Counting(30, 100);
  ASSERT_TRUE(Ok(Put({.name = "x"}, expected)));
  namespaces_.reset();
  const std::string whole = folder_.Read("tensors.db");
  int noticed = 0;
  // Pages keep their headers at the front and their cells at the back.
  for (size_t page = 0; page < whole.size(); page += 4096) {
    for (const size_t within :
         {0, 4, 8, 9, 11, 16, 31, 60, 100, 104, 2000, 4000, 4080, 4088, 4095}) {
      SCOPED_TRACE(page + within);
      std::string bytes = whole;
      bytes[page + within] ^= 4;
      namespaces_.reset();
      folder_.Write("tensors.db", bytes);
      if (Reopen().ok()) {
        ASSERT_EQ(Read("x"), expected);
      } else {
        ++noticed;
        ASSERT_TRUE(folder_.Read("tensors.db") == bytes);
      }
    }
  }
  EXPECT_GT(noticed, 20);
}

TEST_F(StoreDiskTest, AFlippedBitInTheFreeListStopsTheStart) {
  CopyFormat1();
  const std::string sound = folder_.Read("tensors.db");
  // The header has the number of the list's first page, which lists free pages from its byte 8.
  const size_t list = (static_cast<uint8_t>(sound[35]) - 1) * size_t{4096};
  ASSERT_GT(sound[list + 7], 1);
  for (const size_t at : {size_t{35}, size_t{39}, list + 7, list + 11, list + 15}) {
    for (int bit = 0; bit < 8; ++bit) {
      std::string bytes = sound;
      bytes[at] = static_cast<char>(bytes[at] ^ (1 << bit));
      folder_.Write("tensors.db", bytes);
      ExpectRefusedUntouched(StatusCode::kDataLoss, "damaged");
    }
  }
}

TEST_F(StoreDiskTest, TheLongestShapeComesBack) {
  auto writer = Begin({"x"});
  ASSERT_TRUE(Ok(writer->AddSent(DType::kInt8, {kMaxElements, 0}, {})));
  ASSERT_TRUE(Ok(Commit(*writer)));
  writer.reset();  // it must not outlive its store
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(store_->Find("x")->shape, (Shape{kMaxElements, 0}));
}

TEST_F(StoreDiskTest, ACopyOfAFolderIsAnotherStore) {
  const std::string id = store_->id();
  namespaces_.reset();
  const test::TempFolder copy;
  fs::copy(folder_.path(), copy.path());
  options_.data_dir = copy.path();
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_NE(store_->id(), id);
}

TEST_F(StoreDiskTest, OldRowsLeaveTheFilesWithinThePeriodWhileTheStoreRuns) {
  ASSERT_TRUE(Ok(Put({"deleted"}, Marked(100, 100, 0))) && Ok(Put({"x"}, Marked(100, 100, 1))));
  std::vector<int64_t> all(100);
  std::iota(all.begin(), all.end(), 0);
  ASSERT_TRUE(
      Ok(Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = all}, Marked(100, 100, 2))));
  ASSERT_TRUE(Ok(store_->Delete("deleted")));
  ASSERT_TRUE(Holds(AllFiles(), 0));
  clock_.Advance(kScrubPeriod);
  EXPECT_TRUE(Eventually([&] { return !Holds(AllFiles(), 0) && !Holds(AllFiles(), 1); }));
  EXPECT_TRUE(Holds(AllFiles(), 2));
}

TEST_F(StoreDiskTest, AfterACleanStopTheFilesHoldOnlyCurrentRows) {
  std::mt19937 random(5);
  // Rows of two, whose marks are the steps that wrote them.
  std::map<std::string, std::vector<int>> model;
  for (int step = 0; step < 400; ++step) {
    const std::string name(1, static_cast<char>('a' + random() % 3));
    std::vector<int>& marks = model[name];
    // Around the end of a chunk, where a short one shares a page with a whole one.
    const int64_t rows = random() % 2 == 0 ? 1 + random() % 3 : 503 + 504 * (random() % 3);
    const unsigned choice = random() % 10;
    if (choice == 0) {
      ASSERT_TRUE(Ok(store_->Delete(name)));
      marks.clear();
    } else if (choice < 7 || marks.empty()) {
      ASSERT_TRUE(
          Ok(Put({name, choice == 1 ? Verb::kReplace : Verb::kAppend}, Marked(rows, 2, step))));
      if (choice == 1) marks.clear();
      marks.insert(marks.end(), rows, step);
    } else {
      const int old = marks[random() % 2 == 0 ? marks.size() - 1 : random() % marks.size()];
      std::vector<int64_t> at;
      for (int64_t row = 0; row < std::ssize(marks); ++row) {
        if (marks[row] == old) at.push_back(row);
      }
      ASSERT_TRUE(Ok(Put({.name = name, .verb = Verb::kOverwrite, .at_rows = at},
                         Marked(std::ssize(at), 2, step))));
      std::ranges::replace(marks, old, step);
    }
    if (step % 20 != 19) continue;
    namespaces_.reset();
    const std::string files = AllFiles();
    std::set<int> current;
    for (const auto& [other, its_marks] : model) current.insert(its_marks.begin(), its_marks.end());
    for (int mark = 0; mark <= step; ++mark) {
      ASSERT_EQ(Holds(files, mark), current.contains(mark)) << mark << " at step " << step;
    }
    ASSERT_TRUE(Ok(Reopen()));
  }
}

TEST_F(StoreDiskTest, ASecondStoreIsKeptOut) {
  EXPECT_TRUE(Refused(Namespaces::Open(options_, *device_).status(),
                      StatusCode::kFailedPrecondition, "in use by another server"));
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Counting(2, 2))));
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("x"), Matrix::Counting(2, 2));
}

TEST_F(StoreDiskTest, AFullDiskChangesNothingWhereverItStrikes) {
  const Matrix block = Matrix::Counting(60, 1000, 5);
  std::vector<int64_t> at(60);
  std::iota(at.begin(), at.end(), 0);
  for (const Change& write : {Change{.name = "x"}, Change{.name = "x", .verb = Verb::kAppend},
                              Change{.name = "x", .verb = Verb::kOverwrite, .at_rows = at}}) {
    const Matrix old = Matrix::Counting(60, 1000);
    namespaces_.reset();
    fs::remove(path());
    ASSERT_TRUE(Ok(Reopen()) && Ok(Put({.name = "x"}, old)));
    int failures = 0;
    for (;; ++failures) {
      const Disk disk(folder_.path(), failures * 10'000);
      const absl::Status status = Put(write, block);
      if (status.ok()) break;
      ASSERT_TRUE(Refused(status, StatusCode::kResourceExhausted, "disk is full"));
      ASSERT_EQ(Read("x"), old);
      if (failures % 2 == 0) {
        ASSERT_TRUE(Ok(Reopen()));
        ASSERT_EQ(Read("x"), old);
      }
    }
    EXPECT_GT(failures, 2);
    Matrix expected = write.verb == Verb::kAppend ? old : Matrix{1000};
    expected.Append(block);
    ASSERT_TRUE(Ok(Reopen()));
    EXPECT_EQ(Read("x"), expected);
  }
}

TEST_F(StoreDiskTest, OnAFullDiskDeleteWorksAndItsRoomCanBeUsedAtOnce) {
  // So large that the pages which point to it need more than the least reserve.
  ASSERT_TRUE(Ok(Put({"big"}, Matrix::Filled(20'000, 1000, 1))));
  ASSERT_TRUE(Ok(Put({"small"}, Matrix::Counting(2, 2))));
  const Disk disk(folder_.path(), 0);
  EXPECT_TRUE(
      Refused(Put({"new"}, Matrix::Counting(500, 1000)), StatusCode::kResourceExhausted, "full"));
  ASSERT_TRUE(Ok(store_->Delete("big", false, "id")));
  ASSERT_TRUE(Ok(Put({"new"}, Matrix::Counting(500, 1000))));
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_LT(fs::file_size(path()), 2'200'000);
  EXPECT_EQ(Read("big"), std::nullopt);
  EXPECT_EQ(Read("small"), Matrix::Counting(2, 2));
}

TEST_F(StoreDiskTest, ARefusedWriteLeavesItsRoomToSmallerOnes) {
  ASSERT_TRUE(Ok(Put({"x"}, Matrix::Filled(1000, 1000, 1))));
  const Disk disk(folder_.path(), 1'000'000);
  std::vector<int64_t> all(1000);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_TRUE(Refused(
      Put({.name = "x", .verb = Verb::kOverwrite, .at_rows = all}, Matrix::Filled(1000, 1000, 2)),
      StatusCode::kResourceExhausted, "full"));
  EXPECT_TRUE(Ok(Put({"y"}, Matrix::Filled(200, 1000, 3))));
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("x"), Matrix::Filled(1000, 1000, 1));
}

TEST_F(StoreDiskTest, AWriteCostsTheSameInALargeTensor) {
  const Disk disk(folder_.path());
  std::vector<int64_t> appended;
  std::vector<int64_t> overwritten;
  for (const int64_t rows : {1'000, 100'000}) {
    const std::string name = std::to_string(rows);
    ASSERT_TRUE(Ok(Put({.name = name}, Matrix::Filled(rows, 63, 1))));
    std::vector<int64_t> at;
    for (int64_t i = 0; i < 50; ++i) at.push_back(i * rows / 50);
    Disk::written = 0;
    ASSERT_TRUE(Ok(
        Put({.name = name, .verb = Verb::kOverwrite, .at_rows = at}, Matrix::Filled(50, 63, 2))));
    overwritten.push_back(std::exchange(Disk::written, 0));
    ASSERT_TRUE(Ok(Put({.name = name, .verb = Verb::kAppend}, Matrix::Filled(1000, 63, 3))));
    appended.push_back(Disk::written);
  }
  EXPECT_GT(overwritten[0], 50 * 4096);
  EXPECT_LT(overwritten[1], overwritten[0] * 1.1);
  EXPECT_LT(appended[1], appended[0] * 1.2);
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("100000").value().values.back(), 3);
}

TEST_F(StoreDiskTest, ALimitBelowWhatIsOnDiskStopsTheStart) {
  ASSERT_TRUE(Ok(Put({.name = "x"}, Matrix::Counting(100, 100))));
  options_.max_resident_bytes = 10'000;
  EXPECT_TRUE(Refused(Reopen(), StatusCode::kResourceExhausted, "--max_resident_bytes"));
  options_.max_resident_bytes = 100'000;
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("x"), Matrix::Counting(100, 100));
}

}  // namespace
}  // namespace vecreduce::store::store_disk_test
