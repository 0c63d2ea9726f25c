// The parts of a Store, for the files of this folder.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/store/allocator.h"
#include "server/store/budget.h"
#include "server/store/catalog.h"
#include "server/store/database.h"
#include "server/store/rows.h"
#include "server/store/store.h"
#include "server/store/workspaces.h"

namespace vecreduce::store {

// A tensor that nobody can see yet, and what it counts against --max_resident_bytes.
struct Draft {
  Charge charge;
  Rows rows;

  // The first version of a new tensor.
  std::shared_ptr<const Snapshot> Finish() &&;
};

struct Internals {
  Internals(const Options& options, device::Device& device);

  // Raises `charge` to the cost of such a tensor, or gives RESOURCE_EXHAUSTED.
  absl::Status Afford(Charge& charge, const std::string& name, DType dtype, const Shape& shape,
                      int64_t overdraft = 0);

  // Uninitialized.
  absl::StatusOr<std::unique_ptr<Draft>> NewDraft(const std::string& name, DType dtype,
                                                  const Shape& shape, int64_t overdraft = 0);

  Budget resident;
  Budget saved_rows;   // host memory for the old rows that slow Gets still need
  Budget row_numbers;  // and for the lists of rows of Gets and Puts
  Allocator allocator;
  Workspaces workspaces;
  std::unique_ptr<Database> database;  // null without --data_dir
  Catalog catalog;                     // last, because its tensors use the rest
};

}  // namespace vecreduce::store
