// A software "GPU" for TensorFlow 2.15 (the Linux `tensorflow` wheel).
//
// TensorFlow's own placer, Grappler, executor, Send/Recv and BFC allocator run
// unchanged against a device of type GPU with a hard memory limit and a link of
// limited speed. Only the arithmetic differs: each GPU kernel registration keeps
// its type constraints and host-memory arguments but builds the CPU kernel.
// docs/softgpu.md lists what this does not model.

#include "device.h"
#include "host.h"
#include "kernels.h"
#include "overrides.h"

namespace tensorflow {

void* GlobalKernelRegistry();  // Exported, but declared in no header.

extern "C" {

// Call once, after `import tensorflow` and before any device is listed.
void softgpu_install() {
  auto* registry = static_cast<Registry*>(GlobalKernelRegistry());
  for (auto& [key, kernel] : registry->kernels)
    if (kernel.def.device_type() == DEVICE_GPU && !RunsAsItIs(kernel.def.op()))
      kernel.factory = std::make_unique<CpuKernelFactory>();
  DeviceFactory::Register("GPU", std::make_unique<SoftGpuFactory>(), 211, false);
  DeviceFactory::Register("CPU", std::make_unique<PinningCpuFactory>(), 71, false);
}

// Fills `out` in the order of softgpu.Stats; false if the card was never opened.
bool softgpu_stats(int index, int64_t* out) {
  Card* card = index >= 0 && index < kMaxCards ? cards[index].load() : nullptr;
  if (!card) return false;
  const auto pool = *card->pool->GetStats();
  const int64_t values[] = {
      card->limit, pool.bytes_in_use, pool.peak_bytes_in_use,
      pinned_pool ? pinned_pool.load()->GetStats()->peak_bytes_in_use : 0,
      card->kernels, card->compute_ns,
      card->to_host.bytes, card->to_host.busy_ns,
      card->to_device.bytes, card->to_device.busy_ns, card->from_peer.bytes,
      card->pool->wait_ns,
      pinned_pool ? pinned_pool.load()->GetStats()->pool_bytes.value_or(0) : 0};
  std::memcpy(out, values, sizeof values);
  return true;
}

void softgpu_reset() {
  for (Card* card : cards) {
    if (!card) continue;
    card->pool->ClearStats();
    card->kernels = card->compute_ns = card->pool->wait_ns = 0;
    for (CopyEngine* engine : {&card->to_host, &card->to_device, &card->from_peer})
      engine->bytes = engine->busy_ns = 0;
  }
  if (pinned_pool) pinned_pool.load()->ClearStats();
}

}  // extern "C"
}  // namespace tensorflow
