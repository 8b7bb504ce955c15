// Two asynchronous devices that take CUDA's place in libtorch, for tests. This is the whole library
// as one translation unit, and the functions that torch_device.py calls.
#include "streams.cpp"
//
#include "allocator.cpp"
#include "hooks.cpp"
//
#include "kernels.cpp"

using namespace stand_in;

extern "C" {

void before_torch_is_imported() { register_hooks(); }

void after_torch_is_imported(c10::GeneratorImpl* const* default_generators) {
  for (c10::DeviceIndex index = 0; index < kDevices; ++index) {
    generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(default_generators[index]));
  }
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &Allocator::get(), UINT8_MAX);
  // The dispatcher warns of each kernel that is replaced.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  replace_kernels();
}

void set_capacity(size_t bytes) { Allocator::get().capacity = bytes; }

size_t take_failed_kernels() { return failed_kernels.exchange(0); }
}
