// What one call sees of a table, and what its reply needs from there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/string_view.h"
#include "server/table/dictionary.h"
#include "server/table/filter.h"
#include "server/table/values.h"

namespace vecreduce::table {

// Values of a column that go into a reply, such as the ids of a search's matches.
struct Lookup {
  // The memory behind a Gathered.
  struct Cells {
    int64_t count = 0;
    std::shared_ptr<const std::byte> values;
    std::shared_ptr<const std::byte> present;
    std::shared_ptr<const std::byte> items;

    Gathered gathered() const {
      return {count, values.get(), reinterpret_cast<const uint8_t*>(present.get()),
              reinterpret_cast<const int32_t*>(items.get())};
    }
  };

  absl::string_view field;  // of the response: a Column, or a map or list of them
  absl::string_view key;    // in such a map
  const Column* column;

  // The job's result that tells which: places in the view, or -1 for none. Empty: all its rows.
  absl::string_view source;
  bool replaces_source = false;  // which is then no field of the reply

  // If set, `source` holds the values themselves, in this column of a matrix. Texts are there as
  // their ranks in `order`.
  std::optional<int64_t> key_column;
  std::shared_ptr<const TextOrder> order;

  Cells cells;  // from the engine
};

struct View {
  Filter filter;
  // How many rows the filter keeps. Operands are then those rows alone, and places count among
  // them. A search needs no count: it reads the columns whole, so its places are rows of the table.
  std::optional<int64_t> count;
  // If listed(), the engine puts those rows here, on the device, for as long as a batch runs.
  const int64_t* rows = nullptr;
  absl::InlinedVector<Lookup, 1> lookups;

  const Snapshot& table() const { return *filter.table; }
  bool listed() const { return count && *count < table().rows; }
};

}  // namespace vecreduce::table
