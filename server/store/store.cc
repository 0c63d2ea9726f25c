#include "server/store/store.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/internals.h"
#include "server/store/load.h"

namespace vecreduce::store {
namespace {

// The list itself, a sorted copy, and a copy on its way to or from the device.
constexpr int64_t kBytesPerRowNumber = 24;

int64_t RowNumberBytes(int64_t max_resident_bytes) {
  return std::max(int64_t{256} << 20, max_resident_bytes / 16);
}

}  // namespace

absl::Status CheckName(absl::string_view field, absl::string_view name) {
  constexpr size_t kMaxLength = 128;
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  if (!name.empty() && name.size() <= kMaxLength && absl::ascii_isalnum(name[0]) &&
      std::all_of(name.begin(), name.end(), allowed)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      field, " is \"", absl::CHexEscape(name.substr(0, kMaxLength)),
      name.size() > kMaxLength ? "..." : "",
      "\"; a name has 1 to 128 letters, digits, '.', '_' and '-', and starts with a letter or "
      "digit"));
}

std::shared_ptr<const Snapshot> Draft::Finish() && {
  return std::make_shared<Snapshot>(std::make_shared<Storage>(std::move(charge)), std::move(rows));
}

Internals::Internals(const Options& options, device::Device& device)
    : resident{options.max_resident_bytes},
      saved_rows{options.max_saved_row_bytes},
      row_numbers{RowNumberBytes(options.max_resident_bytes)},
      allocator(device, options.max_resident_bytes),
      workspaces(device) {}

absl::Status Internals::Afford(Charge& charge, const std::string& name, DType dtype,
                               const Shape& shape, int64_t overdraft) {
  const int64_t cost = Rows::Cost(dtype, shape);
  if (charge.GrowTo(cost, overdraft)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      NameOf(dtype), " ", ToString(shape), " for \"", name, "\" needs ", cost, " bytes, and ",
      resident.used - charge.bytes(), " of --max_resident_bytes=", resident.limit,
      " are in use; Delete tensors or raise the flag"));
}

absl::StatusOr<std::unique_ptr<Draft>> Internals::NewDraft(const std::string& name, DType dtype,
                                                           const Shape& shape, int64_t overdraft) {
  Charge charge(resident);
  VR_RETURN_IF_ERROR(Afford(charge, name, dtype, shape, overdraft));
  try {
    return std::make_unique<Draft>(Draft{std::move(charge), Rows(allocator, dtype, shape)});
  } catch (const device::Error& error) {
    return workspaces.Report(error);
  }
}

PendingTensor::PendingTensor(std::string name, std::unique_ptr<Draft> draft)
    : name_(std::move(name)), draft_(std::move(draft)) {}
PendingTensor::PendingTensor(PendingTensor&&) noexcept = default;
PendingTensor& PendingTensor::operator=(PendingTensor&&) noexcept = default;
PendingTensor::~PendingTensor() = default;

std::byte* PendingTensor::data() const { return draft_->rows.data(); }

void PendingTensor::Seal(device::Workspace& workspace) { draft_->rows.Measure(workspace, 0); }

Store::Store(std::unique_ptr<Internals> internals) : internals_(std::move(internals)) {}

Store::~Store() = default;

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const Options& options, device::Device& device) {
  auto internals = std::make_unique<Internals>(options, device);
  if (!options.data_dir.empty()) {
    VR_ASSIGN_OR_RETURN(internals->database, Database::Open(options.data_dir));
    VR_RETURN_IF_ERROR(LoadPersistent(*internals));
  }
  if (!options.preload_dir.empty()) VR_RETURN_IF_ERROR(Preload(*internals, options.preload_dir));
  return absl::WrapUnique(new Store(std::move(internals)));
}

Pin Store::Find(absl::string_view name) { return internals_->catalog.Use(name).version; }

absl::Status Store::CheckStorable(absl::string_view name) const {
  return internals_->catalog.CheckStorable(name);
}

absl::StatusOr<PendingTensor> Store::Reserve(std::string name, DType dtype, const Shape& shape) {
  VR_ASSIGN_OR_RETURN(auto draft, internals_->NewDraft(name, dtype, shape));
  return PendingTensor(std::move(name), std::move(draft));
}

absl::Status Store::Commit(std::span<PendingTensor> tensors, std::chrono::nanoseconds ttl) {
  std::vector<std::pair<std::string, Entry>> results;
  results.reserve(tensors.size());
  for (PendingTensor& tensor : tensors) {
    results.emplace_back(tensor.name_,
                         Entry{std::move(*tensor.draft_).Finish(), Origin::kMemory, ttl});
  }
  return internals_->catalog.StoreResults(results);
}

std::vector<TensorInfo> Store::List() const { return internals_->catalog.List(); }

absl::Status Store::Delete(const std::string& name, const std::atomic<bool>& cancelled) {
  const auto claim = internals_->catalog.Acquire(name, /*persist=*/false, cancelled);
  if (!claim) return absl::CancelledError("the Delete was cancelled and had no effect");
  const Origin origin = claim->entry().origin;
  VR_RETURN_IF_ERROR(CheckWritable(name, origin));
  if (origin == Origin::kPersistent) VR_RETURN_IF_ERROR(internals_->database->Delete(name));
  claim->Publish({});
  return absl::OkStatus();
}

absl::StatusOr<Charge> Store::HoldRowNumbers(absl::string_view field, int64_t count) {
  const int64_t most = internals_->row_numbers.limit / kBytesPerRowNumber;
  if (count > most) {
    return absl::ResourceExhaustedError(
        absl::StrCat(field, " has ", count, " entries; this server takes ", most,
                     " at a time, and more with a larger --max_resident_bytes"));
  }
  Charge charge(internals_->row_numbers);
  if (charge.GrowTo(count * kBytesPerRowNumber)) return charge;
  return absl::UnavailableError(absl::StrCat(
      field, " has ", count, " entries, and other calls' lists of rows leave no room; retry"));
}

absl::Status Store::OnDevice(absl::FunctionRef<absl::Status(device::Workspace&)> work) {
  return internals_->workspaces.Run(work);
}

int64_t Store::resident_bytes() const { return internals_->resident.used; }

int64_t Store::max_resident_bytes() const { return internals_->resident.limit; }

}  // namespace vecreduce::store
