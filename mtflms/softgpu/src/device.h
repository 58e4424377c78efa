// The TensorFlow device of type GPU, and its factory.
#pragma once

#include "card.h"

namespace tensorflow {
namespace {

class SoftGpu : public LocalDevice {
 public:
  SoftGpu(const SessionOptions& options, const string& name, Card* card)
      : LocalDevice(options, BuildDeviceAttributes(name, DEVICE_GPU,
                                                   Bytes(card->limit), {},
                                                   "name: softgpu")),
        card_(card),
        pinned_(PinnedPool(options.config.gpu_options())),
        context_(new LinkContext(card)) {
    info_.default_context = context_;
    set_tensorflow_accelerator_device_info(&info_);
  }
  ~SoftGpu() override { context_->Unref(); }

  Allocator* GetAllocator(AllocatorAttributes attr) override {
    if (!attr.on_host()) return card_->pool;
    return attr.gpu_compatible() ? pinned_ : cpu_allocator();
  }

  void Compute(OpKernel* kernel, OpKernelContext* context) override {
    // These run other kernels, wait for them or hand tensors on: they must not
    // hold the stream.
    static const std::unordered_set<string> unlocked = {
        "_Send", "_HostSend", "EagerPyFunc", "DeleteIterator",
        "IteratorGetNextSync", "Stage", "Unstage", "StagePeek", "MapStage",
        "MapUnstage", "MapUnstageNoKey", "MapPeek", "OrderedMapStage",
        "OrderedMapUnstage", "OrderedMapUnstageNoKey", "OrderedMapPeek"};
    if (held_stream || kernel->AsAsync() || unlocked.count(kernel->type_string()))
      return kernel->Compute(context);
    std::lock_guard<std::mutex> lock(card_->compute_stream);
    const auto start = Clock::now();
    held_stream = &card_->compute_stream;
    away_ns = 0;
    kernel->Compute(context);
    held_stream = nullptr;
    card_->compute_ns += NanosSince(start) - away_ns;
    ++card_->kernels;
  }

  Status MakeTensorFromProto(const TensorProto& proto, AllocatorAttributes attr,
                             Tensor* tensor) override {
    if (attr.on_host() || !DataTypeCanUseMemcpy(proto.dtype())) {
      if (tensor->FromProto(cpu_allocator(), proto)) return OkStatus();
    } else if (Tensor parsed; parsed.FromProto(pinned_, proto)) {
      // Constants, and tensors from other tasks, cross the link too.
      *tensor = Tensor(card_->pool, parsed.dtype(), parsed.shape());
      if (tensor->IsInitialized())
        return context_->CopyCPUTensorToDeviceSync(&parsed, this, tensor);
    }
    return errors::ResourceExhausted("OOM when allocating a constant on ", name());
  }

  void CopyTensorInSameDevice(const Tensor* from, Tensor* to, const DeviceContext*,
                              StatusCallback done) override {
    context_->CopyTensorInSameDevice(from, this, to, std::move(done));
  }

  Status TryGetDeviceContext(DeviceContext** out) override {
    context_->Ref();
    *out = context_;
    return OkStatus();
  }

  Status Sync() override { return OkStatus(); }

 private:
  Card* const card_;
  Allocator* const pinned_;
  LinkContext* const context_;
  AcceleratorDeviceInfo info_;
};

int CardCount() { return std::min<int>(CardSizesMiB().size(), kMaxCards); }

class SoftGpuFactory : public DeviceFactory {
 public:
  Status ListPhysicalDevices(std::vector<string>* names) override {
    for (int i = 0; i < CardCount(); ++i)
      names->push_back(strings::StrCat("/physical_device:GPU:", i));
    return OkStatus();
  }

  Status CreateDevices(const SessionOptions& options, const string& prefix,
                       std::vector<std::unique_ptr<Device>>* devices) override {
    const GPUOptions& gpu = options.config.gpu_options();
    std::vector<int> visible;
    for (auto id : absl::StrSplit(gpu.visible_device_list(), ',', absl::SkipEmpty()))
      visible.push_back(std::atoi(string(id).c_str()));
    if (visible.empty())
      for (int i = 0; i < CardCount(); ++i) visible.push_back(i);
    const auto wanted = options.config.device_count().find("GPU");
    if (wanted != options.config.device_count().end() &&
        wanted->second < static_cast<int>(visible.size()))
      visible.resize(wanted->second);
    for (size_t i = 0; i < visible.size(); ++i) {
      if (visible[i] < 0 || visible[i] >= CardCount())
        return errors::InvalidArgument("'visible_device_list' names GPU ",
                                       visible[i], " of ", CardCount());
      double mib = 0;
      if (static_cast<int>(i) < gpu.experimental().virtual_devices_size()) {
        const auto& sizes = gpu.experimental().virtual_devices(i).memory_limit_mb();
        if (sizes.size() > 1)
          return errors::Unimplemented("softgpu: cannot split a card; ask for more cards");
        if (!sizes.empty()) mib = sizes[0];
      }
      devices->push_back(std::make_unique<SoftGpu>(
          options, strings::StrCat(prefix, "/device:GPU:", i),
          OpenCard(visible[i], gpu, mib)));
    }
    return OkStatus();
  }
};

}  // namespace
}  // namespace tensorflow
