#include "server/store/npy.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "server/store/rules.h"

namespace vecreduce::store {
namespace {

template <typename... Parts>
absl::Status Bad(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Reads the few Python literals that a header holds.
class Scanner {
 public:
  explicit Scanner(absl::string_view text) : rest_(text) {}

  bool Take(absl::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  std::optional<absl::string_view> String() {
    for (const char* quote : {"'", "\""}) {
      if (!Take(quote)) continue;
      const size_t end = rest_.find(quote);
      if (end == absl::string_view::npos) break;
      const absl::string_view text = rest_.substr(0, end);
      rest_.remove_prefix(end + 1);
      return text;
    }
    return std::nullopt;
  }

  std::optional<bool> Boolean() {
    if (Take("True")) return true;
    if (Take("False")) return false;
    return std::nullopt;
  }

  // Stops reading at one dimension too many.
  std::optional<Shape> Tuple() {
    if (!Take("(")) return std::nullopt;
    Shape shape;
    while (!Take(")")) {
      const absl::string_view digits = rest_.substr(0, rest_.find_first_not_of("0123456789"));
      if (!absl::SimpleAtoi(digits, &shape.emplace_back())) return std::nullopt;
      if (shape.size() > kMaxRank) break;
      rest_.remove_prefix(digits.size());
      Take("L");  // Python 2's long integers
      if (!Take(",") && !absl::StartsWith(rest_, ")")) return std::nullopt;
    }
    return shape;
  }

  absl::Status Stuck() const {
    return Bad("its header is malformed near \"", absl::CHexEscape(rest_.substr(0, 24)), "\"");
  }

 private:
  absl::string_view rest_;
};

absl::Status ParseDescr(absl::string_view descr, NpyArray& array) {
  static constexpr std::array<std::pair<const char*, DType>, 8> kCodes = {{
      {"f4", DType::kFloat32},
      {"f8", DType::kFloat64},
      {"f2", DType::kFloat16},
      {"i4", DType::kInt32},
      {"i8", DType::kInt64},
      {"u1", DType::kUint8},
      {"i1", DType::kInt8},
      {"b1", DType::kUint8},
  }};
  if (descr == "<V2") {  // how ml_dtypes and JAX save bfloat16; NumPy's own void is "|V2"
    array.dtype = DType::kBFloat16;
    return absl::OkStatus();
  }
  absl::string_view code = descr;
  array.big_endian = absl::StartsWith(code, ">");
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  for (const auto& [known, dtype] : kCodes) {
    if (code != known) continue;
    array.dtype = dtype;
    return absl::OkStatus();
  }
  return Bad("its dtype is '", absl::CHexEscape(descr.substr(0, 24)),
             "'; convert it with astype() to float16, bfloat16, float32, float64, int8, uint8, "
             "int32, int64 or bool");
}

absl::StatusOr<NpyArray> ParseHeader(absl::string_view text) {
  Scanner scanner(text);
  std::optional<absl::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
  if (!scanner.Take("{")) return scanner.Stuck();
  while (!scanner.Take("}")) {
    const std::optional<absl::string_view> key = scanner.String();
    if (!key || !scanner.Take(":")) return scanner.Stuck();
    if (*key == "descr") {
      if (scanner.Take("[")) return Bad("it is a structured array; save each field on its own");
      descr = scanner.String();
    } else if (*key == "fortran_order") {
      fortran_order = scanner.Boolean();
    } else if (*key == "shape") {
      shape = scanner.Tuple();
      if (!shape) return scanner.Stuck();
      if (shape->size() > kMaxRank) return Bad("it has more than ", kMaxRank, " dimensions");
      if (!IsPossible(*shape)) return Bad("its shape ", ToString(*shape), " is too large");
    } else {
      return scanner.Stuck();
    }
    scanner.Take(",");
  }
  if (!descr || !fortran_order || !shape) {
    return Bad("its header lacks one of 'descr', 'fortran_order' and 'shape'");
  }
  NpyArray array{.shape = shape->empty() ? Shape{1} : *shape, .fortran_order = *fortran_order};
  VR_RETURN_IF_ERROR(ParseDescr(*descr, array));
  return array;
}

// Removes the magic string, version and header from the front of `file`.
absl::StatusOr<absl::string_view> TakeHeader(absl::string_view& file) {
  if (file.empty()) return Bad("it is empty");
  if (absl::StartsWith(file, "PK")) {
    return Bad("it is a zip archive, such as .npz; save each array with numpy.save");
  }
  if (!absl::ConsumePrefix(&file, "\x93NUMPY")) {
    return Bad("it does not start as a .npy file does; write it with numpy.save");
  }
  const auto cut_short = [] { return Bad("it ends within its header"); };
  if (file.size() < 2) return cut_short();
  const int version = static_cast<uint8_t>(file[0]);
  if (version < 1 || version > 3) {
    return Bad("its format version is ", version, "; versions 1 to 3 are supported");
  }
  file.remove_prefix(2);
  const size_t length_bytes = version == 1 ? 2 : 4;
  if (file.size() < length_bytes) return cut_short();
  uint32_t length = 0;
  std::memcpy(&length, file.data(), length_bytes);
  file.remove_prefix(length_bytes);
  if (file.size() < length) return cut_short();
  const absl::string_view header = file.substr(0, length);
  file.remove_prefix(length);
  return header;
}

// Copies rows [first, first + count) of an array in Fortran order. Each column of the file is
// read in runs, and a few rows are written at a time so that they stay in cache.
template <size_t kSize>
void Transpose(const NpyArray& array, int64_t first, int64_t count, std::byte* out) {
  constexpr int64_t kRunRows = 64;
  const Shape& shape = array.shape;
  const int64_t columns = ElementsOf(shape) / shape[0];
  Shape strides(shape.size(), 1);
  for (size_t axis = 1; axis < shape.size(); ++axis) {
    strides[axis] = strides[axis - 1] * shape[axis - 1];
  }
  for (int64_t run = 0; run < count; run += kRunRows) {
    const int64_t run_end = std::min(count, run + kRunRows);
    for (int64_t column = 0; column < columns; ++column) {
      int64_t source = first;
      int64_t rest = column;
      for (size_t axis = shape.size() - 1; axis > 0; --axis) {
        source += rest % shape[axis] * strides[axis];
        rest /= shape[axis];
      }
      for (int64_t row = run; row < run_end; ++row) {
        std::memcpy(out + (row * columns + column) * kSize,
                    array.elements.data() + (source + row) * kSize, kSize);
      }
    }
  }
}

}  // namespace

absl::StatusOr<NpyArray> ParseNpy(std::span<const std::byte> file) {
  absl::string_view rest(reinterpret_cast<const char*>(file.data()), file.size());
  VR_ASSIGN_OR_RETURN(const absl::string_view header, TakeHeader(rest));
  VR_ASSIGN_OR_RETURN(NpyArray array, ParseHeader(header));
  const auto needed = static_cast<size_t>(ElementsOf(array.shape) * SizeOf(array.dtype));
  if (rest.size() != needed) {
    return Bad("it holds ", rest.size(), " bytes of elements, but ", NameOf(array.dtype), " ",
               ToString(array.shape), " takes ", needed,
               rest.size() < needed ? ": it was cut short" : ": save one array to a file");
  }
  array.elements = file.last(needed);
  return array;
}

void ReadNpy(const NpyArray& array, size_t slice_bytes,
             absl::FunctionRef<void(std::span<const std::byte>)> sink) {
  const size_t total = array.elements.size();
  if (total == 0) return;
  const size_t size = SizeOf(array.dtype);
  const size_t unit = array.fortran_order ? total / array.shape[0] : size;
  const size_t step = std::max<size_t>(slice_bytes / unit, 1) * unit;
  std::vector<std::byte> buffer;
  for (size_t offset = 0; offset < total; offset += step) {
    const auto slice = array.elements.subspan(offset, std::min(step, total - offset));
    if (array.fortran_order) {
      buffer.resize(slice.size());
      VisitDType(array.dtype, [&](auto element) {
        Transpose<sizeof(element)>(array, static_cast<int64_t>(offset / unit),
                                   static_cast<int64_t>(slice.size() / unit), buffer.data());
      });
    } else if (array.big_endian) {
      buffer.assign(slice.begin(), slice.end());
    } else {
      sink(slice);
      continue;
    }
    for (size_t at = 0; array.big_endian && at < buffer.size(); at += size) {
      std::reverse(buffer.data() + at, buffer.data() + at + size);
    }
    sink(buffer);
  }
}

}  // namespace vecreduce::store
