// The device's copier: gathers, scatters, zeroing and digests as tensor operators.
//
// It sees an allocation as a table of equal lines, lists on the host the lines that a copy moves,
// and moves them with one operator. Four facts about Ascend shape it.
// - CANN copies a strided view out and back whole in order to index it, which can undo what the
//   engine wrote meanwhile. So only contiguous tables are indexed. None spans two allocations,
//   since what lies between them may not be mapped.
// - Its vector cores index int32 and int8, but leave int16 and uint8 to a slow CPU.
// - Launching an operator costs the host far more than listing a line in its index does. So tensors
//   of one allocation share an operator, and allocations that are laid out alike share an index.
// - No limit on the size of an indexed view is documented, so none has more than `window` bytes. A
//   table that fits one view is *near*. A larger one is *far*, and is moved a window at a time.
//
// device_conversions.cpp builds the NZ order and quantising on those moves.
#pragma once

#include <array>
#include <functional>

#include "pump/copier.h"
#include "pump/torch.h"

namespace pdkv {

// Some device memory as two flat tensors: `bytes` is int8, and `words` is int32. `words` is null if
// the memory is not aligned for it.
struct DeviceMemory {
  uint64_t address = 0, size = 0;
  Torch::Tensor bytes, words;

  void* flat(uint64_t element_bytes) const { return (element_bytes == 4 ? words : bytes).get(); }
};

// What quantising needs in one type of float.
struct FloatViews {
  Torch::Tensor work;    // the work memory
  Torch::Tensor table;   // all the cache's multipliers and offsets
  Torch::Tensor limits;  // -128 and 127
};

struct DeviceBuffers {
  std::vector<DeviceMemory> allocations;  // of the cache
  DeviceMemory staging;
  DeviceMemory zeroes;              // one word, which is never written
  DeviceMemory piece;               // one piece of a digest: `piece_bytes`
  DeviceMemory scratch;             // twice as large as `piece`
  Torch::Tensor scratch_longs;      // `scratch` as int64
  Torch::Tensor index, host_index;  // int64; the second is in pinned host memory
  Torch::Tensor host_bytes;         // `host_index` as int8
  std::span<int64_t> host_numbers;  // the memory of `host_index`

  // Only for a cache that needs conversions.
  DeviceMemory work;                  // at least three rows of any tensor
  std::array<FloatViews, 3> floats;   // by their Float
  const float* host_table = nullptr;  // which the cache's quantisers point into

  const FloatViews& floats_of(Float type) const { return floats[static_cast<size_t>(type)]; }
};

class DeviceCopier : public CacheCopier {
 public:
  // `wait` returns when the calling thread's stream has run all that was launched on it.
  DeviceCopier(CacheMap cache, Torch torch, DeviceBuffers buffers, std::function<Failure()> wait,
               uint64_t window);

  Failure copy(const Copy& copy) override;

 protected:
  uint64_t staging_bytes() const override { return buffers_.staging.size; }
  Failure zero_stream(const Stream& stream) override;
  Failure fetch_runs(std::span<const Fetch> runs) override;
  Failure sum_lines(const Stream& stream, uint64_t begin, uint64_t end,
                    std::span<uint64_t> sums) override;

 private:
  enum class Action { kGather, kScatter, kZero };

  // Stretches that follow each other in a stream, and lie in one table of lines of `unit` bytes.
  struct Table {
    std::vector<Stretch> stretches;
    uint64_t begin, end;  // the table's addresses
    uint64_t unit;
    uint64_t bytes;  // in all the stretches
  };

  // The other end of a copy, where the chosen lines of a table lie one after another.
  struct Packed {
    const DeviceMemory* memory;
    uint64_t offset;
  };

  void convert(const Stream& stream, std::vector<Stretch> stretches, Action action, Packed packed);
  std::vector<Stretch> fitting_the_work(const Stream& stream,
                                        std::span<const Stretch> stretches) const;
  void reorder(const Stream& stream, const std::vector<Stretch>& batch, Action action,
               Packed packed);
  void quantise(const Stream& stream, std::vector<Stretch> batch, Packed packed);

  std::vector<Table> tables_of(const Stream& stream, std::vector<Stretch> stretches) const;
  void move(const Stream& stream, std::vector<Stretch> stretches, Action action, Packed packed);
  void move_table(const Stream& stream, const Table& table, Action action, Packed packed);
  View move_near(const Table& table, std::span<const int64_t> lines, Action action, Packed packed);
  void move_far(const Table& table, std::span<const int64_t> lines, Action action, Packed packed);
  void launch_near(const Table& table, View index, Action action, Packed packed);
  void plan_select(View table, View index, View out);
  void plan_put(View table, View index, View values);
  const DeviceMemory& memory_of(const Table& table) const;
  uint64_t word_for(const Table& table, Packed packed) const;
  View zero_of(uint64_t word) const;

  void make_room(size_t numbers);
  View add_index(std::span<const int64_t> numbers);
  void launch();
  void wait();
  bool still_computes();
  Failure finish();

  Torch torch_;
  DeviceBuffers buffers_;
  std::function<Failure()> wait_;
  uint64_t window_;

  // What has been planned since the last launch.
  size_t index_used_ = 0;
  std::vector<std::function<void()>> launches_;
  std::vector<std::pair<Table, View>> indexed_;  // the indices that a later table may use again

  std::vector<int64_t> lines_;  // a member only so that its memory is reused
  Failure failure_;  // a lack of memory is cleared when its copy ends, and any other failure stays
};

}  // namespace pdkv
