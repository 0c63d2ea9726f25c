#include "server/shard/parts.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/api/condition.h"
#include "server/api/row_finder.h"
#include "server/api/tensor_codec.h"
#include "server/ops/reduce_by_key/plan.h"
#include "server/shard/merge.h"
#include "server/store/store.h"
#include "server/table/ledger.h"
#include "server/table/tables.h"
#include "server/table/view.h"
#include "vecreduce/v1/peer.pb.h"

namespace vecreduce::shard {
namespace {

using google::protobuf::Message;
using service::kCallBytes;

// Of one answer to v1::Part::Rows, unless its first row is larger.
constexpr int64_t kPageBytes = 8 << 20;
constexpr int64_t kPageBytesPerRow = 12;

template <typename T>
void PutResult(const std::string& name, DType dtype, const std::vector<T>& elements, int64_t count,
               v1::PartAnswer& answer) {
  api::EncodeTensor(dtype, {count}, reinterpret_cast<const std::byte*>(elements.data()),
                    /*raw=*/true, (*answer.mutable_results())[name]);
}

void PutCells(const std::string& name, const table::Values& values, v1::PartAnswer& answer) {
  std::string& run = (*answer.mutable_cells())[name];
  for (int64_t row = 0; row < values.rows; ++row) table::AppendCell(run, values.At(row));
}

// Any caller may send a part, and a result that no kernel writes would show it others' memory.
absl::Status AskForTallies(const v1::Part::Groups& groups, ops::ReduceByKeyJob& job) {
  using kernels::Fold;
  bool counts = false;
  bool extremes = groups.extremes();
  for (const ops::Aggregate& aggregate : job.aggregates.list) {
    const Fold fold = aggregate.folding.fold;
    if (fold == Fold::kCount) {
      counts = true;
    } else if (fold == Fold::kMin || fold == Fold::kMax) {
      extremes = true;
    } else if (ops::by_key::IsTallied(aggregate, job)) {
      return api::Invalid("a part asks for tallies, and for their rounded answers too");
    }
  }
  if (!counts) return api::Invalid("a part asks for tallies without a count");
  job.partial = {.extremes = extremes,
                 .exact_cells = std::span(groups.exact_cells().data(), groups.exact_cells_size())};
  if (groups.has_centers()) job.partial->centers = groups.centers();
  return absl::OkStatus();
}

absl::StatusOr<table::Values> IdsIn(absl::string_view run, const table::Field& field) {
  table::Values ids{field};
  while (!run.empty()) {
    const table::Cell id = table::TakeCell(run);
    if (!id || (!table::HasText(field.type) && id->size() != sizeof(int64_t))) {
      return api::Invalid("a part has an id that is not of its table's type");
    }
    ids.Add(id);
  }
  return ids;
}

absl::StatusOr<std::vector<int64_t>> CountsBefore(const v1::Part::Counts& counts,
                                                  const table::Pin& table, store::Store& store) {
  VR_ASSIGN_OR_RETURN(table::Filter filter, api::DecodeCondition(counts.where(), table));
  if (counts.columns_size() > table::kMaxColumns ||
      !std::is_sorted(counts.before().begin(), counts.before().end())) {
    return api::Invalid("a part has too many columns, or orders that fall");
  }
  for (const std::string& name : counts.columns()) {
    VR_ASSIGN_OR_RETURN(const table::Column* column, api::FindColumn(*table, name, "columns"));
    filter.RequireValue(*column);
  }
  std::vector<int64_t> found(counts.before_size());
  if (table->rows == 0) return found;
  VR_RETURN_IF_ERROR(store.OnDevice([&](device::Workspace& workspace) {
    table::WantedBitmap bitmap = {&filter, table->rows};
    table::MakeBitmaps(workspace, {&bitmap, 1});
    const std::span<const uint32_t> words = workspace.Read(bitmap.bits, (table->rows + 31) / 32);
    workspace.Wait();
    int64_t word = 0;
    int64_t whole = 0;  // the bits in the words before that one
    for (int i = 0; i < counts.before_size(); ++i) {
      const int64_t row =
          table->ledger->FirstAfter(std::max<int64_t>(counts.before(i), 0) - 1, table->rows);
      for (; word < row / 32; ++word) whole += std::popcount(words[word]);
      found[i] = whole + (row % 32 == 0 ? 0 : std::popcount(words[word] << (32 - row % 32)));
    }
    return absl::OkStatus();
  }));
  return found;
}

}  // namespace

// One thread works on it at a time.
class Parts::Call final : public service::PartCall,
                          public std::enable_shared_from_this<Call>,
                          private ops::Receiver {
 public:
  Call(Parts& parts, const service::Caller& caller, std::shared_ptr<const std::string> bytes,
       Done done)
      : parts_(parts),
        service_(parts.service_),
        caller_{.identity = caller.identity,
                .connection = caller.connection,
                .deadline = caller.deadline},
        bytes_(std::move(bytes)),
        done_(std::move(done)) {
    caller_.identity.access = std::min(caller_.identity.access, service::Access::kRead);
  }

  void Begin() {
    ++parts_.under_way_;
    self_ = shared_from_this();
    auto admitted = service_.Admit(caller_, kCallBytes + 4 * std::ssize(*bytes_));
    status = admitted.status();
    if (admitted.ok()) ticket = *std::move(admitted);
    Then(parts_.workers_, &Call::Parse);
  }

  void Cancel() override {
    const std::lock_guard lock(job_mutex_);
    caller_.cancelled = true;
    if (job_ != nullptr) job_->cancelled = true;
  }

 private:
  // A step either fails, or hands the call on as its last act.
  void Then(batch::WorkerPool& pool, absl::Status (Call::*step)()) {
    pool.Run(caller_.identity.space, [this, step] {
      absl::Status outcome = status.ok() ? caller_.Wanted() : status;
      if (outcome.ok()) outcome = (this->*step)();
      if (!outcome.ok()) End(outcome);
    });
  }

  void End(absl::Status outcome) {
    const std::shared_ptr<Call> self = std::move(self_);
    SwapJob(nullptr);
    orders_ = {};
    part_ = {};
    bytes_.reset();
    status = std::move(outcome);
    ticket.ShrinkTo(kCallBytes + 2 * std::ssize(answer));
    std::atomic<int64_t>& under_way = parts_.under_way_;
    std::exchange(done_, nullptr)(*this);
    --under_way;
  }

  absl::Status Succeed(const v1::PartAnswer& message) {
    const auto size = static_cast<int64_t>(message.ByteSizeLong());
    if (size > std::max(service_.limits().max_message_bytes, 2 * table::kMaxRowBytes)) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "a shard's answer takes ", size, " bytes, past --max_message_bytes; ask for less"));
    }
    message.SerializeToString(&answer);
    End(absl::OkStatus());
    return absl::OkStatus();
  }

  std::unique_ptr<ops::Job> SwapJob(std::unique_ptr<ops::Job> job) {
    const std::lock_guard lock(job_mutex_);
    if (job != nullptr && caller_.cancelled) job->cancelled = true;
    return std::exchange(job_, std::move(job));
  }

  absl::Status Claim(int64_t bytes) {
    return service_.Counted(service::Resize(ticket, std::max(ticket.bytes(), kCallBytes + bytes)));
  }

  store::Store& store() { return service_.store(caller_); }
  table::Tables& tables() { return store().tables(); }

  absl::Status Parse() {
    const auto size = static_cast<int>(bytes_->size());
    google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes_->data()),
                                              size);
    in.PushLimit(size);
    cost_ = api::ParseCostOf(in, *v1::Part::descriptor());
    VR_RETURN_IF_ERROR(Claim(size + cost_.bytes));
    if (!part_.ParseFromString(*bytes_)) {
      return api::Invalid("a part cannot be parsed; its condition may be nested too deep");
    }
    if (!cost_.known) VR_RETURN_IF_ERROR(api::CheckKnown(part_));
    if (part_.version() != 0 && tables().Find(part_.table(), part_.version()).ok()) return Route();
    // The asker may have seen a write that this server has not.
    service_.CatchUp([this](const absl::Status& caught_up) {
      status = caught_up;
      Then(parts_.workers_, &Call::Route);
    });
    return absl::OkStatus();
  }

  absl::Status Route() {
    if (const std::optional<table::Growth> growth = GrowthIn(part_)) {
      growth_ = *growth;
      Then(parts_.waiters_, &Call::CheckRoom);
      return absl::OkStatus();
    }
    const absl::Status found = tables().Find(part_.table(), part_.version()).status();
    if (absl::IsNotFound(found)) return absl::AbortedError(found.message());  // dropped since
    VR_RETURN_IF_ERROR(found);
    if (part_.kind_case() == v1::Part::KIND_NOT_SET) return Succeed({});
    if (part_.has_lease()) {
      Then(parts_.waiters_, &Call::Lease);
    } else if (part_.has_rows() || part_.has_counts()) {
      Then(parts_.waiters_, part_.has_rows() ? &Call::FindRows : &Call::Count);
    } else {
      return Compute();
    }
    return absl::OkStatus();
  }

  absl::Status Compute() {
    const Message& request = part_.has_similarity()
                                 ? static_cast<const Message&>(part_.similarity())
                             : part_.has_arg_max() ? static_cast<const Message&>(part_.arg_max())
                                                   : part_.groups().request();
    const service::Method& method = service_.MethodFor(request);
    api::Decoded decoded = service_.DecodeOwn(
        method, request, cost_, service_.limits().max_message_bytes, caller_, ticket, may_block_);
    if (decoded.status() == api::WouldBlock() && !std::exchange(may_block_, true)) {
      Then(parts_.waiters_, &Call::Compute);
      return absl::OkStatus();
    }
    VR_RETURN_IF_ERROR(decoded.status());
    ops::Job& job = **decoded;
    if (job.views.size() != 1) return api::Invalid("a part must read one table");
    job.output.raw = true;
    LookUpOrders(*job.views.front());
    if (part_.groups().tallies()) {
      VR_RETURN_IF_ERROR(AskForTallies(part_.groups(), static_cast<ops::ReduceByKeyJob&>(job)));
    }
    SwapJob(*std::move(decoded));
    service_.Submit(job, {method.operation, &ticket, this});
    return absl::OkStatus();
  }

  // Ties go to the row written first, so each id comes with its place in that order.
  void LookUpOrders(table::View& view) {
    orders_ = {table::ScalarField("", table::Type::kInteger), view.table().order};
    for (size_t i = 0, asked = view.lookups.size(); i < asked; ++i) {
      table::Lookup lookup = view.lookups[i];
      if (lookup.field != "ids") continue;
      lookup.field = "orders";
      lookup.column = &orders_;
      view.lookups.push_back(std::move(lookup));
    }
  }

  void Finished(std::span<void* const> /*tags*/) override { Then(parts_.workers_, &Call::Encode); }

  absl::Status Encode() {
    VR_RETURN_IF_ERROR(job_->status);
    // The asker has all else from the first round.
    const bool tallies_alone =
        part_.groups().has_centers() || part_.groups().exact_cells_size() > 0;
    v1::PartAnswer message;
    for (const ops::Result& result : job_->results) {
      if (tallies_alone && result.field != ops::ReduceByKeyJob::Partial::kField) continue;
      api::EncodeTensor(result.dtype, result.shape, result.host.get(), /*raw=*/true,
                        (*message.mutable_results())[std::string(result.field)]);
    }
    for (const table::Lookup& lookup : job_->views.front()->lookups) {
      if (tallies_alone) break;
      const std::string key =
          lookup.key_column ? absl::StrCat(*lookup.key_column) : std::string(lookup.key);
      PutCells(absl::StrCat(lookup.field, "/", key),
               table::ValuesOf(*lookup.column, lookup.cells.gathered()), message);
    }
    return Succeed(message);
  }

  absl::Status CheckRoom() {
    VR_RETURN_IF_ERROR(tables().CheckRoom(part_.table(), growth_));
    return Succeed({});
  }

  absl::Status Lease() {
    VR_RETURN_IF_ERROR(tables().Lease(part_.table(), part_.version()));
    return Succeed({});
  }

  absl::Status Count() {
    VR_ASSIGN_OR_RETURN(table::Pin table, tables().Hold(part_.table(), part_.version()));
    VR_RETURN_IF_ERROR(Claim(cost_.bytes + table->rows / 4));
    VR_ASSIGN_OR_RETURN(const auto counts, CountsBefore(part_.counts(), table, store()));
    table.reset();
    v1::PartAnswer message;
    PutResult("counts", DType::kInt64, counts, std::ssize(counts), message);
    return Succeed(message);
  }

  // First which rows match and how large they are, and then the values of those that fit a page.
  absl::Status FindRows() {
    const v1::Part::Rows& rows = part_.rows();
    VR_ASSIGN_OR_RETURN(table::Pin table, tables().Hold(part_.table(), part_.version()));
    const auto& orders = rows.orders().orders();
    const std::vector<int> columns(rows.columns().begin(), rows.columns().end());
    const auto is_column = [&](int place) {
      return place >= 0 && place < std::ssize(table->columns);
    };
    if (!std::ranges::all_of(columns, is_column) || columns.size() > table->columns.size() ||
        !std::is_sorted(orders.begin(), orders.end()) || rows.limit() < 0) {
      return api::Invalid("a part asks for rows in a way that no shard does");
    }
    int64_t row_bytes = kPageBytesPerRow;
    bool texts = false;
    for (const int place : columns) {
      row_bytes += table::ValueBytes(table->columns[place]) + 4;
      texts |= table::HasText(table->columns[place].type);
    }
    const int64_t page_bytes = std::min(kPageBytes, service_.limits().max_queue_bytes / 32);
    const int64_t page_rows = std::max<int64_t>(page_bytes / row_bytes, 1);
    table::Question question = {.after_order = rows.after_order(),
                                .limit = std::min(rows.limit(), page_rows + 1)};
    VR_ASSIGN_OR_RETURN(const table::Values ids, IdsIn(rows.ids(), table->ids()));
    if (rows.has_ids()) question.ids = &ids;
    if (rows.has_orders()) question.orders = std::span(orders.data(), orders.size());
    api::OwnRows own(store());
    VR_ASSIGN_OR_RETURN(const table::Found found, own.Find(table, rows.where(), question));

    int64_t count = 0;
    int64_t bytes = 0;
    for (; count < std::min(found.rows(), page_rows) && bytes < page_bytes; ++count) {
      bytes += row_bytes + (texts ? found.text_bytes[count] : 0);
    }
    VR_RETURN_IF_ERROR(Claim(cost_.bytes + 4 * bytes));
    v1::PartAnswer message;
    message.set_more(count < found.rows());
    PutResult("orders", DType::kInt64, found.orders, count, message);
    PutResult("text_bytes", DType::kInt32, found.text_bytes, count, message);
    if (!columns.empty()) {
      question = {.orders = std::span(found.orders).first(count), .columns = columns};
      VR_ASSIGN_OR_RETURN(const table::Found page, own.Find(table, {}, question));
      for (size_t i = 0; i < columns.size(); ++i) {
        PutCells(absl::StrCat("columns/", i), page.columns[i], message);
      }
    }
    table.reset();
    return Succeed(message);
  }

  Parts& parts_;
  service::Service& service_;
  service::Caller caller_;
  std::shared_ptr<const std::string> bytes_;
  Done done_;
  std::shared_ptr<Call> self_;  // until it is done

  v1::Part part_;
  api::ParseCost cost_;
  bool may_block_ = false;
  table::Column orders_;
  table::Growth growth_;
  std::mutex job_mutex_;  // held to change the next, and by Cancel to use it
  std::unique_ptr<ops::Job> job_;
};

Parts::~Parts() {
  while (under_way_ > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

std::shared_ptr<service::PartCall> Parts::Answer(const service::Caller& caller,
                                                 std::shared_ptr<const std::string> part,
                                                 service::PartCall::Done done) {
  auto call = std::make_shared<Call>(*this, caller, std::move(part), std::move(done));
  call->Begin();
  return call;
}

}  // namespace vecreduce::shard
