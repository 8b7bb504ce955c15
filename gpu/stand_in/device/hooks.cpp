// What ATen asks about CUDA: there are two devices, with no cuDNN, whose generators are the CPU's kind.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>

#include "driver.h"

namespace stand_in {

// Python makes them, so that `torch.cuda` has the same ones.
auto& generators = *new std::array<at::Generator, kDevices>;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return stand_in::current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generators[resolved({c10::kCUDA, index}).index()];
  }
};

// ATen makes its hooks once, so these must be registered before torch is imported. The registry
// then prints that it skips the real ones.
void register_hooks() {
  auto make = [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", make, c10::REGISTRY_PREFERRED);
}

}  // namespace stand_in
