#include "pump/device_copier.h"

#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>

namespace pdkv {
namespace {

// Listing this many more lines costs the host about as much as launching one more operator.
constexpr uint64_t kLinesForAnOperator = 4096;

// The widest lines in which a stretch can be addressed from its own address.
uint64_t line_bytes(const Stream& stream, const Stretch& stretch) {
  const TensorPlace& place = stretch.place;
  const uint64_t rows = stream.rows_together(stretch);
  if (place.rows_touch()) return std::gcd(rows * place.row_bytes(), place.entry_stride);
  if (stretch.by_head) {
    const bool one_run = place.head_stride == rows * place.width;
    const uint64_t run = one_run ? rows * place.row_bytes() : rows * place.width;
    return std::gcd(one_run ? run : std::gcd(run, place.head_stride), place.entry_stride);
  }
  const uint64_t run =
      place.heads_touch() ? stretch.row_bytes() : std::gcd(place.width, place.head_stride);
  return std::gcd(run, std::gcd(place.row_stride, place.entry_stride));
}

uint64_t end_address(const TensorPlace& place) {
  return place.address + (place.entries - 1) * place.entry_stride +
         (place.rows - 1) * place.row_stride + (place.heads - 1) * place.head_stride + place.width;
}

View lines_at(const DeviceMemory& memory, uint64_t offset, uint64_t lines, uint64_t unit,
              uint64_t word) {
  return {memory.flat(word), offset / word, lines, unit / word};
}

}  // namespace

DeviceCopier::DeviceCopier(CacheMap cache, Torch torch, DeviceBuffers buffers,
                           std::function<Failure()> wait, uint64_t window)
    : CacheCopier(std::move(cache)),
      torch_(std::move(torch)),
      buffers_(std::move(buffers)),
      wait_(std::move(wait)),
      window_(window) {}

Failure DeviceCopier::copy(const Copy& copy) {
  if (failure_) return failure_;
  convert(*copy.stream, copy.stream->stretches(copy.begin, copy.end),
          copy.gather ? Action::kGather : Action::kScatter, {&buffers_.staging, copy.offset});
  if (const StreamPtr blanks = copy.blanks(buffers_.staging.address)) {
    indexed_.clear();  // an index serves only one stream
    move(*blanks, blanks->stretches(0, blanks->bytes()), Action::kZero, {&buffers_.zeroes, 0});
  }
  launch();
  return finish();
}

Failure DeviceCopier::zero_stream(const Stream& stream) {
  if (failure_) return failure_;
  std::vector<Stretch> stretches = stream.stretches(0, stream.bytes());
  // An entry that is laid out head by head would need a line for each head of each row. But the
  // order of zeroes does not matter.
  for (Stretch& stretch : stretches) {
    stretch.by_head = stretch.place.heads > 1 && stretch.place.row_stride == stretch.place.width;
  }
  move(stream, std::move(stretches), Action::kZero, {&buffers_.zeroes, 0});
  launch();
  return finish();
}

// The host's index is the only pinned memory that we have, so the runs pass through it, as many at
// a time as fit.
Failure DeviceCopier::fetch_runs(std::span<const Fetch> runs) {
  if (failure_) return failure_;
  const std::span<const std::byte> pinned = std::as_bytes(buffers_.host_numbers);
  std::vector<std::span<std::byte>> awaited;  // where the pieces in `pinned` go, in order
  uint64_t used = 0;
  const auto collect = [&] {
    const Failure failure = finish();
    const std::byte* next = pinned.data();
    for (const std::span<std::byte> into : std::exchange(awaited, {})) {
      std::memcpy(into.data(), next, into.size());
      next += into.size();
    }
    used = 0;
    return failure;
  };
  for (const Fetch& run : runs) {
    const DeviceMemory& memory = buffers_.allocations[run.allocation];
    for (uint64_t done = 0; done < run.into.size();) {
      const uint64_t bytes = std::min(run.into.size() - done, pinned.size() - used);
      torch_.copy({buffers_.host_bytes.get(), used, bytes},
                  {memory.bytes.get(), run.address - memory.address + done, bytes});
      awaited.push_back(run.into.subspan(done, bytes));
      used += bytes;
      done += bytes;
      if (used < pinned.size()) continue;
      if (Failure failure = collect()) return failure;
    }
  }
  return collect();
}

Failure DeviceCopier::sum_lines(const Stream& stream, uint64_t begin, uint64_t end,
                                std::span<uint64_t> sums) {
  if (failure_) return failure_;
  const uint64_t lines = sums.size(), bytes = end - begin;
  convert(stream, stream.stretches(begin, end), Action::kGather, {&buffers_.piece, 0});

  // The columns' weights go up with the index, and the lines' sums come down beside it.
  make_room(kLineWords + lines);
  lines_.resize(kLineWords);
  for (size_t at = 0; at < kLineWords; ++at) lines_[at] = static_cast<int64_t>(column_weight(at));
  const View columns = add_index(lines_);
  const uint64_t sums_at = index_used_;
  launch();

  const View wide{buffers_.scratch_longs.get(), 0, lines, kLineWords};
  const View summed{buffers_.index.get(), sums_at, lines};
  if (const uint64_t padding = lines * kLineBytes - bytes) {
    torch_.zero({buffers_.piece.bytes.get(), bytes, padding});
  }
  torch_.copy(wide, {buffers_.piece.words.get(), 0, lines, kLineWords});
  torch_.multiply(wide, columns);
  torch_.sum_rows(wide, summed);
  torch_.copy({buffers_.host_index.get(), sums_at, lines}, summed);
  const Failure failure = finish();
  std::memcpy(sums.data(), &buffers_.host_numbers[sums_at], sums.size_bytes());
  return failure;
}

// ---- Planning

// Joins neighbouring stretches of one allocation into one table, and so one operator. Joining may
// need narrower lines, so it is done only while the longer index costs less than an operator would.
std::vector<DeviceCopier::Table> DeviceCopier::tables_of(const Stream& stream,
                                                         std::vector<Stretch> stretches) const {
  std::vector<Table> tables;
  for (const Stretch& stretch : stretches) {
    const uint64_t address = stretch.place.address;
    const uint64_t unit = line_bytes(stream, stretch);
    Table* last = tables.empty() ? nullptr : &tables.back();
    if (last && last->stretches[0].place.allocation == stretch.place.allocation) {
      const uint64_t begin = std::min(last->begin, address);
      const uint64_t end = std::max(last->end, end_address(stretch.place));
      const uint64_t apart = std::max(last->begin, address) - begin;
      const uint64_t common = std::gcd(std::gcd(last->unit, unit), apart);
      const uint64_t lines_apart = last->bytes / last->unit + stretch.bytes() / unit;
      const uint64_t lines_joined = (last->bytes + stretch.bytes()) / common;
      const bool stays_in_words = common % 4 == 0 || (last->unit % 4 != 0 && unit % 4 != 0);
      if (end - begin <= window_ && stays_in_words &&
          lines_joined <= lines_apart + kLinesForAnOperator) {
        last->stretches.push_back(stretch);
        last->begin = begin;
        last->end = end;
        last->unit = common;
        last->bytes += stretch.bytes();
        continue;
      }
    }
    tables.push_back({{stretch}, address, end_address(stretch.place), unit, stretch.bytes()});
  }
  // A line must fit the scratch memory, and a view.
  const uint64_t widest = std::min(buffers_.scratch.size, window_);
  for (Table& table : tables) {
    if (table.unit > widest) table.unit = std::gcd(table.unit, std::bit_floor(widest));
  }
  return tables;
}

// Plans the operators for some stretches. A table that needs the same lines as an earlier one, as
// the layers of a cache mostly do, uses that table's index again.
void DeviceCopier::move(const Stream& stream, std::vector<Stretch> stretches, Action action,
                        Packed packed) {
  for (const Table& table : tables_of(stream, std::move(stretches))) {
    const auto has_same_lines = [&](const std::pair<Table, View>& known) {
      const Table& other = known.first;
      const auto alike = [&](const Stretch& ours, const Stretch& theirs) {
        const TensorPlace &a = ours.place, &b = theirs.place;
        return a.address - table.begin == b.address - other.begin &&
               std::tie(ours.from, ours.to, ours.by_head, a.heads, a.width) ==
                   std::tie(theirs.from, theirs.to, theirs.by_head, b.heads, b.width) &&
               std::tie(a.entry_stride, a.row_stride, a.head_stride) ==
                   std::tie(b.entry_stride, b.row_stride, b.head_stride);
      };
      return table.unit == other.unit && table.end - table.begin <= window_ &&
             std::ranges::equal(table.stretches, other.stretches, alike);
    };
    if (const auto known = std::ranges::find_if(indexed_, has_same_lines);
        known != indexed_.end()) {
      launch_near(table, known->second, action, packed);
    } else {
      move_table(stream, table, action, packed);
    }
    if (action != Action::kZero) packed.offset += table.bytes;
  }
}

// Lists the table's lines, and moves as many at a time as the buffers allow.
void DeviceCopier::move_table(const Stream& stream, const Table& table, Action action,
                              Packed packed) {
  const bool far = table.end - table.begin > window_;
  uint64_t most = buffers_.host_numbers.size() / 2;
  // A far table's lines must fit the scratch memory. Zeroing gets the same bound, because CANN
  // makes a temporary tensor of zeroes as large as all the lines that it writes.
  if (far || action == Action::kZero) {
    most = std::min(most, std::min(buffers_.scratch.size, window_) / table.unit);
  }
  const auto move_lines = [&] {
    if (far) {
      move_far(table, lines_, action, packed);
    } else {
      const View index = move_near(table, lines_, action, packed);
      const bool covers_the_table = index.rows * table.unit == table.bytes;
      if (covers_the_table) indexed_.emplace_back(table, index);
    }
    if (action != Action::kZero) packed.offset += lines_.size() * table.unit;
    lines_.clear();
  };
  const auto add = [&](uint64_t address, uint64_t bytes) {
    uint64_t line = (address - table.begin) / table.unit;
    for (; bytes > 0; bytes -= table.unit) {
      lines_.push_back(static_cast<int64_t>(line++));
      if (lines_.size() == most) move_lines();
    }
  };
  lines_.clear();
  for (const Stretch& stretch : table.stretches) {
    const TensorPlace& place = stretch.place;
    const uint64_t run_rows = stretch.by_head ? stream.rows_together(stretch) : 1;
    const uint64_t most_rows = place.rows_touch() ? stream.block_rows() : run_rows;
    const bool one_run = place.heads == 1 || place.head_stride == run_rows * place.width;
    stream.for_each_run(stretch, most_rows, [&](uint64_t offset, uint64_t rows) {
      if (one_run) return add(place.address + offset, rows * place.row_bytes());
      for (uint64_t head = 0; head < place.heads; ++head) {
        add(place.address + offset + head * place.head_stride, rows * place.width);
      }
    });
  }
  if (!lines_.empty()) move_lines();
}

View DeviceCopier::move_near(const Table& table, std::span<const int64_t> lines, Action action,
                             Packed packed) {
  make_room(lines.size());
  const View index = add_index(lines);
  launch_near(table, index, action, packed);
  return index;
}

void DeviceCopier::launch_near(const Table& table, View index, Action action, Packed packed) {
  const DeviceMemory& memory = memory_of(table);
  const uint64_t unit = table.unit, word = word_for(table, packed);
  const View all =
      lines_at(memory, table.begin - memory.address, (table.end - table.begin) / unit, unit, word);
  const View values = action == Action::kZero
                          ? zero_of(word)
                          : lines_at(*packed.memory, packed.offset, index.rows, unit, word);
  if (action == Action::kGather) return plan_select(all, index, values);
  plan_put(all, index, values);
}

void DeviceCopier::plan_select(View table, View index, View out) {
  launches_.push_back([=, this] { torch_.index_select(table, index, out); });
}

void DeviceCopier::plan_put(View table, View index, View values) {
  launches_.push_back([=, this] { torch_.index_put(table, index, values); });
}

// Moves lines of a far table, a window at a time. One window's lines are not neighbours at the
// packed end either, so each window takes two operators: into the scratch memory, and out of it.
void DeviceCopier::move_far(const Table& table, std::span<const int64_t> lines, Action action,
                            Packed packed) {
  const DeviceMemory& memory = memory_of(table);
  const uint64_t unit = table.unit, word = word_for(table, packed);
  const uint64_t all_lines = (table.end - table.begin) / unit, window_lines = window_ / unit;
  struct Window {
    std::vector<int64_t> lines, places;  // within the window; among the packed lines
  };
  std::map<uint64_t, Window> windows;  // by their first line
  for (size_t place = 0; place < lines.size(); ++place) {
    const auto line = static_cast<uint64_t>(lines[place]);
    Window& window = windows[line - line % window_lines];
    window.lines.push_back(static_cast<int64_t>(line % window_lines));
    window.places.push_back(static_cast<int64_t>(place));
  }
  for (const auto& [first, window] : windows) {
    make_room(2 * window.lines.size());
    const View cached = lines_at(memory, table.begin - memory.address + first * unit,
                                 std::min(window_lines, all_lines - first), unit, word);
    const View index = add_index(window.lines);
    if (action == Action::kZero) {
      plan_put(cached, index, zero_of(word));
      continue;
    }
    const View places = add_index(window.places);
    const View together = lines_at(*packed.memory, packed.offset, lines.size(), unit, word);
    const View scratch = lines_at(buffers_.scratch, 0, index.rows, unit, word);
    if (action == Action::kGather) {
      plan_select(cached, index, scratch);
      plan_put(together, places, scratch);
    } else {
      plan_select(together, places, scratch);
      plan_put(cached, index, scratch);
    }
  }
}

const DeviceMemory& DeviceCopier::memory_of(const Table& table) const {
  const uint64_t allocation = table.stretches[0].place.allocation;
  return allocation == kStagingArea ? buffers_.staging : buffers_.allocations[allocation];
}

// The bytes in one element of the views: 4 if everything is aligned for int32, and otherwise 1.
uint64_t DeviceCopier::word_for(const Table& table, Packed packed) const {
  const DeviceMemory& memory = memory_of(table);
  const bool aligned = (table.unit | (table.begin - memory.address) | packed.offset) % 4 == 0;
  return aligned && memory.words && packed.memory->words ? 4 : 1;
}

View DeviceCopier::zero_of(uint64_t word) const { return {buffers_.zeroes.flat(word)}; }

// ---- Launching

// If the index has no room for so many more numbers, runs what has been planned, which empties it.
void DeviceCopier::make_room(size_t numbers) {
  if (index_used_ + numbers <= buffers_.host_numbers.size()) return;
  launch();
  wait();
}

View DeviceCopier::add_index(std::span<const int64_t> numbers) {
  std::ranges::copy(numbers, &buffers_.host_numbers[index_used_]);
  const View view{buffers_.index.get(), index_used_, numbers.size()};
  index_used_ += numbers.size();
  return view;
}

// Uploads the index, and launches the planned operators. The upload does not block, so the host's
// index must not change until the next `wait`.
void DeviceCopier::launch() {
  if (!failure_) {
    if (index_used_ > 0) {
      torch_.copy({buffers_.index.get(), 0, index_used_},
                  {buffers_.host_index.get(), 0, index_used_});
    }
    for (const auto& each : launches_) each();
  }
  index_used_ = 0;
  launches_.clear();
  indexed_.clear();
}

// Waits for the stream, and notes any failure. It waits even after a failed launch, so that the
// operators before that one cannot write later.
void DeviceCopier::wait() {
  const Failure launching = torch_.take_failure(), waiting = wait_();
  if (waiting) {
    failure_ = waiting;
  } else if (!failure_) {
    failure_ = launching;
  }
  // If torch has not said why, a device that still works is taken to have run out of memory.
  if (failure_ && failure_->code == Torch::kUnexplained) {
    failure_->code = still_computes() ? ENOMEM : EIO;
  }
}

// Whether two numbers go up to the device and their product comes back.
bool DeviceCopier::still_computes() {
  void *here = buffers_.host_index.get(), *there = buffers_.index.get();
  std::ranges::copy(std::array<int64_t, 3>{3, 5, 0}, buffers_.host_numbers.begin());
  torch_.copy({there, 0, 2}, {here, 0, 2});
  torch_.multiply({there, 0, 1}, {there, 1, 1});
  torch_.copy({here, 2, 1}, {there, 0, 1});
  const Failure launching = torch_.take_failure(), waiting = wait_();
  return !launching && !waiting && buffers_.host_numbers[2] == 3 * 5;
}

// After a launch has failed, torch_npu may drop every later operator and say nothing. So no later
// copy could be believed, and the failure stays.
Failure DeviceCopier::finish() {
  wait();
  return failure_ && failure_->code == ENOMEM ? std::exchange(failure_, std::nullopt) : failure_;
}

}  // namespace pdkv
