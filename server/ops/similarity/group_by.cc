// The best row of each of the k best groups, from ordinary searches.
//
// Among the best rows of all, the first of each group is that group's best, and every group that
// does not appear is worse than those that do. So a query asks for a few times k rows. If they hold
// too few groups, it asks again, for more rows and only among the groups that it has not found. One
// large group near the query therefore costs one more search, however many rows it has.
#include "server/ops/similarity/group_by.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kernels/core/materialize.h"
#include "kernels/filter/steps.h"
#include "server/ops/similarity/scan.h"
#include "server/ops/similarity/search.h"
#include "server/table/filter.h"

namespace vecreduce::ops {
namespace {

using kernels::Ranking;

// No search asks for more rows than this, unless k is greater.
constexpr int64_t kDeepest = 65'536;
// Searches for up to this many rows cost about the same.
constexpr int64_t kShallow = 256;

// One query.
struct Line {
  struct Match {
    double score;
    int64_t row;
    int64_t group;
  };

  SimilarityJob* job;
  const std::byte* query;  // on the device
  DType dtype;
  int64_t depth;  // how many rows its next search asks for; 0 once it needs none
  std::vector<Match> found;

  int64_t missing() const { return job->top_k - std::ssize(found); }

  void AskFor(int64_t rows) {
    depth = std::min({rows, std::max(kDeepest, job->top_k), job->row_count()});
  }
};

// A batch of ordinary searches, one for each of some lines, whose results stay in `ranking`.
class Probes final : public Batch {
 public:
  Probes(Batch& outer, std::span<Line* const> lines, Ranking ranking)
      : outer_(outer), lines_(lines), ranking_(ranking), probes_(lines.size()) {
    for (size_t i = 0; i < lines.size(); ++i) {
      const Line& line = *lines[i];
      SimilarityJob& probe = probes_[i];
      const Shape shape = {line.job->width()};
      probe.queries = {.dtype = line.dtype,
                       .shape = shape,
                       .resident = std::make_shared<store::Version>(line.dtype, shape, line.query)};
      probe.corpus = line.job->corpus;
      probe.metric = line.job->metric;
      probe.top_k = ranking.k;
      probe.filter = line.found.empty() ? line.job->filter : &OtherGroups(line);
      jobs_.push_back(&probe);
    }
  }

  device::Workspace& workspace() override { return outer_.workspace(); }
  metrics::Metrics& metrics() override { return outer_.metrics(); }

  std::byte* Emit(Job& job, absl::string_view field, DType /*dtype*/, Shape /*shape*/) override {
    const int64_t first = PlaceOf(job) * ranking_.stride;
    if (field == "indices") return reinterpret_cast<std::byte*>(ranking_.indices + first);
    return static_cast<std::byte*>(ranking_.scores.From(first).data);
  }

  bool Charge(Job& job, int64_t bytes) override {
    SimilarityJob& owner = *lines_[PlaceOf(job)]->job;
    if (!outer_.Charge(owner, bytes)) job.Fail(owner.status);
    return job.ok();
  }

  store::Derived Derive(const store::Pin& tensor, const store::DerivedKind& kind) override {
    return outer_.Derive(tensor, kind);
  }
  void DeclareCurrent(const store::Derived& derived) override { outer_.DeclareCurrent(derived); }

  bool Continue() override {
    outer_.Continue();
    for (size_t i = 0; i < probes_.size(); ++i) probes_[i].Fail(lines_[i]->job->status);
    return std::ranges::any_of(jobs_, &Job::ok);
  }

  void DoneReading() override {}

 private:
  std::span<Job* const> jobs() const override { return jobs_; }
  int64_t PlaceOf(const Job& job) const {
    return static_cast<const SimilarityJob*>(&job) - probes_.data();
  }

  const table::Filter& OtherGroups(const Line& line) {
    std::vector<uint64_t> groups;
    groups.reserve(line.found.size());
    for (const Line::Match& match : line.found) groups.push_back(kernels::FilterKey(match.group));
    table::Filter& filter = filters_.emplace_back(*line.job->filter);
    filter.RequireOneOf(*line.job->group_by, std::move(groups), /*negated=*/true);
    return filter;
  }

  Batch& outer_;
  const std::span<Line* const> lines_;
  const Ranking ranking_;
  std::vector<SimilarityJob> probes_;
  std::vector<Job*> jobs_;
  std::deque<table::Filter> filters_;
};

class GroupedPlan {
 public:
  GroupedPlan(Batch& batch, DType score_dtype)
      : batch_(batch), workspace_(batch.workspace()), dtype_(score_dtype) {}

  void Run() {
    std::vector<Line> lines = Load();
    std::vector<Line*> open;
    open.reserve(lines.size());
    for (Line& line : lines) open.push_back(&line);
    while (true) {
      std::erase_if(open, [](const Line* line) { return line->depth == 0 || !line->job->ok(); });
      if (open.empty()) break;
      std::ranges::stable_sort(open, std::greater(), &Line::depth);
      for (std::span<Line* const> rest = open; !rest.empty();) {
        const size_t count = Together(rest);
        Search(rest.first(count));
        rest = rest.subspan(count);
      }
    }
    std::vector<kernels::MaterializeTask> copies;
    for (std::span<const Line> rest = lines; SimilarityJob* job : jobs_) {
      if (job->ok()) Reply(*job, rest.first(job->query_count()), copies);
      rest = rest.subspan(job->query_count());
    }
    if (!copies.empty()) workspace_.Launch(kernels::Materialize{copies});
  }

 private:
  std::vector<Line> Load() {
    std::vector<Line> lines;
    Inputs inputs(workspace_);
    for (SimilarityJob* job : jobs_) {
      const kernels::Rows queries = job->Load(inputs).queries;
      for (int64_t i = 0; i < queries.count; ++i) {
        lines.push_back({job, queries.row(i), queries.dtype});
        lines.back().AskFor(kRowsPerGroup * job->top_k);
      }
    }
    inputs.Prepare();
    return lines;
  }

  // How many of the lines, which are sorted deepest first, make the next search.
  static size_t Together(std::span<Line* const> lines) {
    constexpr int64_t kBytesPerResult = 64;
    const int64_t depth = lines.front()->depth;
    int64_t bytes = 0;
    size_t count = 0;
    for (const Line* line : lines) {
      bytes += depth * kBytesPerResult + line->job->row_count() / 8 + line->job->filter->bytes();
      const bool alike = depth <= kShallow || 2 * line->depth > depth;
      if (count > 0 && (!alike || bytes > kPassBytes / 2)) break;
      if (++count == batch::kMaxScanQueries) break;
    }
    return count;
  }

  void Search(std::span<Line* const> lines) {
    if (std::ranges::none_of(lines, [](const Line* line) { return line->job->ok(); })) return;
    const device::Workspace::ScratchScope scope(workspace_);
    const int64_t count = std::ssize(lines);
    const int64_t depth = lines.front()->depth;
    int64_t k = 1;
    for (const Line* line : lines) k = std::max(k, std::min(line->missing(), depth));

    const Ranking rows = Ranking::In(workspace_, dtype_, count, depth, depth);
    Probes probes(batch_, lines, rows);
    RunSearches(probes, dtype_);
    const Ranking best = Ranking::In(workspace_, dtype_, count, k, k);
    auto* groups = workspace_.Scratch<int64_t>(count * k);
    auto* full = workspace_.Scratch<uint8_t>(count);
    KeepLeaders(lines, rows, best, groups, full);

    const kernels::Scores scores = {
        const_cast<std::byte*>(workspace_.ReadBytes(best.scores.data, count * k * SizeOf(dtype_))),
        dtype_};
    const auto leaders = workspace_.Read(best.indices, count * k);
    const auto keys = workspace_.Read(groups, count * k);
    const auto more = workspace_.Read(full, count);
    batch_.Continue();
    for (int64_t i = 0; i < count; ++i) {
      Line& line = *lines[i];
      if (!line.job->ok()) continue;
      for (int64_t at = i * k; at < (i + 1) * k && leaders[at] >= 0 && line.missing() > 0; ++at) {
        line.found.push_back({scores[at], leaders[at], keys[at]});
      }
      // What was read stays on the host until the batch ends.
      const bool again = more[i] != 0 && line.missing() > 0 && depth < line.job->row_count() &&
                         batch_.Charge(*line.job, line.missing() * int64_t{sizeof(Line::Match)});
      line.AskFor(again ? kRowsPerGroup * depth : 0);
    }
  }

  // Ranks the first row of each group in `best`, and writes their `groups`. A line whose job has
  // failed may not have been searched, and is left out.
  void KeepLeaders(std::span<Line* const> lines, const Ranking& rows, const Ranking& best,
                   int64_t* groups, uint8_t* full) {
    const int bits = kernels::GroupedLine::TableBits(rows.k);
    auto* tables = workspace_.ZeroedScratch<uint32_t>(std::ssize(lines) << bits);
    std::vector<kernels::ClaimGroupsTask> claims;
    std::vector<kernels::DropFollowersTask> drops;
    std::vector<kernels::SelectTask> selects;
    std::vector<kernels::MaterializeTask> gathers;
    for (int64_t i = 0; i < std::ssize(lines); ++i) {
      const SimilarityJob& job = *lines[i]->job;
      if (!job.ok()) continue;
      const table::Column& column = *job.group_by;
      const bool less_is_closer = TraitsOf(job.metric).less_is_closer;
      const kernels::GroupedLine line = {rows.indices + i * rows.k,
                                         rows.scores.From(i * rows.k),
                                         rows.k,
                                         column.values->data,
                                         column.dtype,
                                         tables + (i << bits)};
      claims.push_back({line});
      drops.push_back({line, less_is_closer, job.threshold.value_or(kernels::kNoScore), full + i});
      const Ranking own = {best.scores.From(i * best.k), best.indices + i * best.k, best.k, best.k};
      selects.push_back(own.Of(line.scores, 1, rows.k, less_is_closer));
      selects.back().ids = line.rows;
      selects.back().id_limit = job.row_count();
      gathers.push_back({.from = line.groups,
                         .from_dtype = line.dtype,
                         .to = groups + i * best.k,
                         .to_dtype = DType::kInt64,
                         .elements = best.k,
                         .take = own.indices,
                         .from_rows = job.row_count()});
    }
    if (claims.empty()) return;
    LaunchEach(workspace_, claims);
    LaunchEach(workspace_, drops);
    workspace_.Launch(kernels::Select{dtype_, selects});
    workspace_.Launch(kernels::Materialize{gathers});
  }

  // Laid out as a search without groups would be.
  void Reply(SimilarityJob& job, std::span<const Line> lines,
             std::vector<kernels::MaterializeTask>& copies) {
    // Host memory whose contents become the field.
    const auto emit = [&](absl::string_view field, DType dtype, const Shape& shape) -> void* {
      std::byte* to = batch_.Emit(job, field, dtype, shape);
      const int64_t elements = ElementsOf(shape);
      if (!job.ok() || elements == 0) return nullptr;
      const device::Workspace::Mirror staged = workspace_.Stage(elements * SizeOf(dtype));
      copies.push_back({staged.device, dtype, to, dtype, elements});
      return staged.host;
    };
    const auto length = [&](const Line& line) {
      return job.threshold ? std::ssize(line.found) : job.top_k;
    };
    int64_t total = 0;
    for (const Line& line : lines) total += length(line);
    const Shape shape = job.threshold ? Shape{total} : job.ResultShape();
    auto* rows = static_cast<int64_t*>(emit("indices", DType::kInt64, shape));
    const kernels::Scores scores = {emit("scores", dtype_, shape), dtype_};
    auto* offsets = static_cast<int64_t*>(
        job.threshold ? emit("offsets", DType::kInt64, {job.query_count() + 1}) : nullptr);
    if (!job.ok()) return;
    int64_t at = 0;
    for (const Line& line : lines) {
      if (offsets != nullptr) *offsets++ = at;
      for (int64_t i = 0; i < length(line); ++i, ++at) {
        const bool found = i < std::ssize(line.found);
        rows[at] = found ? line.found[i].row : -1;
        scores.Set(at, found ? line.found[i].score : kernels::kNoScore);
      }
    }
    if (offsets != nullptr) *offsets = at;
  }

  Batch& batch_;
  device::Workspace& workspace_;
  const DType dtype_;
  const std::vector<SimilarityJob*> jobs_ = batch_.Live<SimilarityJob>();
};

}  // namespace

void RunGroupedSearches(Batch& batch, DType score_dtype) { GroupedPlan(batch, score_dtype).Run(); }

}  // namespace vecreduce::ops
