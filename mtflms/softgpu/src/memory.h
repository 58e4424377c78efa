// The card's pool and the pinned host pool, both TensorFlow's own BFC allocator.
#pragma once

#include "settings.h"

namespace tensorflow {
namespace {

class MappedRegions : public tsl::SubAllocator {
 public:
  // Pinned memory is resident from the start, whether it is used or not.
  explicit MappedRegions(bool is_pinned = false)
      : SubAllocator({}, {}), flags_(is_pinned ? MAP_POPULATE : MAP_NORESERVE) {}
  void* Alloc(size_t, size_t bytes, size_t* received) override {
    *received = bytes;
    void* region = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | flags_, -1, 0);
    return region == MAP_FAILED ? nullptr : region;
  }
  void Free(void* region, size_t bytes) override { munmap(region, bytes); }
  bool SupportsCoalescing() const override { return false; }

 private:
  const int flags_;
};

// The compute stream that this thread holds, and its time away from it.
thread_local std::mutex* held_stream = nullptr;
thread_local int64_t away_ns = 0;

// A full pool waits up to 10 s for a free. A real card keeps running other
// threads' kernels meanwhile, so the wait holds no stream and is not compute.
class CardPool : public GPUBFCAllocator {
 public:
  using GPUBFCAllocator::GPUBFCAllocator;
  void* AllocateRaw(size_t alignment, size_t bytes,
                    const AllocationAttributes& attr) override {
    void* block = GPUBFCAllocator::AllocateRaw(
        alignment, bytes, {/*retry_on_failure=*/false, false, nullptr});
    if (block || !bytes || !attr.retry_on_failure) return block;
    const auto start = Clock::now();
    if (held_stream) held_stream->unlock();
    block = GPUBFCAllocator::AllocateRaw(alignment, bytes, attr);
    wait_ns += NanosSince(start);
    if (held_stream) held_stream->lock();
    away_ns += NanosSince(start);
    return block;
  }
  std::atomic<int64_t> wait_ns{0};
};

std::atomic<Allocator*> pinned_pool{nullptr};

// As on a real GPU, the first session's options fix the limit for the process.
Allocator* PinnedPool(const GPUOptions& options) {
  static std::once_flag once;
  std::call_once(once, [&] {
    double mib = options.experimental().gpu_host_mem_limit_in_mb();
    if (mib <= 0) mib = Setting("TF_GPU_HOST_MEM_LIMIT_IN_MB", 1 << 17);
    tsl::BFCAllocator::Options pool;
    pool.allow_growth = !options.experimental().gpu_host_mem_disallow_growth();
    pinned_pool = new tsl::BFCAllocator(std::make_unique<MappedRegions>(true),
                                        mib * kMiB, "gpu_host_bfc", pool);
  });
  return pinned_pool;
}

}  // namespace
}  // namespace tensorflow
