#include <sqlite3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "tests/support/npy_file.h"
#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::store {
namespace {

using absl::StatusCode;

// Never change this: it stands for the files that users have.
constexpr const char* kFormat1 = R"sql(
  PRAGMA page_size = 4096;
  PRAGMA auto_vacuum = INCREMENTAL;
  PRAGMA application_id = 1448232260;
  PRAGMA user_version = 1;
  CREATE TABLE tensors (id INTEGER PRIMARY KEY, name TEXT, dtype INTEGER, shape TEXT,
                        checksum INTEGER);
  INSERT INTO tensors VALUES (1, 'small', 1, '2,2', 3824100494);
  CREATE TABLE chunks_1 (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB);
  INSERT INTO chunks_1 VALUES (0, 3977586744, X'0000803f000000400000404000008040');
  INSERT INTO tensors VALUES (5, 'two-chunks', 1, '1010,1', 2462990055);
  CREATE TABLE chunks_5 (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB);
  INSERT INTO chunks_5 VALUES (0, 949537890, zeroblob(4032));
  INSERT INTO chunks_5 VALUES (1, 1506740345, X'0000a0400000c040');
  INSERT INTO tensors VALUES (6, 'empty', 3, '0,4,2', 4066054117);
  CREATE TABLE chunks_6 (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB);
  INSERT INTO tensors VALUES (5000, 'labels', 6, '2', 3249123176);
  CREATE TABLE chunks_5000 (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB);
  INSERT INTO chunks_5000 VALUES (0, 2753461752, X'ffffffffffffffff0000000000010000');
)sql";

// Stands between SQLite and the disk, counting writes and running out of room.
class Disk {
 public:
  Disk() {
    written = 0;
    room = INT64_MAX;
    Hook(reinterpret_cast<sqlite3_syscall_ptr>(&Write));
  }
  ~Disk() { Hook(nullptr); }

  static inline int64_t written = 0;
  static inline int64_t room = 0;

 private:
  // SQLite uses one of the two, depending on how it was built.
  static void Hook(sqlite3_syscall_ptr call) {
    sqlite3_vfs* files = sqlite3_vfs_find(nullptr);
    for (const char* name : {"pwrite", "pwrite64"}) files->xSetSystemCall(files, name, call);
  }

  static ssize_t Write(int file, const void* data, size_t bytes, off_t offset) {
    struct stat status{};
    fstat(file, &status);
    const int64_t growth = std::max<int64_t>(offset + bytes - status.st_size, 0);
    if (growth > room) {
      errno = ENOSPC;
      return -1;
    }
    room -= growth;
    written += static_cast<int64_t>(bytes);
    return pwrite(file, data, bytes, offset);
  }
};

class StoreDiskTest : public StoreFixture {
 protected:
  StoreDiskTest() { options_.data_dir = folder_.path(); }

  std::string path() const { return folder_.PathOf("tensors.db"); }

  void Execute(const std::string& sql) {
    store_.reset();
    sqlite3* database = nullptr;
    ASSERT_EQ(sqlite3_open(path().c_str(), &database), SQLITE_OK);
    EXPECT_EQ(sqlite3_exec(database, sql.c_str(), nullptr, nullptr, nullptr), SQLITE_OK) << sql;
    sqlite3_close(database);
  }

  void WriteFormat1() {
    store_.reset();
    std::filesystem::remove(path());
    Execute(kFormat1);
  }

  void ExpectRefusedUntouched(StatusCode code, const std::string& words) {
    const std::string before = folder_.Read("tensors.db");
    const absl::Status status = Reopen();
    EXPECT_TRUE(Refused(status, code, words));
    EXPECT_TRUE(Refused(status, code, path()));
    EXPECT_TRUE(folder_.Read("tensors.db") == before);
  }
};

TEST_F(StoreDiskTest, Format1OpensWhole) {
  WriteFormat1();
  ASSERT_TRUE(Ok(Reopen()));
  std::vector<std::string> listed;
  for (const TensorInfo& tensor : store_->List()) {
    listed.push_back(tensor.name + " " + NameOf(tensor.dtype) + " " + ToString(tensor.shape));
    EXPECT_TRUE(tensor.persistent);
  }
  EXPECT_THAT(listed, testing::ElementsAre("empty FLOAT16 [0, 4, 2]", "labels INT64 [2]",
                                           "small FLOAT32 [2, 2]", "two-chunks FLOAT32 [1010, 1]"));
  EXPECT_EQ(Read("small"), Matrix::Counting(2, 2, 1));
  EXPECT_EQ(test::BytesOf(Reader(*store_, store_->Find("labels"), std::nullopt).Next(2).value()),
            test::BytesOf<int64_t>({-1, int64_t{1} << 40}));

  ASSERT_TRUE(Ok(Put({.name = "two-chunks", .append = true}, Matrix::Filled(1, 1, 7))));
  ASSERT_TRUE(Ok(Reopen()));
  Matrix expected = Matrix::Filled(1008, 1, 0);
  expected.Append(Matrix::Counting(3, 1, 5));
  EXPECT_EQ(Read("two-chunks"), expected);
}

TEST_F(StoreDiskTest, ANewerFileIsLeftAlone) {
  Execute("PRAGMA user_version = 2; DROP TABLE tensors; PRAGMA journal_mode = WAL");
  ExpectRefusedUntouched(StatusCode::kFailedPrecondition, "format version 2");
}

TEST_F(StoreDiskTest, DamagedContentsAreNamed) {
  for (const auto& [sql, words] : std::initializer_list<std::pair<const char*, const char*>>{
           {"UPDATE chunks_1 SET data = zeroblob(16)", "tensor small fails its checksum"},
           {"UPDATE chunks_1 SET data = NULL", "wrong size"},
           {"DELETE FROM chunks_5 WHERE number = 0", "chunk 0 of the tensor two-chunks is missing"},
           {"DELETE FROM chunks_5 WHERE number = 1", "chunk 1 of the tensor two-chunks is missing"},
           {"INSERT INTO chunks_6 VALUES (0, 0, X'00')", "too many chunks"},
           {"UPDATE tensors SET shape = '4,1' WHERE id = 1", "entry of tensor 1"},
           {"DELETE FROM tensors WHERE id = 5", "lists 3 tensors but holds 4"},
           {"DROP TABLE tensors", "no such table"},
           {"PRAGMA application_id = 7", "not a vecreduce database"}}) {
    SCOPED_TRACE(sql);
    WriteFormat1();
    Execute(sql);
    ExpectRefusedUntouched(StatusCode::kDataLoss, words);
  }
}

TEST_F(StoreDiskTest, ACutOrForeignFileIsLeftAlone) {
  ASSERT_TRUE(Ok(Put({.name = "x", .persist = true}, Matrix::Counting(100, 100))));
  store_.reset();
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
  ASSERT_TRUE(Ok(Put({.name = "x", .persist = true}, expected)));
  store_.reset();
  const std::string whole = folder_.Read("tensors.db");
  int noticed = 0;
  // Pages keep their headers at the front and their cells at the back.
  for (size_t page = 0; page < whole.size(); page += 4096) {
    for (const size_t within :
         {0, 4, 8, 9, 11, 16, 31, 60, 100, 104, 2000, 4000, 4080, 4088, 4095}) {
      SCOPED_TRACE(page + within);
      std::string bytes = whole;
      bytes[page + within] ^= 4;
      store_.reset();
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

TEST_F(StoreDiskTest, ASecondStoreIsKeptOut) {
  EXPECT_TRUE(Refused(Store::Open(options_, *device_).status(), StatusCode::kFailedPrecondition,
                      "in use by another server"));
  ASSERT_TRUE(Ok(Put({.name = "x", .persist = true}, Matrix::Counting(2, 2))));
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("x"), Matrix::Counting(2, 2));
}

TEST_F(StoreDiskTest, AFullDiskChangesNothingWhereverItStrikes) {
  const Matrix block = Matrix::Counting(10, 1000, 5);
  const std::vector<int64_t> at = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  for (const WriteOptions& write :
       {WriteOptions{.name = "x", .persist = true}, WriteOptions{.name = "x", .append = true},
        WriteOptions{.name = "x", .at_rows = at}}) {
    const Matrix old = Matrix::Counting(10, 1000);
    store_.reset();
    std::filesystem::remove(path());
    ASSERT_TRUE(Ok(Reopen()) && Ok(Put({.name = "x", .persist = true}, old)));
    const Disk disk;
    int failures = 0;
    for (;; ++failures) {
      Disk::room = failures * 2000;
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
    Matrix expected = write.append ? old : Matrix{1000};
    expected.Append(block);
    ASSERT_TRUE(Ok(Reopen()));
    EXPECT_EQ(Read("x"), expected);
  }
}

TEST_F(StoreDiskTest, DeleteWorksOnAFullDiskAndGivesSpaceBack) {
  ASSERT_TRUE(Ok(Put({.name = "big", .persist = true}, Matrix::Filled(1000, 1000, 1))));
  ASSERT_TRUE(Ok(Put({.name = "small", .persist = true}, Matrix::Counting(2, 2))));
  ASSERT_TRUE(Ok(Reopen()));
  const Disk disk;
  Disk::room = 0;
  ASSERT_TRUE(Ok(store_->Delete("big")));
  EXPECT_LT(Disk::written, 200'000);
  EXPECT_LT(std::filesystem::file_size(path()), 100'000);
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("big"), std::nullopt);
  EXPECT_EQ(Read("small"), Matrix::Counting(2, 2));
}

TEST_F(StoreDiskTest, AWriteCostsTheSameInALargeTensor) {
  const Disk disk;
  std::vector<int64_t> appended;
  std::vector<int64_t> overwritten;
  for (const int64_t rows : {1'000, 100'000}) {
    const std::string name = std::to_string(rows);
    ASSERT_TRUE(Ok(Put({.name = name, .persist = true}, Matrix::Filled(rows, 63, 1))));
    std::vector<int64_t> at;
    for (int64_t i = 0; i < 50; ++i) at.push_back(i * rows / 50);
    Disk::written = 0;
    ASSERT_TRUE(Ok(Put({.name = name, .at_rows = at}, Matrix::Filled(50, 63, 2))));
    overwritten.push_back(std::exchange(Disk::written, 0));
    ASSERT_TRUE(Ok(Put({.name = name, .append = true}, Matrix::Filled(1000, 63, 3))));
    appended.push_back(Disk::written);
  }
  EXPECT_GT(overwritten[0], 50 * 4096);
  EXPECT_LT(overwritten[1], overwritten[0] * 1.1);
  EXPECT_LT(appended[1], appended[0] * 1.2);
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("100000").value().values.back(), 3);
}

TEST_F(StoreDiskTest, ALimitBelowWhatIsOnDiskStopsTheStart) {
  ASSERT_TRUE(Ok(Put({.name = "x", .persist = true}, Matrix::Counting(100, 100))));
  options_.max_resident_bytes = 10'000;
  EXPECT_TRUE(Refused(Reopen(), StatusCode::kResourceExhausted, "--max_resident_bytes"));
  options_.max_resident_bytes = 100'000;
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("x"), Matrix::Counting(100, 100));
}

}  // namespace
}  // namespace vecreduce::store
