// The blocks of a download as one message, for a caller that takes only one.
#pragma once

#include <cstdint>

#include "vecreduce/v1/table.pb.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::api {

// Each adds the rows of `block` to the end of `whole`, and may take `block` apart.

inline void Join(v1::Tensor& block, v1::Tensor& whole) {
  if (whole.shape().empty()) return whole.Swap(&block);
  whole.set_shape(0, whole.shape(0) + block.shape(0));
  whole.mutable_data()->append(block.data());
  block.clear_shape();
  block.clear_data();
  whole.MergeFrom(block);
}

inline void Join(v1::Column& block, v1::Column& whole) {
  const int64_t rows = whole.has_tensor() ? whole.tensor().shape(0)
                                          : whole.texts_size() + whole.integers_size() +
                                                whole.numbers_size() + whole.booleans_size() +
                                                whole.timestamps_size() + whole.text_lists_size();
  for (int64_t& position : *block.mutable_missing()) position += rows;
  if (block.has_tensor()) Join(*block.mutable_tensor(), *whole.mutable_tensor());
  block.clear_tensor();
  whole.MergeFrom(block);
}

inline void Join(v1::GetResponse& block, v1::GetResponse& whole) {
  Join(*block.mutable_rows(), *whole.mutable_rows());
}

inline void Join(v1::GetRowsResponse& block, v1::GetRowsResponse& whole) {
  for (auto& entry : *block.mutable_columns())
    Join(entry.second, (*whole.mutable_columns())[entry.first]);
  block.clear_columns();
  whole.MergeFrom(block);
}

using JoinBlocks = void (*)(google::protobuf::Message& block, google::protobuf::Message& whole);

template <typename Response>
void JoinAs(google::protobuf::Message& block, google::protobuf::Message& whole) {
  Join(static_cast<Response&>(block), static_cast<Response&>(whole));
}

// Null if replies of this type cannot be joined.
inline JoinBlocks JoinBlocksFor(const google::protobuf::Descriptor& type) {
  if (&type == v1::GetResponse::descriptor()) return JoinAs<v1::GetResponse>;
  return &type == v1::GetRowsResponse::descriptor() ? JoinAs<v1::GetRowsResponse> : nullptr;
}

}  // namespace vecreduce::api
