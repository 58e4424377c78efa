// The parts of TensorFlow that would call CUDA.
#pragma once

#include "card.h"

namespace tensorflow {

// The definitions below take the place of TensorFlow's own, which call CUDA.
// That works because this library is loaded before TensorFlow is.

class GPUUtil {
 public:
  static void DeviceToDeviceCopy(DeviceContext*, DeviceContext*, Device*, Device*,
                                 AllocatorAttributes, AllocatorAttributes,
                                 const Tensor*, Tensor*, int, StatusCallback);
};
void GPUUtil::DeviceToDeviceCopy(DeviceContext*, DeviceContext* receiver, Device*,
                                 Device*, AllocatorAttributes, AllocatorAttributes,
                                 const Tensor* from, Tensor* to, int,
                                 StatusCallback done) {
  static_cast<LinkContext*>(receiver)->card->from_peer.Copy(*from, *to, done);
}

class GPUProcessState {
  Allocator* GetGpuHostAllocator(const GPUOptions&, int);
};
Allocator* GPUProcessState::GetGpuHostAllocator(const GPUOptions& options, int) {
  return PinnedPool(options);
}

// As in a build without NCCL, collectives fall back to TensorFlow's own ring.
Status CollectiveRegistry::LookupParamResolverInstance(
    const string& name, CollectiveImplementationInterface** found) {
  if (absl::StartsWith(name, "Nccl")) return errors::NotFound("softgpu: no NCCL");
  return LookupHelper(name, found, /*param_resolver=*/true);
}

// XLA compiles for the CPU; its buffers still come from the card's pool.
struct XlaPlatformInfo {
  ~XlaPlatformInfo();  // Only passed through, so its fields do not matter.
};
XlaPlatformInfo XlaPlatformInfoFromDevice(DeviceBase* device) {
  static const auto real = reinterpret_cast<decltype(&XlaPlatformInfoFromDevice)>(
      dlsym(dlopen("libtensorflow_cc.so.2", RTLD_LAZY | RTLD_NOLOAD),
            "_ZN10tensorflow25XlaPlatformInfoFromDeviceEPNS_10DeviceBaseE"));
  static Device* const cpu =
      DeviceFactory::NewDevice("CPU", {}, "/job:softgpu/replica:0/task:0").release();
  return real(device->attributes().device_type() == DEVICE_GPU ? cpu : device);
}

namespace grappler {
// The CPU kernels know only channels-last, so layouts stay as they were written.
class Cluster;
struct GrapplerItem;
class GenericLayoutOptimizer {
  Status Optimize(Cluster*, const GrapplerItem&, GraphDef*);
};
Status GenericLayoutOptimizer::Optimize(Cluster*, const GrapplerItem&, GraphDef*) {
  return errors::Aborted("Nothing to do.");
}

// There is no cuDNN, so Keras's LSTM and GRU stay loops.
class ImplementationSelector {
  Status Optimize(Cluster*, const GrapplerItem&, GraphDef*);
};
Status ImplementationSelector::Optimize(Cluster*, const GrapplerItem&, GraphDef*) {
  return errors::Aborted("Nothing to do.");
}

DeviceProperties GetLocalCPUInfo();
// Grappler plans as if the card were a V100 with this much memory.
DeviceProperties GetDeviceInfo(const DeviceNameUtils::ParsedName& name) {
  if (name.type == "CPU") return GetLocalCPUInfo();
  DeviceProperties card;
  card.set_type(name.type == "GPU" ? "GPU" : "UNKNOWN");
  card.set_vendor("NVIDIA");
  card.set_frequency(1530);
  card.set_num_cores(80);
  card.set_bandwidth(900000000);
  const std::vector<double> sizes = CardSizesMiB();
  card.set_memory_size(sizes[std::clamp<int>(name.id, 0, sizes.size() - 1)] * kMiB);
  (*card.mutable_environment())["architecture"] = "7.0";
  return card;
}
}  // namespace grappler

}  // namespace tensorflow
