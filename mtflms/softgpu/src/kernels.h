// Builds the CPU's kernel for each GPU kernel registration.
#pragma once

#include "settings.h"

namespace tensorflow {
namespace {

// TensorFlow keeps these two private; their layout is that of 2.15.
struct Registration {
  const KernelDef def;
  const string class_name;
  std::unique_ptr<kernel_factory::OpKernelFactory> factory;
};
struct Registry {
  mutex mu;
  std::unordered_multimap<string, Registration> kernels;
};

class CpuKernelFactory : public kernel_factory::OpKernelFactory {
 public:
  OpKernel* Create(OpKernelConstruction* context) override {
    const KernelDef* def = nullptr;
    // The CPU registers this fusion only as a stub that writes no output.
    if (context->def().op() != "_FusedBatchNormEx" &&
        FindKernelDef(DEVICE_CPU, context->def(), &def, nullptr).ok() && def)
      return reinterpret_cast<const Registration*>(def)->factory->Create(context);
    context->CtxFailure(errors::Unimplemented(
        "softgpu: no CPU kernel can stand in for ", context->def().op()));
    return nullptr;
  }
};

// Kernels that only move tensors or read counters work on any device.
bool RunsAsItIs(const string& op) {
  static const std::unordered_set<string> ops = {
      "Const", "HostConst", "_Send", "_Recv", "_HostSend", "_HostRecv", "_Arg",
      "_Retval", "_DeviceArg", "_DeviceRetval", "_CopyFromGpuToHost",
      "_CopyFromHostToGpu", "BytesInUse", "MaxBytesInUse", "BytesLimit"};
  return ops.count(op);
}

}  // namespace
}  // namespace tensorflow
