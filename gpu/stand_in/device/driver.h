// The stand-in driver's functions for a framework: see crates/cuda-stand-in/src/framework.rs.
#pragma once

#include <c10/core/Stream.h>

#include <functional>

using Mark = size_t;

extern "C" {
void* stand_in_allocate(size_t bytes);
size_t stand_in_create_stream(size_t device);
bool stand_in_launch(size_t device, size_t stream, void (*run)(void*), void* argument, double seconds);
Mark stand_in_mark(size_t device, size_t stream);
void stand_in_wait(size_t device, size_t stream, Mark mark);
bool stand_in_is_reached(Mark mark);
void stand_in_reach(Mark mark);
void stand_in_finish();
}

namespace stand_in {

constexpr c10::DeviceIndex kDevices = 2;

// A stream's id is the driver's handle for it.
inline Mark end_of(c10::Stream stream) { return stand_in_mark(stream.device_index(), stream.id()); }

// `kernel` runs inside the driver, on any thread, so it must own no device memory and not throw.
inline void launch(c10::Stream stream, double seconds, std::function<void()> kernel) {
  using Kernel = decltype(kernel);
  auto run = [](void* queued) { (*std::unique_ptr<Kernel>(static_cast<Kernel*>(queued)))(); };
  auto* queued = new Kernel(std::move(kernel));
  if (!stand_in_launch(stream.device_index(), stream.id(), run, queued, seconds)) delete queued;
}

}  // namespace stand_in
