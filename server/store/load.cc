#include "server/store/load.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <span>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/file.h"
#include "server/store/internals.h"
#include "server/store/npy.h"

namespace vecreduce::store {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSliceBytes = size_t{8} << 20;

// Copies a stream of bytes, in pieces of any size, to consecutive device addresses.
class Uploader {
 public:
  Uploader(device::Workspace& workspace, std::byte* to) : workspace_(workspace), to_(to) {}

  void Add(std::span<const std::byte> bytes) {
    held_.insert(held_.end(), bytes.begin(), bytes.end());
    if (held_.size() >= kSliceBytes) Flush();
  }

  void Flush() {
    if (held_.empty()) return;
    workspace_.Copy(to_, workspace_.Borrow(held_), held_.size());
    workspace_.Wait();
    workspace_.Reset();
    to_ += held_.size();
    held_.clear();
  }

 private:
  device::Workspace& workspace_;
  std::byte* to_;
  std::vector<std::byte> held_;
};

// `read` passes all the tensor's bytes to its argument.
absl::Status Load(Internals& store, const TensorInfo& tensor, Origin origin,
                  absl::FunctionRef<absl::Status(ByteSink)> read) {
  const std::atomic<bool> never_cancelled = false;
  const auto claim = store.catalog.Acquire(tensor.name, /*persist=*/false, never_cancelled);
  if (claim->entry().version) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the name \"", tensor.name, "\" is taken by ",
        claim->entry().origin == Origin::kPersistent ? "a tensor in --data_dir" : "another file",
        "; rename the file"));
  }
  VR_ASSIGN_OR_RETURN(const auto draft, store.NewDraft(tensor.name, tensor.dtype, tensor.shape));
  VR_RETURN_IF_ERROR(store.workspaces.Run([&](device::Workspace& workspace) {
    Uploader uploader(workspace, draft->rows.data());
    VR_RETURN_IF_ERROR(read([&](std::span<const std::byte> bytes) { uploader.Add(bytes); }));
    uploader.Flush();
    draft->rows.Measure(workspace, 0);
    return absl::OkStatus();
  }));
  claim->Publish({std::move(*draft).Finish(), origin});
  return absl::OkStatus();
}

absl::Status PreloadFile(Internals& store, const fs::path& path) {
  const std::string name = path.stem();
  VR_RETURN_IF_ERROR(CheckName("its name without .npy", name));
  std::error_code error;
  const size_t size = fs::file_size(path, error);  // fails on anything but a regular file
  if (error) return FileError("cannot read it", error);
  if (size == 0) return ParseNpy({}).status();

  // Mapped, so that a file larger than the host's memory passes through the page cache.
  VR_ASSIGN_OR_RETURN(const File file, File::Open(path));
  void* bytes = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (bytes == MAP_FAILED) return FileError("cannot map it");
  const absl::Cleanup unmap = [&] { munmap(bytes, size); };

  VR_ASSIGN_OR_RETURN(const NpyArray array, ParseNpy({static_cast<const std::byte*>(bytes), size}));
  return Load(store, {name, array.dtype, array.shape}, Origin::kPreloaded, [&](ByteSink sink) {
    ReadNpy(array, kSliceBytes, sink);
    return absl::OkStatus();
  });
}

// Hidden files are the leavings of editors, archivers and volume mounts, such as "._docs.npy".
absl::StatusOr<std::vector<fs::path>> NpyFilesIn(const std::string& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name[0] != '.' && absl::EndsWithIgnoreCase(name, ".npy")) paths.push_back(entry->path());
  }
  if (error) return FileError("cannot read --preload_dir " + folder, error);
  std::ranges::sort(paths);
  return paths;
}

}  // namespace

absl::Status LoadPersistent(Internals& store) {
  for (const TensorInfo& tensor : store.database->List()) {
    VR_RETURN_IF_ERROR(Load(store, tensor, Origin::kPersistent, [&](ByteSink sink) {
      return store.database->Read(tensor.name, sink);
    }));
  }
  return absl::OkStatus();
}

absl::Status Preload(Internals& store, const std::string& folder) {
  VR_ASSIGN_OR_RETURN(const std::vector<fs::path> paths, NpyFilesIn(folder));
  for (const fs::path& path : paths) {
    const absl::Status status = PreloadFile(store, path);
    if (status.ok()) continue;
    return {status.code(), absl::StrCat("cannot preload ", absl::Utf8SafeCHexEscape(path.string()),
                                        ": ", status.message())};
  }
  return absl::OkStatus();
}

}  // namespace vecreduce::store
