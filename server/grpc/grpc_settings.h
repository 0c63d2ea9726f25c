// How gRPC and the allocator are set up, shared with the do-nothing server of the benchmarks.
#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "grpcpp/impl/service_type.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/support/async_stream.h"
#include "grpcpp/support/byte_buffer.h"

namespace vecreduce::rpc {

using RawStream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

// Methods that are all streams of byte buffers in both directions. In HTTP/2 that is the same as
// any other kind, but a call arrives with its headers and can be refused before a message is read.
class RawService final : public grpc::Service {
 public:
  // Returns the method's index.
  int Add(std::string path);

  // Asks for the next call of the method at `index`.
  void Request(int index, grpc::ServerContext& context, RawStream& stream,
               grpc::ServerCompletionQueue* queue, void* tag) {
    RequestAsyncBidiStreaming(index, &context, &stream, queue, queue, tag);
  }

 private:
  std::deque<std::string> paths_;  // gRPC keeps pointers to them
};

void ApplyGrpcSettings(grpc::ServerBuilder& builder, int64_t max_message_bytes,
                       int64_t max_queue_bytes);

// How many completion queues to poll on a machine with this many cores.
int DefaultRpcThreads(int cores);

// Settings of the whole process, for a program's first lines.
void TuneProcess();

// Gives back the free memory that those settings keep, whenever the process has grown. It is the
// whole life of a thread.
[[noreturn]] void TrimHeapsAsTheyGrow();

}  // namespace vecreduce::rpc
