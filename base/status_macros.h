#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define VR_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status vr_status = (expression); !vr_status.ok()) return vr_status; \
  } while (false)

#define VR_CONCAT_EXPANDED(a, b) a##b
#define VR_CONCAT(a, b) VR_CONCAT_EXPANDED(a, b)

// `target` may be a declaration.
#define VR_ASSIGN_OR_RETURN(target, expression)                                               \
  auto VR_CONCAT(vr_result_, __LINE__) = (expression);                                        \
  if (!VR_CONCAT(vr_result_, __LINE__).ok()) return VR_CONCAT(vr_result_, __LINE__).status(); \
  target = *std::move(VR_CONCAT(vr_result_, __LINE__))  // NOLINT(bugprone-macro-parentheses)
