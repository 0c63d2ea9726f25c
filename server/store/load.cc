// Fills the stores at start-up.
#include <sys/mman.h>
#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/file.h"
#include "server/store/namespaces.h"
#include "server/store/npy.h"

namespace vecreduce::store {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSliceBytes = size_t{8} << 20;

// Hidden files are the leavings of editors, archivers and volume mounts, such as "._docs.npy".
absl::StatusOr<std::set<std::string>> NpyFilesIn(const std::string& folder) {
  std::set<std::string> paths;
  if (folder.empty()) return paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name[0] != '.' && absl::EndsWithIgnoreCase(name, ".npy")) paths.insert(entry->path());
  }
  if (error) return FileError("cannot read --preload_dir " + folder, error);
  return paths;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Namespaces>> Namespaces::Open(const Options& options,
                                                             device::Device& device) {
  auto all = absl::WrapUnique(new Namespaces(options, device));
  all->Of("");  // so that its number is 0
  if (!options.database_url.empty()) {
    VR_ASSIGN_OR_RETURN(
        all->shared_database_,
        OpenPostgres(options.database_url, options.max_staleness, options.share, *all));
  } else if (!options.data_dir.empty()) {
    VR_ASSIGN_OR_RETURN(all->database_, OpenDataFolder(options.data_dir, *options.clock));
  }
  Database* const database = all->database();
  if (database) {
    VR_ASSIGN_OR_RETURN(const Database::Contents contents, database->List());
    for (const Receipt& receipt : contents.noted) all->Remember(receipt, /*saved=*/false);
    for (const Receipt& receipt : contents.receipts) all->Remember(receipt, /*saved=*/true);
    for (const TensorInfo& tensor : contents.tensors) {
      all->VersionAfter(tensor.version);
      const auto rows = [&](ByteSink sink) { return database->Read(tensor.name, sink); };
      TensorInfo plain = tensor;
      auto [store, name] = all->Resolve(tensor.name);
      plain.name = std::move(name);
      VR_RETURN_IF_ERROR(all->Load(store, plain, Origin::kPersistent, rows));
    }
    for (const TableRecord& table : contents.tables) {
      all->VersionAfter(table.version);
      TableEdit edit{TableEdit::Kind::kCreate, table, [&](RowSink sink) {
                       return database->ReadTable(table.name, options.share, sink);
                     }};
      auto [store, name] = all->Resolve(table.name);
      edit.table.name = std::move(name);
      if (store.table_set() != nullptr) VR_RETURN_IF_ERROR(store.table_set()->Apply(edit));
    }
  }
  VR_ASSIGN_OR_RETURN(const std::set<std::string> paths, NpyFilesIn(options.preload_dir));
  for (const std::string& path : paths) {
    const absl::Status status = all->PreloadFile(path);
    if (status.ok()) continue;
    return absl::Status(
        status.code(),
        absl::StrCat("cannot preload ", absl::Utf8SafeCHexEscape(path), ": ", status.message()));
  }
  if (database) {
    VR_ASSIGN_OR_RETURN(all->id_, database->BeginWriting());
  }
  return all;
}

absl::Status Store::Fill(Draft& draft, const ByteSource& bytes) {
  return OnDevice([&](device::Workspace& workspace) {
    std::vector<std::byte> slice;
    int64_t done = 0;
    VR_RETURN_IF_ERROR(bytes([&](std::span<const std::byte> piece) {
      slice.insert(slice.end(), piece.begin(), piece.end());
      const bool last = done + std::ssize(slice) == draft.rows.bytes();
      if (slice.size() < kSliceBytes && !last) return absl::OkStatus();
      workspace.Copy(draft.rows.data() + done, workspace.Borrow(slice), slice.size());
      workspace.Wait();
      workspace.Reset();
      done += std::ssize(slice);
      slice.clear();
      return absl::OkStatus();
    }));
    draft.rows.Measure(workspace, 0);
    return absl::OkStatus();
  });
}

absl::Status Namespaces::Load(Store& store, const TensorInfo& tensor, Origin origin,
                              const ByteSource& rows) {
  if (const Entry taken = store.catalog().Use(tensor.name); taken.version) {
    const char* stored = shared_database_ ? "a tensor in --database" : "a tensor in --data_dir";
    return absl::FailedPreconditionError(absl::StrCat("the name \"", tensor.name, "\" is taken by ",
                                                      taken.persistent() ? stored : "another file",
                                                      "; rename the file"));
  }
  VR_ASSIGN_OR_RETURN(const auto draft,
                      store.Reserve(tensor.name, tensor.dtype, tensor.shape, kDespiteQuota));
  VR_RETURN_IF_ERROR(store.Fill(*draft, rows));
  const auto version = FirstVersion(tensor.name, std::move(*draft), tensor.version);
  store.catalog().Publish(
      {{tensor.name, {version, origin, std::nullopt, tensor.columns, tensor.first_version}}});
  return absl::OkStatus();
}

absl::Status Namespaces::PreloadFile(const std::string& path) {
  const std::string name = fs::path(path).stem();
  VR_RETURN_IF_ERROR(CheckName("its name without .npy", name));
  std::error_code error;
  const size_t size = fs::file_size(path, error);  // fails on anything but a regular file
  if (error) return FileError("cannot read it", error);
  if (size == 0) return ParseNpy({}).status();

  // Mapped, so that a file larger than the host's memory passes through the page cache.
  VR_ASSIGN_OR_RETURN(const File file, OpenFile(path));
  void* bytes = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (bytes == MAP_FAILED) return FileError("cannot map it");
  const absl::Cleanup unmap = [&] { munmap(bytes, size); };

  VR_ASSIGN_OR_RETURN(const NpyArray array, ParseNpy({static_cast<const std::byte*>(bytes), size}));
  // Servers that preload the same file agree on its version.
  const uint64_t version = 1 + crc32_z(0, static_cast<const unsigned char*>(bytes), size);
  const TensorInfo tensor{name, array.dtype, array.shape, /*persistent=*/false, version};
  return Load(Of(""), tensor, Origin::kPreloaded, [&](ByteSink sink) {
    absl::Status status;
    ReadNpy(array, kSliceBytes,
            [&](std::span<const std::byte> slice) { status.Update(sink(slice)); });
    return status;
  });
}

}  // namespace vecreduce::store
