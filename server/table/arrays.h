// A table's arrays on the device. Whatever takes a workspace or a store may throw device::Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "server/store/store.h"
#include "server/table/dictionary.h"
#include "server/table/values.h"

namespace vecreduce::table {

// Copies share their memory, and adding to one leaves the others as they were.
struct Array {
  // Without rows.
  Array(store::Store& store, DType dtype, int64_t width = 0);
  // The first `count` rows of `longer`, with nothing that was derived from them.
  Array(store::Store& store, device::Workspace& workspace, const Array& longer, int64_t count);

  void Append(device::Workspace& workspace, std::span<const std::byte> from_host);
  void AppendFilled(device::Workspace& workspace, uint8_t byte, int64_t count);
  // Adds uninitialized rows, and says where.
  std::byte* Extend(device::Workspace& workspace, int64_t count);

  store::DeviceRows rows;
  std::shared_ptr<store::Storage> storage;
};

// The writer's side of a Column.
struct ColumnArrays {
  // With `missing` rows that have no value.
  ColumnArrays(store::Store& store, device::Workspace& workspace, Field of, int64_t missing = 0);

  void Append(store::Store& store, device::Workspace& workspace, const Values& more);
  // Adds these rows of a column of the same field.
  void Append(store::Store& store, device::Workspace& workspace, const Column& from,
              std::span<const int64_t> rows);

  Field field;
  Array values;
  std::optional<Array> present;
  std::optional<Array> items;
  std::shared_ptr<Dictionary> dictionary;
};

// Adds these rows of `column` to `values`. Waits for the device.
void ReadColumn(device::Workspace& workspace, const Column& column, std::span<const int64_t> rows,
                Values& values);

// Moves rows down their own arrays. Nothing changes, and no more memory is taken, once Finish runs.
class Slide {
 public:
  // `rows` rise, and go to the places from `to` on, each of which is below its row.
  Slide(device::Workspace& workspace, std::span<const int64_t> rows, int64_t to)
      : workspace_(workspace), rows_(rows), to_(to) {}

  void Add(const Array& array);
  void Add(const ColumnArrays& column);
  void Finish();

 private:
  struct Copy {
    std::byte* to;
    const std::byte* from;
    int64_t bytes;
  };

  device::Workspace& workspace_;
  const std::span<const int64_t> rows_;
  const int64_t to_;
  std::vector<Copy> copies_;
  std::vector<store::DeviceRows> with_stats_;
};

}  // namespace vecreduce::table
