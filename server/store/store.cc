#include "server/store/store.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/device/error.h"
#include "server/store/namespaces.h"
#include "server/store/receipts.h"

namespace vecreduce::store {

Namespaces::Namespaces(const Options& options, device::Device& device)
    : options_(options),
      device_(device),
      resident_{options.max_resident_bytes},
      saved_rows_{2 * options.max_saved_row_bytes},
      row_numbers_{2 * std::max(int64_t{256} << 20, options.max_resident_bytes / 16)},
      staged_rows_{device::HostMemoryBytes() / 3},
      sent_rows_{device::HostMemoryBytes() / 8},
      allocator_(device, options.max_resident_bytes),
      derived_(device, allocator_, resident_, *options.clock),
      database_(options.database),
      expiry_([this] { return Expire(); }, *options.clock) {
  std::random_device random;
  for (int i = 0; i < 4; ++i) absl::StrAppend(&id_, absl::Hex(random(), absl::kZeroPad8));
}

Store& Namespaces::Of(absl::string_view name) {
  const std::lock_guard lock(stores_mutex_);
  const auto [place, is_new] = stores_.try_emplace(std::string(name));
  std::unique_ptr<Store>& store = place->second;
  if (!is_new) return *store;
  store = absl::WrapUnique(new Store(*this, place->first, stores_.size() - 1));
  if (options_.make_tables) store->tables_ = options_.make_tables(*store);
  return *store;
}

std::vector<Store*> Namespaces::All() const {
  const std::lock_guard lock(stores_mutex_);
  std::vector<Store*> all;
  all.reserve(stores_.size());
  for (const auto& [name, store] : stores_) all.push_back(store.get());
  return all;
}

std::pair<Store&, std::string> Namespaces::Resolve(absl::string_view qualified) {
  const size_t slash = qualified.find('/');
  if (slash == absl::string_view::npos) return {Of(""), std::string(qualified)};
  return {Of(qualified.substr(0, slash)), std::string(qualified.substr(slash + 1))};
}

void Namespaces::Remember(Receipt receipt, bool saved) {
  auto [store, name] = Resolve(receipt.tensor.name);
  receipt.tensor.name = std::move(name);
  store.receipts().Add(receipt, saved);
}

uint64_t Namespaces::VersionAfter(uint64_t version) {
  const std::lock_guard lock(mutex_);
  return last_version_ = std::max(last_version_, version) + 1;
}

uint64_t Namespaces::NextVersion() {
  return VersionAfter(std::chrono::system_clock::now().time_since_epoch() /
                      std::chrono::microseconds(1));
}

Clock::Time Namespaces::Expire() const {
  Clock::Time due = Chore::kWhenWoken;
  for (Store* store : All()) due = std::min(due, store->catalog().Expire());
  return due;
}

Store::Store(Namespaces& shared, std::string name, uint32_t number)
    : shared_(shared),
      name_(std::move(name)),
      number_(number),
      resident_{kUnlimited, &shared.resident_},
      saved_rows_{shared.saved_rows_.limit / 2, &shared.saved_rows_},
      row_numbers_{shared.row_numbers_.limit / 2, &shared.row_numbers_},
      staged_rows_{shared.staged_rows_.limit / 2, &shared.staged_rows_},
      receipts_(std::make_unique<Receipts>()),
      catalog_(*shared.options_.clock, shared.expiry_) {}

Store::~Store() = default;

std::string Store::Qualified(absl::string_view name) const {
  return absl::StrCat(name_, name_.empty() ? "" : "/", name);
}

std::string Store::id() const { return Qualified(shared_.id_); }

DerivedCache& Store::derived() { return shared_.derived_; }

// No message says what other namespaces hold.
absl::Status Store::Afford(Charge& charge, int64_t bytes, int64_t overdraft,
                           absl::FunctionRef<std::string()> what) {
  if (charge.GrowTo(bytes, overdraft)) {
    derived().GiveWayToTensors();
    return absl::OkStatus();
  }
  const int64_t own = resident_bytes() - charge.bytes();
  const int64_t wanted = own + bytes - std::max<int64_t>(overdraft, 0);
  std::string why;
  if (wanted > quota() && overdraft != kDespiteQuota) {
    why = absl::StrCat(own, " of this namespace's quota, max_bytes=", quota(),
                       ", are in use; Delete tensors or tables, or have the quota raised");
  } else if (wanted > max_resident_bytes()) {
    why = absl::StrCat(own, " of --max_resident_bytes=", max_resident_bytes(),
                       " are in use besides; Delete tensors or tables, or raise the flag");
  } else {
    why = absl::StrCat("the server has no room for them within --max_resident_bytes=",
                       max_resident_bytes(), "; Delete tensors or tables, or raise the flag");
  }
  return absl::ResourceExhaustedError(absl::StrCat(what(), " needs ", bytes, " bytes, and ", why));
}

absl::Status Store::Afford(Charge& charge, const std::string& name, DType dtype, const Shape& shape,
                           int64_t overdraft) {
  return Afford(charge, DeviceRows::Cost(dtype, shape), overdraft, [&] {
    return absl::StrCat(NameOf(dtype), " ", ToString(shape), " for \"", name, "\"");
  });
}

absl::StatusOr<std::shared_ptr<Draft>> Store::Reserve(const std::string& name, DType dtype,
                                                      const Shape& shape, int64_t overdraft) {
  Charge charge(resident_);
  VR_RETURN_IF_ERROR(Afford(charge, name, dtype, shape, overdraft));
  try {
    return std::make_shared<Draft>(
        Draft{std::move(charge), DeviceRows(shared_.allocator_, dtype, shape)});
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

absl::Status Store::Stage(Charge& charge, int64_t bytes) const {
  if (charge.GrowTo(bytes)) return absl::OkStatus();
  if (bytes <= staged_rows_.limit) {
    return absl::UnavailableError("the rows of other calls leave no room in host memory; retry");
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("the rows of this call need more than the ", staged_rows_.limit.load(),
                   " bytes of host memory that one call may hold; send fewer rows in each call"));
}

absl::Status Store::OnDevice(absl::FunctionRef<absl::Status(device::Workspace&)> work) {
  try {
    if (shared_.device_.lost())
      throw device::Error(device::Error::Kind::kLost, shared_.device_.why_lost());
    std::unique_ptr<device::Workspace> workspace;
    if (const std::lock_guard lock(shared_.mutex_); !shared_.idle_workspaces_.empty()) {
      workspace = std::move(shared_.idle_workspaces_.back());
      shared_.idle_workspaces_.pop_back();
    }
    if (!workspace) workspace = std::make_unique<device::Workspace>(shared_.device_);
    const absl::Cleanup give_back = [&] {
      workspace->Reset();
      const std::lock_guard lock(shared_.mutex_);
      shared_.idle_workspaces_.push_back(std::move(workspace));
    };
    absl::Status status = work(*workspace);
    workspace->Wait();
    return status;
  } catch (const device::Error& error) {
    return Report(error);
  }
}

absl::Status Store::Report(const device::Error& error) {
  if (error.kind() == device::Error::Kind::kLost) shared_.device_.MarkLost(error.what());
  if (shared_.device_.lost()) {
    return absl::UnavailableError(absl::StrCat("the device is lost: ", shared_.device_.why_lost()));
  }
  if (error.kind() == device::Error::Kind::kOutOfMemory) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the device ran out of memory before --max_resident_bytes was reached (",
                     error.what(), "); Delete tensors to make room"));
  }
  return absl::InternalError(absl::StrCat("the device refused an operation: ", error.what()));
}

}  // namespace vecreduce::store
