// The columns of tables that a request names, as operands, and their values in its reply.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/api/decode.h"
#include "server/plan/operand.h"
#include "server/table/view.h"
#include "vecreduce/v1/table.pb.h"

namespace vecreduce::api {

// Which columns an input may be. Vectors, integers and booleans count as numbers.
enum class Takes : uint8_t { kNumbers, kTimestampsToo, kAnything };

inline bool IsColumn(const v1::Tensor& tensor) {
  return !tensor.table().empty() || !tensor.column().empty();
}

// All columns of one table are of one snapshot, and have the same rows: those that match `where`
// and have a value in each column that the request names as a tensor.
class ColumnReader {
 public:
  // `where` is for the table of `chosen`, if that is a column, or else for the only table.
  ColumnReader(const DecodeContext& context, const google::protobuf::Message& request,
               const v1::Condition& where, const v1::Tensor* chosen)
      : context_(context), request_(request), where_(where), chosen_(chosen) {}

  // It may have to count those rows on the device, which gives WouldBlock() on an event loop.
  absl::StatusOr<ops::Operand> Read(const v1::Tensor& tensor, absl::string_view field, Takes takes);

  // The whole column, with dead rows and all, for a search that heeds its view's filter. `mask`, if
  // not null, is a column of the same table, and joins that filter.
  absl::StatusOr<ops::Operand> ReadWhole(const v1::Tensor& tensor, absl::string_view field,
                                         const v1::Tensor* mask);

  // Gives the job its views. Its demand must be set, and grows by theirs.
  absl::Status Finish(ops::Job& job);

 private:
  struct Named {
    const v1::Tensor* tensor;
    absl::string_view field;
  };
  struct Table {
    absl::string_view name;
    table::Pin snapshot;
    table::View* counted = nullptr;
  };

  absl::StatusOr<Table*> Pin(const v1::Tensor& tensor);
  absl::StatusOr<table::View*> NewView(const Table& table);

  const DecodeContext& context_;
  const google::protobuf::Message& request_;
  const v1::Condition& where_;
  const v1::Tensor* const chosen_;
  absl::InlinedVector<Named, 4> named_;  // every column in the request, once one has been read
  absl::InlinedVector<Table, 1> tables_;
  absl::InlinedVector<std::shared_ptr<table::View>, 1> views_;
};

// Whether rows can be grouped by the column, which the request has in `field`.
absl::Status CheckGroups(const table::Column& column, absl::string_view field);

// Makes a column of text an operand of integers that rise with its texts, and returns their order.
// That may take a sort.
absl::StatusOr<std::shared_ptr<const table::TextOrder>> RankTexts(ops::Operand& operand,
                                                                  const DecodeContext& context);

// If `input` is a column, the reply gets ids in `field`, under `key` if that is a map: those of the
// places in the result `source`, or without one those of all its rows.
void ReplyWithIds(const ops::Operand& input, absl::string_view field, absl::string_view source = "",
                  absl::string_view key = "");

// Writes what the engine has looked up for a job that is ok.
void EncodeLookups(const ops::Job& job, google::protobuf::Message& response);

}  // namespace vecreduce::api
