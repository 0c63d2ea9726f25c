#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace vecreduce::batch {

// Whose turn it is, among namespaces that share some threads or slots: that of the one with least
// work under way, and of those the one that was served longest ago. It has no lock.
class Turns {
 public:
  bool Precedes(uint32_t space, uint32_t other) const { return Of(space) < Of(other); }
  int64_t under_way(uint32_t space) const { return Of(space).first; }

  void Begin(uint32_t space) {
    places_.resize(std::max<size_t>(places_.size(), space + 1));
    places_[space] = {under_way(space) + 1, ++begun_};
  }
  void End(uint32_t space) { --places_[space].first; }

 private:
  using Place = std::pair<int64_t, int64_t>;  // work under way, and its last turn

  Place Of(uint32_t space) const { return space < places_.size() ? places_[space] : Place(); }

  std::vector<Place> places_;  // by Task::space
  int64_t begun_ = 0;
};

}  // namespace vecreduce::batch
