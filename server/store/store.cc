#include "server/store/store.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/device/error.h"

namespace vecreduce::store {

Store::Store(const Options& options, device::Device& device)
    : device_(device),
      resident_{options.max_resident_bytes},
      saved_rows_{options.max_saved_row_bytes},
      row_numbers_{std::max(int64_t{256} << 20, options.max_resident_bytes / 16)},
      sent_rows_{device::HostMemoryBytes() / 8},
      allocator_(device, options.max_resident_bytes),
      derived_(device, allocator_, resident_, *options.clock),
      database_(options.database),
      catalog_(*options.clock) {
  std::random_device random;
  for (int i = 0; i < 4; ++i) absl::StrAppend(&id_, absl::Hex(random(), absl::kZeroPad8));
}

absl::Status Store::Afford(Charge& charge, const std::string& name, DType dtype, const Shape& shape,
                           int64_t overdraft) {
  const int64_t cost = DeviceRows::Cost(dtype, shape);
  if (charge.GrowTo(cost, overdraft)) {
    derived_.GiveWayToTensors();
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrCat(
      NameOf(dtype), " ", ToString(shape), " for \"", name, "\" needs ", cost, " bytes, and ",
      resident_.used - charge.bytes(), " of --max_resident_bytes=", resident_.limit,
      " are in use; Delete tensors or raise the flag"));
}

absl::StatusOr<std::shared_ptr<Draft>> Store::Reserve(const std::string& name, DType dtype,
                                                      const Shape& shape, int64_t overdraft) {
  Charge charge(resident_);
  VR_RETURN_IF_ERROR(Afford(charge, name, dtype, shape, overdraft));
  try {
    return std::make_shared<Draft>(Draft{std::move(charge), DeviceRows(allocator_, dtype, shape)});
  } catch (const device::Error& error) {
    return Report(error);
  }
}

absl::StatusOr<Charge> Store::HoldRowNumbers(absl::string_view field, int64_t count) {
  // The list itself, a sorted copy, and a copy on its way to or from the device.
  constexpr int64_t kBytesPerRowNumber = 24;
  const int64_t most = row_numbers_.limit / kBytesPerRowNumber;
  if (count > most) {
    return absl::ResourceExhaustedError(
        absl::StrCat(field, " has ", count, " entries; this server takes ", most,
                     " at a time, and more with a larger --max_resident_bytes"));
  }
  Charge charge(row_numbers_);
  if (charge.GrowTo(count * kBytesPerRowNumber)) return charge;
  return absl::UnavailableError(absl::StrCat(
      field, " has ", count, " entries, and other calls' lists of rows leave no room; retry"));
}

absl::Status Store::OnDevice(absl::FunctionRef<absl::Status(device::Workspace&)> work) {
  try {
    if (device_.lost()) throw device::Error(device::Error::Kind::kLost, device_.why_lost());
    std::unique_ptr<device::Workspace> workspace;
    if (const std::lock_guard lock(mutex_); !idle_workspaces_.empty()) {
      workspace = std::move(idle_workspaces_.back());
      idle_workspaces_.pop_back();
    }
    if (!workspace) workspace = std::make_unique<device::Workspace>(device_);
    const absl::Cleanup give_back = [&] {
      workspace->Reset();
      const std::lock_guard lock(mutex_);
      idle_workspaces_.push_back(std::move(workspace));
    };
    absl::Status status = work(*workspace);
    workspace->Wait();
    return status;
  } catch (const device::Error& error) {
    return Report(error);
  }
}

absl::Status Store::Report(const device::Error& error) {
  if (error.kind() == device::Error::Kind::kLost) device_.MarkLost(error.what());
  if (device_.lost()) {
    return absl::UnavailableError(absl::StrCat("the device is lost: ", device_.why_lost()));
  }
  if (error.kind() == device::Error::Kind::kOutOfMemory) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the device ran out of memory before --max_resident_bytes was reached (",
                     error.what(), "); Delete tensors to make room"));
  }
  return absl::InternalError(absl::StrCat("the device refused an operation: ", error.what()));
}

}  // namespace vecreduce::store
