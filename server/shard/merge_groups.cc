// ReduceByKey. The first round finds the groups and gives most answers. Further ones give the
// deviations for variances, exact sums where tallies do not settle, and the places of extremes.
#include <algorithm>
#include <compare>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "kernels/group/partial.h"
#include "server/api/aggregates.h"
#include "server/api/column_codec.h"
#include "server/api/column_reader.h"
#include "server/api/condition.h"
#include "server/api/tensor_codec.h"
#include "server/ops/reduce_by_key/reduce_by_key.h"
#include "server/plan/overflow.h"
#include "server/shard/merge.h"

namespace vecreduce::shard {
namespace {

using kernels::Fold;
using kernels::Pass;
using table::Cell;

constexpr int64_t kExactRoundBytes = 4 << 20;
const std::string kTallies(ops::ReduceByKeyJob::Partial::kField);

v1::Op OpOf(Fold fold) { return static_cast<v1::Op>(fold); }
std::string NameOf(Fold fold) {
  return absl::AsciiStrToLower(absl::StripPrefix(v1::Op_Name(OpOf(fold)), "OP_"));
}

bool Locates(Fold fold) { return fold == Fold::kArgMin || fold == Fold::kArgMax; }
bool Spreads(Fold fold) { return fold == Fold::kVariance || fold == Fold::kStd; }
// Whose values decide, for the four folds of extremes.
std::optional<Fold> ExtremeOf(Fold fold) {
  if (fold == Fold::kMin || fold == Fold::kArgMin) return Fold::kMin;
  if (fold == Fold::kMax || fold == Fold::kArgMax) return Fold::kMax;
  return std::nullopt;
}

template <typename Visitor>
void ForEachInput(v1::ReduceByKeyRequest& request, const Visitor& visit) {
  visit(*request.mutable_values());
  if (request.has_weights()) visit(*request.mutable_weights());
  if (request.has_keys()) visit(*request.mutable_keys());
  for (v1::Tensor& keys : *request.mutable_key_columns()) visit(keys);
}

class GroupsMerge final : public Merge {
 public:
  GroupsMerge(v1::ReduceByKeyRequest request, const table::Snapshot& table, int shards,
              v1::ReduceByKeyResponse& response)
      : Merge(table, shards), request_(std::move(request)), response_(response), id_(table.ids()) {}

  absl::Status Check(const table::Snapshot& table) {
    if (!request_.has_keys() && request_.key_columns().empty()) {
      return Refused("ReduceByKey without keys or key_columns", "group by a column");
    }
    std::vector<std::string> columns;
    ForEachInput(request_, [&](v1::Tensor& input) {
      columns.push_back(input.column());
      Fix(input);
    });
    if (std::ranges::count(columns, "") > 0) {
      return Refused("ReduceByKey with values, keys or weights from elsewhere",
                     "keep them all in the table");
    }
    places_.emplace(request_.where(), columns);
    size_t next = 0;
    const auto operand = [&](const char* field) -> absl::StatusOr<ops::Operand> {
      VR_ASSIGN_OR_RETURN(const auto* column, api::FindColumn(table, columns[next++], field));
      return ops::Operand{.field = field, .dtype = column->dtype, .column = column};
    };
    VR_ASSIGN_OR_RETURN(const ops::Operand values, operand("values"));
    std::optional<ops::Operand> weights;
    if (weighted()) {
      VR_ASSIGN_OR_RETURN(weights, operand("weights"));
    }
    while (next < columns.size()) {
      VR_ASSIGN_OR_RETURN(const ops::Operand keys, operand("keys"));
      keys_.push_back({*keys.column});
    }
    if (values.column->type == table::Type::kVector) tail_ = {values.column->width};
    number_ = IsFloat(values.dtype) ? ops::AccumulatorFor(Fold::kSum, values, weights)
              : weighted()          ? DType::kFloat64
                                    : DType::kInt64;
    VR_ASSIGN_OR_RETURN(const ops::Aggregates aggregates,
                        api::DecodeAggregates(api::OperatorFields::Of(request_), values, weights));
    for (const ops::Aggregate& aggregate : aggregates.list) {
      VR_RETURN_IF_ERROR(CheckMerges(aggregate.folding.fold, values.dtype));
      results_.push_back({aggregate});
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Round> Next(Answers answers) override {
    if (answers.empty()) return AskGroups();
    VR_RETURN_IF_ERROR((this->*take_)(answers));
    if (!unsettled_.empty()) return AskExactSums();
    if (Wants(Spreads) && pass_ != Pass::kSpread) return AskSpread();
    if (places_->wanted() && take_ != &GroupsMerge::TakePlaces) {
      take_ = &GroupsMerge::TakePlaces;
      return ToAll(places_->Ask());
    }
    Reply();
    return Round();
  }

 private:
  struct Result {
    Fold fold() const { return aggregate.folding.fold; }

    ops::Aggregate aggregate;
    std::string bytes;
    std::vector<int64_t> orders;  // of the rows that it locates,
    table::Values ids;            // and their ids
  };

  bool weighted() const { return request_.has_weights(); }
  int64_t width() const { return tail_.empty() ? 1 : tail_.front(); }
  int64_t cells() const { return groups_ * width(); }
  template <typename Predicate>
  bool Wants(const Predicate& predicate) const {
    return std::ranges::any_of(results_, predicate, &Result::fold);
  }

  // The others are rounded in the order of the rows, or need all of a group's elements at once.
  absl::Status CheckMerges(Fold fold, DType dtype) const {
    const std::string name(v1::Op_Name(OpOf(fold)));
    if (weighted() && (ExtremeOf(fold) || (Spreads(fold) && dtype == DType::kInt64))) {
      return Refused(absl::StrCat(name, Spreads(fold) ? " of integers" : "", " with weights"),
                     "get the rows, and send them");
    }
    const bool merges = fold == Fold::kSum || fold == Fold::kMean || fold == Fold::kCount ||
                        fold == Fold::kCountNonzero || Spreads(fold) || ExtremeOf(fold);
    return merges ? absl::OkStatus() : Refused(name, "get the rows, and send them");
  }

  // Null for a result that is merged from the shards' own.
  void* kernels::Answers::* TalliedAs(const Result& result) const {
    const bool whole_products = weighted() && !IsFloat(result.aggregate.folding.accumulator);
    if (result.fold() == Fold::kSum && !whole_products) return &kernels::Answers::sum;
    if (result.fold() == Fold::kMean) return &kernels::Answers::mean;
    if (result.fold() == Fold::kVariance) return &kernels::Answers::variance;
    return result.fold() == Fold::kStd ? &kernels::Answers::std : nullptr;
  }

  // Asks for a count alone.
  v1::Part NewPart() const {
    v1::Part part;
    v1::ReduceByKeyRequest& own = *part.mutable_groups()->mutable_request() = request_;
    own.clear_op();
    own.clear_ops();
    own.clear_ddof();
    own.add_ops(v1::OP_COUNT);
    part.mutable_groups()->set_tallies(std::ranges::any_of(
        results_, [&](const Result& one) { return TalliedAs(one) != nullptr; }));
    return part;
  }

  Round AskGroups() {
    v1::Part part = NewPart();
    v1::Part::Groups& groups = *part.mutable_groups();
    for (const Result& result : results_) {
      if (TalliedAs(result) != nullptr) continue;
      groups.mutable_request()->add_ops(OpOf(result.fold()));
      if (Locates(result.fold()))
        groups.mutable_request()->add_ops(OpOf(*ExtremeOf(result.fold())));
    }
    const kernels::Summands summands = {
        .number = number_, .weights = weighted() ? this : nullptr, .skip_nan = request_.skip_nan()};
    pass_ = kernels::FirstPass(
        summands, Wants([](Fold fold) { return ExtremeOf(fold).has_value(); }), Wants(Spreads));
    groups.set_extremes(pass_ == Pass::kFull);
    take_ = &GroupsMerge::TakeGroups;
    return ToAll(std::move(part));
  }

  absl::Status TakeGroups(const Answers& answers) {
    VR_RETURN_IF_ERROR(MergeKeys(answers));
    VR_ASSIGN_OR_RETURN(counts_, Added(answers, "counts", request_.skip_nan() ? width() : 1));
    bool tallies = false;
    for (Result& result : results_) {
      if (TalliedAs(result) != nullptr) {
        tallies = true;
        result.bytes.resize(cells() * SizeOf(result.aggregate.dtype()));
      } else if (ExtremeOf(result.fold())) {
        VR_RETURN_IF_ERROR(PickExtremes(answers, result));
      } else {
        VR_ASSIGN_OR_RETURN(result.bytes, Added(answers, NameOf(result.fold()), width()));
      }
    }
    if (Wants(Spreads)) centers_.resize(cells() * kernels::CenterBytes(number_));
    return tallies ? TakeTallies(answers) : absl::OkStatus();
  }

  // Each shard's groups come in order, and by their values: its codes for texts are its own.
  absl::Status MergeKeys(const Answers& answers) {
    struct Group {
      int shard;
      int64_t place;
    };
    std::vector<std::vector<std::vector<Cell>>> keys(shards());  // by shard, column and group
    const auto compare = [&](const Group& a, const Group& b) {
      for (size_t i = 0; i < keys_.size(); ++i) {
        const absl::string_view of_a = *keys[a.shard][i][a.place];
        const absl::string_view of_b = *keys[b.shard][i][b.place];
        if (of_a == of_b) continue;
        if (keys_[i].field.dtype != DType::kInt64) return of_a.compare(of_b) <=> 0;
        return table::NumberIn<int64_t>(of_a) <=> table::NumberIn<int64_t>(of_b);
      }
      return std::strong_ordering::equal;
    };
    std::vector<Group> all;
    for (int shard = 0; shard < shards(); ++shard) {
      VR_ASSIGN_OR_RETURN(const Array counts, IntegersIn(answers[shard], "counts"));
      const int64_t groups = counts.shape.front();
      for (size_t i = 0; i < keys_.size(); ++i) {
        VR_ASSIGN_OR_RETURN(
            keys[shard].emplace_back(),
            CellsIn(answers[shard], absl::StrCat("key_values/", i), keys_[i].field, groups));
        if (!std::ranges::all_of(keys[shard].back(), &Cell::has_value)) return Garbled();
      }
      for (int64_t place = 0; place < groups; ++place) all.push_back({shard, place});
      std::inplace_merge(all.begin(), all.end() - groups, all.end(),
                         [&](const Group& a, const Group& b) { return compare(a, b) < 0; });
    }
    merged_as_.resize(shards());
    for (size_t i = 0; i < all.size(); ++i) {
      const auto [shard, place] = all[i];
      if (i == 0 || compare(all[i - 1], all[i]) != 0) {
        ++groups_;
        for (size_t key = 0; key < keys_.size(); ++key) keys_[key].Add(keys[shard][key][place]);
      }
      merged_as_[shard].push_back(groups_ - 1);
    }
    return absl::OkStatus();
  }

  // Where each of a shard's cells goes, if a group has `each`.
  std::vector<int64_t> CellsOf(int shard, int64_t each) const {
    std::vector<int64_t> places;
    places.reserve(merged_as_[shard].size() * each);
    for (const int64_t group : merged_as_[shard]) {
      for (int64_t i = 0; i < each; ++i) places.push_back(group * each + i);
    }
    return places;
  }

  absl::StatusOr<std::string> Added(const Answers& answers, const std::string& name,
                                    int64_t each) const {
    std::vector<__int128_t> sums(groups_ * each);
    for (int shard = 0; shard < shards(); ++shard) {
      const std::vector<int64_t> places = CellsOf(shard, each);
      VR_ASSIGN_OR_RETURN(const Array own, IntegersIn(answers[shard], name, std::ssize(places)));
      for (int64_t i = 0; i < std::ssize(places); ++i) sums[places[i]] += own.IntegerAt(i);
    }
    std::string bytes;
    for (const __int128_t sum : sums) {
      const auto narrow = static_cast<int64_t>(sum);
      if (narrow != sum) return ops::Overflowed();
      absl::StrAppend(&bytes, table::BytesOf(narrow));
    }
    return bytes;
  }

  absl::Status PickExtremes(const Answers& answers, Result& result) {
    struct Pick {
      std::pair<uint64_t, int64_t> rank;
      Cell value;  // the extreme, or the id of its row
    };
    const Fold extreme = *ExtremeOf(result.fold());
    const bool locates = Locates(result.fold());
    const std::string name = NameOf(result.fold());
    std::vector<Pick> picks(cells(), {{0, -1}});
    for (int shard = 0; shard < shards(); ++shard) {
      const std::vector<int64_t> places = CellsOf(shard, width());
      const int64_t size = std::ssize(places);
      VR_ASSIGN_OR_RETURN(const Array values, ArrayIn(answers[shard], NameOf(extreme), size));
      if (values.dtype != result.aggregate.folding.accumulator) return Garbled();
      std::vector<int64_t> orders(size);
      std::vector<Cell> ids;
      if (locates) {
        VR_ASSIGN_OR_RETURN(orders, OrdersIn(answers[shard], name, size));
        VR_ASSIGN_OR_RETURN(ids, CellsIn(answers[shard], "ids/" + name, id_, size));
      }
      for (int64_t i = 0; i < size; ++i) {
        const std::pair rank(values.RankKeyAt(i, extreme == Fold::kMin), orders[i]);
        Pick& pick = picks[places[i]];
        if (orders[i] < 0 || (pick.rank.second >= 0 && pick.rank <= rank)) continue;
        pick = {rank, locates ? ids[i] : values.At(i)};
      }
    }
    result.ids = {id_};
    for (const auto& [rank, value] : picks) {
      if (locates) {
        result.orders.push_back(rank.second);
        result.ids.Add(value);
      } else {
        absl::StrAppend(&result.bytes, *value);
      }
    }
    places_->Want(result.orders);
    return absl::OkStatus();
  }

  // Where the pass that is under way writes.
  kernels::Answers PassAnswers() {
    kernels::Answers answers = {.ddof = request_.ddof(), .overflow = &overflow_};
    if (Wants(Spreads)) answers.centers = centers_.data();
    for (Result& result : results_) {
      const auto place = TalliedAs(result);
      if (place != nullptr && Spreads(result.fold()) == (pass_ == Pass::kSpread)) {
        answers.*place = result.bytes.data();
      }
    }
    return answers;
  }

  absl::Status TakeTallies(const Answers& answers) {
    tallies_.emplace(number_, pass_, weighted(), cells());
    for (int shard = 0; shard < shards(); ++shard) {
      const std::vector<int64_t> places = CellsOf(shard, width());
      const int64_t words = std::ssize(places) * kernels::TallyWords(number_, pass_);
      VR_ASSIGN_OR_RETURN(const Array own, IntegersIn(answers[shard], kTallies, words));
      tallies_->Add(own.data.data(), places);
    }
    unsettled_ = tallies_->Finish(PassAnswers());
    return overflow_ == 0 ? absl::OkStatus() : ops::Overflowed();
  }

  // Asks a shard for the pass that is under way. It finds its groups again in the same order.
  v1::Part LaterPart(int shard) const {
    v1::Part part = NewPart();
    if (pass_ != Pass::kSpread) return part;
    const size_t size = width() * kernels::CenterBytes(number_);
    std::string& centers = *part.mutable_groups()->mutable_centers();
    for (const int64_t group : merged_as_[shard]) centers.append(centers_, group * size, size);
    return part;
  }

  Round AskSpread() {
    pass_ = Pass::kSpread;
    take_ = &GroupsMerge::TakeTallies;
    Round round;
    for (int shard = 0; shard < shards(); ++shard) {
      v1::Part part = LaterPart(shard);
      round.push_back(Seal(part));
    }
    return round;
  }

  Round AskExactSums() {
    const int64_t words = kernels::ExactSumWords(number_, pass_);
    const int64_t count = std::min(std::ssize(unsettled_), kExactRoundBytes / (8 * words));
    settling_.assign(unsettled_.end() - count, unsettled_.end());
    unsettled_.resize(unsettled_.size() - count);
    asked_.assign(shards(), {});
    take_ = &GroupsMerge::TakeExactSums;
    Round round;
    for (int shard = 0; shard < shards(); ++shard) {
      v1::Part part = LaterPart(shard);
      const std::vector<int64_t>& groups = merged_as_[shard];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t group = settling_[i] / width();
        const auto own = std::ranges::lower_bound(groups, group);
        if (own == groups.end() || *own != group) continue;
        part.mutable_groups()->add_exact_cells((own - groups.begin()) * width() +
                                               settling_[i] % width());
        asked_[shard].push_back(i);
      }
      round.push_back(asked_[shard].empty() ? nullptr : Seal(part));
    }
    return round;
  }

  absl::Status TakeExactSums(const Answers& answers) {
    const int64_t words = kernels::ExactSumWords(number_, pass_);
    std::vector<int64_t> sums(settling_.size() * words);
    for (int shard = 0; shard < shards(); ++shard) {
      const int64_t size = std::ssize(asked_[shard]) * words;
      if (size == 0) continue;
      VR_ASSIGN_OR_RETURN(const Array own, IntegersIn(answers[shard], kTallies, size));
      for (int64_t i = 0; i < size; ++i) {
        sums[asked_[shard][i / words] * words + i % words] += own.IntegerAt(i);
      }
    }
    const kernels::Answers to = PassAnswers();
    for (size_t i = 0; i < settling_.size(); ++i)
      tallies_->Settle(settling_[i], &sums[i * words], to);
    return absl::OkStatus();
  }

  absl::Status TakePlaces(const Answers& answers) { return places_->Take(answers); }

  void Reply() {
    const bool raw = request_.output().raw();
    Shape shape = tail_;
    shape.insert(shape.begin(), groups_);
    PutTensor(DType::kInt64, request_.skip_nan() ? shape : Shape{groups_}, counts_, raw,
              *response_.mutable_counts());
    for (const table::Values& keys : keys_)
      api::EncodeColumn(keys, raw, *response_.add_key_values());
    for (Result& result : results_) {
      if (Locates(result.fold())) {
        result.bytes = places_->Of(result.orders);
        api::EncodeColumn(result.ids, raw, (*response_.mutable_ids())[NameOf(result.fold())]);
      }
      PutTensor(result.aggregate.dtype(), shape, result.bytes, raw,
                api::TensorNamed(response_, result.aggregate.field));
    }
  }

  v1::ReduceByKeyRequest request_;
  v1::ReduceByKeyResponse& response_;
  const table::Field id_;
  Shape tail_;                                                   // of the values, after their rows
  DType number_ = DType::kFloat32;                               // as in kernels::Summands
  absl::Status (GroupsMerge::*take_)(const Answers&) = nullptr;  // for the round that is under way

  int64_t groups_ = 0;
  std::vector<table::Values> keys_;
  std::vector<std::vector<int64_t>> merged_as_;  // by shard: where each of its groups goes, rising
  std::string counts_;
  std::vector<Result> results_;
  std::optional<Places> places_;

  Pass pass_ = Pass::kPlain;
  std::optional<kernels::MergedTallies> tallies_;
  std::string centers_;
  int32_t overflow_ = 0;
  std::vector<int64_t> unsettled_;           // cells that have yet to be asked for exactly
  std::vector<int64_t> settling_;            // those that are being asked for
  std::vector<std::vector<int64_t>> asked_;  // by shard: the places in that list of those it has
};

}  // namespace

NewMerge MergeOf(const v1::ReduceByKeyRequest& request, const table::Snapshot& table, int shards,
                 v1::ReduceByKeyResponse& response) {
  auto merge = std::make_unique<GroupsMerge>(request, table, shards, response);
  VR_RETURN_IF_ERROR(merge->Check(table));
  return merge;
}

}  // namespace vecreduce::shard
