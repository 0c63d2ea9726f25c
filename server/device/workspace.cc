#include "server/device/workspace.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "kernels/core/cpu/context.h"
#include "server/device/arena.h"
#include "server/device/copy_past_cache.h"
#include "server/device/device.h"
#include "server/device/error.h"
#include "server/device/transfers.h"

namespace vecreduce::device {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::nanoseconds;

// A large upload is packed into one pinned slice while the others are on their way.
constexpr int kUploadSlices = 3;
constexpr size_t kUploadSliceBytes = size_t{1} << 20;

// Staged memory lasts as long as the batch. Past this much, small uploads take the way of the large
// ones, which is slower but lets a ScratchScope have their memory back.
constexpr size_t kMaxStagedUploadBytes = size_t{8} << 20;

enum Event : uint8_t { kFirstLaunch, kBeforeDownload, kEnd, kFirstSlice };
static_assert(kFirstSlice + kUploadSlices <= Stream::kEvents);

// Waking from a sleep takes longer than most batches do, so a wait begins by polling. Afterwards it
// naps for a small part of the time that it has already taken.
constexpr nanoseconds kPollFor = std::chrono::milliseconds(2);
constexpr nanoseconds kShortestSleep = std::chrono::microseconds(100);
constexpr nanoseconds kLongestNap = std::chrono::milliseconds(1);

}  // namespace

struct Workspace::State {
  State(Workspace& workspace, Device& device, WorkspaceOptions options)
      : device(device),
        shares_host_memory(device.driver().properties().shares_host_memory),
        mapped(shares_host_memory || options.mapped),
        stream(device.driver().NewStream(workspace, options.urgent)),
        cpu{workspace, device.threads()} {}

  // For enqueueing.
  Stream& Busy() {
    idle = false;
    finished = false;
    return *stream;
  }

  void Await(int event);
  void Poll(int event);
  void WaitForAll();
  void UploadInSlices(std::byte* to, std::span<const std::byte> from);

  Device& device;
  const bool shares_host_memory;
  const bool mapped;
  const std::unique_ptr<Stream> stream;
  kernels::cpu::Context cpu;

  Arena scratch{device.device_pool()};
  Arena host{device.pinned_pool()};
  Uploads uploads{device};
  Downloads downloads{device, mapped};
  std::array<PooledBlock, kUploadSlices> slices;
  int next_slice = 0;
  int scopes = 0;
  size_t staged_upload_bytes = 0;

  Clock::time_point busy_until;  // at least
  bool idle = true;
  bool finished = false;  // whether the host has every result as it is now
  bool launch_unchecked = false;
  int64_t launches = 0;
  std::atomic<int64_t> progress = 0;
};

void Workspace::State::Poll(int event) {
  const Clock::time_point start = Clock::now();
  while (!stream->Reached(event)) {
    if (device.lost()) throw Error(Error::Kind::kLost, device.why_lost());
    const nanoseconds waited = Clock::now() - start;
    if (waited > device.options().stuck_timeout) {
      throw Error(
          Error::Kind::kLost,
          absl::StrCat("a launch is stuck: the device has not answered for ",
                       absl::FormatDuration(absl::FromChrono(device.options().stuck_timeout))));
    }
    if (waited < kPollFor) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 32, kLongestNap));
    }
  }
}

void Workspace::State::Await(int event) {
  try {
    Poll(event);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kLost) device.MarkLost(error.what());
    throw;
  }
  progress.fetch_add(1, std::memory_order_relaxed);
}

void Workspace::State::WaitForAll() {
  stream->Record(kEnd);
  if (busy_until - Clock::now() > kShortestSleep) std::this_thread::sleep_until(busy_until);
  Await(kEnd);
  idle = true;
}

void Workspace::State::UploadInSlices(std::byte* to, std::span<const std::byte> from) {
  for (size_t done = 0; done < from.size(); done += kUploadSliceBytes) {
    const int slice = std::exchange(next_slice, (next_slice + 1) % kUploadSlices);
    if (slices[slice].data() == nullptr) {
      slices[slice] = device.pinned_pool().Take(kUploadSliceBytes);
    } else {
      Await(kFirstSlice + slice);
    }
    const size_t size = std::min(kUploadSliceBytes, from.size() - done);
    CopyPastCache(from.subspan(done, size), slices[slice].data());
    Busy().Copy(to + done, slices[slice].data(), size);
    stream->Record(kFirstSlice + slice);
  }
}

Workspace::ScratchScope::ScratchScope(Workspace& workspace)
    : workspace_(workspace),
      block_(workspace.state_->scratch.position().block),
      offset_(workspace.state_->scratch.position().offset) {
  ++workspace.state_->scopes;
}

Workspace::ScratchScope::~ScratchScope() {
  workspace_.state_->scratch.Rewind({block_, offset_});
  --workspace_.state_->scopes;
}

Workspace::Workspace(Device& device, WorkspaceOptions options)
    : state_(std::make_unique<State>(*this, device, options)) {}

Workspace::~Workspace() { Reset(); }

bool Workspace::on_gpu() const { return state_->device.on_gpu(); }

int64_t Workspace::block_bytes() const { return state_->device.driver().properties().block_bytes; }

std::byte* Workspace::ScratchBytes(size_t bytes) {
  std::byte* scratch = state_->scratch.Take(bytes);
  if (state_->device.options().poison) Fill(scratch, kPoison, bytes);  // a scope may have used it
  return scratch;
}

const std::byte* Workspace::UploadBytes(std::span<const std::byte> bytes) {
  const bool in_long_loop =
      state_->scopes > 0 && state_->staged_upload_bytes > kMaxStagedUploadBytes;
  if (!state_->shares_host_memory && bytes.size() <= kSmallBytes && !in_long_loop) {
    state_->staged_upload_bytes += RoundUp(bytes.size() + 1, 256);
    const Mirror mirror = Stage(bytes.size());
    // Not std::ranges::copy, which in GCC 12 moves one byte at a time.
    std::copy_n(bytes.data(), bytes.size(), mirror.host);
    return mirror.device;
  }
  std::byte* device = state_->scratch.Take(bytes.size());
  if (state_->shares_host_memory) {
    std::copy_n(bytes.data(), bytes.size(), device);
  } else {
    state_->UploadInSlices(device, bytes);
  }
  return device;
}

void Workspace::Fill(void* device, uint8_t value, size_t bytes) {
  if (bytes == 0) return;
  if (state_->uploads.Touches(device, bytes)) state_->uploads.Send(state_->Busy());
  state_->Busy().Fill(device, value, bytes);
}

void Workspace::BeginLaunch() {
  state_->uploads.Send(state_->Busy());
  state_->launch_unchecked = true;
  if (state_->launches++ == 0) state_->stream->Record(kFirstLaunch);
}

const std::byte* Workspace::Borrow(std::span<const std::byte> bytes) {
  const bool aligned = reinterpret_cast<uintptr_t>(bytes.data()) % kernels::kTensorAlignment == 0;
  if (state_->shares_host_memory && aligned && !bytes.empty()) return bytes.data();
  return UploadBytes(bytes);
}

Workspace::Mirror Workspace::Stage(size_t bytes) {
  if (!state_->mapped) return state_->uploads.Add(bytes);
  std::byte* both = state_->host.Take(bytes);
  return {both, both};
}

int64_t* Workspace::Counters(int64_t count) {
  constexpr int64_t kMostStaged = 1 << 12;
  return count <= kMostStaged && !state_->mapped ? StageFilled<int64_t>(0, count)
                                                 : ZeroedScratch<int64_t>(count);
}

Workspace::ResultMemory Workspace::Result(size_t bytes) {
  return state_->downloads.Add(state_->Busy(), bytes);
}

void Workspace::Copy(void* to, const void* from, size_t bytes) {
  state_->uploads.Send(state_->Busy());
  CopyInSlices(*state_->stream, to, from, bytes, /*slice_bytes=*/size_t{128} << 20);
}

const std::byte* Workspace::ReadBytes(const void* device, size_t bytes) {
  std::byte* host = state_->host.Take(bytes);
  state_->uploads.Send(state_->Busy());
  CopyBetweenLaunches(*state_->stream, host, device, bytes);
  return host;
}

void Workspace::WillRead(int64_t bytes) {
  const double rate = state_->device.driver().properties().peak_bytes_per_second;
  if (rate == 0) return;
  const std::chrono::duration<double> time(static_cast<double>(bytes) / rate);
  state_->busy_until =
      std::max(state_->busy_until, Clock::now()) + std::chrono::duration_cast<nanoseconds>(time);
}

void Workspace::Wait() {
  state_->uploads.Send(state_->Busy());
  state_->WaitForAll();
}

const std::byte* Workspace::ReadBytesWithSmallResults(const void* device, size_t bytes) {
  Stream& stream = state_->Busy();
  state_->uploads.Send(stream);
  stream.Record(kBeforeDownload);
  // Callers who wait for the results must not wait for another stream's kernel too.
  std::byte* host = state_->host.Take(bytes);
  state_->downloads.has_small() ? stream.Copy(host, device, bytes)
                                : stream.CopyAmidKernels(host, device, bytes);
  const bool all = state_->downloads.Preview(stream);
  state_->WaitForAll();
  state_->finished = all;
  return host;
}

void Workspace::Finish() {
  if (std::exchange(state_->finished, false)) return;
  Stream& stream = state_->Busy();
  state_->uploads.Send(stream);
  stream.Record(kBeforeDownload);
  state_->downloads.Send(stream);
  state_->WaitForAll();
}

void Workspace::Reset() {
  State& state = *state_;
  try {
    // A plan that threw half way through a launch must not leave its error to the next batch.
    if (state.launch_unchecked) CheckLaunch();
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::kLost) state.device.MarkLost(error.what());
  }
  try {
    if (!state.idle && !state.device.lost()) state.WaitForAll();
  } catch (const Error& error) {
    // Whatever the kind, the memory may still be in use, and only lost pools never reuse it.
    state.device.MarkLost(error.what());
  }
  state.scratch.Clear();
  state.host.Clear();
  state.uploads.Clear();
  state.downloads.Clear();
  state.slices = {};
  state.staged_upload_bytes = 0;
  state.busy_until = {};
  state.launches = 0;
  state.finished = false;
}

int64_t Workspace::launches() const { return state_->launches; }

Workspace::Timing Workspace::timing() {
  Stream& stream = *state_->stream;
  return {.kernels = launches() > 0 ? stream.Between(kFirstLaunch, kBeforeDownload) : nanoseconds(),
          .download = stream.Between(kBeforeDownload, kEnd)};
}

int64_t Workspace::progress() const { return state_->progress.load(std::memory_order_relaxed); }

kernels::cuda::Context& Workspace::cuda_context() { return *state_->Busy().cuda_context(); }

kernels::cpu::Context& Workspace::cpu_context() { return state_->cpu; }

void Workspace::CheckLaunch() {
  state_->launch_unchecked = false;
  state_->stream->CheckLaunch();
}

}  // namespace vecreduce::device
