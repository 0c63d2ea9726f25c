#include "server/api/condition.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/numeric/int128.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "server/api/condition_keys.h"
#include "server/api/decode.h"
#include "server/api/tensor_codec.h"
#include "server/table/dictionary.h"
#include "server/table/values.h"

namespace vecreduce::api {
namespace {

using kernels::FilterStep;
using table::Column;
using table::Quoted;
using table::Type;
using Kind = FilterStep::Kind;

static_assert(2 * kMaxConditionDepth <= kernels::kMaxFilterDepth, "`any` opens twice");

// An event loop has time to look at this many values or texts.
constexpr int64_t kQuickValues = 4096;

bool HasRange(const v1::Condition& where) {
  return where.has_gt() || where.has_gte() || where.has_lt() || where.has_lte();
}

bool Compares(const v1::Condition& where) {
  return HasRange(where) || where.has_eq() || where.has_ne() || where.has_is_in() ||
         where.has_not_in() || where.has_contains() || where.has_exists();
}

int64_t LengthOf(const v1::Column& list) {
  const v1::Tensor& tensor = list.tensor();
  const int element_bytes = std::max(SizeOf(static_cast<DType>(tensor.dtype())), 1);
  return int64_t{list.texts_size()} + list.integers_size() + list.numbers_size() +
         list.booleans_size() + list.timestamps_size() + tensor.floats_size() +
         tensor.doubles_size() + tensor.ints_size() + std::ssize(tensor.data()) / element_bytes;
}

// What a condition asks of the server, found before any of it is done.
struct Size {
  int conditions = 0;
  int64_t listed = 0;
  int text_ranges = 0;
  int64_t ranged_texts = 0;

  absl::Status Add(const v1::Condition& where, const table::Snapshot& table, int depth) {
    const auto past = [](const char* what, int limit, const char* remedy) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("where has more than %d %s; %s", limit, what, remedy));
    };
    if (depth > kMaxConditionDepth) {
      return past("levels of nesting", kMaxConditionDepth, "join conditions in one `all` or `any`");
    }
    if (++conditions > kMaxConditions) {
      return past("conditions", kMaxConditions, "list a column's values in one `is_in`");
    }
    if (where.has_is_in()) listed += LengthOf(where.is_in());
    if (where.has_not_in()) listed += LengthOf(where.not_in());
    if (listed > kMaxListedValues) {
      return past("values in its lists", kMaxListedValues, "split the call");
    }
    const Column* ranged = HasRange(where) ? table.Find(where.column()) : nullptr;
    if (ranged != nullptr && ranged->type == Type::kText) {
      if (++text_ranges > kMaxTextRanges) {
        return past("ranges of text", kMaxTextRanges, "list the texts in one `is_in`");
      }
      ranged_texts += ranged->dictionary->size();
    }
    for (const v1::Conditions* list : {&where.all(), &where.any(), &where.none()}) {
      for (const v1::Condition& inner : list->of())
        VR_RETURN_IF_ERROR(Add(inner, table, depth + 1));
    }
    return absl::OkStatus();
  }
};

// Every condition becomes steps that must all hold, so `any` is "not none".
class Compiler {
 public:
  explicit Compiler(table::Filter& filter) : filter_(filter), steps_(filter.steps) {}

  absl::Status Add(const v1::Condition& where) {
    if (IsEmpty(where)) {
      return Invalid("where has an empty condition inside `all`, `any` or `none`; leave it out");
    }
    if (!where.column().empty() || Compares(where)) VR_RETURN_IF_ERROR(AddComparisons(where));
    if ((where.has_all() && where.all().of().empty()) ||
        (where.has_none() && where.none().of().empty())) {
      return Invalid("where has an `all` or a `none` without conditions; leave it out");
    }
    for (const v1::Condition& inner : where.all().of()) VR_RETURN_IF_ERROR(Add(inner));
    VR_RETURN_IF_ERROR(AddNone(where.none()));
    if (!where.has_any()) return absl::OkStatus();
    const size_t first = steps_.size();
    VR_RETURN_IF_ERROR(AddNone(where.any()));
    NegateFrom(first);
    return absl::OkStatus();
  }

 private:
  absl::Status AddNone(const v1::Conditions& conditions) {
    const size_t own = steps_.size();
    for (const v1::Condition& inner : conditions.of()) {
      const size_t first = steps_.size();
      VR_RETURN_IF_ERROR(Add(inner));
      NegateFrom(first);
      const FilterStep& last = steps_.back();
      const bool always = last.kind == Kind::kNever && last.negated;
      if (always || (first > own && Absorbs(steps_[steps_.size() - 2], last))) steps_.pop_back();
    }
    return absl::OkStatus();
  }

  // Makes one step of two that each want a list without some items.
  bool Absorbs(FilterStep& step, const FilterStep& next) {
    const auto excludes = [](const FilterStep& s) {
      return s.kind == Kind::kContains && s.negated;
    };
    if (!excludes(step) || !excludes(next) || step.values != next.values ||
        step.first + step.extent != next.first) {
      return false;
    }
    uint64_t* const codes = filter_.words.data() + step.first;
    std::inplace_merge(codes, codes + step.extent, codes + step.extent + next.extent);
    step.extent += next.extent;
    return true;
  }

  void NegateFrom(size_t first) {
    if (steps_.size() == first) {
      steps_.push_back({.kind = Kind::kNever});
    } else if (steps_.size() == first + 1) {
      steps_.back().negated = !steps_.back().negated;
    } else {
      steps_.insert(steps_.begin() + static_cast<int64_t>(first), {.kind = Kind::kOpen});
      steps_.push_back({.kind = Kind::kClose});
    }
  }

  absl::Status AddComparisons(const v1::Condition& where) {
    if (where.column().empty()) return Invalid("where has a comparison without a column; name one");
    VR_ASSIGN_OR_RETURN(const Column* found, FindColumn(*filter_.table, where.column(), "where"));
    const Column& column = *found;
    if (!Compares(where)) {
      return Invalid("where names the column %s and no comparison; add one, such as `eq`",
                     Quoted(column.name));
    }
    if (where.has_exists()) {
      const size_t first = steps_.size();
      filter_.RequireValue(column);
      if (!where.exists()) NegateFrom(first);
    }
    if (column.provisional) {  // it has no value, and no type to check against
      if (HasRange(where) || where.has_eq() || where.has_is_in() || where.has_contains()) {
        steps_.push_back({.kind = Kind::kNever});
      }
      return absl::OkStatus();
    }
    if (where.has_contains()) VR_RETURN_IF_ERROR(AddContains(where.contains(), column));
    if (column.type != Type::kVector && column.type != Type::kTextList) {
      VR_RETURN_IF_ERROR(AddEqualities(where, column));
      if (!HasRange(where)) return absl::OkStatus();
      return column.type == Type::kText ? AddTextRange(where, column) : AddRange(where, column);
    }
    if (HasRange(where) || where.has_eq() || where.has_ne() || where.has_is_in() ||
        where.has_not_in()) {
      return Invalid("where compares the column %s, which holds %s; it can be tested only with %s",
                     Quoted(column.name), table::Describe(column),
                     column.type == Type::kVector ? "`exists`" : "`contains` and `exists`");
    }
    return absl::OkStatus();
  }

  absl::Status AddContains(const v1::Value& item, const Column& column) {
    if (column.type != Type::kTextList) {
      return Invalid(
          "where has `contains` on the column %s, which holds %s; it needs lists of text",
          Quoted(column.name), table::Describe(column));
    }
    VR_ASSIGN_OR_RETURN(const Place code, PlaceOf(item, column, "contains"));
    if (code.floor != code.ceiling) {
      steps_.push_back({.kind = Kind::kNever});
      return absl::OkStatus();
    }
    FilterStep& step = steps_.emplace_back(table::StepOn(column, Kind::kContains));
    step.first = filter_.words.size();
    step.extent = 1;
    filter_.words.push_back(absl::Int128Low64(code.floor));
    step.present = nullptr;  // a missing list is an empty one
    return absl::OkStatus();
  }

  absl::Status AddEqualities(const v1::Condition& where, const Column& column) {
    for (const bool negated : {false, true}) {
      if (negated ? where.has_ne() : where.has_eq()) {
        std::vector<uint64_t> key;
        VR_RETURN_IF_ERROR(
            AddKey(negated ? where.ne() : where.eq(), column, negated ? "ne" : "eq", key));
        filter_.RequireOneOf(column, std::move(key), negated);
      }
      if (negated ? where.has_not_in() : where.has_is_in()) {
        VR_ASSIGN_OR_RETURN(
            std::vector<uint64_t> keys,
            KeysOf(negated ? where.not_in() : where.is_in(), column, negated ? "not_in" : "is_in"));
        filter_.RequireOneOf(column, std::move(keys), negated);
      }
    }
    return absl::OkStatus();
  }

  struct Bound {
    const char* name;
    const v1::Value* value;  // null if the condition has none such
    bool lower;
    bool strict;
  };

  static std::array<Bound, 4> BoundsOf(const v1::Condition& where) {
    return {{{"gt", where.has_gt() ? &where.gt() : nullptr, true, true},
             {"gte", where.has_gte() ? &where.gte() : nullptr, true, false},
             {"lt", where.has_lt() ? &where.lt() : nullptr, false, true},
             {"lte", where.has_lte() ? &where.lte() : nullptr, false, false}}};
  }

  absl::Status AddRange(const v1::Condition& where, const Column& column) {
    auto [low, high] = KeyRangeOf(column);
    for (const Bound& bound : BoundsOf(where)) {
      if (bound.value == nullptr) continue;
      VR_ASSIGN_OR_RETURN(const Place place, PlaceOf(*bound.value, column, bound.name));
      if (bound.lower) {
        low = std::max(low, bound.strict ? place.floor + 1 : place.ceiling);
      } else {
        high = std::min(high, bound.strict ? place.ceiling - 1 : place.floor);
      }
    }
    if (low > high) {
      steps_.push_back({.kind = Kind::kNever});
    } else {
      filter_.RequireInterval(column, absl::Int128Low64(low), absl::Int128Low64(high - low));
    }
    return absl::OkStatus();
  }

  // Codes say nothing of their texts' order, so this marks those of the texts in the range.
  absl::Status AddTextRange(const v1::Condition& where, const Column& column) {
    std::vector<Bound> bounds;
    for (const Bound& bound : BoundsOf(where)) {
      if (bound.value == nullptr) continue;
      if (!bound.value->has_text()) return Mismatch(column, bound.name, *bound.value);
      bounds.push_back(bound);
    }
    const table::Dictionary& texts = *column.dictionary;
    const auto codes = texts.size();
    const size_t first = filter_.words.size();
    filter_.words.resize(first + codes / 64 + 1);
    for (int32_t code = 0; code < codes; ++code) {
      const bool within =
          std::ranges::all_of(bounds, [text = texts.Text(code)](const Bound& bound) {
            const int order = text.compare(bound.value->text());
            return order == 0 ? !bound.strict : (order > 0) == bound.lower;
          });
      if (within) filter_.words[first + code / 64] |= uint64_t{1} << code % 64;
    }
    steps_.emplace_back(table::StepOn(column, Kind::kMarked)).first = first;
    return absl::OkStatus();
  }

  table::Filter& filter_;
  std::vector<FilterStep>& steps_;
};

}  // namespace

absl::StatusOr<table::Filter> DecodeCondition(const v1::Condition& where, table::Pin table,
                                              bool may_block) {
  table::Filter filter = {std::move(table)};
  if (IsEmpty(where)) return filter;
  Size size;
  VR_RETURN_IF_ERROR(size.Add(where, *filter.table, 1));
  if (!may_block && size.listed + size.ranged_texts > kQuickValues) return WouldBlock();
  filter.steps.reserve(size.conditions + 1);
  VR_RETURN_IF_ERROR(Compiler(filter).Add(where));
  if (std::ranges::count(filter.steps, Kind::kContains, &FilterStep::kind) > kMaxContains) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "where has more than %d `contains`; those that follow each other in one `any` or `none` "
        "count as one",
        kMaxContains));
  }
  return filter;
}

bool IsEmpty(const v1::Condition& where) {
  return where.column().empty() && !Compares(where) && !where.has_all() && !where.has_any() &&
         !where.has_none();
}

absl::StatusOr<const Column*> FindColumn(const table::Snapshot& table, absl::string_view name,
                                         absl::string_view field) {
  if (const Column* column = table.Find(name)) return column;
  const auto append_name = [](std::string* out, const Column& column) { *out += column.name; };
  return Invalid("%s names the column %s, which the table \"%s\" lacks; it has %s", field,
                 Quoted(name), table.name, absl::StrJoin(table.columns, ", ", append_name));
}

}  // namespace vecreduce::api
