// What every part includes, and the settings that Python passes in the environment.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <unordered_set>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/common_runtime/gpu/gpu_bfc_allocator.h"
#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/framework/collective.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/kernel_def.pb.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/protobuf/device_properties.pb.h"
#include "tensorflow/core/public/session_options.h"
#include "tsl/framework/bfc_allocator.h"

namespace tensorflow {
namespace {

using Clock = std::chrono::steady_clock;
constexpr int64_t kMiB = 1 << 20;

double Setting(const char* name, double fallback) {
  const char* text = std::getenv(name);
  return text && *text ? std::atof(text) : fallback;
}

int64_t NanosSince(Clock::time_point start) {
  return std::chrono::nanoseconds(Clock::now() - start).count();
}

// SOFTGPU_MEMORY_MB holds one size for each card.
std::vector<double> CardSizesMiB() {
  std::vector<double> sizes;
  const char* text = std::getenv("SOFTGPU_MEMORY_MB");
  for (auto size : absl::StrSplit(text ? text : "", ',', absl::SkipEmpty()))
    sizes.push_back(std::atof(string(size).c_str()));
  return sizes;
}

}  // namespace
}  // namespace tensorflow
