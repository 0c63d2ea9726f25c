// Uploads and downloads of resident tensors and of tables' rows.
#include <grpcpp/alarm.h>

#include <algorithm>
#include <list>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "client/cpp/connection.h"
#include "vecreduce/client.h"
#include "vecreduce/v1/table.grpc.pb.h"
#include "vecreduce/v1/tensor.grpc.pb.h"

namespace vecreduce::client {
namespace {

using internal::Attempts;
using internal::Connection;
using internal::FromGrpc;

// Waits on a queue rather than sleeping: gRPC reconnects only while some thread polls.
void Pause(absl::Duration delay, const std::stop_token& stop) {
  grpc::CompletionQueue queue;
  grpc::Alarm alarm;
  alarm.Set(&queue, absl::ToChronoTime(absl::Now() + delay), &alarm);
  const std::stop_callback on_stop(stop, [&] { alarm.Cancel(); });
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) queue.Shutdown();
}

struct Outcome {
  absl::Status status;
  bool final = false;  // the caller's own code failed, or has already seen part of the reply
};

absl::Status Retry(const Connection& connection, const CallOptions& options, bool writes,
                   const std::function<Outcome(grpc::ClientContext&)>& attempt) {
  Attempts attempts(connection, options);
  VR_RETURN_IF_ERROR(attempts.Check(writes));
  while (!options.stop.stop_requested()) {
    grpc::ClientContext context;
    attempts.Prepare(context);
    const std::stop_callback on_stop(options.stop, [&] { context.TryCancel(); });
    const Outcome outcome = attempt(context);
    if (outcome.final) return outcome.status;
    const auto delay = attempts.NextDelay(outcome.status, context);
    if (!delay) return outcome.status;
    Pause(*delay, options.stop);
  }
  return absl::CancelledError("the call was cancelled");
}

v1::Tensor RowNumbers(const std::vector<int64_t>& rows) {
  return MakeTensor(rows, {std::ssize(rows)});
}

std::string OrNew(const std::string& write_id) {
  return write_id.empty() ? internal::NewWriteId() : write_id;
}

v1::PutRequest FirstMessage(const std::string& name, const PutOptions& options) {
  v1::PutRequest message;
  message.set_name(name);
  message.set_append(options.append);
  message.set_if_exists(options.if_exists);
  message.set_if_not_replaced_since(options.if_not_replaced_since);
  message.mutable_columns()->Add(options.columns.begin(), options.columns.end());
  message.set_write_id(OrNew(options.write_id));
  if (options.persist) message.set_persist(*options.persist);
  if (options.if_rows) message.set_if_rows(*options.if_rows);
  if (options.at_rows) *message.mutable_at_rows() = RowNumbers(*options.at_rows);
  if (options.ttl && *options.ttl != absl::InfiniteDuration()) {
    absl::Duration rest;
    message.mutable_ttl()->set_seconds(absl::IDivDuration(*options.ttl, absl::Seconds(1), &rest));
    message.mutable_ttl()->set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(rest)));
  }
  return message;
}

// Rows `begin` to `end` of `view`, which has a shape and at least one row.
v1::Tensor CutRows(const TensorView& view, int64_t begin, int64_t end) {
  const int64_t rows = view.shape[0];
  TensorView head = view;
  head.shape[0] = end - begin;
  head.bytes = {};
  v1::Tensor block = MakeTensor(head);
  // Rows are one run of a row-major array, and a run in every column of a column-major one.
  const int64_t step = view.column_major ? ElementSize(view.dtype) : std::ssize(view.bytes) / rows;
  const auto* bytes = reinterpret_cast<const char*>(view.bytes.data());
  for (int64_t column = 0; column < std::ssize(view.bytes); column += rows * step) {
    block.mutable_data()->append(bytes + column + (begin * step), (end - begin) * step);
  }
  return block;
}

// Applies `visit` to each of the lists of `column`, with its counterpart in `other`.
template <typename Visit>
void ForEachList(const v1::Column& column, v1::Column& other, Visit visit) {
  visit(column.texts(), *other.mutable_texts());
  visit(column.integers(), *other.mutable_integers());
  visit(column.numbers(), *other.mutable_numbers());
  visit(column.booleans(), *other.mutable_booleans());
  visit(column.timestamps(), *other.mutable_timestamps());
  visit(column.text_lists(), *other.mutable_text_lists());
}

int64_t Length(const v1::Column& column) {
  if (!column.tensor().shape().empty()) return column.tensor().shape(0);
  return std::max({column.texts_size(), column.integers_size(), column.numbers_size(),
                   column.booleans_size(), column.timestamps_size(), column.text_lists_size(),
                   column.missing_size()});
}

// The rows of a write to a table, a block at a time. They must outlive it.
class RowCutter {
 public:
  absl::Status Add(const std::string& name, const v1::Column& column) {
    Part& part = parts_.emplace_back(Part{.name = &name, .column = &column});
    int64_t length = Length(column);
    if (column.has_tensor()) {
      VR_ASSIGN_OR_RETURN(part.view, ViewOf(column.tensor()));
      if (const v1::DataType dtype = column.tensor().dtype();
          dtype != v1::DATA_TYPE_UNSPECIFIED && dtype != part.view.dtype) {
        VR_ASSIGN_OR_RETURN(part.converted, Convert(part.view, dtype));
        VR_ASSIGN_OR_RETURN(part.view, ViewOf(part.converted));
      }
      VR_ASSIGN_OR_RETURN(const int64_t elements, CountElements(part.view));
      if (part.view.shape.empty()) part.view.shape = {elements};
      length = part.view.shape[0];
    }
    if (parts_.size() == 1) rows_ = length;
    if (length != rows_) {
      return absl::InvalidArgumentError(absl::StrCat("the column \"", name, "\" has ", length,
                                                     " rows, but \"", *parts_.front().name,
                                                     "\" has ", rows_));
    }
    const auto& missing = column.missing();
    if (!missing.empty() && (!std::is_sorted(missing.begin(), missing.end()) || missing[0] < 0 ||
                             *missing.rbegin() >= rows_)) {
      return absl::InvalidArgumentError(absl::StrCat("the missing positions of the column \"", name,
                                                     "\" must rise, from 0 to ", rows_ - 1));
    }
    return absl::OkStatus();
  }

  int64_t rows() const { return rows_; }

  // Puts about `bytes` of rows from `begin` on in `block`, and returns where they end.
  int64_t Cut(int64_t begin, int64_t bytes,
              google::protobuf::Map<std::string, v1::Column>& block) const {
    int64_t end = begin;
    for (; end < rows_ && bytes > 0; ++end) bytes -= RowBytes(static_cast<int>(end));
    for (const Part& part : parts_) {
      v1::Column& cut = block[*part.name];
      cut.set_type(part.column->type());
      ForEachList(*part.column, cut, [&](const auto& list, auto& into) {
        if (list.size() >= end) into.Add(list.begin() + begin, list.begin() + end);
      });
      if (part.column->has_tensor()) {
        *cut.mutable_tensor() = rows_ == 0 ? MakeTensor(part.view) : CutRows(part.view, begin, end);
      }
      const auto& missing = part.column->missing();
      for (auto row = std::lower_bound(missing.begin(), missing.end(), begin);
           row != missing.end() && *row < end; ++row) {
        cut.add_missing(*row - begin);
      }
    }
    return end;
  }

 private:
  struct Part {
    const std::string* name = nullptr;
    const v1::Column* column = nullptr;
    v1::Tensor converted;
    TensorView view;  // of the column's tensor, or of `converted`
  };

  int64_t RowBytes(int row) const {
    constexpr int64_t kScalarBytes = 12;
    int64_t bytes = 0;
    for (const Part& part : parts_) {
      const v1::Column& column = *part.column;
      bytes += kScalarBytes + (std::ssize(part.view.bytes) / rows_);
      if (row < column.texts_size()) bytes += std::ssize(column.texts(row));
      if (row < column.text_lists_size()) bytes += column.text_lists(row).ByteSizeLong();
    }
    return bytes;
  }

  std::list<Part> parts_;  // which views point into
  int64_t rows_ = 0;
};

template <typename Request, typename Response>
using RowWriter = std::unique_ptr<grpc::ClientWriter<Request>> (v1::TableService::Stub::*)(
    grpc::ClientContext*, Response*);

template <typename Request, typename Response>
absl::StatusOr<v1::TableInfo> WriteRows(const Connection& connection,
                                        RowWriter<Request, Response> open, const Request& first,
                                        const Rows& rows, const CallOptions& options) {
  RowCutter cutter;
  for (const auto& [name, column] : rows) VR_RETURN_IF_ERROR(cutter.Add(name, column));
  const auto stub = v1::TableService::NewStub(connection.channel());
  Response reply;
  VR_RETURN_IF_ERROR(Retry(connection, options, /*writes=*/true, [&](grpc::ClientContext& context) {
    const auto writer = std::invoke(open, *stub, &context, &reply);
    Request message = first;
    int64_t done = 0;
    do {
      done = cutter.Cut(done, connection.options().block_bytes, *message.mutable_columns());
      if (!writer->Write(message)) return Outcome{FromGrpc(writer->Finish())};
      message.Clear();
    } while (done < cutter.rows());
    writer->WritesDone();
    return Outcome{FromGrpc(writer->Finish())};
  }));
  return std::move(*reply.mutable_info());
}

void Append(const v1::Column& block, v1::Column& whole) {
  const int64_t before = Length(whole);
  for (const int64_t row : block.missing()) whole.add_missing(before + row);
  ForEachList(block, whole, [](const auto& list, auto& into) { into.MergeFrom(list); });
  if (block.tensor().shape().empty() || whole.tensor().shape().empty()) return;
  v1::Tensor& tensor = *whole.mutable_tensor();
  tensor.set_shape(0, before + block.tensor().shape(0));
  tensor.mutable_floats()->MergeFrom(block.tensor().floats());
  tensor.mutable_doubles()->MergeFrom(block.tensor().doubles());
  tensor.mutable_ints()->MergeFrom(block.tensor().ints());
  tensor.mutable_data()->append(block.tensor().data());
}

}  // namespace

absl::StatusOr<v1::TensorInfo> Client::PutBlocks(const std::string& name, int64_t count,
                                                 const BlockSource& block,
                                                 const PutOptions& options) const {
  if (count < 1) return absl::InvalidArgumentError("an upload needs a block, even one of no rows");
  const auto stub = v1::TensorService::NewStub(connection_->channel());
  v1::PutResponse reply;
  const v1::PutRequest first = FirstMessage(name, options);
  VR_RETURN_IF_ERROR(
      Retry(*connection_, options.call, /*writes=*/true, [&](grpc::ClientContext& context) {
        const auto writer = stub->Put(&context, &reply);
        v1::PutRequest message = first;
        for (int64_t index = 0; index < count; ++index, message.Clear()) {
          absl::StatusOr<v1::Tensor> rows = block(index);
          if (!rows.ok()) {
            context.TryCancel();  // a clean end would commit the blocks so far
            writer->Finish();
            return Outcome{.status = rows.status(), .final = true};
          }
          *message.mutable_rows() = *std::move(rows);
          if (!writer->Write(message)) return Outcome{FromGrpc(writer->Finish())};
        }
        writer->WritesDone();
        return Outcome{FromGrpc(writer->Finish())};
      }));
  return std::move(*reply.mutable_info());
}

absl::StatusOr<v1::TensorInfo> Client::Put(const std::string& name, const TensorView& rows,
                                           const PutOptions& options) const {
  VR_ASSIGN_OR_RETURN(const int64_t elements, CountElements(rows));
  TensorView view = rows;
  if (view.shape.empty()) view.shape = {elements};
  if (elements == 0) return PutBlocks(name, 1, [&](int64_t) { return MakeTensor(view); }, options);

  const int64_t total = view.shape[0];
  const int64_t row_bytes = std::ssize(view.bytes) / total;
  const int64_t step =
      std::clamp<int64_t>(connection_->options().block_bytes / row_bytes, 1, total);
  const auto block = [&](int64_t i) {
    return CutRows(view, i * step, std::min(total, (i + 1) * step));
  };
  return PutBlocks(name, (total + step - 1) / step, block, options);
}

absl::StatusOr<v1::TensorInfo> Client::Put(const std::string& name, const v1::Tensor& rows,
                                           const PutOptions& options) const {
  if (!rows.name().empty()) return PutBlocks(name, 1, [&](int64_t) { return rows; }, options);
  VR_ASSIGN_OR_RETURN(const TensorView view, ViewOf(rows));
  if (rows.dtype() == v1::DATA_TYPE_UNSPECIFIED || rows.dtype() == view.dtype) {
    return Put(name, view, options);
  }
  VR_ASSIGN_OR_RETURN(const v1::Tensor converted, Convert(view, rows.dtype()));
  VR_ASSIGN_OR_RETURN(const TensorView converted_view, ViewOf(converted));
  return Put(name, converted_view, options);
}

absl::Status Client::GetBlocks(const std::string& name, const BlockSink& sink,
                               const GetOptions& options) const {
  v1::GetRequest request;
  request.set_name(name);
  request.set_raw(true);
  request.set_version(options.version);
  if (options.take) *request.mutable_take() = RowNumbers(*options.take);
  const auto stub = v1::TensorService::NewStub(connection_->channel());
  return Retry(*connection_, options.call, /*writes=*/false, [&](grpc::ClientContext& context) {
    const auto reader = stub->Get(&context, request);
    bool delivered = false;
    for (v1::GetResponse message; reader->Read(&message);) {
      delivered = true;
      if (absl::Status status = sink(std::move(*message.mutable_rows())); !status.ok()) {
        context.TryCancel();
        reader->Finish();
        return Outcome{.status = std::move(status), .final = true};
      }
    }
    return Outcome{.status = FromGrpc(reader->Finish()), .final = delivered};
  });
}

absl::StatusOr<v1::Tensor> Client::Get(const std::string& name, const GetOptions& options) const {
  v1::Tensor whole;
  const auto append = [&](v1::Tensor block) {
    if (block.shape().empty()) return absl::InternalError("the server sent rows without a shape");
    if (whole.shape().empty()) {
      whole = std::move(block);
    } else {
      whole.set_shape(0, whole.shape(0) + block.shape(0));
      whole.mutable_data()->append(block.data());
    }
    return absl::OkStatus();
  };
  VR_RETURN_IF_ERROR(GetBlocks(name, append, options));
  return whole;
}

std::future<absl::StatusOr<v1::TensorInfo>> Client::PutAsync(std::string name, TensorView rows,
                                                             PutOptions options) const {
  return std::async(std::launch::async,
                    [client = Client(connection_), name = std::move(name), rows = std::move(rows),
                     options = std::move(options)] { return client.Put(name, rows, options); });
}

std::future<absl::StatusOr<v1::Tensor>> Client::GetAsync(std::string name,
                                                         GetOptions options) const {
  return std::async(std::launch::async,
                    [client = Client(connection_), name = std::move(name),
                     options = std::move(options)] { return client.Get(name, options); });
}

absl::StatusOr<v1::TableInfo> Client::Upsert(const std::string& table, const Rows& rows,
                                             const UpsertOptions& options) const {
  v1::UpsertRequest first;
  first.set_table(table);
  first.set_write_id(OrNew(options.write_id));
  first.set_only_new(options.only_new);
  if (options.persist) first.set_persist(*options.persist);
  return WriteRows(*connection_, &v1::TableService::Stub::Upsert, first, rows, options.call);
}

absl::StatusOr<v1::TableInfo> Client::Update(const std::string& table, const Rows& rows,
                                             const UpdateOptions& options) const {
  v1::UpdateRequest first;
  first.set_table(table);
  first.set_write_id(OrNew(options.write_id));
  return WriteRows(*connection_, &v1::TableService::Stub::Update, first, rows, options.call);
}

absl::StatusOr<v1::GetRowsResponse> Client::GetRows(const std::string& table,
                                                    const GetRowsOptions& options) const {
  v1::GetRowsRequest request;
  request.set_table(table);
  if (options.ids) *request.mutable_ids() = *options.ids;
  *request.mutable_where() = options.where;
  request.mutable_columns()->Add(options.columns.begin(), options.columns.end());
  if (options.limit) request.set_limit(*options.limit);
  request.set_page_token(options.page_token);
  request.set_raw(options.raw);
  const auto stub = v1::TableService::NewStub(connection_->channel());
  v1::GetRowsResponse whole;
  VR_RETURN_IF_ERROR(
      Retry(*connection_, options.call, /*writes=*/false, [&](grpc::ClientContext& context) {
        const auto reader = stub->GetRows(&context, request);
        if (reader->Read(&whole)) {  // in place of whatever an earlier attempt left
          for (v1::GetRowsResponse block; reader->Read(&block);) {
            for (const auto& [name, column] : block.columns()) {
              Append(column, (*whole.mutable_columns())[name]);
            }
            whole.set_next_page_token(block.next_page_token());
          }
        }
        return Outcome{FromGrpc(reader->Finish())};
      }));
  return whole;
}

}  // namespace vecreduce::client
