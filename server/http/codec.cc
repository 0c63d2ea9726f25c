#include "server/http/codec.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "google/protobuf/util/json_util.h"
#include "server/api/parse_cost.h"

namespace vecreduce::http {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Of objects and lists. Protobuf's own limit is 100 messages.
constexpr size_t kMaxDepth = 100;

// More than any message has fields. Protobuf itself refuses a map's key that comes twice.
constexpr size_t kKeysCompared = 32;

// Protobuf turns JSON into its binary form, and parses that. These cover both steps.
constexpr int64_t kObjectBytes = 512;
constexpr int64_t kStringBytes = 96;
constexpr int64_t kElementBytes = 72;
constexpr int64_t kCopiesOfText = 5;

absl::string_view WithoutByteOrderMark(absl::string_view body) {
  return absl::StripPrefix(body, "\xEF\xBB\xBF");
}

// The position of the quote that closes the string which opens at `at`, or else the text's end.
size_t EndOfString(absl::string_view text, size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) {
    if (text[at] == '\\') ++at;
  }
  return std::min(at, text.size());
}

struct Bracket {
  bool is_list = false;
  std::vector<absl::string_view> keys;

  // False if the object has had it before.
  bool AddKey(absl::string_view key) {
    if (std::ranges::find(keys, key) != keys.end()) return false;
    if (keys.size() < kKeysCompared) keys.push_back(key);
    return true;
  }
};

// Protobuf flattens a list of lists, drops a null from a list, and merges a field that comes twice.
// Each would give an answer to another question than the one asked.
absl::StatusOr<int64_t> JsonParseCost(const std::string& body, const Message& /*type*/) {
  const absl::string_view text = WithoutByteOrderMark(body);
  int64_t bytes = 0;
  std::vector<Bracket> open;
  absl::string_view last_string;
  absl::string_view field = "the body";
  const auto refuse = [&](absl::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat(field.substr(0, 100), " ", why));
  };
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    const bool in_list = !open.empty() && open.back().is_list;
    if (letter == ',') {
      bytes += kElementBytes;
    } else if (letter == '"') {
      const size_t end = EndOfString(text, at);
      last_string = text.substr(at, end + 1 - at);
      bytes += kStringBytes + kCopiesOfText * static_cast<int64_t>(end - at);
      at = end;
    } else if (letter == ':') {
      field = last_string;
      if (!open.empty() && !open.back().AddKey(field)) {
        return refuse("comes twice in one object; give it once, and join conditions with `all`");
      }
    } else if (letter == '[' && in_list) {
      return refuse("has a list within a list; send one flat list, and give a matrix a `shape`");
    } else if (letter == '[' || letter == '{') {
      open.push_back({letter == '[', {}});
      bytes += kObjectBytes;
      if (open.size() > kMaxDepth) {
        return refuse(absl::StrCat("lies within more than ", kMaxDepth, " objects and lists"));
      }
    } else if ((letter == ']' || letter == '}') && !open.empty()) {
      open.pop_back();
    } else if (letter == 'n' && in_list && absl::StartsWith(text.substr(at), "null")) {
      return refuse(R"(has null in a list; write "NaN", or use a column's `missing`)");
    } else if (letter == '\'') {
      return absl::InvalidArgumentError("the body has single quotes, where JSON needs double ones");
    }
  }
  return bytes + static_cast<int64_t>(text.size());  // a long number is copied too
}

absl::Status ParseJson(const std::string& body, Message& message) {
  const absl::string_view text = absl::StripAsciiWhitespace(WithoutByteOrderMark(body));
  if (text.empty()) return absl::OkStatus();
  const auto status =
      google::protobuf::util::JsonStringToMessage({text.data(), text.size()}, &message);
  if (status.ok()) return absl::OkStatus();
  std::string why(status.message());
  std::ranges::replace(why, '\n', ' ');
  absl::RemoveExtraAsciiWhitespace(&why);
  return absl::InvalidArgumentError(absl::StrCat(
      "the body is not the JSON of a ", message.GetTypeName(), ": ", absl::StripSuffix(why, " ^")));
}

int64_t JsonLength(const Message& message);

// At most. A control character takes six bytes.
int64_t JsonLength(const Message& message, const FieldDescriptor& field) {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  const bool list = field.is_repeated();
  const int count = list ? fields.FieldSize(message, &field) : 1;
  const bool is_message = field.cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE;
  if (!is_message && field.cpp_type() != FieldDescriptor::CPPTYPE_STRING) {
    return int64_t{count} * (field.cpp_type() == FieldDescriptor::CPPTYPE_FLOAT ? 16 : 25);
  }
  int64_t length = 0;
  std::string unused;
  for (int i = 0; i < count; ++i) {
    if (is_message) {
      length += JsonLength(list ? fields.GetRepeatedMessage(message, &field, i)
                                : fields.GetMessage(message, &field));
      continue;
    }
    const std::string& text = list ? fields.GetRepeatedStringReference(message, &field, i, &unused)
                                   : fields.GetStringReference(message, &field, &unused);
    const auto size = static_cast<int64_t>(text.size());
    length += 8 + (field.type() == FieldDescriptor::TYPE_BYTES
                       ? size / 3 * 4
                       : 6 * size - 5 * std::ranges::count_if(text, absl::ascii_isalnum));
  }
  return length;
}

int64_t JsonLength(const Message& message) {
  constexpr int64_t kNameBytes = 48;  // also covers an enum's name
  std::vector<const FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  int64_t length = 3;
  for (const FieldDescriptor* field : fields) length += kNameBytes + JsonLength(message, *field);
  return length;
}

int64_t BinaryLength(const Message& message) {
  return static_cast<int64_t>(message.ByteSizeLong());
}

// The text grows by doubling.
int64_t JsonPrintCost(const Message& message) {
  return 2 * (BinaryLength(message) + JsonLength(message));
}

absl::StatusOr<std::string> PrintJson(const Message& message) {
  std::string text;
  const auto status = google::protobuf::util::MessageToJsonString(message, &text);
  if (!status.ok()) return absl::InternalError(std::string(status.message()));
  text.push_back('\n');
  return text;
}

absl::StatusOr<int64_t> BinaryParseCost(const std::string& body, const Message& type) {
  google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(body.data()),
                                            static_cast<int>(body.size()));
  in.PushLimit(static_cast<int>(body.size()));
  return api::ParseCostOf(in, *type.GetDescriptor()).bytes;
}

absl::Status ParseBinary(const std::string& body, Message& message) {
  if (message.ParseFromString(body)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the body is not a ", message.GetTypeName()));
}

absl::StatusOr<std::string> PrintBinary(const Message& message) {
  return message.SerializeAsString();
}

constexpr std::array<Codec, 2> kCodecs = {{
    {"application/json", JsonParseCost, ParseJson, JsonPrintCost, PrintJson},
    {"application/proto", BinaryParseCost, ParseBinary, BinaryLength, PrintBinary},
}};

}  // namespace

const Codec* Codec::For(absl::string_view content_type) {
  const absl::string_view type =
      absl::StripAsciiWhitespace(content_type.substr(0, content_type.find(';')));
  for (const Codec& codec : kCodecs) {
    if (absl::EqualsIgnoreCase(type, codec.content_type)) return &codec;
  }
  return nullptr;
}

}  // namespace vecreduce::http
