// A card: its pool, its counters and the copy engines of its link.
#pragma once

#include "memory.h"

namespace tensorflow {
namespace {

// One direction of the link: copies run in order, beside the kernels, and
// sleep out the time that the link's speed demands.
class CopyEngine {
 public:
  void Copy(const Tensor& from, const Tensor& to, StatusCallback done) {
    worker_.Schedule([this, from = from, to = to, done]() mutable {
      const auto start = Clock::now();
      const size_t size = from.TotalBytes();
      if (size) std::memcpy(DMAHelper::base(&to), DMAHelper::base(&from), size);
      const double speed = Setting("SOFTGPU_LINK_MBPS", 0) * 1e6;
      const std::chrono::duration<double> due(speed > 0 ? size / speed : 0);
      if (due > std::chrono::microseconds(50))
        std::this_thread::sleep_until(start + due);
      bytes += size;
      busy_ns += NanosSince(start);
      from = to = Tensor();
      done(OkStatus());
    });
  }
  std::atomic<int64_t> bytes{0}, busy_ns{0};

 private:
  thread::ThreadPool worker_{Env::Default(), ThreadOptions(), "softgpu_copy", 1,
                             /*low_latency_hint=*/false};
};

// What outlives a session: a card's pool, engines and counters.
struct Card {
  CardPool* pool;
  int64_t limit;
  CopyEngine to_host, to_device, from_peer;
  std::mutex compute_stream;
  std::atomic<int64_t> kernels{0}, compute_ns{0};
};

constexpr int kMaxCards = 16;
std::atomic<Card*> cards[kMaxCards];

// `mib` is the size of a logical device, or 0 where none was asked for.
Card* OpenCard(int index, const GPUOptions& options, double mib) {
  static std::mutex opening;
  std::lock_guard<std::mutex> lock(opening);
  if (!cards[index]) {
    const double share = options.per_process_gpu_memory_fraction();
    auto* card = new Card;
    const double whole = CardSizesMiB()[index];
    card->limit = (mib ? std::min(mib, whole) : whole * (share ? share : 1)) * kMiB;
    GPUBFCAllocator::Options pool;
    pool.allow_growth = options.allow_growth();
    pool.allow_retry_on_failure =
        !options.experimental().disallow_retry_on_allocation_failure();
    pool.fragmentation_fraction =
        options.experimental().internal_fragmentation_fraction();
    card->pool = new CardPool(std::make_unique<MappedRegions>(), card->limit,
                              strings::StrCat("GPU_", index, "_bfc"), pool);
    cards[index] = card;
  }
  return cards[index];
}

class LinkContext : public DeviceContext {
 public:
  explicit LinkContext(Card* card) : card(card) {}
  void CopyCPUTensorToDevice(const Tensor* from, Device*, Tensor* to,
                             StatusCallback done, bool) const override {
    card->to_device.Copy(*from, *to, std::move(done));
  }
  void CopyDeviceTensorToCPU(const Tensor* from, StringPiece, Device*, Tensor* to,
                             StatusCallback done) override {
    card->to_host.Copy(*from, *to, std::move(done));
  }
  void CopyTensorInSameDevice(const Tensor* from, Device*, Tensor* to,
                              StatusCallback done) const override {
    if (from->TotalBytes())
      std::memcpy(DMAHelper::base(to), DMAHelper::base(from), from->TotalBytes());
    done(OkStatus());
  }
  // Kernels finish before Compute returns, so the stream is always drained.
  Status ThenExecute(Device*, stream_executor::Stream*,
                     std::function<void()> next) override {
    next();
    return OkStatus();
  }
  Card* const card;
};

}  // namespace
}  // namespace tensorflow
