// The table that each input of the fuzzer finds, and valid calls on it to start from. Its name and
// those of its columns are digits, which is what MutateOneField makes of short strings.
#pragma once

#include <array>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace vecreduce::test {

// All of this is protobuf's text format.
inline constexpr absl::string_view kTableRows = R"(
  table: "0"
  columns {key: "id" value {texts: ["0", "1", "2", "3", "4"]}}
  columns {key: "1" value {tensor {shape: [5, 2] floats: [1, 0, 0, 1, 1, 1, 0, 0, -3, 4]}}}
  columns {key: "2" value {integers: [0, 1, 1, -2, 9007199254740993] missing: 1}}
  columns {key: "3" value {numbers: [0.5, -0.0, inf, 2, 1e300] missing: 3}}
  columns {key: "4" value {booleans: [true, false, true, true, false]}}
  columns {key: "5" value {timestamps: [{}, {seconds: 1}, {seconds: -1}, {nanos: 1000}, {}]}}
  columns {key: "6" value {texts: ["1", "2", "", "1", "long text"] missing: 4}}
  columns {key: "7" value {text_lists: [{texts: ["1", "2"]}, {}, {texts: "2"}, {}, {}]}})";

inline std::string RandomCondition(std::mt19937_64& random) {
  constexpr std::array kComparisons = {
      R"(column: "id" is_in {texts: ["1", "4", "8"]})",
      R"(column: "1" exists: true)",
      R"(column: "2" gte {integer: 0} lt {number: 1.5})",
      R"(column: "2" not_in {integers: [1, 5]})",
      R"(column: "3" ne {number: 0})",
      R"(column: "4" eq {boolean: true})",
      R"(column: "5" gt {timestamp {}})",
      R"(column: "6" lte {text: "1"})",
      R"(column: "7" contains {text: "2"})",
  };
  if (random() % 3 != 0) return kComparisons[random() % kComparisons.size()];
  constexpr std::array kJoins = {"all", "any", "none"};
  std::string text = absl::StrCat(kJoins[random() % kJoins.size()], " {");
  for (int i = 0; i < 2; ++i) absl::StrAppend(&text, "of {", RandomCondition(random), "}");
  return text + "}";
}

struct TableCall {
  absl::string_view method;
  absl::string_view request;  // without `where`
};

inline constexpr std::array<TableCall, 18> kTableCalls = {{
    {"Normalize", R"(input {table: "0" column: "1"})"},
    {"Reduce", R"(input {table: "0" column: "3"})"},
    {"ArgMax", R"(input {table: "0" column: "2"} k: 2)"},
    {"ReduceByKey", R"(values {table: "0" column: "3"} keys {table: "0" column: "6"})"},
    {"ReduceByKey", R"(values {table: "0" column: "1"}
                       key_columns: [{table: "0" column: "4"}, {table: "0" column: "5"}])"},
    {"Similarity", R"(queries {floats: [1, 2]} corpus {table: "0" column: "1"} top_k: 3
                      columns: ["6", "7"])"},
    {"Similarity", R"(queries {floats: [1, 2]} corpus {table: "0" column: "1"} top_k: 2
                      group_by: "6")"},
    {"Cluster", R"(input {table: "0" column: "1"})"},
    {"Upsert", kTableRows},
    {"Upsert", R"(table: "0" columns {key: "id" value {texts: ["4", "5"]}}
                  columns {key: "8" value {tensor {shape: 2 ints: [1, 0]}}})"},
    {"Upsert", R"(table: "1" columns {key: "id" value {integers: [7, 7]}})"},
    {"Update", R"(table: "0" columns {key: "id" value {texts: "2"}}
                  columns {key: "7" value {text_lists {texts: "3"}}})"},
    {"DeleteRows", R"(table: "0" ids {texts: ["1", "7"]})"},
    {"DeleteRows", R"(table: "0" where {column: "4" exists: true})"},
    {"GetRows", R"(table: "0" limit: 2 raw: true)"},
    {"GetRows", R"(table: "0" ids {texts: ["3", "0"]} columns: ["1", "7"])"},
    {"CountRows", R"(table: "0")"},
    {"ListTables", R"(names: "0")"},
}};

}  // namespace vecreduce::test
