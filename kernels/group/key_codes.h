// Replaces keys by small codes in the same order, so that several columns fit one key and keys that
// lie far apart fit a table. These are tasks for kernels/core/for_each.h.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/portable.h"
#include "kernels/core/work_list.h"
#include "kernels/group/group.h"
#include "kernels/group/tally.h"

namespace vecreduce::kernels {

// A key's code is its place in `dictionary`, or without one, its distance from `low`.
struct KeyCode {
  int64_t low = 0;
  const int64_t* dictionary = nullptr;  // rising
  const int64_t* size = nullptr;        // of the dictionary

  VR_HOST_DEVICE int64_t Encode(int64_t key) const {
    if (dictionary == nullptr) return key - low;
    return CountWhile(*size, [&](int64_t i) { return dictionary[i] < key; });
  }
  VR_HOST_DEVICE int64_t Decode(int64_t code) const {
    return dictionary != nullptr ? dictionary[code] : low + code;
  }
};

// Makes one key of two: the code of the first times `radix`, plus the code of the second.
struct KeyJoint {
  KeyCode first;
  KeyCode second;
  int64_t radix;
};

struct JoinKeysTask {
  KeyJoint joint;
  Keys first;
  Keys second;
  int64_t* joined;  // may be `first`

  int64_t items() const { return first.rows; }

  VR_HOST_DEVICE void Do(int64_t row) const {
    joined[row] =
        joint.first.Encode(first.At(row)) * joint.radix + joint.second.Encode(second.At(row));
  }
};

// Turns the keys of groups back into those of the request.
struct SplitKeysTask {
  const int64_t* keys;
  int64_t groups;
  KeyCode code;            // what was done last
  const KeyJoint* joints;  // one fewer than there are columns, in the order of joining
  int64_t columns;
  int64_t* split;  // [groups, columns]

  int64_t items() const { return groups; }

  VR_HOST_DEVICE void Do(int64_t group) const {
    int64_t key = code.Decode(keys[group]);
    for (int64_t column = columns - 1; column > 0; --column) {
      const KeyJoint& joint = joints[column - 1];
      split[group * columns + column] = joint.second.Decode(key % joint.radix);
      key = joint.first.Decode(key / joint.radix);
    }
    split[group * columns] = key;
  }
};

// A hash table of the keys that occur, for when they are few. The four tasks below run in order,
// with a sort of `places` before the third.
struct KeySet {
  static constexpr int kMaxProbes = 64;

  int64_t* places;  // [2^bits]
  int bits;
  int64_t filler;  // a key that occurs; it is in every free place

  VR_HOST_DEVICE int64_t size() const { return int64_t{1} << bits; }

  // Returns a place that holds `key`, or -1 if there is no room for it.
  VR_HOST_DEVICE int32_t Insert(int64_t key) const {
    if (key == filler) return 0;  // no probe comes here
    uint64_t hash = static_cast<uint64_t>(key) * 0x9e37'79b9'7f4a'7c15U;
    hash = (hash ^ hash >> 32) * 0xd6e8'feb8'6659'fd93U;
    for (int probe = 0; probe < kMaxProbes; ++probe) {
      const auto place = static_cast<int32_t>(((hash >> (64 - bits)) + probe) & (size() - 1));
      if (place != 0 && Claim(places[place], key)) return place;
    }
    return -1;
  }

 private:
  // A place changes only once, so a stale look is harmless.
  VR_HOST_DEVICE bool Claim(int64_t& place, int64_t key) const {
#ifdef __CUDA_ARCH__
    int64_t held = place;
    if (held == filler)
      held = atomicCAS(reinterpret_cast<unsigned long long*>(&place), filler, key);
#else
    const std::atomic_ref shared(place);
    int64_t held = shared.load(std::memory_order_relaxed);
    if (held == filler) shared.compare_exchange_strong(held, key, std::memory_order_relaxed);
#endif
    return held == filler || held == key;
  }
};

struct ClearKeySetTask {
  KeySet set;

  int64_t items() const { return set.size(); }
  VR_HOST_DEVICE void Do(int64_t place) const { set.places[place] = set.filler; }
};

struct CollectKeysTask {
  KeySet set;
  Keys keys;
  int32_t* places;  // of each row's key
  int32_t* full;    // set to 1 if the set is too small

  int64_t items() const { return keys.rows; }

  VR_HOST_DEVICE void Do(int64_t row) const {
    if (Reported(*full)) return;
    places[row] = set.Insert(keys.At(row));
    if (places[row] < 0) Report(*full);
  }
};

// Replaces each key in the set by its code.
struct RankKeySetTask {
  KeySet set;
  KeyCode code;

  int64_t items() const { return set.size(); }
  VR_HOST_DEVICE void Do(int64_t place) const {
    set.places[place] = code.Encode(set.places[place]);
  }
};

// Replaces each row's place by its code.
struct RankKeysTask {
  KeySet set;
  int32_t* places;
  int64_t rows;

  int64_t items() const { return rows; }
  VR_HOST_DEVICE void Do(int64_t row) const {
    places[row] = static_cast<int32_t>(set.places[places[row]]);
  }
};

}  // namespace vecreduce::kernels
