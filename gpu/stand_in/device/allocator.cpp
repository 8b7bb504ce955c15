// An allocator with the rules of torch's caching one: a freed block may be used again at once, by
// the stream that allocated it and by no other. That stream also poisons it.
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

#include "driver.h"

namespace stand_in {

class Allocator final : public c10::DeviceAllocator {
 public:
  // Never destroyed: tensors outlive static destructors.
  static Allocator& get() {
    static auto* allocator = new Allocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    c10::Stream owner = current_stream();
    if (bytes == 0) return {nullptr, nullptr, raw_deleter(), owner.device()};
    bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    std::lock_guard lock(mutex_);
    std::erase_if(withheld_, [&](const Withheld& it) { return reclaim(it); });
    auto& stats = stats_[owner.device_index()];
    TORCH_CHECK_WITH(OutOfMemoryError, stats.allocated_bytes[0].current + bytes <= capacity,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes");
    std::vector<void*>& spare = spare_blocks(owner, bytes);
    if (spare.empty()) {
      size_t room = bytes + kAlignment;
      void* start = stand_in_allocate(room);
      spare.push_back(std::memset(std::align(kAlignment, bytes, start, room), kPoison, bytes));
      stats.reserved_bytes[0].increase(bytes);
      ++stats.num_device_alloc;
    }
    void* start = spare.back();
    spare.pop_back();
    live_.emplace(start, Block{start, bytes, owner, {}});
    stats.allocated_bytes[0].increase(bytes);
    return {start, start, raw_deleter(), owner.device()};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* start) { get().release(start); };
  }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    if (!memory) return;
    std::lock_guard lock(mutex_);
    Block& block = live_.at(memory.get());
    if (stream != block.owner) return block.other_users.push_back(stream);
    // As cudaMallocAsync's backend does.
    TORCH_WARN("record_stream was given the stream that allocated the block");
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    launch(current_stream(), 0, [=] { std::memcpy(to, from, bytes); });
  }

  bool initialized() override { return true; }
  // cudaFree waits for the device.
  void emptyCache(c10::MempoolId_t) override { stand_in_finish(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    return stats_.at(device);
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    stats_.at(device).allocated_bytes[0].reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    stats_.at(device).allocated_bytes[0].reset_peak();
  }

  // Of each device.
  std::atomic<size_t> capacity = SIZE_MAX;

 private:
  static constexpr size_t kAlignment = 512;
  // NaN as a float.
  static constexpr int kPoison = 0xFF;

  struct Block {
    void* start;
    size_t bytes;
    c10::Stream owner;
    std::vector<c10::Stream> other_users;
  };
  struct Withheld {
    Block block;
    std::vector<Mark> until;
  };

  void release(void* start) {
    if (!start) return;
    std::lock_guard lock(mutex_);
    Withheld freed = {std::move(live_.extract(start).mapped()), {}};
    stats_[freed.block.owner.device_index()].allocated_bytes[0].decrease(freed.block.bytes);
    for (c10::Stream user : freed.block.other_users) freed.until.push_back(end_of(user));
    if (!reclaim(freed)) withheld_.push_back(std::move(freed));
  }

  bool reclaim(const Withheld& freed) {
    if (!std::ranges::all_of(freed.until, stand_in_is_reached)) return false;
    const Block& block = freed.block;
    launch(block.owner, 0, [start = block.start, bytes = block.bytes] { std::memset(start, kPoison, bytes); });
    spare_blocks(block.owner, block.bytes).push_back(block.start);
    return true;
  }

  std::vector<void*>& spare_blocks(c10::Stream owner, size_t bytes) {
    return spare_[{owner.device_index(), owner.id(), bytes}];
  }

  std::mutex mutex_;
  std::unordered_map<void*, Block> live_;
  std::vector<Withheld> withheld_;
  std::map<std::tuple<c10::DeviceIndex, c10::StreamId, size_t>, std::vector<void*>> spare_;
  std::array<c10::CachingDeviceAllocator::DeviceStats, kDevices> stats_;
};

void Guard::recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const {
  Allocator::get().recordStream(memory, stream);
}

}  // namespace stand_in
