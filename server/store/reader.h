#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/pin.h"
#include "server/store/store.h"

namespace vecreduce::store {

// One Get. It reads one version at its caller's pace and holds no lock in between: a writer hands
// it the old rows that it still needs. One thread uses it at a time.
class Reader {
 public:
  // Reads the rows `take`, which must be in range, or else all. It keeps no pin.
  Reader(Store& store, const Pin& version, std::optional<std::vector<int64_t>> take);
  ~Reader();

  int64_t rows_left() const;

  // The next `rows` rows, at most rows_left(). UNAVAILABLE if so many rows were overwritten that
  // the old ones did not fit Options::max_saved_row_bytes.
  absl::StatusOr<std::vector<std::byte>> Next(int64_t rows);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace vecreduce::store
