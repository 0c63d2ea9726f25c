#include "server/store/npy.h"

#include <filesystem>

#include "tests/support/npy_file.h"
#include "tests/unit/server/store/store_fixture.h"

namespace vecreduce::store::npy_test {
namespace {

using absl::StatusCode;
using test::BytesOf;
using test::NpyFile;
using test::NpyWithHeader;

absl::StatusOr<NpyArray> Parse(const std::string& file) {
  return ParseNpy(std::as_bytes(std::span(file)));
}

std::string ElementsIn(const std::string& file, size_t slice_bytes = 1 << 20) {
  std::string elements;
  ReadNpy(Parse(file).value(), slice_bytes, [&](std::span<const std::byte> slice) {
    elements.append(reinterpret_cast<const char*>(slice.data()), slice.size());
  });
  return elements;
}

TEST(NpyTest, ReadsEveryDTypeInEveryVersion) {
  for (const auto& [descr, dtype] :
       std::initializer_list<std::pair<const char*, DType>>{{"<f4", DType::kFloat32},
                                                            {"<f8", DType::kFloat64},
                                                            {"<f2", DType::kFloat16},
                                                            {"<V2", DType::kBFloat16},
                                                            {"<i4", DType::kInt32},
                                                            {"<i8", DType::kInt64},
                                                            {"|u1", DType::kUint8},
                                                            {"|i1", DType::kInt8},
                                                            {"|b1", DType::kUint8}}) {
    const std::string elements = std::string("0123456789abcdef").substr(0, 2 * SizeOf(dtype));
    for (const int version : {1, 2, 3}) {
      const std::string file = NpyFile(descr, "(2,)", elements, false, version);
      EXPECT_EQ(Parse(file).value().dtype, dtype) << descr;
      EXPECT_EQ(ElementsIn(file), elements) << descr;
    }
  }
}

TEST(NpyTest, ReadsHeadersAsOtherWritersSpellThem) {
  for (const char* header :
       {"{'descr': '|u1', 'fortran_order': False, 'shape': (2L, 1L), }",
        R"({"shape":(2,1,),"fortran_order":False,"descr":"u1"})",
        "{ 'descr' : '<u1' , 'fortran_order' : True , 'shape' : ( 2 , 1 ) }"}) {
    EXPECT_EQ(Parse(NpyWithHeader(header, "ab")).value().shape, (Shape{2, 1})) << header;
  }
  EXPECT_EQ(Parse(NpyFile("|u1", "()", "a")).value().shape, Shape{1});
  EXPECT_EQ(ElementsIn(NpyFile("<f4", "(0, 3)", "", /*fortran_order=*/true)), "");
}

TEST(NpyTest, OrderAndEndiannessGiveTheSameElementsInSlicesOfAnySize) {
  constexpr int kRows = 70;
  std::vector<int32_t> expected(kRows * 3 * 2);
  std::vector<int32_t> fortran(expected.size());
  for (int i = 0; i < std::ssize(expected); ++i) {
    expected[i] = i * 1001;
    fortran[i / 6 + kRows * (i / 2 % 3) + kRows * 3 * (i % 2)] = expected[i];
  }
  for (const bool fortran_order : {false, true}) {
    std::vector<int32_t> values = fortran_order ? fortran : expected;
    for (const char* descr : {"<i4", ">i4"}) {
      const std::string file = NpyFile(descr, "(70, 3, 2)", BytesOf(values), fortran_order);
      for (const size_t slice_bytes : {1, 50, 10'000}) {
        EXPECT_EQ(ElementsIn(file, slice_bytes), BytesOf(expected)) << descr << fortran_order;
      }
      for (int32_t& value : values) value = static_cast<int32_t>(__builtin_bswap32(value));
    }
  }
}

TEST(NpyTest, NamesTheCauseOfABadFile) {
  for (const auto& [file, words] : std::initializer_list<std::pair<std::string, const char*>>{
           {"", "empty"},
           {"1,2,3\n", "numpy.save"},
           {"PK\x03\x04", ".npz"},
           {NpyFile("|u1", "(1,)", "a", false, 4), "version is 4"},
           {NpyFile("|O", "(1,)", "a"), "dtype is '|O'"},
           {NpyFile("<c8", "(1,)", "12345678"), "astype"},
           {NpyFile("|V2", "(1,)", "ab"), "dtype is '|V2'"},
           {NpyWithHeader("{'descr': [('a', '<f4')], }", ""), "structured"},
           {NpyWithHeader("{'descr': '<f4', 'shape': (0,)}", ""), "lacks"},
           {NpyFile("|u1", "(-1,)", ""), "malformed"},
           {NpyFile("|u1", "(99999999999999999999,)", ""), "malformed"},
           {NpyFile("|u1", "(4294967296, 4294967296)", ""), "too large"},
           {NpyFile("|u1", "(1, 1, 1, 1, 1, 1, 1, 1, 1)", "a"), "more than 8 dimensions"},
           {NpyFile("<f4", "(2,)", "1234"), "cut short"},
           {NpyFile("<f4", "(1,)", "12345678"), "one array"}}) {
    EXPECT_TRUE(Refused(Parse(file).status(), StatusCode::kInvalidArgument, words));
  }
  const std::string whole = NpyFile("<f4", "(1,)", "1234", false, 2);
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_FALSE(Parse(whole.substr(0, size)).ok()) << size;
  }
}

class PreloadTest : public StoreFixture {
 protected:
  PreloadTest() { options_.preload_dir = folder_.path(); }

  const std::string file_ = NpyFile("<f4", "(2, 2)", BytesOf<float>({0, 1, 2, 3}));
};

TEST_F(PreloadTest, LoadsNpyFilesAloneAndReadOnly) {
  folder_.Write("a.v2.npy", file_);
  folder_.Write("B.NPY", NpyFile("<f4", "(2, 2)", BytesOf<float>({0, 2, 1, 3}), true));
  std::filesystem::create_symlink("a.v2.npy", folder_.PathOf("link.npy"));
  folder_.Write("._a.npy", "left by macOS");
  folder_.Write("README.txt", "not a tensor");
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(store_->List().size(), 3U);
  for (const char* name : {"a.v2", "B", "link"}) EXPECT_EQ(Read(name), Matrix::Counting(2, 2));

  const Matrix row = Matrix::Filled(1, 2, 9);
  for (const absl::Status& status :
       {Put({.name = "B"}, row), Put({.name = "B", .verb = Verb::kAppend}, row),
        Put({.name = "B", .verb = Verb::kOverwrite, .at_rows = {0}}, row), store_->Delete("B"),
        store_->Check({"B", Verb::kStore}).status()}) {
    EXPECT_TRUE(Refused(status, StatusCode::kFailedPrecondition, "read-only"));
  }
}

TEST_F(PreloadTest, LoadsALargeFileInSlices) {
  const Matrix matrix = Matrix::Counting(2500, 1000);
  folder_.Write("x.npy", NpyFile("<f4", "(2500, 1000)", BytesOf(matrix.values)));
  ASSERT_TRUE(Ok(Reopen()));
  EXPECT_EQ(Read("x"), matrix);
}

TEST_F(PreloadTest, NamesABadFileWithItsCause) {
  const auto expect_refused = [&](const std::string& name, const std::string& words) {
    const std::string message(Reopen().message());
    EXPECT_THAT(message, testing::HasSubstr(folder_.PathOf(name)));
    EXPECT_THAT(message, testing::HasSubstr(words));
    std::filesystem::remove(folder_.PathOf(name));
  };
  folder_.Write("cut.npy", file_.substr(0, file_.size() - 1));
  expect_refused("cut.npy", "cut short");
  folder_.Write("empty.npy", "");
  expect_refused("empty.npy", "it is empty");
  folder_.Write("my docs.npy", file_);
  expect_refused("my docs.npy", "a name has");
  std::filesystem::create_directory(folder_.PathOf("folder.npy"));
  expect_refused("folder.npy", "Is a directory");
  std::filesystem::create_symlink("nowhere", folder_.PathOf("link.npy"));
  expect_refused("link.npy", "No such file");

  options_.data_dir = folder_.PathOf("data");
  ASSERT_TRUE(Ok(Reopen()) && Ok(Put({.name = "x", .persist = true}, Matrix::Filled(1, 1, 1))));
  folder_.Write("x.npy", file_);
  expect_refused("x.npy", "--data_dir");

  options_.preload_dir = folder_.PathOf("missing");
  expect_refused("missing", "No such file");
}

}  // namespace
}  // namespace vecreduce::store::npy_test
