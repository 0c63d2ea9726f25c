// One caller's own table, and what it should hold.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/soak/soak.h"
#include "tests/support/tensors.h"

namespace vecreduce::test {

// The table is never dropped, and its ids and texts never come back once they have gone. So
// whatever the server keeps of dead rows adds up. Its values are small integers, so that every
// answer about it is exact.
class OwnTable {
 public:
  OwnTable(int caller, bool durable)
      : name_(absl::StrCat("soak", caller)), durable_(durable), random_(caller) {}

  void ChangeAndCheck() {
    if (rows_.size() > kMostRows) {
      DeleteOldest();
    } else if (!rows_.empty() && random_() % 3 == 0) {
      Update();
    } else {
      Upsert();
    }
    CheckRow();
    CheckSearch();
  }

 private:
  static constexpr int64_t kWidth = 32;
  static constexpr size_t kMostRows = 500;

  struct Row {
    std::vector<double> vector;
    int64_t group;
    std::string text;
  };

  static std::string IdOf(int64_t number) { return absl::StrCat("row ", number); }

  std::vector<double> NewVector() {
    const std::vector<int64_t> values = RandomInts(kWidth, -9, 10, random_());
    return {values.begin(), values.end()};
  }

  int64_t AnyRow() { return rows_.begin()->first + static_cast<int64_t>(random_() % rows_.size()); }

  // New rows, and perhaps one in place of an old one.
  void Upsert() {
    std::vector<int64_t> numbers(1 + (random_() % 20));
    for (int64_t& number : numbers) number = next_number_++;
    if (!rows_.empty()) numbers.push_back(AnyRow());
    v1::UpsertRequest request;
    request.set_table(name_);
    request.set_persist(durable_);
    request.set_write_id(NewWriteId());
    auto& columns = *request.mutable_columns();
    std::vector<double> vectors;
    for (const int64_t number : numbers) {
      const Row& row = rows_[number] = {NewVector(), static_cast<int64_t>(random_() % 4),
                                        absl::StrCat("text ", random_())};
      vectors.insert(vectors.end(), row.vector.begin(), row.vector.end());
      columns["id"].add_texts(IdOf(number));
      columns["number"].add_integers(number);
      columns["group"].add_integers(row.group);
      columns["text"].add_texts(row.text);
    }
    *columns["vector"].mutable_tensor() =
        Raw(DType::kFloat32, {std::ssize(numbers), kWidth}, vectors);
    EXPECT_EQ(Call(request).info().rows(), std::ssize(rows_));
  }

  void Update() {
    const int64_t number = AnyRow();
    v1::UpdateRequest request;
    request.set_table(name_);
    request.set_write_id(NewWriteId());
    (*request.mutable_columns())["id"].add_texts(IdOf(number));
    (*request.mutable_columns())["text"].add_texts(rows_[number].text = absl::StrCat(random_()));
    EXPECT_EQ(Call(request).info().rows(), std::ssize(rows_));
  }

  void DeleteOldest() {
    const auto count = static_cast<int64_t>(1 + (random_() % 100));
    const int64_t end = rows_.begin()->first + count;
    rows_.erase(rows_.begin(), rows_.find(end));
    v1::DeleteRowsRequest request;
    request.set_table(name_);
    request.set_write_id(NewWriteId());
    request.mutable_where()->set_column("number");
    request.mutable_where()->mutable_lt()->set_integer(end);
    EXPECT_EQ(Call(request).deleted(), count);
  }

  void CheckRow() {
    const int64_t number = AnyRow();
    v1::GetRowsRequest request;
    request.set_table(name_);
    request.mutable_ids()->add_texts(IdOf(number));
    v1::GetRowsResponse found = Call(request);
    auto& columns = *found.mutable_columns();
    ASSERT_EQ(columns["text"].texts_size(), 1);
    EXPECT_EQ(columns["text"].texts(0), rows_[number].text);
    EXPECT_TRUE(Near(columns["vector"].tensor(), rows_[number].vector));
  }

  // The best row of some row's group.
  void CheckSearch() {
    const int64_t group = rows_[AnyRow()].group;
    const std::vector<double> query = NewVector();
    std::map<std::string, double> dots;
    for (const auto& [number, row] : rows_) {
      if (row.group != group) continue;
      dots[IdOf(number)] = std::inner_product(query.begin(), query.end(), row.vector.begin(), 0.0);
    }
    v1::SimilarityRequest search;
    *search.mutable_queries() = Raw(DType::kFloat32, {kWidth}, query);
    search.mutable_corpus()->set_table(name_);
    search.mutable_corpus()->set_column("vector");
    search.set_metric(v1::METRIC_DOT);
    search.set_top_k(1);
    search.mutable_where()->set_column("group");
    search.mutable_where()->mutable_eq()->set_integer(group);
    const v1::SimilarityResponse found = Call(search);
    const double best =
        std::ranges::max_element(dots, {}, [](const auto& dot) { return dot.second; })->second;
    EXPECT_TRUE(Near(found.scores(), {best}));
    ASSERT_EQ(found.ids().texts_size(), 1);
    ASSERT_TRUE(dots.contains(found.ids().texts(0)));
    EXPECT_EQ(dots[found.ids().texts(0)], best);
  }

  const std::string name_;
  const bool durable_;
  std::mt19937_64 random_;
  std::map<int64_t, Row> rows_;  // by number, without gaps
  int64_t next_number_ = 0;
};

}  // namespace vecreduce::test
