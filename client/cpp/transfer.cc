// Uploads and downloads of resident tensors.
#include <grpcpp/alarm.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "client/cpp/connection.h"
#include "vecreduce/client.h"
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

v1::PutRequest FirstMessage(const std::string& name, const PutOptions& options) {
  v1::PutRequest message;
  message.set_name(name);
  message.set_append(options.append);
  message.set_if_exists(options.if_exists);
  message.set_if_not_replaced_since(options.if_not_replaced_since);
  message.mutable_columns()->Add(options.columns.begin(), options.columns.end());
  message.set_write_id(options.write_id.empty() ? internal::NewWriteId() : options.write_id);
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

}  // namespace vecreduce::client
