#include "server/engine/batch_run.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "server/device/error.h"
#include "server/engine/views.h"
#include "server/table/view.h"

namespace vecreduce::engine {
namespace {

std::vector<store::Pin> PinsOf(std::span<ops::Job* const> jobs) {
  std::vector<store::Pin> pins;
  const auto add = [&](const store::Pin& pin) {
    if (pins.empty() || pins.back() != pin) pins.push_back(pin);
  };
  for (const ops::Job* job : jobs) {
    for (const store::Pin& pin : job->pins) add(pin);
    for (const auto& view : job->views) add(view->table().died);  // it stands for the whole table
  }
  return pins;
}

int64_t CappedElements(const Shape& shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) elements = CappedProduct(elements, size);
  return elements;
}

// Whether the job was admitted with room for this field.
bool Foreseen(const ops::Job& job, absl::string_view name) {
  return std::ranges::any_of(job.ReplyFields(), [&](const ops::Field& field) {
    return field.name == name && field.elements > 0;
  });
}

}  // namespace

BatchRun::BatchRun(std::span<ops::Job* const> jobs, device::Workspace& workspace,
                   store::DerivedCache& cache, metrics::Metrics& metrics)
    : workspace_(workspace), cache_(cache), metrics_(metrics), jobs_(jobs), lease_(PinsOf(jobs)) {
  members_.reserve(jobs.size());
  for (ops::Job* job : jobs) {
    Member member{job->submission.ticket->bytes(), {.id = job->output.write_id}};
    for (const store::Pin& pin : job->pins) {
      member.write.basis = (member.write.basis * 1'000'003) + pin->number;
      if (!job->output.store.empty()) member.read_versions[pin->storage->name()] = pin->number;
    }
    for (const auto& view : job->views) {
      member.write.basis = (member.write.basis * 1'000'003) + view->table().version;
    }
    members_.push_back(std::move(member));
    for (const auto& [pin, version] : job->versions) {
      job->Fail(store::CheckVersion("an input's version", version, pin->number));
    }
  }
}

BatchRun::~BatchRun() {
  workspace_.Reset();
  for (size_t i = 0; i < jobs_.size(); ++i) {
    if (executed_ && jobs_[i]->ok()) continue;
    jobs_[i]->results.clear();
    jobs_[i]->submission.ticket->ShrinkTo(members_[i].admitted_bytes);
  }
}

void BatchRun::Execute() {
  OpenViews(jobs_, *this);
  if (std::ranges::any_of(jobs_, &ops::Job::ok)) jobs_.front()->RunBatch(*this);
  StartLookups(jobs_, *this);
  for (size_t i = 0; i < jobs_.size(); ++i) {
    if (!jobs_[i]->ok()) {
      jobs_[i]->results.clear();  // so that they are not downloaded
      continue;
    }
    for (const store::Change& change : members_[i].write.changes) {
      change.draft->rows.Measure(workspace_, 0);
    }
  }
  workspace_.Finish();
  derived_.clear();
  lease_.Release();
  FinishLookups(jobs_, *this);
  for (size_t i = 0; i < jobs_.size(); ++i) jobs_[i]->write = std::move(members_[i].write);
  executed_ = true;
}

BatchRun::Member& BatchRun::MemberOf(const ops::Job& job) {
  return members_[std::ranges::find(jobs_, &job) - jobs_.begin()];
}

std::byte* BatchRun::Emit(ops::Job& job, absl::string_view field, DType dtype, Shape shape) {
  if (!job.ok()) return nullptr;
  ops::Result result{.field = field, .dtype = dtype, .shape = std::move(shape)};
  for (const auto& [stored_field, name] : job.output.store) {
    if (stored_field != field) continue;
    result.stored_as = name;
    return EmitStored(job, std::move(result));
  }
  return EmitReplied(job, std::move(result));
}

std::byte* BatchRun::EmitStored(ops::Job& job, ops::Result result) {
  const auto draft = job.store->Reserve(result.stored_as, result.dtype, result.shape);
  if (absl::IsResourceExhausted(draft.status()) && !derived_.empty() && cache_.resting()) {
    throw device::Error(device::Error::Kind::kOutOfMemory, "derived data has the result's room");
  }
  job.Fail(draft.status());
  if (!job.ok()) return nullptr;
  Member& member = MemberOf(job);
  (*draft)->read_version = member.read_versions[result.stored_as];
  const ops::Labels& labels = job.output.labels[std::string(result.field)];
  member.write.changes.push_back({.name = result.stored_as,
                                  .verb = store::Verb::kStore,
                                  .ttl = job.output.ttl,
                                  .columns = labels.columns,
                                  .keeps_rows = labels.keeps_rows,
                                  .draft = *draft});
  result.device = (*draft)->rows.data();
  job.results.push_back(std::move(result));
  return (*draft)->rows.data();
}

std::byte* BatchRun::EmitReplied(ops::Job& job, ops::Result result) {
  const int64_t elements = CappedElements(result.shape);
  int64_t reply_bytes = job.output.ReplyBytes(result.dtype, elements);
  for (const ops::Result& earlier : job.results) {
    if (earlier.host)
      reply_bytes += job.output.ReplyBytes(earlier.dtype, ElementsOf(earlier.shape));
  }
  if (reply_bytes > job.output.max_reply_bytes) {
    job.Fail(absl::ResourceExhaustedError(absl::StrFormat(
        "the reply would take at least %d bytes, with %s of shape %s, and the limit is %d "
        "(--max_message_bytes, or the call's max_reply_bytes); ask for less at a time, or keep the "
        "result on the server with output.store",
        reply_bytes, result.field, ToString(result.shape), job.output.max_reply_bytes)));
    return nullptr;
  }
  const int64_t encoding_bytes = job.output.EncodingBytes(result.dtype, elements);
  if (!Foreseen(job, result.field) && !Charge(job, encoding_bytes)) return nullptr;

  device::Workspace::ResultMemory memory = workspace_.Result(elements * SizeOf(result.dtype));
  result.host = std::move(memory.host);
  result.device = memory.device;
  job.results.push_back(std::move(result));
  return memory.device;
}

bool BatchRun::Charge(ops::Job& job, int64_t bytes) {
  job.Fail(job.submission.ticket->Grow(bytes));
  return job.ok();
}

bool BatchRun::ChargeIfRoom(ops::Job& job, int64_t bytes) {
  // Several times as much must be left, for what this call and others cannot do without.
  constexpr int64_t kHeadroom = 5;
  batch::Ticket& ticket = *job.submission.ticket;
  const int64_t wanted = ticket.bytes() + bytes;
  if (!ticket.Grow(kHeadroom * bytes).ok()) return false;
  ticket.ShrinkTo(wanted);
  return true;
}

store::Derived BatchRun::Derive(const store::Pin& tensor, const store::DerivedKind& kind) {
  auto use = cache_.Acquire(*tensor, kind);
  return use ? derived_.emplace_back(std::move(use))->view() : store::Derived();
}

void BatchRun::DeclareCurrent(const store::Derived& derived) {
  if (!derived.needs_filling()) return;
  workspace_.Wait();
  for (const auto& use : derived_) {
    if (use->view().data == derived.data) use->DeclareCurrent();
  }
}

bool BatchRun::Continue() {
  workspace_.Wait();
  const batch::Clock::time_point now = batch::Clock::now();
  for (ops::Job* job : jobs_) job->FailIfDead(now);
  return std::ranges::any_of(jobs_, &ops::Job::ok);
}

void BatchRun::DoneReading() {
  workspace_.Wait();
  derived_.clear();
  lease_.Release();
}

}  // namespace vecreduce::engine
