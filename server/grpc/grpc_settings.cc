#include "server/grpc/grpc_settings.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "grpcpp/impl/rpc_service_method.h"
#include "grpcpp/resource_quota.h"

namespace vecreduce::rpc {
namespace {

// By default glibc returns a large message's memory at once, and the next one faults it back in
// page by page, which takes longer than copying the message.
void KeepFreeMemory(bool keep) {
  mallopt(M_TRIM_THRESHOLD, keep ? 64 << 20 : 0);
  mallopt(M_TOP_PAD, keep ? 4 << 20 : 0);
}

int64_t ResidentBytes() {
  int64_t all_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGE_SIZE);
}

}  // namespace

int RawService::Add(std::string path) {
  using grpc::internal::RpcServiceMethod;  // as generated code does
  const auto index = static_cast<int>(paths_.size());
  AddMethod(new RpcServiceMethod(paths_.emplace_back(std::move(path)).c_str(),
                                 RpcServiceMethod::BIDI_STREAMING, nullptr));
  MarkMethodRaw(index);
  return index;
}

void ApplyGrpcSettings(grpc::ServerBuilder& builder, int64_t max_message_bytes,
                       int64_t max_queue_bytes) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(max_message_bytes));
  // With SO_REUSEPORT a second server would start on a taken port and get half of the callers.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 4096);
  // Newer gRPCs cancel calls at random once 1,000 wait to be picked up. Admission answers better.
  builder.AddChannelArgument("grpc.server.max_pending_requests", 1 << 16);
  builder.AddChannelArgument("grpc.server.max_pending_requests_hard_limit", 1 << 17);

  // Floats hardly compress, and a message would be inflated before anyone could count it.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);

  // Our own pings free what a vanished client's calls hold. Clients may ping as they like.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);

  // Admission sees a message only when it is whole. This bounds the ones still on their way, with
  // room to spare: gRPC slows every connection down well before its quota is used up.
  grpc::ResourceQuota quota;
  quota.Resize(std::max<int64_t>(max_queue_bytes + 2 * max_message_bytes, 256 << 20));
  quota.SetMaxThreads(16);  // reflection takes a thread for each open stream
  builder.SetResourceQuota(quota);
}

int DefaultRpcThreads(int cores) { return std::clamp(cores / 2, 1, 16); }

void TuneProcess() {
  // Debian's Abseil looks for deadlocks on every lock that gRPC takes, even in release builds.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  KeepFreeMemory(true);
}

// glibc gives each thread a heap, and each heap keeps every page of its own busiest moment. Their
// sum would rise for hours, although the process holds no more. Fewer heaps would stop that too,
// but threads then wait for each other's allocations.
void TrimHeapsAsTheyGrow() {
  constexpr auto kPeriod = std::chrono::seconds(5);
  constexpr int64_t kSlackBytes = 8 << 20;
  while (true) {
    std::this_thread::sleep_for(kPeriod);  // the pages that the load needs come back meanwhile
    int64_t least = ResidentBytes();
    for (int64_t now = least; now <= least + kSlackBytes; now = ResidentBytes()) {
      least = std::min(least, now);
      std::this_thread::sleep_for(kPeriod);
    }
    // malloc_trim returns the gaps within all heaps, but the end of the first alone. The others cut
    // their ends as their threads free something, if for a moment they are told to keep nothing.
    KeepFreeMemory(false);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    KeepFreeMemory(true);
    malloc_trim(0);
  }
}

}  // namespace vecreduce::rpc
