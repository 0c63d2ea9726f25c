// The nearest-neighbour chain, for both backends: walk from a cluster to its nearest until two are
// each other's nearest, merge them, and go on from what is left of the walk. Every step is to a
// strictly smaller distance, so ties cannot make a cycle, and a merge takes a few steps on average.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "kernels/cluster/cluster.h"

namespace vecreduce::kernels {

// Takes at most `steps` steps. Every thread of `team` calls this, and the team provides:
//
//   void Alone(f);             one thread runs f() while the others wait
//   void Read(slot, time);     brings a row up to date and sets its reading
//   void Join(merge, time);    rewrites and reads the kept row; lists and records the merge
template <typename T, typename Team>
VR_HOST_DEVICE void FollowChain(const Forest<T>& forest, int steps, Team& team) {
  // After a merge, so short a chain is given up for the new cluster. Where one cluster swallows
  // the others, each link left behind would have to be read again after every merge.
  constexpr int32_t kShortChain = 4;
  int32_t time = forest.progress->merges;
  int32_t length = forest.progress->chain_length;
  const auto push = [&](int32_t slot) {
    team.Alone([&] { forest.chain[length] = slot; });
    ++length;
  };
  if (length == 0) push(0);
  for (; steps > 0 && time < forest.count - 1; --steps) {
    const int32_t top = forest.chain[length - 1];
    // The nearest cluster stays the nearest until it is merged itself.
    typename Forest<T>::Reading reading = forest.readings[top];
    const int32_t born = reading.nearest < 0 ? Forest<T>::kGone : forest.born[reading.nearest];
    if (born == Forest<T>::kGone || born > reading.time) {
      team.Read(top, time);
      reading = forest.readings[top];
    }
    const int32_t previous = length > 1 ? forest.chain[length - 2] : top;
    if (length == 1 || reading.distance < forest.readings[previous].distance) {
      push(reading.nearest);
      continue;
    }
    const int32_t kept = top < previous ? top : previous;
    const int32_t gone = top < previous ? previous : top;
    team.Join({kept, gone, reading.distance, forest.sizes[kept], forest.sizes[gone]}, time++);
    length -= 2;
    if (length > kShortChain) continue;
    length = 0;
    push(kept);
  }
  team.Alone([&] {
    forest.progress->merges = time;
    forest.progress->chain_length = length;
  });
}

}  // namespace vecreduce::kernels
