// Each thread's current device and streams, and torch's events.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "driver.h"

namespace stand_in {

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDevices] = {};

c10::Device resolved(c10::Device device) {
  TORCH_CHECK(device.index() < kDevices, "there is no ", device);
  return device.has_index() ? device : c10::Device(c10::kCUDA, current_device);
}

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, resolved(device), id);
}

c10::Stream current_stream(c10::Device device = c10::kCUDA) {
  return stream_on(device, current_streams[resolved(device).index()]);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return resolved(c10::kCUDA); }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { exchangeDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(current_device, resolved(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream_on(device, stand_in_create_stream(resolved(device).index()));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override;

  // An event is null until it is recorded.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Mark*>(std::exchange(*event, new Mark(end_of(stream))));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) stand_in_wait(stream.device_index(), stream.id(), *static_cast<Mark*>(event));
  }
  bool queryEvent(void* event) const override {
    return !event || stand_in_is_reached(*static_cast<Mark*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Mark*>(event);
  }

  void synchronizeEvent(void* event) const override {
    if (event) stand_in_reach(*static_cast<Mark*>(event));
  }
  void synchronizeStream(const c10::Stream& stream) const override { stand_in_reach(end_of(stream)); }
  void synchronizeDevice(c10::DeviceIndex) const override { stand_in_finish(); }
};

}  // namespace stand_in
