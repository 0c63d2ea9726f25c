#include "server/engine/views.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/core/for_each.h"
#include "kernels/filter/steps.h"
#include "kernels/search/allowed.h"
#include "kernels/search/list_rows.h"
#include "server/table/view.h"

namespace vecreduce::engine {
namespace {

using kernels::GatherTask;
using table::Lookup;
using table::Type;

// A value on its way out is a message's string or timestamp at worst, and then bytes.
constexpr int64_t kValueObjectBytes = 96;

template <typename T>
const T* As(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}

template <typename T>
std::shared_ptr<const std::byte> Owned(std::vector<T> values) {
  const auto owner = std::make_shared<const std::vector<T>>(std::move(values));
  return {owner, reinterpret_cast<const std::byte*>(owner->data())};
}

const ops::Result& SourceOf(const ops::Job& job, const Lookup& lookup) {
  return *std::ranges::find(job.results, lookup.source, &ops::Result::field);
}

// Calls `visit` with each lookup of a job, for as long as the job is ok.
template <typename Visitor>
void ForLookups(ops::Job& job, const Visitor& visit) {
  for (const auto& view : job.views) {
    for (Lookup& lookup : view->lookups) {
      if (job.ok()) visit(*view, lookup);
    }
  }
}

// Drops the results that the device's lookups, or else the host's, have stood in for.
void DropSources(ops::Job& job, bool of_keys) {
  ForLookups(job, [&](const table::View&, const Lookup& lookup) {
    if (!lookup.replaces_source || lookup.key_column.has_value() != of_keys) return;
    const auto source = std::ranges::find(job.results, lookup.source, &ops::Result::field);
    if (source != job.results.end()) job.results.erase(source);
  });
}

int64_t WidthOf(const table::Column& column) {
  return column.type == Type::kVector ? column.width : 1;
}

// What a job's lookups add to its reply and its memory.
class Bill {
 public:
  explicit Bill(ops::Job& job) : job_(job) {}

  // Texts count here with no length.
  void AddValues(const table::Column& column, int64_t count) {
    const int64_t elements = CappedProduct(count, WidthOf(column));
    const int64_t bytes =
        table::HasText(column.type) ? 2 * count : job_.output.ReplyBytes(column.dtype, elements);
    // A call that stores must not fail after that, so it counts the longest encoding.
    constexpr int64_t kLongestExcess = 20;
    constexpr int64_t kFieldBytes = 64;
    reply_ += job_.output.store.empty() ? bytes
                                        : bytes + bytes / 4 + count * kLongestExcess + kFieldBytes +
                                              std::ssize(column.name);
    memory_ += 3 * elements * SizeOf(column.dtype) + 2 * bytes + count * kValueObjectBytes;
  }

  void AddTexts(const table::Dictionary& texts, const int32_t* codes, const uint8_t* present,
                int64_t count) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (present == nullptr || present[i] != 0) bytes += std::ssize(texts.Text(codes[i]));
    }
    reply_ += bytes;
    memory_ += 3 * bytes;
  }

  // Fails the job unless there is room for all that it has been billed for.
  bool Pay(ops::Batch& batch) {
    job_.lookup_bytes += std::exchange(reply_, 0);
    int64_t bytes = job_.lookup_bytes;
    for (const ops::Result& result : job_.results) {
      if (result.host) bytes += job_.output.ReplyBytes(result.dtype, ElementsOf(result.shape));
    }
    if (bytes <= job_.output.max_reply_bytes) {
      return memory_ == 0 || batch.Charge(job_, std::exchange(memory_, 0));
    }
    job_.Fail(absl::ResourceExhaustedError(absl::StrFormat(
        "the reply would take at least %d bytes with its ids and columns, and the limit is %d "
        "(--max_message_bytes, or the call's max_reply_bytes); ask for less at a time",
        bytes, job_.output.max_reply_bytes)));
    return false;
  }

 private:
  ops::Job& job_;
  int64_t reply_ = 0;
  int64_t memory_ = 0;
};

class Gather {
 public:
  explicit Gather(ops::Batch& batch) : batch_(batch), workspace_(batch.workspace()) {}

  // Those of its lookups that are of whole views, or else those that are of results.
  void Add(ops::Job& job, bool whole) {
    const size_t first = wanted_.size();
    Bill bill(job);
    ForLookups(job, [&](const table::View& view, Lookup& lookup) {
      if (lookup.key_column || lookup.source.empty() != whole) return;
      GatherTask task = {.rows = view.rows, .count = view.count.value_or(0)};
      if (!whole) {
        const ops::Result& source = SourceOf(job, lookup);
        task.places = As<int64_t>(source.device);
        task.count = ElementsOf(source.shape);
      }
      bill.AddValues(*lookup.column, task.count);
      wanted_.push_back({&job, &lookup, task});
    });
    if (wanted_.size() == first) return;
    DropSources(job, /*of_keys=*/false);
    if (!bill.Pay(batch_)) wanted_.resize(first);
  }

  void Run() {
    for (Wanted& one : wanted_) Place(one);
    Launch();
    std::erase_if(wanted_,
                  [](const Wanted& one) { return !one.task.lists || one.task.count == 0; });
    if (wanted_.empty()) return;
    for (Wanted& one : wanted_) {
      one.bounds = workspace_.Read(As<int64_t>(one.task.to), 2 * one.task.count);
    }
    workspace_.Wait();
    for (const Wanted& one : wanted_) {
      if (one.job->ok()) PlaceItems(one);
    }
    Launch();
  }

 private:
  struct Wanted {
    ops::Job* job;
    Lookup* lookup;
    GatherTask task;
    std::span<const int64_t> bounds;  // of lists: where each begins and ends
  };

  std::byte* Download(int64_t bytes, std::shared_ptr<const std::byte>& host) {
    device::Workspace::ResultMemory memory = workspace_.Result(bytes);
    host = std::move(memory.host);
    return memory.device;
  }

  void Place(Wanted& one) {
    const table::Column& column = *one.lookup->column;
    GatherTask& task = one.task;
    Lookup::Cells& cells = one.lookup->cells = {.count = task.count};
    task.lists = column.type == Type::kTextList;
    if (task.count == 0) return;
    task.values = column.values->data;
    task.element_bytes = SizeOf(column.dtype);
    task.width = task.lists ? 2 : WidthOf(column);
    const int64_t bytes = task.count * task.width * task.element_bytes;
    task.to = task.lists ? workspace_.ScratchBytes(bytes) : Download(bytes, cells.values);
    if (column.present) task.present = As<uint8_t>(column.present->data);
    if (column.present || task.places != nullptr) {
      task.to_present = reinterpret_cast<uint8_t*>(Download(task.count, cells.present));
    }
    tasks_.push_back(task);
  }

  void PlaceItems(const Wanted& one) {
    const table::Column& column = *one.lookup->column;
    Lookup::Cells& cells = one.lookup->cells;
    std::vector<int64_t> ends(cells.count);
    int64_t count = 0;
    for (int64_t i = 0; i < cells.count; ++i) {
      ends[i] = count += one.bounds[2 * i + 1] - one.bounds[2 * i];
    }
    Bill bill(*one.job);
    bill.AddValues(column, count);
    if (!bill.Pay(batch_)) return;
    std::vector<int64_t> items(count);
    for (int64_t i = 0; i < cells.count; ++i) {
      std::iota(items.data() + (i == 0 ? 0 : ends[i - 1]), items.data() + ends[i],
                one.bounds[2 * i]);
    }
    cells.values = Owned(std::move(ends));
    if (count == 0) return;
    tasks_.push_back({.places = workspace_.Upload(items),
                      .count = count,
                      .values = column.items->data,
                      .element_bytes = sizeof(int32_t),
                      .to = Download(count * int64_t{sizeof(int32_t)}, cells.items)});
  }

  void Launch() {
    if (!tasks_.empty()) workspace_.Launch(kernels::ForEach<GatherTask>{tasks_});
    tasks_.clear();
  }

  ops::Batch& batch_;
  device::Workspace& workspace_;
  std::vector<Wanted> wanted_;
  std::vector<GatherTask> tasks_;
};

// The lookup's column of `keys`, in the dtype of the table's.
Lookup::Cells KeyCells(const ops::Result& keys, const Lookup& lookup) {
  const int64_t count = keys.shape[0];
  const int64_t stride = keys.shape.size() > 1 ? keys.shape[1] : 1;
  const int size = SizeOf(lookup.column->dtype);
  std::vector<std::byte> values(count * size);
  for (int64_t i = 0; i < count; ++i) {
    int64_t key = As<int64_t>(keys.host.get())[i * stride + *lookup.key_column];
    if (lookup.order) key = lookup.order->codes[key];
    std::memcpy(&values[i * size], &key, size);  // its low bytes
  }
  return {count, Owned(std::move(values))};
}

void ListViews(std::span<ops::Job* const> jobs, device::Workspace& workspace) {
  std::vector<table::View*> views;
  std::vector<table::WantedBitmap> bitmaps;
  for (const ops::Job* job : jobs) {
    for (const auto& view : job->views) {
      if (!job->ok() || !view->listed()) continue;
      views.push_back(view.get());
      bitmaps.push_back({&view->filter, view->table().rows});
    }
  }
  if (views.empty()) return;
  table::MakeBitmaps(workspace, bitmaps);
  for (size_t i = 0; i < views.size(); ++i) {
    const kernels::Bitmap bitmap = {bitmaps[i].bits, bitmaps[i].rows};
    const int64_t count = *views[i]->count;
    auto* rows = workspace.Scratch<int64_t>(count + 1);
    workspace.Launch(kernels::ListRows{bitmap.allowed(), kernels::Bitmap::WordsFor(bitmap.rows) / 2,
                                       rows + count, rows, count});
    views[i]->rows = rows;
  }
}

}  // namespace

void OpenViews(std::span<ops::Job* const> jobs, ops::Batch& batch) {
  ListViews(jobs, batch.workspace());
  Gather gather(batch);
  for (ops::Job* job : jobs) {
    job->lookup_bytes = 0;
    gather.Add(*job, /*whole=*/true);
  }
  gather.Run();
}

void StartLookups(std::span<ops::Job* const> jobs, ops::Batch& batch) {
  Gather gather(batch);
  for (ops::Job* job : jobs) gather.Add(*job, /*whole=*/false);
  gather.Run();
}

void FinishLookups(std::span<ops::Job* const> jobs, ops::Batch& batch) {
  for (ops::Job* job : jobs) {
    if (job->views.empty()) continue;
    Bill bill(*job);
    ForLookups(*job, [&](const table::View&, Lookup& lookup) {
      const table::Column& column = *lookup.column;
      Lookup::Cells& cells = lookup.cells;
      if (lookup.key_column) {
        cells = KeyCells(SourceOf(*job, lookup), lookup);
        bill.AddValues(column, cells.count);
      }
      const auto [count, values, present, items] = cells.gathered();
      if (column.type == Type::kText) {
        bill.AddTexts(*column.dictionary, As<int32_t>(values), present, count);
      } else if (column.type == Type::kTextList && count > 0) {
        bill.AddTexts(*column.dictionary, items, nullptr, As<int64_t>(values)[count - 1]);
      }
    });
    DropSources(*job, /*of_keys=*/true);
    if (job->ok()) bill.Pay(batch);
  }
}

}  // namespace vecreduce::engine
