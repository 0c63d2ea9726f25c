// What every decoder is made of:
//
//   RequestReader reader(context, request);
//   auto job = std::make_unique<ops::SomeJob>();
//   VR_ASSIGN_OR_RETURN(job->input, reader.Tensor(request.input(), "input"));
//   return reader.Finish(std::move(job), request.output());
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/api/column_reader.h"
#include "server/api/decode.h"
#include "server/api/tensor_codec.h"
#include "server/plan/operand.h"
#include "server/plan/vectors.h"

namespace vecreduce::api {

// Reads the tensors of one request. A name that occurs twice is the same version both times.
class RequestReader {
 public:
  // For a call that computes nothing, and so takes no columns of tables.
  explicit RequestReader(const DecodeContext& context) : context_(context) {}
  // `chosen` is as in ColumnReader.
  template <typename Request>
  RequestReader(const DecodeContext& context, const Request& request,
                const v1::Tensor* chosen = nullptr)
      : context_(context), columns_(std::in_place, context, request, request.where(), chosen) {}

  // In any form. A field that the request leaves out is refused: ask has_...() for optional ones.
  absl::StatusOr<ops::Operand> Tensor(const v1::Tensor& tensor, absl::string_view field,
                                      Takes takes = Takes::kNumbers,
                                      DType if_empty = DType::kFloat32);
  // As in ColumnReader::ReadWhole.
  absl::StatusOr<ops::Operand> WholeColumn(const v1::Tensor& tensor, absl::string_view field,
                                           const v1::Tensor* mask);
  // The same, of an integer dtype and any shape. Inputs::Indices checks the values.
  absl::StatusOr<ops::Operand> Integers(const v1::Tensor& tensor, absl::string_view field);
  // Integers shaped [n], which [n, 1] becomes.
  absl::StatusOr<ops::Operand> IntegerVector(const v1::Tensor& tensor, absl::string_view field);
  // An IntegerVector of one entry or more.
  absl::StatusOr<ops::Operand> Offsets(const v1::Tensor& tensor, absl::string_view field);

  // An IntegerVector, or a column to group rows by. Texts become their ranks in `order`.
  struct Keys {
    ops::Operand operand;
    std::shared_ptr<const table::TextOrder> order;
  };
  absl::StatusOr<Keys> KeyVector(const v1::Tensor& tensor, absl::string_view field);

  // The `input`, `along` and `weights` of a request.
  template <typename Request>
  absl::StatusOr<ops::Vectors> Vectors(const Request& request, Takes takes = Takes::kNumbers) {
    return Vectors(request.input(), takes, request.along(),
                   request.has_weights() ? &request.weights() : nullptr);
  }

  // For a job that takes each of `m` things with each of `n`, over `width` elements.
  void Compares(int64_t m, int64_t n, int64_t width);

  // For a job whose `field` has the rows and columns of `input`, an operand that this has read. If
  // the field is stored, it keeps their names and numbers as far as they still hold.
  void Mirrors(absl::string_view field, const ops::Operand& input);

  // The last step of every decoder. Checks `output` against the job's ReplyFields, the caller's
  // rights and the limit on replies, and the job's work against its data. Sets the job's output,
  // pins, views, demand and bytes.
  Decoded Finish(std::unique_ptr<ops::Job> job, const v1::Output& output);

 private:
  struct Pinned {
    absl::string_view name;
    store::Pin pin;
    store::Columns columns;
  };

  void PassLabelsOn(ops::OutputOptions& options) const;
  absl::StatusOr<store::Pin> Pin(absl::string_view name, absl::string_view field);
  absl::StatusOr<ops::Vectors> Vectors(const v1::Tensor& input, Takes takes, const v1::Along& along,
                                       const v1::Tensor* weights);

  const DecodeContext& context_;
  std::optional<ColumnReader> columns_;
  absl::InlinedVector<Pinned, 2> pins_;
  absl::string_view mirror_;  // the arguments of Mirrors
  const ops::Operand* mirrored_ = nullptr;
  std::vector<std::pair<store::Pin, uint64_t>> versions_;
  int64_t sent_bytes_ = 0;
  int64_t data_ = 0;  // the elements read, without those that `take` repeats
  double steps_ = 0;  // the job's work, at least
};

}  // namespace vecreduce::api
