// Searches and ArgMax: the best rows of all are among each shard's best.
#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/api/column_codec.h"
#include "server/api/column_reader.h"
#include "server/api/condition.h"
#include "server/shard/merge.h"

namespace vecreduce::shard {
namespace {

using table::Cell;

// Lists of rows, best first: one for each query of a search, or for each vector of an ArgMax.
class Best {
 public:
  struct Layout {
    std::string scores;  // the name of that result
    bool smallest = false;
    int64_t k = 0;                   // 0: no limit
    bool ragged = false;             // lists have "offsets". Otherwise each is padded to k
    std::optional<size_t> group_by;  // the column in which a list has no value twice
  };

  explicit Best(Layout layout) : layout_(std::move(layout)) {}

  // The cells of this name go with each row. Returns their place in `columns`.
  size_t Carry(const std::string& name, const table::Field& field) {
    const size_t place = std::ranges::find(names_, name) - names_.begin();
    if (place == names_.size()) {
      names_.push_back(name);
      columns.push_back({field});
    }
    return place;
  }
  void GroupBy(size_t column) { layout_.group_by = column; }

  absl::Status Take(const Answers& answers) {
    for (const v1::PartAnswer& answer : answers) VR_RETURN_IF_ERROR(Read(answer));
    const Source& first = sources_.front();
    for (size_t list = 0; list + 1 < first.offsets.size(); ++list) Pick(list);
    dtype = first.scores.dtype;
    shape = layout_.ragged ? Shape{std::ssize(orders)} : first.scores.shape;
    sources_.clear();
    return absl::OkStatus();
  }

  DType dtype = DType::kFloat32;
  Shape shape;
  std::string scores;
  std::vector<int64_t> orders;  // -1 for padding
  std::vector<int64_t> offsets = {0};
  std::vector<table::Values> columns;

 private:
  struct Source {
    Array scores;
    std::vector<int64_t> orders;
    std::vector<int64_t> offsets;
    std::vector<std::vector<Cell>> columns;
  };
  struct Entry {
    uint64_t key;
    int64_t order;
    const Source* source;
    int64_t place;
  };

  absl::Status Read(const v1::PartAnswer& answer) {
    Source& source = sources_.emplace_back();
    VR_ASSIGN_OR_RETURN(source.scores, ArrayIn(answer, layout_.scores));
    const int64_t size = source.scores.size();
    VR_ASSIGN_OR_RETURN(source.orders, OrdersIn(answer, "", size));
    for (size_t i = 0; i < names_.size(); ++i) {
      VR_ASSIGN_OR_RETURN(source.columns.emplace_back(),
                          CellsIn(answer, names_[i], columns[i].field, size));
    }
    if (layout_.ragged) {
      VR_ASSIGN_OR_RETURN(const Array ends, IntegersIn(answer, "offsets"));
      for (int64_t i = 0; i < ends.size(); ++i) source.offsets.push_back(ends.IntegerAt(i));
    } else {
      for (int64_t end = 0; end <= size; end += layout_.k) source.offsets.push_back(end);
    }
    const Source& first = sources_.front();
    const bool fits = !source.offsets.empty() && source.offsets.front() == 0 &&
                      source.offsets.back() == size && std::ranges::is_sorted(source.offsets) &&
                      source.offsets.size() == first.offsets.size() &&
                      source.scores.dtype == first.scores.dtype;
    return fits ? absl::OkStatus() : Garbled();
  }

  void Pick(size_t list) {
    entries_.clear();
    for (const Source& source : sources_) {
      for (int64_t i = source.offsets[list]; i < source.offsets[list + 1]; ++i) {
        if (source.orders[i] < 0) break;
        entries_.push_back(
            {source.scores.RankKeyAt(i, layout_.smallest), source.orders[i], &source, i});
      }
    }
    std::ranges::stable_sort(entries_, [](const Entry& a, const Entry& b) {
      return std::tie(a.key, a.order) < std::tie(b.key, b.order);
    });
    // A group that is among the k best of all is also among the k best where its best row lies.
    absl::flat_hash_set<absl::string_view> groups;
    int64_t taken = 0;
    for (const Entry& entry : entries_) {
      if (layout_.group_by &&
          !groups.insert(entry.source->columns[*layout_.group_by][entry.place].value_or(""))
               .second) {
        continue;
      }
      Append(*entry.source, entry.place);
      if (++taken == layout_.k) break;
    }
    // No shard has more rows than all together, so each has padding there.
    for (; !layout_.ragged && taken < layout_.k; ++taken) {
      Append(sources_.front(), sources_.front().offsets[list] + taken);
    }
    offsets.push_back(std::ssize(orders));
  }

  void Append(const Source& source, int64_t place) {
    absl::StrAppend(&scores, source.scores.At(place));
    orders.push_back(source.orders[place]);
    for (size_t i = 0; i < columns.size(); ++i) columns[i].Add(source.columns[i][place]);
  }

  Layout layout_;
  std::vector<std::string> names_;  // of `columns` in the answers
  std::vector<Source> sources_;
  std::vector<Entry> entries_;
};

class SearchMerge final : public Merge {
 public:
  SearchMerge(const v1::SimilarityRequest& request, const table::Snapshot& table, int shards,
              v1::SimilarityResponse& response)
      : Merge(table, shards),
        request_(request),
        response_(response),
        best_({.scores = "scores",
               .smallest = request.metric() == v1::METRIC_EUCLIDEAN ||
                           request.metric() == v1::METRIC_SQUARED_EUCLIDEAN,
               .k = request.top_k(),
               .ragged = request.has_threshold()}) {}

  absl::Status FindColumns(const table::Snapshot& table) {
    best_.Carry("ids/", table.ids());
    for (const std::string& name : request_.columns()) {
      VR_ASSIGN_OR_RETURN(const table::Column* column, api::FindColumn(table, name, "columns"));
      best_.Carry("columns/" + name, *column);
    }
    replied_columns_ = best_.columns.size();
    if (const std::string& name = request_.group_by(); !name.empty()) {
      VR_ASSIGN_OR_RETURN(const table::Column* column, api::FindColumn(table, name, "group_by"));
      best_.GroupBy(best_.Carry("columns/" + name, *column));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Round> Next(Answers answers) override {
    if (answers.empty()) {
      v1::Part part;
      v1::SimilarityRequest& own = *part.mutable_similarity() = request_;
      Fix(*own.mutable_corpus());
      if (!own.group_by().empty()) own.add_columns(own.group_by());
      return ToAll(std::move(part));
    }
    VR_RETURN_IF_ERROR(best_.Take(answers));
    const bool raw = request_.output().raw();
    PutTensor(best_.dtype, best_.shape, best_.scores, raw, *response_.mutable_scores());
    if (request_.has_threshold()) {
      const int64_t size = std::ssize(best_.offsets);
      PutTensor(DType::kInt64, {size},
                {reinterpret_cast<const char*>(best_.offsets.data()), size * sizeof(int64_t)}, raw,
                *response_.mutable_offsets());
    }
    for (size_t i = 0; i < replied_columns_; ++i) {
      const table::Values& values = best_.columns[i];
      api::EncodeColumn(
          values, raw,
          i == 0 ? *response_.mutable_ids() : (*response_.mutable_columns())[values.field.name]);
    }
    return Round();
  }

 private:
  const v1::SimilarityRequest& request_;
  v1::SimilarityResponse& response_;
  Best best_;
  size_t replied_columns_ = 0;
};

class ArgMaxMerge final : public Merge {
 public:
  ArgMaxMerge(const v1::ArgMaxRequest& request, const table::Snapshot& table, int shards,
              v1::ArgMaxResponse& response)
      : Merge(table, shards),
        request_(request),
        response_(response),
        best_({.scores = "values", .smallest = request.smallest(), .k = std::max(request.k(), 1)}),
        places_(request.where(), {request.input().column()}) {
    best_.Carry("ids/", table.ids());
  }

  absl::StatusOr<Round> Next(Answers answers) override {
    if (answers.empty()) {
      v1::Part part;
      Fix(*(*part.mutable_arg_max() = request_).mutable_input());
      return ToAll(std::move(part));
    }
    if (places_.wanted()) {
      VR_RETURN_IF_ERROR(places_.Take(answers));
    } else {
      VR_RETURN_IF_ERROR(best_.Take(answers));
      places_.Want(best_.orders);
      if (places_.wanted()) return ToAll(places_.Ask());
    }
    const bool raw = request_.output().raw();
    PutTensor(DType::kInt64, best_.shape, places_.Of(best_.orders), raw,
              *response_.mutable_indices());
    PutTensor(best_.dtype, best_.shape, best_.scores, raw, *response_.mutable_values());
    api::EncodeColumn(best_.columns.front(), raw, *response_.mutable_ids());
    return Round();
  }

 private:
  const v1::ArgMaxRequest& request_;
  v1::ArgMaxResponse& response_;
  Best best_;
  Places places_;
};

}  // namespace

NewMerge MergeOf(const v1::SimilarityRequest& request, const table::Snapshot& table, int shards,
                 v1::SimilarityResponse& response) {
  if (api::IsColumn(request.queries())) {
    return Refused("a column as queries", "get its rows, and send them");
  }
  if (!api::IsColumn(request.corpus())) {
    return Refused("a column beside a corpus from elsewhere", "get its rows, and send them");
  }
  if (!request.has_top_k() && !request.has_threshold()) {
    return Refused("Similarity without top_k or threshold", "set one of them");
  }
  if (request.has_candidates() || (request.has_mask() && !api::IsColumn(request.mask()))) {
    return Refused(request.has_candidates() ? "candidates" : "a mask that is no column",
                   "choose the rows with where");
  }
  auto merge = std::make_unique<SearchMerge>(request, table, shards, response);
  VR_RETURN_IF_ERROR(merge->FindColumns(table));
  return merge;
}

NewMerge MergeOf(const v1::ArgMaxRequest& request, const table::Snapshot& table, int shards,
                 v1::ArgMaxResponse& response) {
  if (request.has_weights()) return Refused("ArgMax with weights", "keep the products in a column");
  const v1::Along& along = request.along();
  if (!along.has_offsets() && api::IsColumn(request.input())) {
    VR_ASSIGN_OR_RETURN(const table::Column* column,
                        api::FindColumn(table, request.input().column(), "input"));
    if (column->type != table::Type::kVector ||
        (along.has_axis() && (along.axis() == 0 || along.axis() == -2))) {
      return std::make_unique<ArgMaxMerge>(request, table, shards, response);
    }
  }
  return Refused("ArgMax along anything but the rows of a column", "set along.axis to 0");
}

}  // namespace vecreduce::shard
